"""Shows a command's lines and its progress, in a log, a terminal or a notebook."""

from __future__ import annotations

import html
import os
import re
import sys
from typing import Any

_NOTEBOOK_COLUMNS = 160
_STEPS = re.compile(r"(?:\[[#-]+\]|step) (\d+)/(\d+)  (?!eval_)")
_SHARES = (_STEPS, re.compile(r"(\d+)%\|.*\|()"), re.compile(r"Answered (\d+) of (\d+)"))
_DRAWN_BAR = re.compile(r"\[[#-]+\]|\|.*\|")


class Display:
    """A log, to which the program writes a line for each step."""

    def environment(self) -> dict[str, str]:
        """Given a width, the program sends status lines, as it would to a terminal."""
        return {"UPCAST_TERMINAL_COLUMNS": "0"}

    def line(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def status(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass


class Terminal(Display):
    def __init__(self) -> None:
        self._has_status = False

    def environment(self) -> dict[str, str]:
        return {"UPCAST_TERMINAL_COLUMNS": str(os.get_terminal_size(sys.stderr.fileno()).columns or 80)}

    def line(self, text: str) -> None:
        self.close()
        super().line(text)

    def status(self, text: str) -> None:
        print(f"\x1b[K{text}", end="\r", file=sys.stderr, flush=True)
        self._has_status = True

    def close(self) -> None:
        if self._has_status:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._has_status = False


class Notebook(Display):
    """The bar is plain HTML, so it needs no widgets, and is saved with the notebook."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._stays = False

    def environment(self) -> dict[str, str]:
        return {"UPCAST_TERMINAL_COLUMNS": str(_NOTEBOOK_COLUMNS), "TERM": "xterm"}

    def line(self, text: str) -> None:
        if _STEPS.search(text):  # the last step comes as a line
            self.status(text)
        else:
            print(
                text, file=sys.stderr if text.startswith(("warning: ", "error: ")) else sys.stdout, flush=True
            )

    def status(self, text: str) -> None:
        share = next(filter(None, (pattern.search(text) for pattern in _SHARES)), None)
        bar = f'<progress value="{share[1]}" max="{share[2] or 100}"></progress> ' if share else ""
        words = html.escape(_DRAWN_BAR.sub("", text).strip())
        self._show(
            text,
            f'<div>{bar}<span style="font-family: monospace; white-space: pre-wrap">{words}</span></div>',
        )
        self._stays = bool(_STEPS.search(text))

    def close(self) -> None:
        if self._handle and not self._stays:
            self._show("", "")

    def _show(self, text: str, markup: str) -> None:
        bundle = {"text/plain": text, "text/html": markup}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = sys.modules["IPython"].display.display(bundle, raw=True, display_id=True)


def choose_display() -> Display:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook()
    return Terminal() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else Display()
