"""What a run's methods return, where a plain type would not do."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


class Answer(str):
    """The text that the model wrote, which is empty without a tokenizer."""

    ids: list[int]
    """The new tokens, with the stop token if there was one."""
    finish: str
    """"stop", or "length" if the answer was cut off."""

    def __new__(cls, text: str = "", ids: Sequence[int] = (), finish: str = "") -> Answer:
        answer = super().__new__(cls, text)
        answer.ids, answer.finish = list(ids), finish
        return answer

    def __repr__(self) -> str:
        return super().__repr__() if self else f"Answer(ids={self.ids}, finish={self.finish!r})"


@dataclass(frozen=True)
class Report:
    """A page that a notebook shows inline. It also serves as its file's path."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        # The frame keeps the two pages' styles apart. Without a base, its links would load the notebook.
        page = html.escape('<base href="about:srcdoc">' + self.path.read_text(encoding="utf-8"))
        style = "width: 100%; height: 720px; border: 1px solid #8884; resize: vertical"
        return f'<iframe title="Report of the run" sandbox style="{style}" srcdoc="{page}"></iframe>'
