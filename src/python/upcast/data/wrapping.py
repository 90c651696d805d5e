"""Tells hard-wrapped prose from text with a record on each line.

Wrapping breaks a sentence where its next word would not have fitted, so the broken lines end near one width.
Records that merely lack a full stop end anywhere.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

_SAMPLE_LINES = 3000
_SAMPLE_CHARACTERS = 1 << 22
_NARROWEST, _WIDEST = 56, 140  # columns
_SENTENCE_END = re.compile(r"""(?:[.!?…؟।]["'”’»)\]]*(?= |$)|[。！？][」』”）]*)""")  # noqa: RUF001
_ENDS_SENTENCE = re.compile(_SENTENCE_END.pattern + "$")


class Wrapping(NamedTuple):
    line: int  # the first that it breaks
    width: int


class _Break(NamedTuple):
    line: int
    width: int
    with_next_word: int


def find_wrapping(lines: Iterable[str]) -> Wrapping | None:
    """Judges by the start of the text."""
    sample = list(islice(_filled(lines), _SAMPLE_LINES))
    texts = [text for _, text in sample]
    breaks = [
        _Break(number, _columns(text), _columns(f"{text} {_first_word(following)}"))
        for (number, text), (next_number, following) in pairwise(sample)
        if next_number == number + 1 and _runs_on(text, following)
    ]
    if not breaks:
        return None
    if 10 * sum(bool(_SENTENCE_END.search(text)) for text in texts) >= len(texts):
        # This text marks its sentences, so the breaks are real. People wrap less evenly than programs.
        width = _percentile([each.width for each in breaks], 90)
        slack, fewest = width // 8, 0.6 * len(breaks)
    elif _are_alike(len(text.split()) for text in texts) or _are_alike(map(len, texts)):
        return None  # made to a pattern
    else:
        # Only the widths speak here, so they must be exactly those of a wrapping.
        width = _percentile(list(map(_columns, texts)), 99)
        slack, fewest = 0, 0.6 * len(breaks) + 0.75  # a few lines may agree by chance
    margin = max(width - slack, _NARROWEST)
    full = [each for each in breaks if each.width <= width + slack and each.with_next_word > margin]
    if width > _WIDEST or len(full) < max(fewest, 0.1 * len(texts)):
        return None
    return Wrapping(full[0].line, max(each.width for each in full))


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    size = 0
    for number, line in enumerate(lines, 1):
        if text := line[: 2 * _WIDEST].rstrip():
            yield number, text.expandtabs()
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            return


def _runs_on(text: str, following: str) -> bool:
    """A capital, a number, a bullet or the same opening as the line before is how a new record starts."""
    word = _first_word(following)
    return (
        not _ENDS_SENTENCE.search(text)
        and word[0].isalpha()
        and (not word[0].isupper() or following.isupper())
        and word != _first_word(text)
    )


def _first_word(text: str) -> str:
    word = text.split(maxsplit=1)[0]
    return word[0] if _columns(word[0]) == 2 else word  # Chinese and Japanese break anywhere


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return len(text) + sum(unicodedata.east_asian_width(character) in ("W", "F") for character in text)


def _percentile(values: list[int], percent: int) -> int:
    return sorted(values)[len(values) * percent // 100]


def _are_alike(values: Iterable[int]) -> bool:
    counts = Counter(values)
    return max(counts.values()) > 0.9 * counts.total()
