"""Turns records into labelled token sequences that fit the length limits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING

from . import Json, RecordError
from .records import IGNORED, Chat, Pair, Record, Text, Tokens

if TYPE_CHECKING:
    from tokenizers import Encoding

    from .chat import ChatTemplate, Span
    from .tokenizer import TextTokenizer


@dataclass
class Example:
    """In transformers' convention. For an encoder-decoder, `labels` is the target."""

    ids: list[int]
    labels: list[int]


@dataclass
class Draft:
    """A record, ready for the tokenizer."""

    record: Record
    texts: list[str]
    spans: list[Span]  # the supervised characters of texts[0]
    framed: bool = True  # it gets the tokenizer's start and end tokens; a chat template writes its own


class ExampleMaker:
    """Works in two halves, draft() and finish(), so that the tokenizer can take many texts at once."""

    def __init__(self, settings: Json, load_tokenizer: Callable[[], TextTokenizer | None]) -> None:
        self._settings = settings
        self._load_tokenizer = load_tokenizer
        self._encoder_decoder: bool = settings["encoder_decoder"]
        self._templates: dict[str, ChatTemplate] = {}
        self.counts: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        tokenizer = self._load_tokenizer()
        if tokenizer is None:
            raise RecordError(
                "this record needs a tokenizer, and the model's folder has none. "
                "Set model.tokenizer, or give records of input_ids."
            )
        return tokenizer

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """What surrounds a text: the tokenizer's own additions, and always an end token."""
        before, after = self.tokenizer.frame()
        end = self.tokenizer.special_id("eos_token")
        return before, after or ([] if end is None else [end])

    def draft(self, record: Record) -> Draft:
        if isinstance(record, Tokens):
            return Draft(record, [], [])
        has_template = bool(self.tokenizer.templates)
        if isinstance(record, Chat) and (self._encoder_decoder or not has_template):
            record = self._as_pair(record)
        if isinstance(record, Chat):
            draft = self._draft_chat(record)
        elif isinstance(record, Pair):
            self.notes["empty answers"] += not record.completion.strip()
            text = record.prompt + record.completion
            texts = [record.prompt, record.completion] if self._encoder_decoder else [text]
            draft = Draft(record, texts, [(len(record.prompt), len(text))])
        elif self._encoder_decoder:
            raise RecordError(
                "an encoder-decoder trains on a source and a target, and this record is plain text. "
                "Give prompt and completion, or name them in data.columns."
            )
        else:
            draft = Draft(record, [record.text], [(0, len(record.text))])
        for text in draft.texts:
            _require_whole_characters(text)
        return draft

    def encode(self, drafts: list[Draft]) -> Iterator[list[Encoding]]:
        """Each draft's encodings."""
        texts = [text for draft in drafts for text in draft.texts]
        encodings = iter(self.tokenizer.encode(texts) if texts else [])
        return ([next(encodings) for _ in draft.texts] for draft in drafts)

    def finish(self, draft: Draft, encodings: list[Encoding]) -> list[Example]:
        """None if the record is dropped, and several if it is a long text."""
        record = draft.record
        if isinstance(record, Tokens):
            example = self._given(record)
        elif self._encoder_decoder:
            source, target = (self._framed(Example(e.ids, e.ids)).ids for e in encodings)
            example = Example(source, target)
        else:
            example = Example(encodings[0].ids, _labels(encodings[0], draft.spans))
            if isinstance(record, Text) and not record.text.strip():
                return self._drop("empty")
            if draft.framed:
                example = self._framed(example)
            if self._settings["train_on"] == "all" or isinstance(record, Text):
                example.labels = example.ids
        if not example.ids or not example.labels:
            return self._drop("empty")
        if not isinstance(record, Tokens) and not self.supervised(example):
            return self._drop("unsupervised")
        fitted = self._fit(example, record)
        if fitted and not self.supervised(fitted[0]):
            self.counts["kept_unsupervised"] += 1
        return fitted

    def limit_in_words(self) -> str:
        settings = self._settings
        if settings["length_is_the_models"]:
            return f"the model's {settings['max_length']} positions"
        words = f"data.max_length {settings['max_length']}"
        if self._encoder_decoder:
            words += f" or data.max_target_length {settings['max_target_length']}"
        return words

    def supervised(self, example: Example) -> int:
        labels = example.labels if self._encoder_decoder else example.labels[1:]
        return len(labels) - labels.count(IGNORED)

    def _drop(self, reason: str) -> list[Example]:
        self.counts[f"dropped_{reason}"] += 1
        return []

    def _given(self, record: Tokens) -> Example:
        labels = record.ids if record.labels is None else record.labels
        if not self._encoder_decoder and len(labels) != len(record.ids):
            raise RecordError(
                f"the field 'labels' has {len(labels)} entries and 'input_ids' has {len(record.ids)}. "
                "They must be equally long, and unshifted."
            )
        if record.mask is None:
            return Example(record.ids, labels)
        ids = list(compress(record.ids, record.mask))
        return Example(ids, labels if self._encoder_decoder else list(compress(labels, record.mask)))

    def _framed(self, example: Example) -> Example:
        """A text that spells its own start or end token does not get a second."""
        before, after = self._frame
        self.notes["examples without an end token, as the tokenizer has no eos_token"] += not after
        if example.ids[: len(before)] == before:
            before = []
        if after and example.ids[-len(after) :] == after and example.labels[-1] != IGNORED:
            after = []
        return Example(before + example.ids + after, [IGNORED] * len(before) + example.labels + after)

    def _fit(self, example: Example, record: Record) -> list[Example]:
        limit: int = self._settings["max_length"]
        label_limit: int = self._settings["max_target_length"] if self._encoder_decoder else limit
        if len(example.ids) <= limit and len(example.labels) <= label_limit:
            return [example]
        if self._settings["overlong"] == "drop":
            return self._drop("overlong")
        if self._settings["overlong"] == "error":
            size = f"{len(example.ids)} tokens"
            if self._encoder_decoder:
                size += f" of source and {len(example.labels)} of target"
            raise RecordError(
                f"the example has {size}, beyond {self.limit_in_words()}. "
                "Raise the limit, or set data.overlong to truncate or drop."
            )

        if isinstance(record, Text):
            self.counts["split"] += 1
            return self._windows(example.ids, limit)
        # As in transformers, a cut source or target keeps its end token.
        end = self._frame[1] if self._encoder_decoder and not isinstance(record, Tokens) else []
        cut = Example(_cut(example.ids, limit, end), _cut(example.labels, label_limit, end))
        if not self.supervised(cut):
            return self._drop("answer_cut")
        self.counts["truncated"] += 1
        return [cut]

    def _windows(self, ids: list[int], limit: int) -> list[Example]:
        """Every token is predicted once. A window opens with the start token if the tokenizer has one, and
        otherwise with the last token of the window before, because nothing predicts a first token."""
        before = self._frame[0][:1]
        windows = (
            (before or [ids[start - 1]]) + ids[start : start + limit - 1]
            for start in range(1, len(ids), max(limit - 1, 1))
        )
        return [Example(window, window) for window in windows]

    def _draft_chat(self, chat: Chat) -> Draft:
        if not chat.messages:
            raise RecordError("the dialogue has no messages.")
        templates = self.tokenizer.templates
        name = "tool_use" if "tools" in chat.variables and "tool_use" in templates else "default"
        if name not in templates:
            raise RecordError(
                f"the tokenizer has the chat templates {sorted(templates)}; set data.chat_template."
            )
        if name not in self._templates:
            variables = self._settings["template_kwargs"]
            if "date" in self._settings:  # the day that the run started, so that its tokens never change
                variables = {"strftime_now": date.fromisoformat(self._settings["date"]).strftime, **variables}
            self._templates[name] = self.tokenizer.chat_template(name, variables)
        for turn in chat.supervised:
            message = chat.messages[turn]
            self.notes["empty answers"] += not message["content"].strip() and "tool_calls" not in message
        text, spans = self._templates[name].render(chat, self.notes, self._settings["train_on"] != "all")
        return Draft(chat, [text], spans, framed=False)

    def _as_pair(self, chat: Chat) -> Pair:
        """For models that have no notion of turns."""
        roles = [message["role"] for message in chat.messages]
        *context, answer = [message["content"] for message in chat.messages] or [""]
        if roles in (["user", "assistant"], ["system", "user", "assistant"]):
            if self._encoder_decoder:
                return Pair("\n\n".join(context), answer)
            if chat.from_instruction:
                self.notes["records given the '### Instruction:' layout, for want of a chat template"] += 1
                return Pair(
                    "\n\n".join([*context[:-1], f"### Instruction:\n{context[-1]}", "### Response:\n"]),
                    answer,
                )
        if self._encoder_decoder:
            raise RecordError(f"an encoder-decoder takes one question and one answer, not the turns {roles}.")
        raise RecordError(
            "this record is a dialogue, and the tokenizer has no chat template. Set data.chat_template."
        )


def _labels(encoding: Encoding, spans: list[Span]) -> list[int]:
    """A token counts if any of its characters does, so one that spans prompt and answer is supervised."""
    labels = []
    remaining = iter(spans)
    first, last = next(remaining, (0, 0))
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        while start >= last and (span := next(remaining, None)):
            first, last = span
        labels.append(token if start < last and max(end, start + 1) > first and first < last else IGNORED)
    return labels


def _cut(values: list[int], limit: int, end: list[int]) -> list[int]:
    return values if len(values) <= limit else (values[: max(limit - len(end), 0)] + end)[:limit]


def _require_whole_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            f"the text holds half of a surrogate pair, {text[error.start]!a}. Remove it."
        ) from error
