"""Streams data files through the tokenizer into a store, and keeps count of what happens to each record."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from . import IGNORED, InputError, Json, RecordError, place, unknown
from .encoding import Piece
from .examples import Draft, ExampleMaker
from .lengths import Example, Lengths
from .readers import read_records
from .records import RecordParser, Text, Tokens
from .split import Splitter
from .store import Origin, StoreWriter, read_record_hashes
from .values import Notes

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer

_BATCH_RECORDS = 512
_BATCH_CHARACTERS = 1 << 18
_SAMPLES = 3
_SAMPLE_EDGE = 300  # characters kept at each end of a long run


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
        self._writer = StoreWriter(folder / "examples.h5", self._encoder_decoder)
        self._splitter: Splitter | None = None
        self._samples: list[Json] = []
        self._evaluation: set[int] = set()
        self._by_glob: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._first: dict[
            str, tuple[int, int]
        ] = {}  # for each count, the source and position of its first record
        self._records = self._answers = self._supervised = 0

    def leave_out(self, evaluation: Path, sources: list[int]) -> None:
        """Those files, which a glob has found, do not bring the records of the store `evaluation`."""
        self._evaluation, self._by_glob = read_record_hashes(evaluation), set(sources)

    def build(self, label: str, files: list[str], fraction: float | None, terminal_columns: int) -> Json:
        """Returns the statistics."""
        sizes = [os.path.getsize(name) for name in files]
        with tempfile.TemporaryFile(dir=self._folder) as spool:
            self._splitter = Splitter(fraction, spool) if fraction else None
            with _progress(label, sum(sizes), terminal_columns) as progress:
                for source, name in enumerate(files):
                    before = progress.n
                    for offset in self._add_file(source, name):
                        progress.update(before + offset - progress.n)
                    progress.update(before + sizes[source] - progress.n)
            self._refuse_common_losses(label, files)
            stores = {"held_out": self._split(self._splitter)} if self._splitter and self._supervised else {}
        self._counts.pop("answer_end_cut", None)
        return {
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
        batch: list[tuple[int, Draft]] = []
        characters = 0
        records_before = self._records
        with (
            open(name, "rb") as raw,
            closing(read_records(raw, name, self._settings, self._parser, self._notes)) as records,
        ):
            for position, fields in records:
                self._records += 1
                with _at(name, position):
                    record = self._parser.parse(fields)
                    draft = None if record is None else self._maker.draft(record)
                if draft is None:
                    self._count("dropped_marked", source, position)
                    continue
                batch.append((position, draft))
                characters += len(record.ids) if isinstance(record, Tokens) else sum(map(len, draft.texts))
                if len(batch) == _BATCH_RECORDS or characters > _BATCH_CHARACTERS:
                    self._add_batch(batch, source, name)
                    batch, characters = [], 0
                    yield raw.tell()
        self._add_batch(batch, source, name)
        self._notes["files without records"] += self._records == records_before

    def _add_batch(self, batch: list[tuple[int, Draft]], source: int, name: str) -> None:
        encodings = self._maker.encode([draft for _, draft in batch])
        for (position, draft), encoded in zip(batch, encodings, strict=True):
            with _at(name, position):
                for outcome in self._add(
                    draft, encoded, Origin(source, position, draft.hash(self._encoder_decoder))
                ):
                    self._count(outcome, source, position)

    def _add(self, draft: Draft, encoded: list[Iterable[Piece]], origin: Origin) -> Iterator[str]:
        """Yields the name of each thing that happens to the record."""
        if origin.hash in self._evaluation and origin.source in self._by_glob:
            yield "dropped_evaluation"
            return
        record, lengths = draft.record, self._lengths
        whole, has_unknown = self._maker.finish(draft, encoded)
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
            supervised = lengths.supervised(example)
            self._supervised += supervised
            if not supervised:
                yield "kept_unsupervised"
            if len(self._samples) < _SAMPLES:
                runs = self._runs(next(lengths.windows(example), example), as_text=not is_ids)
                self._samples.append({"place": origin[:2], "runs": runs})
        if self._splitter:
            self._splitter.add(example, origin)
        elif example:
            self._write(self._writer, example, origin)

    def _write(self, writer: StoreWriter, example: Example, origin: Origin) -> None:
        for window in self._lengths.windows(example):
            writer.add(window, self._lengths.supervised(window), origin)

    def _count(self, outcome: str, source: int, position: int) -> None:
        self._counts[outcome] += 1
        self._first.setdefault(outcome, (source, position))

    def _refuse_common_losses(self, label: str, files: list[str]) -> None:
        def first(outcome: str) -> str:
            source, position = self._first[outcome]
            return place(files[source], position)

        if self._counts["unknown_characters"] and unknown.NAME not in self._settings["ignore"]:
            self._maker.unknown.refuse_if_common(
                self._counts["unknown_characters"], self._records, first("unknown_characters")
            )
        cut = self._counts["answer_end_cut"]
        # Data without a supervised token has a message of its own.
        if self._settings["overlong"] == "auto" and 2 * cut > self._answers and self._supervised:
            remedy = "Shorten the records" if self._settings["length_is_the_models"] else "Raise the limit"
            raise InputError(
                f"{label}: {cut:,} of {self._answers:,} answers would lose their end to "
                f"{self._lengths.in_words()} (first at {first('answer_end_cut')}), so the model would not "
                f"learn to stop. {remedy}, or set data.overlong to truncate or drop."
            )

    def _runs(self, example: Example, as_text: bool) -> list[tuple[str, bool]]:
        """The example as stretches of text, each supervised or not."""
        ids, labels = list(example.ids), [IGNORED, *example.labels[1:]]
        if self._encoder_decoder:
            target = [label for label in example.labels if label != IGNORED]
            ids, labels = ids + target, [IGNORED] * len(ids) + target
        runs = []
        for supervised, pairs in groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED):
            tokens = [token for token, _ in pairs]
            if as_text:
                text = self._maker.tokenizer.backend.decode(tokens, skip_special_tokens=False)
            else:
                text = "".join(f" {token}" for token in tokens)
            if len(text) > 3 * _SAMPLE_EDGE:
                text = f"{text[:_SAMPLE_EDGE]} [...] {text[-_SAMPLE_EDGE:]}"
            runs.append((text, supervised))
        return runs if len(runs) <= 40 else [*runs[:20], (" [...] ", False), *runs[-20:]]

    def _split(self, splitter: Splitter) -> Json:
        held_out = StoreWriter(self._folder / "held_out.h5", self._encoder_decoder)
        for example, origin, is_held in splitter.split():
            self._write(held_out if is_held else self._writer, example, origin)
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


@contextmanager
def _at(file: str, position: int) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(f"{place(file, position)}: {error}") from error
