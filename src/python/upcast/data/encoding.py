"""Tokenises a long text piece by piece. In one call, a tokenizer takes about 400 bytes for each character."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import Span

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer

LONG = 1 << 16  # characters
_OVERLAP = 1 << 11

Piece = tuple[list[int], list[Span]]  # ids, and the characters of each


def encode_in_pieces(tokenizer: TextTokenizer, text: str) -> Iterator[Piece]:
    """Together, the ids of the whole text. Each piece is tokenised with a margin on both sides, and two are
    joined only where they agree on every token in the middle of their overlap."""

    def encode(start: int, end: int) -> Piece:
        (encoding,) = tokenizer.encode([text[start:end]])
        return encoding.ids, [(first + start, last + start) for first, last in encoding.offsets]

    def between(piece: Piece, start: int, end: int) -> Piece:
        first, last = (bisect_left(piece[1], (at, 0)) for at in (start, end))
        return piece[0][first:last], piece[1][first:last]

    start, end, done = 0, LONG, 0
    piece = encode(start, end)
    while end < len(text):
        # Starting at a token keeps the two in step within a run of one character, or of digits.
        starts = between(piece, end - _OVERLAP, end - _OVERLAP * 3 // 4)[1]
        restart = starts[0][0] if starts else end - _OVERLAP
        following = encode(restart, end + LONG)
        seam = (end - _OVERLAP // 2, end - _OVERLAP // 4)
        if between(piece, *seam)[0] and between(piece, *seam) == between(following, *seam):
            yield between(piece, done, seam[0])
            start, end, done, piece = restart, end + LONG, seam[0], following
        else:
            end += end - start
            piece = encode(start, end)
    yield between(piece, done, len(text) + 1)
