"""Streams the rows of CSV and TSV files, finding the separator and the header by the columns' names."""

from __future__ import annotations

import csv
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from . import InputError, Json, brief
from .records import RecordParser, unknown_fields
from .text_files import lines

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 30


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    spaced: bool  # a space follows each separator


def read_table(
    text: TextIO, name: str, usual_separator: str, parser: RecordParser, notes: Counter[str]
) -> Iterator[tuple[int, Json]]:
    """Each row with its first line. An empty cell is a null."""
    csv.field_size_limit(sys.maxsize)
    top = list(islice(lines(text, name), _LINES_BEFORE_HEADER))
    if not "".join(top).strip():
        return
    header = _find_header(top, usual_separator, parser)
    if header is None:
        first = next(line for line in top if line.strip())
        names = max((_cells(first, separator) for separator in _SEPARATORS), key=len)
        raise InputError(f"{name}: found no header row. {unknown_fields(names, parser.columns)}")
    for cell in header.names:
        if cell and header.names.count(cell) > 1:
            raise InputError(f"{name}:{header.line}: the column '{cell}' appears twice in the header.")
    if titles := sum(bool(line.strip(_SEPARATORS + " \n")) for line in top[: header.line - 1]):
        notes["lines skipped above a header row"] += titles

    notes["tables with a space after each separator, which is skipped"] += header.spaced
    quoted = header.separator != "\t" or _is_quoted(text, name, header)
    for line, cells in _rows(text, name, header, quoted):
        if [cell.strip() for cell in cells] == header.names and len(cells) > 1:
            notes["repeated header rows skipped"] += 1
        else:
            yield (
                line,
                {column: cell or None for column, cell in zip(header.names, cells, strict=False) if column},
            )


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(top: list[str], usual: str, parser: RecordParser) -> _Header | None:
    for number, line in enumerate(top, 1):
        for separator in usual + _SEPARATORS:
            names = _cells(line, separator)
            # One known name under a row of the same width is more likely a cell that happens to say "text".
            above = (sum(map(bool, _cells(earlier, separator))) for earlier in top[: number - 1])
            if parser.recognised(names) > (1 if len(names) > 1 and len(names) in above else 0):
                return _Header(number, names, separator, spaced=separator != "\t" and f"{separator} " in line)
    return None


def _is_quoted(text: TextIO, name: str, header: _Header) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV; in many others a quote is just a character."""
    problems = []
    for quoted in (True, False):
        try:
            for _ in _rows(text, name, header, quoted):
                pass
            return quoted
        except InputError as error:
            problems.append(error)
    raise problems[0]


def _rows(text: TextIO, name: str, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    text.seek(0)
    reader = csv.reader(
        islice(lines(text, name), header.line, None),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    width = max(index + 1 for index, column in enumerate(header.names) if column)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) < width or any(cell.strip() for cell in cells[len(header.names) :]):
                    raise InputError(
                        f"{name}:{line}: the row {brief(cells)} has {len(cells)} cells and the header has "
                        f"{width}. A cell that holds {header.separator!r} or a line break "
                        "must be in double quotes."
                    )
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}:{line}: the row's quotes do not pair up ({error}). "
            "Inside a quoted cell, write a quote twice."
        ) from error
