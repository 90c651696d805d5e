"""Upcast's text preparation: fetches files from the Hub and turns records into token stores.

The C++ program starts it (see __main__.py). Each module is imported only when a request needs it, and
transformers only for text, because start-up time is most of the cost of a small data set.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

Json = dict[str, Any]
Span = tuple[int, int]  # of characters

IGNORED = -100  # the label of a token that is not learned
SCORERS = ("reward", "classify")  # the objectives that train a score head


class InputError(Exception):
    """Something the user gave is wrong. The message says what, where, and the remedy."""


class RecordError(Exception):
    """One record is wrong. Whoever knows its place turns this into an InputError."""


def place(file: str, position: int) -> str:
    """Names a record. A position is its line or, where lines say nothing, minus its number."""
    return f"{file}:{position}" if position > 0 else f"{file}, record {-position}"


@contextmanager
def at_record(file: str, position: int) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(f"{place(file, position)}: {error}") from error


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


def printable(text: str) -> str:
    """On one line, with escapes for the characters that a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def brief(value: object) -> str:
    """A user's value for a message: short, with control characters escaped."""
    text = _BRIEF.repr(str(value) if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def to_ignore(name: str) -> str:
    """The last sentence of a refusal."""
    return f"To leave it out on purpose, add {brief(name)} to data.ignore."


def outside(spans: list[Span], length: int) -> list[Span]:
    """The characters below `length` that lie in none of `spans`."""
    gaps = []
    at = 0
    for start, end in [*sorted(spans), (length, length)]:
        if at < min(start, length):
            gaps.append((at, min(start, length)))
        at = max(at, end)
    return gaps
