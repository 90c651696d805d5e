"""Writes a list of records or a datasets.Dataset as a file that the program reads."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from .errors import InputError

_SOURCE_KEYS = {"path", "name", "columns", "ignore", "weight", "limit"}
_BATCH_ROWS = 1000
_DIGEST_LENGTH = 16


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module, as whoever has such a value has done that."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dataset(value: object) -> bool:
    return _is_a(value, "datasets", "Dataset")


def is_records(value: object) -> bool:
    """As against a list of files or of sources."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and not any(map(_is_source, value))
    return is_dataset(value)


def _is_source(entry: object) -> bool:
    if not isinstance(entry, Mapping):
        return is_dataset(entry)
    # A record may have a `path` too, as in a corpus of code, but has other fields beside it.
    return (bool(entry) and entry.keys() <= _SOURCE_KEYS) or is_records(entry.get("path"))


def refuse_other_tables(value: Any, key: str) -> None:
    if _is_a(value, "datasets", "DatasetDict") or _is_a(value, "datasets", "IterableDatasetDict"):
        splits = ", ".join(repr(str(name)) for name in value)
        remedy = f"Choose one of its splits, which are {splits}, as in dataset['train']"
    elif _is_a(value, "datasets", "IterableDataset") or isinstance(value, Iterator):
        remedy = "A stream may have no end, so give a list of its records, such as list(dataset.take(10_000))"
    elif _is_a(value, "pandas", "DataFrame"):
        remedy = "Give datasets.Dataset.from_pandas(frame)"
    else:
        return
    raise InputError(
        f"{key} takes a file, a list of records or a Dataset; found {type(value).__name__}. {remedy}."
    )


class Records:
    """Until it is written, its `path` is one that only tells it from the others."""

    def __init__(self, rows: Any, key: str, name: str, number: int) -> None:
        self._rows, self._key, self._name = rows, key, name
        self.path = Path(f"/in-memory/{number}/{name}")
        self.digest = ""

    def write(self, folder: Path) -> None:
        """To NAME.DIGEST.ENDING, which only its owner can read. The program calls such a source NAME."""
        # A transform is applied as rows are read, so Arrow's table does not have its results.
        as_table = is_dataset(self._rows) and self._rows.format["type"] != "custom"
        descriptor, unfinished = tempfile.mkstemp(dir=folder)
        with open(descriptor, "w+b") as file:
            if as_table:
                _write_parquet(self._rows, file)
            else:
                _write_lines(self._rows, file, self._key)
            file.seek(0)
            hasher = hashlib.sha256()
            while block := file.read(1 << 20):
                hasher.update(block)
        self.digest = hasher.hexdigest()[:_DIGEST_LENGTH]
        self.path = folder / f"{self._name}.{self.digest}.{'parquet' if as_table else 'jsonl'}"
        os.replace(unfinished, self.path)


def _write_parquet(dataset: Any, file: IO[bytes]) -> None:
    """The rows and columns that indexing gives. The schema carries the names of a ClassLabel."""
    import pyarrow.parquet

    shown = dataset.format
    hides_columns = not shown["output_all_columns"] and shown["columns"] != dataset.column_names
    dataset = dataset.with_format("arrow")
    if hides_columns:
        dataset = dataset.select_columns(shown["columns"])
    with pyarrow.parquet.ParquetWriter(file, dataset.features.arrow_schema) as writer:
        for batch in dataset.iter(_BATCH_ROWS):
            writer.write_table(batch.combine_chunks())


def _write_lines(rows: Iterable[Any], file: IO[bytes], key: str) -> None:
    for number, row in enumerate(rows, 1):
        try:
            file.write(json.dumps(row, default=_as_json).encode() + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{key}: record {number} cannot be written as JSON: {error}.") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):  # such as a tokenizer's BatchEncoding
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(f"it holds a {type(value).__name__}. Remove that field, or make it text")
