"""Checks that the words of a dialogue are in the text that its template made."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

_WORD = re.compile(r"\w+|[^\w\s\"'\\]")
_ESCAPE = re.compile(
    r"\\{1,2}u(d[89ab][0-9a-f]{2})\\{1,2}u(d[c-f][0-9a-f]{2})|\\{1,2}u([0-9a-f]{4})|\\{1,2}[nrtbf]"
)


class Passage(NamedTuple):
    text: str
    name: str  # for a message
    ignorable_as: str | None = None  # its name in data.ignore


def first_lost(passages: list[Passage], elsewhere: list[Passage], text: str) -> tuple[Passage, str] | None:
    """A passage, and a word of it that `text` lacks. Templates keep the order of `passages`, as a rule."""
    at = 0
    for passage in passages:
        words = passage.text.strip()
        if (at := text.find(words, at)) < 0:
            break
        at += len(words)
    if at >= 0 and all(passage.text.strip() in text for passage in elsewhere):
        return None

    # The template may move a passage, trim it, or escape it as JSON. Each word must then be there as often as
    # it was said.
    text = _plain(text)
    whole_words = Counter(found[0] for found in _WORD.finditer(text))
    within_words: dict[str, int] = {}
    said: Counter[str] = Counter()
    for passage in elsewhere + passages:
        for found in _WORD.finditer(_plain(passage.text)):
            word = found[0]
            said[word] += 1
            if said[word] <= whole_words[word]:
                continue
            if word not in within_words:  # the template may have set it against a word of its own
                within_words[word] = text.count(word)
            if said[word] > within_words[word]:
                return passage, word
    return None


def _plain(text: str) -> str:
    return _ESCAPE.sub(_unescaped, text.lower()).lower()


def _unescaped(escape: re.Match[str]) -> str:
    if escape[3]:
        return chr(int(escape[3], 16))
    return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be") if escape[1] else " "
