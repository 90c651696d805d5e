"""Sends runs to Weights & Biases and MLflow, from a process beside the one that trains (see sender.py).

A tracker cannot forget a step, whereas a resumed run repeats those after its checkpoint. So records go from
the run's files into a journal, which takes each step once, and the tracker holds a prefix of the journal.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

Json = dict[str, Any]


@dataclass(frozen=True)
class Launch:
    """What the program says of a run that it starts or resumes."""

    output: Path
    sweep: str  # the name of the sweep that it is a member of, or empty
    settings: Json  # by dotted key
    recipe: str  # a hash of all that decides the updates
    resumed_at: int  # -1 without a checkpoint
    is_new_history: bool  # what earlier launches sent does not lead up to this one
    is_idle: bool  # there is nothing to train

    @property
    def run_name(self) -> str:
        return self.settings["report.run_name"] or ""

    def name(self, default: str | None = None) -> str:
        """`default` stands in for report.run_name."""
        given = self.run_name or default
        if not given:
            return self.output.name
        return f"{given}/{self.output.name}" if self.sweep else given

    def summary(self) -> Json:
        """The single values of summary.json, which a run that trains or has failed does not have."""
        with suppress(OSError, ValueError):
            summary = json.loads((self.output / "summary.json").read_bytes())
            return {name: value for name, value in summary.items() if isinstance(value, int | float | str)}
        return {}


class Session(Protocol):
    """An open tracker run. After any error it is dropped, and another is opened."""

    position: int  # how many of the journal's entries the tracker holds
    address: str  # where the user finds the run, or empty

    def send(self, entries: list[Json]) -> None:
        """Sends the entries that follow `position`, and moves that on."""

    def close(self, state: str, summary: Json) -> None:
        """`state` is finished, stopped or failed."""


class TrackerError(Exception):
    """The message says what is wrong, and the remedy."""


def figures(record: Json) -> dict[str, float]:
    """A record's numbers. One that is not finite is written as null, and so is left out."""
    return {
        name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)
    }


SAMPLE_COLUMNS = ["step", "prompt", "expected", "text", "finish"]


def sample_rows(record: Json) -> list[list[int | str]]:
    """Without a tokenizer, ids stand in for the texts."""
    ids = {"prompt": "prompt_ids", "expected": "expected_ids", "text": "ids"}
    return [
        [
            record["step"],
            *(str(sample.get(name, sample.get(ids.get(name), ""))) for name in SAMPLE_COLUMNS[1:]),
        ]
        for sample in record["samples"]
    ]
