"""Finds the prompt in a record of any objective, and the answer that it expects, if it has one."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from . import Json, RecordError
from .judged_records import Judged, JudgedParser, all_of, with_last_answer
from .records import DIALOGUES, QUESTIONS, Chat, Pair, Record, Segments, Text, Tokens, has, unknown_fields
from .values import Notes, as_flag, decoded, folded

_SPEAKER = "\n\nAssistant:"  # Anthropic's HH data
_ANSWERS = (
    *("answer", "completion", "output", "reasoning", "label", "labels", "margin"),
    *("chosen", "rejected", "chosen_ids", "rejected_ids", "completion_ids"),
)


class PromptParser(JudgedParser):
    """A record of ids with labels is its own prompt, since only its example says where that ends."""

    def __init__(self, columns: dict[str, str], ignore: Collection[str], notes: Notes) -> None:
        super().__init__("generate", columns, ignore, notes)
        # The columns are named for training. A prompt may lack their answers, or have none of those names.
        self._named = list(columns.values())
        self._usual = PromptParser({}, ignore, notes) if columns else None

    def recognised(self, names: list[str]) -> int:
        alone = [(name,) for name in (*QUESTIONS, "prompt_ids", "sentence")]
        usual = self._usual.recognised(names) if self._usual else 0
        return max(super().recognised(names), self._most_of(alone, names), usual)

    def unknown(self, names: Iterable[str]) -> str:
        return unknown_fields(names, self.columns)

    def parse_prompt(self, raw: Any) -> tuple[Record, Record | None]:
        """The prompt, and the whole record if that has an answer."""
        if isinstance(raw, str):
            return Text(raw), None
        if self._usual and isinstance(raw, dict):
            found = _field_names(raw)
            if not any(_is_among(name, found) for name in self._named):
                return self._usual.parse_prompt(raw)
        fields = self._opened(raw)
        labels = [fields.pop(name) for name in ("label", "kto_tag") if name in fields]
        if not isinstance(decoded(fields.get("labels")), list):  # a class, and not the labels of tokens
            fields.pop("labels", None)
        names = self._pair_names(fields)
        if names and fields[names[0]] is not None:
            is_implicit = self._question_name(fields) is None
            judged = self._pair(fields, names)
            if is_implicit and isinstance(judged.sides[0], Pair):
                judged = with_last_answer(_at_a_word(judged.sides[0]))
            elif judged.prompt is None and isinstance(judged.sides[0], Chat):
                judged = self._divided(judged.sides[0])
        elif fields.get("prompt_ids") is not None:
            judged = self._with_ids(fields, ["completion_ids"] if has(fields, "completion_ids") else [])
        elif labels and self._turns.holds_turns(decoded(fields.get("completion"))):
            judged = self._unpaired(fields, raw)
        else:
            judged = self._divided(self._any_record(fields, raw))
        if judged.prompt is None:
            raise RecordError("it has no prompt before its answer.")
        self._account_for(fields, all_of(judged) if judged.sides else judged.prompt)
        is_undesirable = any(as_flag(label) is False for label in labels)
        return judged.prompt, judged.sides[0] if judged.sides and not is_undesirable else None

    def _columns_for(self, fields: Json) -> dict[str, str]:
        return {
            ours: theirs
            for ours, theirs in self.columns.items()
            if ours not in _ANSWERS or _is_among(theirs, fields)
        }

    def _any_record(self, fields: Json, raw: Json) -> Record:
        kind = self._kind(fields)
        if kind and all(fields.get(name) is not None for name in kind):
            return self._tokens(fields) if kind == ("input_ids",) else self._with_text(fields, kind)
        for name in QUESTIONS:
            self._decode_turns(fields, name)
        question = self._question_name(fields)
        if question == "prompt" and not isinstance(fields[question], list):
            return Text(self._joined_prompt(fields))
        if question:
            return self._opening(fields, question)
        if has(fields, "sentence"):
            return Text(self._string(fields, "sentence"))
        if any(name in fields for name in (*DIALOGUES, "text", "input_ids", "prompt_ids")):
            raise RecordError("its prompt is null or empty.")
        raise RecordError(self.unknown(raw))

    def _divided(self, record: Record) -> Judged:
        if isinstance(record, Chat):
            # Marks choose what is learned, and every record has a prompt all the same.
            record = replace(record, turns=[replace(turn, learn=None, skipped=[]) for turn in record.turns])
            if record.turns and record.turns[-1].role == "assistant":
                is_all_prompt = record.context == len(record.turns)
                return with_last_answer(replace(record, context=0) if is_all_prompt else record)
        if isinstance(record, Pair):
            return with_last_answer(record)
        if isinstance(record, Segments) and record.learned:
            start, end = record.learned[-1]
            for earlier in reversed(record.learned[:-1]):
                start = earlier[0] if earlier[1] == start else start
            if start:
                return Judged(Segments(record.text[:start], []), [Segments(record.text, [(start, end)])])
        return Judged(record, [record] if isinstance(record, Tokens) else [])


def _field_names(raw: Json) -> set[str]:
    """The record's own, and those of its messages."""
    lists = [value for value in map(decoded, raw.values()) if isinstance(value, list)]
    messages = [item for items in lists for item in items if isinstance(item, dict)]
    return {name for fields in (raw, *messages) for name in folded(fields)}


def _is_among(column: str, names: Collection[str]) -> bool:
    return column.lower() in names or column.lower().partition(".")[0] in names


def _at_a_word(pair: Pair) -> Pair:
    """What two texts share may run on into their answers, and end within a word."""
    whole, shared = pair.prompt + pair.completion, len(pair.prompt)
    if (speaker := whole.rfind(_SPEAKER, 0, shared)) >= 0:
        cut = speaker + len(_SPEAKER)
    else:
        cut = next(
            (n for n in range(shared, 0, -1) if not (whole[n - 1] + whole[n : n + 1]).isalnum()), shared
        )
        cut = len(whole[:cut].rstrip(" ")) or cut
    return Pair(whole[:cut], whole[cut:])
