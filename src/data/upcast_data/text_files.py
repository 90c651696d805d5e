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

from . import InputError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")

_DECOMPRESSORS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY": "bz2", rb"\xfd7zXZ": "lzma"}
_REFUSED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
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
    """Bytes that are not UTF-8 come through as surrogates, so that require_unicode can name their line."""
    head = peek(stream)
    for magic, what in _REFUSED.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {what}.")
    encoding = _encoding(head)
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


def require_unicode(text: str, name: str, first_line: int) -> None:
    if text.isascii() or not (found := _UNDECODED.search(text)):
        return
    line = first_line + text.count("\n", 0, found.start())
    raise InputError(
        f"{name}:{line}: the byte 0x{ord(found[0]) - 0xDC00:02X} is not UTF-8, so the file has another "
        "encoding, such as Windows-1252. Save it as UTF-8 (iconv -f WINDOWS-1252 -t UTF-8)."
    )


def lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(text, 1):
        require_unicode(line, name, number)
        # Files joined with cat keep their marks.
        yield line.removeprefix("\ufeff")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero halves of its ASCII characters.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) * 16 > len(head):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
