"""Streams the raw records of a data file of any format."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from pathlib import PurePath
from typing import Any, BinaryIO

from . import InputError, Json
from .csv_files import read_csv
from .json_files import read_json
from .records import RecordParser
from .text_files import COMPRESSED_SUFFIXES, open_bytes, open_text, peek
from .text_units import read_text
from .values import Notes

_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".md": "md",
}
_TEXT_SUFFIXES = (".txt", ".text")  # people save anything under these, so data.format overrules them
_OPENINGS = {b"PAR1": "parquet", b"{": "json", b"[": "json"}  # for a name without an ending


def read_records(
    raw: BinaryIO, name: str, settings: Json, parser: RecordParser, notes: Notes
) -> Generator[tuple[int, Any], None, None]:
    """Each record with its position."""
    with open_bytes(raw, name) as stream:
        kind = _format(stream, name, settings["format"])
        if kind == "parquet":
            from .parquet_files import read_parquet

            label = parser.columns.get("label", "label")
            yield from read_parquet(stream, name, label if settings["objective"] == "classify" else None)
            return
        with open_text(stream, name) as text:
            if kind in ("json", "jsonl"):
                yield from read_json(text, name)
            elif kind in ("csv", "tsv"):
                yield from read_csv(text, name, "," if kind == "csv" else "\t", parser, notes)
            elif kind is None:
                raise InputError(
                    f"{name}: cannot tell the file's format from its name. Set data.format to jsonl, json, "
                    "csv, tsv, parquet, text or md."
                )
            else:
                unit = settings["text_unit"]
                yield from read_text(text, name, "file" if (kind, unit) == ("md", "auto") else unit)


def read_files(
    files: list[str], settings: Json, parser: RecordParser
) -> Generator[tuple[int, int, Any], None, None]:
    """A source's records up to its limit, each after its file's index and its position."""
    left = settings["most_records"] or math.inf
    for index, name in enumerate(files):
        with open(name, "rb") as raw, closing(read_records(raw, name, settings, parser, Notes())) as records:
            for position, fields in records:
                yield index, position, fields
                left -= 1
                if not left:
                    return


def _format(stream: BinaryIO, name: str, chosen: str) -> str | None:
    path = PurePath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    if chosen != "auto":
        return chosen
    if suffix:
        return "text" if suffix in _TEXT_SUFFIXES else None
    return next((kind for opening, kind in _OPENINGS.items() if peek(stream).startswith(opening)), None)
