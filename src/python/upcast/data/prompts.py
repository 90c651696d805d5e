"""Serves src/data/prompts.cpp: turns prompts and chats into ids, and answers into text."""

from __future__ import annotations

import json
import signal
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import IGNORED, InputError, Json, RecordError, at_record, place
from .examples import ExampleMaker
from .lengths import Example, Lengths
from .messages import Turn
from .prompt_records import PromptParser
from .readers import read_files
from .records import Chat, Pair, Record, Text, Tokens, texts_of
from .sides import common_length
from .tokenizer import load_shared
from .values import Notes

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer


def serve_prompts(request: Json) -> Any:
    prompter = _prompter(json.dumps([request["tokenizer"], request["settings"], request["rows"]]))
    if request["task"] == "read_prompts":
        return prompter.read(
            request["key"], request["files"], request["reading"], request.get("entry"), request["most"]
        )
    if request["task"] == "takes_dialogues":
        return prompter.takes_dialogues
    if request["task"] == "encode_chat":
        return prompter.encode_chat([(role, bytes(content)) for role, content in request["messages"]])
    if request["task"] == "decode":
        return list(map(prompter.decode, request["answers"]))
    return None


@lru_cache(1)
def _prompter(opening: str) -> Prompter:
    # A launcher or a terminal signals this process too, and a run that is stopping may still have answers to
    # decode. It ends with its parent all the same.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    source, settings, rows = json.loads(opening)
    return Prompter(source and load_shared(source), settings, rows)


class Prompter:
    """`rows` is the size of the model's vocabulary."""

    def __init__(self, tokenizer: TextTokenizer | None, settings: Json, rows: int) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._rows = rows
        self._encoder_decoder: bool = settings["encoder_decoder"]
        self._maker = ExampleMaker({**settings, "objective": "generate"}, lambda: tokenizer, Notes())
        self.takes_dialogues = bool(tokenizer and tokenizer.templates and not self._encoder_decoder)

    def read(
        self, key: str, files: list[str], settings: Json, entry: str | None, most: int | None
    ) -> list[Json]:
        """`settings` are the source's. With its store's `entry`, only the records that it holds out."""
        with closing(self._prompts(files, settings, entry)) as found:
            prompts = list(islice(found, most))
        if not prompts:
            raise InputError(
                f"{key}: there are no records in {files[0]}{' and the others' * (len(files) > 1)}."
            )
        return prompts

    def encode_chat(self, messages: list[tuple[str, bytes]]) -> list[int]:
        try:
            turns = [Turn(role, content.decode()) for role, content in messages]
            if self.takes_dialogues:
                return self._ids(Chat(turns))
            opening = [turn for turn in turns[:-1] if turn.role == "system"]
            return self._ids(Text("\n\n".join(turn.content or "" for turn in opening + turns[-1:])))
        except UnicodeError as error:
            raise InputError("The message is not UTF-8. Set the terminal to UTF-8.") from error
        except RecordError as error:
            raise InputError(f"Cannot answer: {error}") from error

    def decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            raise InputError("Text needs a tokenizer, and the model's folder has none. Set model.tokenizer.")
        return str(self._tokenizer.auto.decode(ids, skip_special_tokens=True))

    def _prompts(self, files: list[str], settings: Json, entry: str | None) -> Generator[Json, None, None]:
        held_out = None
        if entry:
            from .split import read_held_out

            held_out = read_held_out(Path(entry))
        parser = PromptParser(settings["columns"], settings["ignore"], Notes())
        with closing(read_files(files, settings, parser)) as records:
            for index, position, fields in records:
                if held_out is None or (index, position) in held_out:
                    with at_record(files[index], position):
                        prompt = self._prompt(*parser.parse_prompt(fields))
                    yield {**prompt, "origin": place(files[index], position)}

    def _prompt(self, prompt: Record, whole: Record | None) -> Json:
        if isinstance(prompt, Tokens):
            ids, expected_ids = self._given(prompt, whole)
            self._check(ids)
            text = self._tokenizer and self._tokenizer.auto.decode(ids)
        else:
            ids = self._ids(prompt)
            expected_ids = self._expected_ids(ids, whole) if whole else []
            text = _readable(prompt)
        expected = _plain_answer(whole)
        if expected is None and expected_ids and self._tokenizer:
            expected = self.decode(expected_ids)
        return {"ids": ids, "text": text, "expected_ids": expected_ids, "expected": expected}

    def _given(self, prompt: Tokens, whole: Record | None) -> tuple[list[int], list[int]]:
        if whole is not prompt:
            answer = whole.ids[len(prompt.ids) :] if isinstance(whole, Tokens) else []
            return self._example(prompt).ids.tolist(), answer
        example = self._example(prompt)
        ids, labels = example.ids.tolist(), example.labels.tolist()
        if self._encoder_decoder:
            return ids, [label for label in labels if label != IGNORED] if prompt.labels else []
        start = end = _supervised_end(labels)
        while start and labels[start - 1] != IGNORED:
            start -= 1
        return (ids[:start], labels[start:end]) if start else (ids, [])

    def _ids(self, prompt: Record) -> list[int]:
        if not any(map(str.strip, texts_of(prompt))):
            raise RecordError("the prompt is empty.")
        if isinstance(prompt, Chat):
            prompt = replace(prompt, context=len(prompt.turns))
        (draft,) = self._maker.draft_sides(prompt, [])
        example = self._maker.finish_prompt(draft, next(self._maker.encode([draft])))
        self._check(example.ids.tolist(), example.is_partial)
        return example.ids.tolist()

    def _expected_ids(self, prompt: list[int], whole: Record) -> list[int]:
        example = self._example(whole)
        if self._encoder_decoder:
            return example.labels.tolist()
        return example.ids[
            common_length(prompt, example.ids) : _supervised_end(example.labels.tolist())
        ].tolist()

    def _example(self, record: Record) -> Example:
        draft = self._maker.draft(record)
        return self._maker.finish(draft, next(self._maker.encode([draft])))[0]

    def _check(self, ids: list[int], is_partial: bool = False) -> None:
        lengths = Lengths(self._settings)
        if not ids:
            raise RecordError("the prompt is empty.")
        if len(ids) > lengths.limit():
            raise RecordError(
                f"the prompt has {'at least ' * is_partial}{len(ids):,} tokens, beyond {lengths.in_words()}. "
                "Shorten it."
            )
        if max(ids) >= self._rows:
            raise RecordError(
                f"the prompt holds the token id {max(ids)}, and the vocabulary has {self._rows} tokens. "
                "Tokenize with this model's tokenizer."
            )


def _supervised_end(labels: list[int]) -> int:
    return next((n for n in range(len(labels), 0, -1) if labels[n - 1] != IGNORED), 0)


def _readable(prompt: Record) -> str:
    if not isinstance(prompt, Chat) or [turn.role for turn in prompt.turns] == ["user"]:
        return "".join(texts_of(prompt))
    lines = []
    for turn in prompt.turns:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.calls]
        lines.append(f"{turn.role}: {' '.join(filter(None, [turn.content, *calls]))}")
    return "\n\n".join(lines)


def _plain_answer(whole: Record | None) -> str | None:
    """As the record spells it, unless it has parts that only its template can put in order."""
    if isinstance(whole, Pair):
        return whole.completion
    answer = whole.turns[whole.context :] if isinstance(whole, Chat) else []
    return answer[0].content if len(answer) == 1 and not (answer[0].calls or answer[0].reasoning) else None
