"""Finds the characters that a tokenizer has no token for."""

from __future__ import annotations

import json
import unicodedata
from collections import Counter
from typing import TYPE_CHECKING

from . import InputError, to_ignore
from .encoding import Piece

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer

NAME = "unknown_characters"  # for data.ignore
_MOST_RECORDS = 0.1  # the share that may hold some
_MOST_TOKENS = 300  # to suggest


class UnknownCharacters:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        model = tokenizer.backend.model
        self._spelling = getattr(model, "unk_token", None) or tokenizer.specials.get("unk_token")
        self._id = tokenizer.backend.token_to_id(self._spelling) if self._spelling else None
        self._knows_only_words = type(model).__name__ in ("WordLevel", "WordPiece")
        self._tried: set[str] = set()
        self._dropped: set[str] = set()
        self._found: Counter[str] = Counter()

    def places(self, text: str, piece: Piece) -> list[int]:
        """The tokens that stand for something unknown, and not for the unknown token's own spelling."""
        ids, offsets = piece
        if self._id not in ids:
            return []
        unknown = (n for n, token in enumerate(ids) if token == self._id)
        return [n for n in unknown if text[slice(*offsets[n])].strip() != self._spelling]

    def count(self, own_text: str, unknown: set[str]) -> bool:
        """`unknown` is the text at those places. Whether any of the record's `own_text` is lost, there or
        because a tokenizer without an unknown token drops it."""
        characters = set(own_text)
        for character in characters - self._tried:
            self._tried.add(character)
            if (
                unicodedata.category(character)[0] in "LNPS"
                and not self._tokenizer.encode([character])[0].ids
            ):
                self._dropped.add(character)
        lost = characters & self._dropped
        if self._knows_only_words:
            lost |= (
                unknown & set(own_text.split())
                if len(unknown) > 100
                else {w for w in unknown if w and w in own_text}
            )
        else:
            lost |= {
                character for text in unknown for character in text if not character.isspace()
            } & characters
        self._found.update(sorted(lost))
        return bool(lost)

    def refuse_if_common(self, affected: int, records: int, first: str) -> None:
        if affected <= _MOST_RECORDS * records:
            return
        tokens = [token for token, _ in self._found.most_common()]
        listed = (
            "["
            + ", ".join(json.dumps(t, ensure_ascii=not t.isprintable()) for t in tokens[:_MOST_TOKENS])
            + "]"
        )
        cure = (
            f"Add them with this line:\n  model.new_tokens: {listed}\n"
            if len(tokens) <= _MOST_TOKENS
            else f"There are {len(tokens):,}, too many for model.new_tokens: choose a model for this text. "
        )
        raise InputError(
            f"{affected:,} of {records:,} records (first at {first}) hold characters that the tokenizer does "
            f"not know, past the limit of {_MOST_RECORDS:.0%}. The model could neither read nor write them. "
            f"{cure}{to_ignore(NAME)}"
        )
