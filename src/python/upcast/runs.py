"""A run's folder, with what it has recorded and the commands that use its adapter."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from . import program
from .asking import is_dialogue, prompt_records
from .displays import choose_display
from .errors import InputError
from .records import is_dataset, refuse_other_tables
from .results import Answer, Report
from .settings import Settings, dotted

_CONFIG = "config.yaml"


class Run:
    """A run or a sweep, by its folder. Its files are read at each use, so it may still be training.

    The methods run on `ranks` processes, unless they are given another number. Their other keywords are keys
    of the command's own section, such as `temperature=0.7`, or overrides as in `upcast.train`.
    """

    def __init__(self, folder: str | os.PathLike[str], ranks: int = 1) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.ranks = program.checked_ranks(ranks)
        if not (self.folder / _CONFIG).is_file() and not self.members:
            raise InputError(f"{self.folder} is not a run's folder: it has no {_CONFIG}.")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def members(self) -> dict[str, Run]:
        """A sweep's runs, by their names. Empty for any other run."""
        if (self.folder / _CONFIG).is_file():
            return {}
        folders = sorted(config.parent for config in self.folder.glob(f"*/{_CONFIG}") if config.is_file())
        return {folder.name: Run(folder, self.ranks) for folder in folders}

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, by its dotted key."""
        return program.resolve(self._target())

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl: one for each update, and one for each evaluation."""
        return self._records("metrics.jsonl")

    @property
    def samples(self) -> list[dict[str, Any]]:
        """The records of samples.jsonl, with the answers that `generate.samples` asked for."""
        return self._records("samples.jsonl")

    @property
    def summary(self) -> dict[str, Any]:
        """summary.json. Empty while the run trains, and after a failure."""
        summary: dict[str, Any] = json.loads(self._read("summary.json") or "{}")
        return summary

    @property
    def report(self) -> Report:
        """report.html, or a sweep's compare.html."""
        path = self.folder / ("compare.html" if self.members else "report.html")
        if not path.is_file():
            raise InputError(f"There is no {path} yet. It is written when training finishes or is stopped.")
        return Report(path)

    @overload
    def generate(
        self, prompts: str | Mapping[str, Any], *, ranks: int | None = None, **settings: Any
    ) -> Answer: ...
    @overload
    def generate(
        self, prompts: Sequence[Mapping[str, Any]], *, ranks: int | None = None, **settings: Any
    ) -> Any: ...
    @overload
    def generate(
        self,
        prompts: Iterable[Any] | os.PathLike[str] | None = None,
        *,
        ranks: int | None = None,
        **settings: Any,
    ) -> list[Answer]: ...
    def generate(self, prompts: Any = None, *, ranks: int | None = None, **settings: Any) -> Any:
        """Answers a string, a list of messages or a record. Each call loads the model.

        A list of those, a Dataset or a file's Path gives a list of answers, and so does no argument, which
        stands for the run's `generate.prompts` or `data.eval`.
        """
        prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
        refuse_other_tables(prompts, "generate")
        is_one = isinstance(prompts, str | Mapping) or is_dialogue(prompts)
        given = {} if prompts is None else {"prompts": prompts}
        if prompts is not None and not isinstance(prompts, os.PathLike):
            rows = [prompts] if is_one else prompts if is_dataset(prompts) else list(prompts)
            if len(rows) == 0:
                return []
            given = {"prompts": prompt_records(rows, self.config)}
        printed = self._call("generate", ranks, _under("generate", given | settings))
        answers = [Answer(**json.loads(line)) for line in printed.split("\n")[:-1]]
        return answers[0] if is_one else answers

    def evaluate(self, data: Any = None, *, ranks: int | None = None, **overrides: Any) -> dict[str, Any]:
        """The loss and the other figures, on `data` or else on the run's `data.eval`."""
        if isinstance(data, Mapping) and "path" not in data and not hasattr(data, "column_names"):
            overrides, data = overrides | {"data": data}, None  # the section
        given = overrides if data is None else overrides | {"data.eval": data}
        figures: dict[str, Any] = json.loads(self._call("eval", ranks, Settings({}, given)))
        return figures

    def merge(
        self, output: str | os.PathLike[str] | None = None, *, ranks: int | None = None, **settings: Any
    ) -> Path:
        """Writes the base and the adapter as one model that transformers loads, and returns its folder."""
        return self._write("merge", output, ranks, settings)

    def export(self, output: str | os.PathLike[str] | None = None, **settings: Any) -> Path:
        """Writes the adapter as PEFT loads it, unless training has done so, and returns its folder."""
        return self._write("export", output, 1, settings)

    def push(self, repo_id: str, *, merged: bool = False, public: bool = False, **options: str | bool) -> str:
        """Uploads the adapter or the merged model to the Hub, and returns what `upcast push` prints.

        The keywords are that command's options: `base_model="a/b"` is --base-model=a/b.
        """
        words = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in {"merged": merged, "public": public, **options}.items()
            if value
        ]
        return program.call("push", self._target(), repo_id, *words).strip()

    def _target(self) -> str:
        if members := self.members:
            raise InputError(
                f"{self.folder} is a sweep. Take one of its runs, such as members[{next(iter(members))!r}]."
            )
        return str(self.folder)

    def _read(self, name: str) -> str:
        try:
            return Path(self._target(), name).read_text(encoding="utf-8")
        except FileNotFoundError:
            return ""

    def _records(self, name: str) -> list[dict[str, Any]]:
        # A last line without its end is being written, or was cut off by a kill.
        return [json.loads(line) for line in self._read(name).split("\n")[:-1] if line.strip()]

    def _call(self, verb: str, ranks: int | None, settings: Settings) -> str:
        return program.call(
            verb, self._target(), settings=settings, ranks=self.ranks if ranks is None else ranks
        )

    def _write(self, verb: str, output: object, ranks: int | None, keywords: dict[str, Any]) -> Path:
        settings = _under(verb, keywords if output is None else keywords | {"output": output})
        folder = Path(program.resolve(self._target(), settings=settings)[f"{verb}.output"])
        if printed := self._call(verb, ranks, settings).rstrip():
            choose_display().line(printed)
        return folder


def _under(section: str, keywords: Mapping[str, Any]) -> Settings:
    """A keyword that is neither dotted nor a section is a key of `section`."""
    overrides = {
        key if "." in dotted(key) or isinstance(value, Mapping) else f"{section}.{key}": value
        for key, value in keywords.items()
    }
    return Settings({}, overrides)
