"""OUTPUT/.record/trackers/TRACKER.jsonl: all that one tracker run is to hold, in the order of sending.

Lines are only appended, and are on disk before they are sent. Each is an entry {record, time, recipe}, a
{repeat} of an update that has an entry already, or a {note} on the tracker run.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from . import Json, Launch


def _objects(lines: Iterable[bytes]) -> Iterator[Json]:
    """Passes over a line that a crash cut short."""
    for line in lines:
        with suppress(ValueError):
            if isinstance(value := json.loads(line), dict):
                yield value


def _lines_of(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.is_file() else []


class _Follower:
    """Reads the records that a file gains. If the program replaces the file, it reads all of the new one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last_line = b""

    def read(self) -> list[Json]:
        if not self._path.is_file():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._offset, self._last_line = file.seek(0), b""
            lines = [line for line in file if line.endswith(b"\n")]
        if lines:
            self._offset += sum(map(len, lines))
            self._last_line = lines[-1]
        return [record for record in _objects(lines) if isinstance(record.get("step"), int)]


def _key(record: Json) -> tuple[str, int]:
    kind = "samples" if "samples" in record else "update" if "loss" in record else "evaluation"
    return kind, record["step"]


def _outcome(update: Json) -> tuple[float, float]:
    return update["loss"], update["learning_rate"]


class Journal:
    """Goes on with the folder's journal if this launch continues that curve, and otherwise starts another.

    `notes` has `id`, a random name for the tracker run, and `replaces` if the folder had one before. A
    session keeps there what it needs to find its run again.
    """

    def __init__(self, tracker: str, launch: Launch) -> None:
        self._launch = launch
        self._path = launch.output / ".record" / "trackers" / f"{tracker}.jsonl"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("ab")
        # The sender of a killed launch lives on for some seconds. Some file systems have no locks.
        with suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self.notes: Json = {}
        self._entries: list[bytes] = []
        self._recipes: dict[tuple[str, int], str] = {}
        self._outcomes: set[tuple[int, tuple[float, float]]] = set()
        for line in _objects(_lines_of(self._path)):
            self._take_in(line)
        self._file.write(b"\n" if self._file.tell() else b"")

        self._followers = [_Follower(launch.output / name) for name in ("metrics.jsonl", "samples.jsonl")]
        records = self._read()
        self.why_new = self._why_it_cannot_go_on(records) if "id" in self.notes else ""
        if self.why_new or "id" not in self.notes:
            self._start_again()
        self.note(folder=str(launch.output))
        self._add(records)

    def __len__(self) -> int:
        return len(self._entries)

    def entries(self, start: int, stop: int) -> list[Json]:
        return list(_objects(self._entries[start:stop]))

    def samples(self) -> list[Json]:
        entries = _objects(line for line in self._entries if b'"samples"' in line)
        return [entry["record"] for entry in entries if "samples" in entry["record"]]

    def collect(self) -> None:
        """Takes in what the run has written since the last call."""
        self._add(self._read())

    def note(self, **notes: object) -> None:
        if any(self.notes.get(name) != value for name, value in notes.items()):
            self._append([{"note": notes}])

    def _start_again(self) -> None:
        replaces = self.notes.get("id")
        self._file.flush()
        self._file.truncate(0)
        self.notes, self._entries, self._recipes, self._outcomes = {}, [], {}, set()
        self.note(id=new_id(), replaces=replaces)

    def close(self) -> None:
        self._file.close()

    def _why_it_cannot_go_on(self, records: list[Json]) -> str:
        launch = self._launch
        if launch.is_new_history:
            return "the run does not start from a checkpoint of its own"
        original = Path(self.notes.get("folder", launch.output), self._path.relative_to(launch.output))
        with suppress(OSError):
            ids = (line.get("note", {}).get("id") for line in _objects(_lines_of(original)))
            if not original.samefile(self._path) and self.notes["id"] in ids:
                return "the folder is a copy of another run's"
        # With the same recipe a repeated step differs only by rounding, as on another number of ranks.
        differing = {key for key, recipe in self._recipes.items() if recipe != launch.recipe}
        if any(step > launch.resumed_at for _, step in differing) or any(
            ("update", record["step"]) in differing
            and (record["step"], _outcome(record)) not in self._outcomes
            for record in records
            if "loss" in record
        ):
            return "steps that the tracker holds are trained again with other settings or data"
        return ""

    def _read(self) -> list[Json]:
        records = [record for follower in self._followers for record in follower.read()]
        return sorted(records, key=lambda record: record["step"])

    def _add(self, records: list[Json]) -> None:
        lines: dict[tuple[str, int], Json] = {}
        for record in records:
            kind, step = key = _key(record)
            if key not in self._recipes:
                recipe = self._launch.recipe if step > self._launch.resumed_at else ""  # not known
                lines[key] = {"record": record, "time": time.time(), "recipe": recipe}
            elif kind == "update" and (step, _outcome(record)) not in self._outcomes:
                lines[key] = {"repeat": record}
        if lines:
            self._append(list(lines.values()))

    def _append(self, lines: list[Json]) -> None:
        self._file.write(b"".join(json.dumps(line).encode() + b"\n" for line in lines))
        self._file.flush()
        os.fsync(self._file.fileno())
        for line in lines:
            self._take_in(line)

    def _take_in(self, line: Json) -> None:
        self.notes |= line.get("note", {})
        if "record" in line:
            self._entries.append(json.dumps(line).encode())
            self._recipes[_key(line["record"])] = line["recipe"]
        record = line.get("record") or line.get("repeat") or {}
        if "loss" in record:
            self._outcomes.add((record["step"], _outcome(record)))


def new_id() -> str:
    return uuid.uuid4().hex[:16]
