"""Streams the raw records of a data file of any format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import PurePath
from typing import Any, BinaryIO

from . import InputError, Json
from .json_files import read_json
from .records import RecordParser
from .tables import read_table
from .text_files import COMPRESSED_SUFFIXES, lines, open_bytes, open_text, peek, require_unicode


def read_records(
    raw: BinaryIO, name: str, settings: Json, parser: RecordParser, notes: Counter[str]
) -> Generator[tuple[int, Any], None, None]:
    """Each record with its position. The format follows from the name's ending, or else from the contents."""
    path = PurePath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix
    with open_bytes(raw, name) as stream:
        if suffix == ".parquet" or (peek(stream).startswith(b"PAR1") and suffix != ".txt"):
            yield from _read_parquet(stream, name)
            return
        with open_text(stream, name) as text:
            opening = text.read(4096).lstrip()
            text.seek(0)
            if suffix in (".csv", ".tsv"):
                yield from read_table(text, name, "," if suffix == ".csv" else "\t", parser, notes)
            elif suffix == ".md":
                document = text.read()
                require_unicode(document, name, 1)
                yield 1, document.strip("\n")
            elif suffix in (".txt", ".text"):
                for number, line in enumerate(lines(text, name), 1):
                    if line.strip():
                        yield number, line.removesuffix("\n")
            elif suffix in (".json", ".jsonl", ".ndjson") or opening.startswith(("{", "[")):
                yield from read_json(text, name)
            else:
                raise InputError(
                    f"{name}: cannot tell the file's format. Its name should end in .jsonl, .json, .csv, "
                    ".tsv, .parquet, .txt or .md, before any .gz."
                )


def _read_parquet(stream: BinaryIO, name: str) -> Iterator[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    count = 0
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            for row in batch.to_pylist():
                count += 1
                yield -count, {column: _without_nulls(value) for column, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the same fields, with nulls for those that it did not have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(item) for item in value]
    return value
