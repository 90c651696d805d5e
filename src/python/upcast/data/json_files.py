"""Streams the records of JSON Lines, of a JSON array, or of indented objects one after another."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, TextIO

from . import InputError, Json, RecordError, brief
from .text_files import MAX_CHARACTERS, blocks, require_within_limit
from .values import TOO_DEEP, Written

_SPACE = re.compile("[ \t\n\r\ufeff]*")


def repeated_name(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _object(pairs: list[tuple[str, Any]]) -> Json:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise RecordError(f"the field {brief(repeated_name(name for name, _ in pairs))} appears twice")
    return fields


# A Written is many times the size of its text, so equal ones are shared.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=lru_cache(1 << 16)(Written))


class _Scanner:
    """A window on the text that holds at least the value being read."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._blocks = blocks(text, name)
        self._name = name
        self._window = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                # A literal or an escape that the window cuts fails a few characters before its edge.
                cut_short = error.pos + 16 > len(self._window) or error.msg.startswith("Unterminated")
                if cut_short:
                    self._require_within_limit(len(self._window))
                    if self._extend():
                        continue
                raise self._syntax_error(error) from error
            except RecordError as error:
                raise self.error(str(error)) from error
            except RecursionError as error:
                raise self.error(TOO_DEEP) from error
            except ValueError as error:  # Python's own limit
                raise self.error("a whole number has thousands of digits. Put it in quotes") from error
            self._require_within_limit(end)
            self._advance(end)
            return value

    def error(self, problem: str) -> InputError:
        return InputError(f"{self._name}:{self.line}: {problem}.")

    def _require_within_limit(self, end: int) -> None:
        require_within_limit(end - self._at, "the record", self._name, self.line)

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        near = self._window[max(self._at, error.pos - 20) : error.pos + 20]
        later = self._window.count("\n", self._at, error.pos)
        where = f" on line {self.line + later}" if later else ""
        return self.error(
            f"the record is not valid JSON: {error.msg.removesuffix(' at')}{where}, near {brief(near)}"
        )

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """Each try decodes the value from its start, so the window grows by a factor."""
        size = len(self._window) - self._at
        wanted = min(4 * size, MAX_CHARACTERS)
        more = []
        for block in self._blocks:
            more.append(block)
            size += len(block)
            if size > wanted:
                break
        if more:
            self._window = "".join([self._window[self._at :], *more])
            self._at = 0
        return bool(more)


def read_json(text: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """Each record with its position."""
    scanner = _Scanner(text, name)
    count = 0
    while scanner.peek():
        if not scanner.take("["):
            count += 1
            yield scanner.line, scanner.value()
            continue
        previous_line = scanner.line
        while not scanner.take("]"):
            if not scanner.peek():
                raise scanner.error("the file ends before the array's closing ']'")
            count += 1
            line = scanner.line
            yield (line if line > previous_line else -count), scanner.value()
            previous_line = line
            if not scanner.take(",") and scanner.peek() not in ("]", ""):
                raise scanner.error("the array is not valid JSON: expected ',' or ']' after a record")
