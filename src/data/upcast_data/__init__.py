"""Upcast's text preparation: fetches files from the Hub and turns records into token stores.

The C++ program starts it (see __main__.py). It imports neither torch nor transformers, and each module
is imported only when a request needs it, because start-up time is most of the cost of a small data set.
"""

from __future__ import annotations

from typing import Any

Json = dict[str, Any]


class InputError(Exception):
    """Something the user gave is wrong. The message says what, where, and the remedy."""


class RecordError(Exception):
    """One record is wrong. Whoever knows its place turns this into an InputError."""


def place(file: str, position: int) -> str:
    """Names a record. A position is its line or, where lines say nothing, minus its number."""
    return f"{file}:{position}" if position > 0 else f"{file}, record {-position}"


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
