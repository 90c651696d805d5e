"""Divides plain text into records, as data.text_unit says."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TextIO

from . import InputError
from .text_files import blocks, line_blocks, lines, require_within_limit
from .wrapping import find_wrapping

_BLANK_LINES = re.compile(r"(^\s*\n|^\s+\Z)", re.MULTILINE)


def read_text(text: TextIO, name: str, unit: str) -> Iterator[tuple[int, str]]:
    """Each record with its first line."""
    if unit == "file":
        yield 1, _whole(text, name)
    elif unit == "paragraph":
        yield from _paragraphs(text, name)
    else:
        if unit == "auto":
            _refuse_wrapped(text, name)
        for number, line in enumerate(lines(text, name), 1):
            if line.strip():
                yield number, line.removesuffix("\n")


def _refuse_wrapped(text: TextIO, name: str) -> None:
    if wrapping := find_wrapping(lines(text, name)):
        raise InputError(
            f"{name}:{wrapping.line}: the text looks like prose wrapped at about {wrapping.width} columns. "
            "With a record to a line, the model would learn to stop in mid-sentence. Set data.text_unit to "
            "paragraph (blank lines divide the records), to file, or to line if each line is a record."
        )


def _whole(text: TextIO, name: str) -> str:
    pieces, size = [], 0
    for block in blocks(text, name):
        pieces.append(block)
        size += len(block)
        require_within_limit(size, "the file, which data.text_unit makes one record,", name, 1)
    return "".join(pieces).strip("\n")


def _paragraphs(text: TextIO, name: str) -> Iterator[tuple[int, str]]:
    pieces: list[str] = []
    line = first = 1
    size = 0
    for block in line_blocks(text, name):
        for piece in filter(None, _BLANK_LINES.split(block)):
            if not piece.isspace():
                first = first if pieces else line
                pieces.append(piece)
                size += len(piece)
                require_within_limit(size - piece.endswith("\n"), "the paragraph", name, first)
            elif pieces:
                yield first, "".join(pieces).removesuffix("\n")
                pieces, size = [], 0
            line += piece.count("\n")
    if pieces:
        yield first, "".join(pieces).removesuffix("\n")
