"""Opens a data file as text, whatever its compression, Unicode encoding and line ends."""

from __future__ import annotations

import codecs
import importlib
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, TextIO

from . import InputError, place

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
MAX_CHARACTERS = 64 << 20  # of one record

_BLOCK = 1 << 16
_DECOMPRESSORS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY": "bz2", rb"\xfd7zXZ": "lzma"}
_REFUSED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"PAR1\x15": "a Parquet file. End its name in .parquet",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_LINE = re.compile(".*\n|.+")


@contextmanager
def open_bytes(raw: BinaryIO, name: str) -> Iterator[BinaryIO]:
    """The contents of `raw` from its start, unpacked. Leaves `raw` open."""
    head = peek(raw)
    module = next((module for magic, module in _DECOMPRESSORS.items() if re.match(magic, head)), None)
    if module is None:
        yield raw
        return
    library = importlib.import_module(module)
    try:
        with library.open(raw) as stream:
            yield stream
    except (EOFError, OSError, zlib.error, getattr(library, "LZMAError", EOFError)) as error:
        raise InputError(f"{name}: the compressed data is damaged or cut short ({error}).") from error


@contextmanager
def open_text(stream: BinaryIO, name: str) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as surrogates, so that `blocks` can name their line."""
    head = peek(stream)
    for magic, what in _REFUSED.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {what}.")
    encoding = next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
    with ExitStack() as stack:
        text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")
        stack.callback(text.detach)
        try:
            yield text
        except UnicodeError as error:
            raise InputError(f"{name} starts as {encoding} but does not go on so: {error}.") from error


def peek(stream: BinaryIO) -> bytes:
    stream.seek(0)
    head = stream.read(4096)
    stream.seek(0)
    return head


def require_within_limit(size: int, what: str, name: str, position: int) -> None:
    if size > MAX_CHARACTERS:
        raise InputError(
            f"{place(name, position)}: {what} is longer than the limit of {MAX_CHARACTERS:,} characters. "
            "Split it, or remove it."
        )


def blocks(text: TextIO, name: str) -> Iterator[str]:
    """The text from its start, in short pieces."""
    text.seek(0)
    line = space_line = 1
    # White space is held back until it ends, so that too much is refused before it is read line by line.
    space: list[str] = []
    while block := text.read(_BLOCK):
        _require_text(block, name, line)
        line += block.count("\n")
        if block.isspace():
            require_within_limit(len(space) * _BLOCK + len(block), "the white space here", name, space_line)
            space.append(block)
        else:
            yield from space
            yield block
            space, space_line = [], line
    yield from space


def line_blocks(text: TextIO, name: str) -> Iterator[str]:
    """The text from its start, in pieces that hold whole lines."""
    line, size = 1, 0
    begun: list[str] = []
    for block in blocks(text, name):
        require_within_limit(size + len(block.partition("\n")[0]), "the line", name, line)
        ended, newline, rest = block.rpartition("\n")
        if newline:
            yield _without_marks("".join([*begun, ended, newline]))
            line, size, begun = line + block.count("\n"), 0, []
        begun.append(rest)
        size += len(rest)
    yield _without_marks("".join(begun))


def lines(text: TextIO, name: str) -> Iterator[str]:
    """Each with its line break."""
    for block in line_blocks(text, name):
        yield from _LINE.findall(block)


def _without_marks(whole_lines: str) -> str:
    """Files joined with cat keep their byte-order marks."""
    return whole_lines.removeprefix("\ufeff").replace("\n\ufeff", "\n")


def _require_text(block: str, name: str, first_line: int) -> None:
    if (at := block.find("\0")) >= 0:
        problem = (
            "the text holds a NUL byte, so the file is UTF-16 or UTF-32 without a byte-order mark, or is not "
            "text. Save it as UTF-8 (iconv -f UTF-16LE -t UTF-8)"
        )
    elif not block.isascii() and (found := _UNDECODED.search(block)):
        at = found.start()
        problem = (
            f"the byte 0x{ord(found[0]) - 0xDC00:02X} is not UTF-8, so the file has another encoding, such "
            "as Windows-1252. Save it as UTF-8 (iconv -f WINDOWS-1252 -t UTF-8)"
        )
    else:
        return
    line = first_line + block.count("\n", 0, at)
    raise InputError(f"{name}:{line}: {problem}.")
