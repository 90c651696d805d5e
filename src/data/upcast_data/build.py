"""Streams data files through the tokenizer into a store, and keeps count of what happens to each record."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path

from . import InputError, Json, RecordError, place
from .examples import Draft, Example, ExampleMaker
from .progress import Progress
from .readers import read_records
from .records import IGNORED, RecordParser, Tokens
from .store import StoreWriter, held_out, read_store

_BATCH_RECORDS = 512
_BATCH_CHARACTERS = 1 << 18
_SAMPLES = 3
_SAMPLE_EDGE = 300  # characters kept at each end of a long run


class StoreBuilder:
    """Fills `folder` with examples.h5 and, given a fraction, held_out.h5. Nothing that it writes names a
    source file, because copies of the data elsewhere share the result."""

    def __init__(self, folder: Path, settings: Json, maker: ExampleMaker) -> None:
        self._folder = folder
        self._encoder_decoder: bool = settings["encoder_decoder"]
        self._parser = RecordParser(settings["columns"], maker.notes)
        self._maker = maker
        self._writer = StoreWriter(folder / "examples.h5", self._encoder_decoder)
        self._samples: list[Json] = []
        self._first: dict[str, list[int]] = {}  # for each count, the source and position of its first record
        self._records = 0

    def build(self, label: str, files: list[str], fraction: float | None, terminal_columns: int) -> Json:
        """Returns the statistics."""
        sizes = [os.path.getsize(name) for name in files]
        with closing(Progress(label, sum(sizes), terminal_columns)) as progress:
            for source, name in enumerate(files):
                for offset in self._add_file(source, name):
                    progress.update(sum(sizes[:source]) + offset, self._records)
        totals = self._writer.finish()
        split = self._split(fraction) if fraction and totals["supervised"] else {"examples": totals}
        return {
            "records": self._records,
            "limit": self._maker.limit_in_words(),
            "counts": {
                name: {"count": count, "first": self._first[name]}
                for name, count in self._maker.counts.items()
            },
            "notes": dict(+self._maker.notes),
            "samples": self._samples,
            "stores": split,
        }

    def _add_file(self, source: int, name: str) -> Iterator[int]:
        """Yields how many bytes of the file are done."""
        batch: list[tuple[int, Draft]] = []
        characters = 0
        records_before = self._records
        with (
            open(name, "rb") as raw,
            closing(read_records(raw, name, self._parser, self._maker.notes)) as records,
        ):
            for position, fields in records:
                with _at(name, position):
                    draft = self._maker.draft(self._parser.parse(fields))
                self._records += 1
                batch.append((position, draft))
                characters += (
                    len(draft.record.ids) if isinstance(draft.record, Tokens) else sum(map(len, draft.texts))
                )
                if len(batch) == _BATCH_RECORDS or characters > _BATCH_CHARACTERS:
                    self._add_batch(batch, source, name)
                    batch, characters = [], 0
                    yield raw.tell()
        self._add_batch(batch, source, name)
        self._maker.notes["files without records"] += self._records == records_before

    def _add_batch(self, batch: list[tuple[int, Draft]], source: int, name: str) -> None:
        encodings = self._maker.encode([draft for _, draft in batch])
        for (position, draft), encoded in zip(batch, encodings, strict=True):
            with _at(name, position):
                examples = self._maker.finish(draft, encoded)
            for outcome in self._maker.counts:
                self._first.setdefault(outcome, [source, position])
            for example in examples:
                self._writer.add(example, self._maker.supervised(example), source, position)
            if examples and len(self._samples) < _SAMPLES:
                runs = self._runs(examples[0], as_text=not isinstance(draft.record, Tokens))
                self._samples.append({"place": [source, position], "runs": runs})

    def _runs(self, example: Example, as_text: bool) -> list[tuple[str, bool]]:
        """The example as stretches of text, each supervised or not."""
        ids, labels = example.ids, [IGNORED, *example.labels[1:]]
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
        return runs

    def _split(self, fraction: float) -> Json:
        whole = (self._folder / "examples.h5").rename(self._folder / "whole.h5")
        kept, held = (
            StoreWriter(self._folder / name, self._encoder_decoder) for name in ("examples.h5", "held_out.h5")
        )
        for is_held, entry in zip(held_out(self._writer.size, fraction), read_store(whole), strict=True):
            (held if is_held else kept).add(*entry)
        whole.unlink()
        return {"examples": kept.finish(), "held_out": held.finish()}


@contextmanager
def _at(file: str, position: int) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(f"{place(file, position)}: {error}") from error
