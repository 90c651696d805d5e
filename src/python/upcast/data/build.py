"""Streams data files through the tokenizer into a store, and keeps count of what happens to each record."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from . import IGNORED, InputError, Json, at_record, place, unknown
from .encoding import Piece
from .examples import Draft, ExampleMaker
from .lengths import Example, Lengths
from .readers import read_records
from .records import RecordParser, Text, Tokens
from .samples import SAMPLES, runs
from .split import Splitter
from .store import Origin, StoreWriter, read_record_hashes
from .values import Notes

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer

_BATCH_RECORDS = 512
_BATCH_CHARACTERS = 1 << 18


class Drafted(NamedTuple):
    record: Any
    drafts: list[Draft]


class StoreBuilder:
    """Fills `folder` with examples.h5 and, given a fraction, held_out.h5. Nothing that it writes names a
    source file, because copies of the data elsewhere share the result."""

    def __init__(
        self, folder: Path, settings: Json, load_tokenizer: Callable[[], TextTokenizer | None]
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._encoder_decoder: bool = settings["encoder_decoder"]
        self._notes = Notes()
        self._parser = RecordParser(settings["columns"], settings["ignore"], self._notes)
        self._maker = ExampleMaker(settings, load_tokenizer, self._notes)
        self._lengths = Lengths(settings)
        self._writer = StoreWriter(folder / "examples.h5", settings)
        self._splitter: Splitter | None = None
        self._samples: list[Json] = []
        self._evaluation: set[int] = set()
        self._by_glob: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._first: dict[
            str, tuple[int, int]
        ] = {}  # for each count, the source and position of its first record
        self._records = self._answers = self._supervised = 0

    def leave_out(self, evaluation: list[Path], sources: list[int]) -> None:
        """Those files, which a glob has found, do not bring the records of the stores `evaluation`."""
        self._evaluation = set().union(*map(read_record_hashes, evaluation))
        self._by_glob = set(sources)

    def build(self, label: str, files: list[str], fraction: float | None, terminal_columns: int) -> Json:
        """Returns the statistics."""
        sizes = [os.path.getsize(name) for name in files]
        with tempfile.TemporaryFile(dir=self._folder) as spool:
            self._splitter = Splitter(fraction, spool) if fraction else None
            with _progress(label, sum(sizes), terminal_columns) as progress:
                for source, name in enumerate(files):
                    if self._records == self._settings["most_records"]:
                        break
                    before = progress.n
                    for offset in self._add_file(source, name):
                        progress.update(before + offset - progress.n)
                    progress.update(before + sizes[source] - progress.n)
            self._refuse_common_losses(label, files)
            stores = (
                {"held_out": self._split(self._splitter, label)}
                if self._splitter and self._supervised
                else {}
            )
        self._counts.pop("answer_end_cut", None)
        return {
            "objective": self._settings["objective"],
            "records": self._records,
            "limit": self._lengths.in_words(),
            "window": self._lengths.in_words(is_text=True),
            "counts": {name: {"count": n, "first": self._first[name]} for name, n in self._counts.items()},
            "notes": {note: count for note, count in self._notes.items() if count},
            "samples": self._samples,
            "stores": {"examples": self._writer.finish(), **stores},
            **self._maker.facts(),
        }

    def _add_file(self, source: int, name: str) -> Iterator[int]:
        """Yields how many bytes of the file are done."""
        batch: list[tuple[int, Drafted]] = []
        characters = 0
        records_before = self._records
        with (
            open(name, "rb") as raw,
            closing(read_records(raw, name, self._settings, self._parser, self._notes)) as records,
        ):
            most = self._settings["most_records"]
            for position, fields in islice(records, most and most - records_before):
                self._records += 1
                with at_record(name, position):
                    drafted = self._draft(fields)
                if isinstance(drafted, str):
                    self._count(drafted, source, position)
                    continue
                batch.append((position, drafted))
                characters += sum(draft.size for draft in drafted.drafts)
                if len(batch) == _BATCH_RECORDS or characters > _BATCH_CHARACTERS:
                    self._add_batch(batch, source, name)
                    batch, characters = [], 0
                    yield raw.tell()
        self._add_batch(batch, source, name)
        self._notes["files without records"] += self._records == records_before

    def _draft(self, fields: Any) -> Drafted | str:
        """Or the name of the reason for which the record is dropped."""
        record = self._parser.parse(fields)
        return "dropped_marked" if record is None else Drafted(record, [self._maker.draft(record)])

    def _hash(self, drafted: Drafted) -> int:
        return drafted.drafts[0].hash(self._encoder_decoder)

    def _add_batch(self, batch: list[tuple[int, Drafted]], source: int, name: str) -> None:
        encodings = self._maker.encode([draft for _, drafted in batch for draft in drafted.drafts])
        for position, drafted in batch:
            encoded = list(islice(encodings, len(drafted.drafts)))
            origin = Origin(source, position, self._hash(drafted))
            if origin.hash in self._evaluation and source in self._by_glob:
                self._count("dropped_evaluation", source, position)
                continue
            with at_record(name, position):
                for outcome in self._add(drafted, encoded, origin):
                    self._count(outcome, source, position)

    def _add(self, drafted: Drafted, encoded: list[list[Iterable[Piece]]], origin: Origin) -> Iterator[str]:
        """Yields the name of each thing that happens to the record."""
        record, (draft,) = drafted
        lengths = self._lengths
        whole, has_unknown = self._maker.finish(draft, encoded[0])
        is_ids = isinstance(record, Tokens)
        if has_unknown:
            yield "unknown_characters"
        if not whole.ids or not whole.labels or (isinstance(record, Text) and not record.text.strip()):
            yield "dropped_empty"
            return
        if not is_ids and not (draft.spans and (whole.is_partial or lengths.supervised(whole))):
            yield "dropped_unsupervised"
            return

        example, outcome = lengths.fit(whole)
        if outcome:
            yield outcome
        # Ids that are all learned are plain text.
        if not whole.is_text and (not is_ids or self._encoder_decoder or IGNORED in whole.labels[1:]):
            self._answers += 1
            is_longer = whole.is_partial and not self._encoder_decoder
            if outcome and (
                not example or is_longer or lengths.supervised(example) < lengths.supervised(whole)
            ):
                yield "answer_end_cut"
        if example:
            if not lengths.supervised(example):
                yield "kept_unsupervised"
            if len(self._samples) < SAMPLES:
                sample = self._sample(next(lengths.windows(example), example), as_text=not is_ids)
                self._samples.append({"place": origin[:2], "rows": [("", sample)]})
        self._keep(example, origin)

    def _keep(self, example: Example | None, origin: Origin, prompt: int | None = None) -> None:
        """The arguments are as for Splitter.add()."""
        self._supervised += self._lengths.supervised(example) if example else 0
        if self._splitter:
            self._splitter.add(example, origin, prompt)
        elif example:
            self._write(self._writer, example, origin)

    def _write(self, writer: StoreWriter, example: Example, origin: Origin) -> None:
        for window in self._lengths.windows(example):
            writer.add(window, self._lengths.supervised(window), origin)

    def _count(self, outcome: str, source: int, position: int) -> None:
        self._counts[outcome] += 1
        self._first.setdefault(outcome, (source, position))

    def _first_place(self, outcome: str, files: list[str]) -> str:
        source, position = self._first[outcome]
        return place(files[source], position)

    def _refuse_common_losses(self, label: str, files: list[str]) -> None:
        for outcome in ("unknown_characters", "unknown_kept"):
            if self._counts[outcome] and unknown.NAME not in self._settings["ignore"]:
                first = self._first_place(outcome, files)
                self._maker.unknown.refuse_if_common(self._counts[outcome], self._records, first)
        cut = self._counts["answer_end_cut"]
        # Data without a supervised token has a message of its own.
        if self._settings["overlong"] == "auto" and 2 * cut > self._answers and self._supervised:
            remedy = "Shorten the records" if self._settings["length_is_the_models"] else "Raise the limit"
            raise InputError(
                f"{label}: {cut:,} of {self._answers:,} answers would lose their end to "
                f"{self._lengths.in_words()} (first at {self._first_place('answer_end_cut', files)}), so the "
                f"model would not learn to stop. {remedy}, or set data.overlong to truncate or drop."
            )

    def _sample(self, example: Example, as_text: bool) -> list[tuple[str, bool]]:
        ids, labels = list(example.ids), [IGNORED, *example.labels[1:]]
        if self._encoder_decoder:
            target = [label for label in example.labels if label != IGNORED]
            ids, labels = ids + target, [IGNORED] * len(ids) + target
        return runs(ids, [label != IGNORED for label in labels], self._maker.tokenizer if as_text else None)

    def _split(self, splitter: Splitter, label: str) -> Json:
        held_out = StoreWriter(self._folder / "held_out.h5", self._settings)
        for example, origin, is_held in splitter.split(label):
            self._write(held_out if is_held else self._writer, example, origin)
        splitter.save_held_out(self._folder)
        return held_out.finish()


def _progress(label: str, total_bytes: int, terminal_columns: int) -> tqdm:
    """A bar on a terminal, an occasional line in a log, and nothing for a quick job."""
    tqdm.set_lock(threading.RLock())  # its own would leave a semaphore behind
    interval = 0.2 if terminal_columns else 30
    return tqdm(
        desc=f"Tokenizing {label}",
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=interval,
        mininterval=interval,
        maxinterval=2 * interval,
        leave=False,
        ncols=terminal_columns or None,
        bar_format=None if terminal_columns else "{desc}: {percentage:.0f}%\n",
    )
