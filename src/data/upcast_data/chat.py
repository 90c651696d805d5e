"""Renders a dialogue with a chat template, as transformers does, and finds the assistant's turns in the text.

Turns are found by position, from further renderings, and never by searching for their words, which a user's
turn may quote.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from . import InputError, Json, RecordError
from .records import Chat

Span = tuple[int, int]

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _CLOSE, _ANCHOR = "\ufdd0", "\ufdd1", "\ufdd2"
_ADD_MARKERS = "Give data.chat_template a copy with {% generation %} and {% endgeneration %} around them."


class _Generation(Extension):
    """{% generation %} ... {% endgeneration %}: a template's own statement of what the assistant says."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)
    used = False
    marking = False

    def parse(self, parser: Parser) -> nodes.Node:
        self.used = True
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_emit"), [], [], body, lineno=line)

    def _emit(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE if self.marking else caller()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """`variables` are the special tokens and data.template_kwargs. `markup` is the tokenizer's added tokens,
    one of which normally ends a turn."""

    def __init__(self, source: str, variables: Json, markup: Iterable[str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=datetime.now().strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error}"
            ) from error
        self._generation = next(e for e in environment.extensions.values() if isinstance(e, _Generation))
        self._variables = {"tools": None, "documents": None, **variables}
        self._markup = tuple(sorted((token for token in markup if token.strip()), key=len, reverse=True))

    def render(self, chat: Chat, notes: Counter[str], find_turns: bool = True) -> tuple[str, list[Span]]:
        """The text, and the characters of each supervised turn with its end token."""
        text = self._render(chat, chat.messages)
        spans = []
        if find_turns:
            spans = (
                self._marked_spans(chat, text) if self._generation.used else self._inferred_spans(chat, text)
            )
        _check_nothing_is_lost(chat, text, spans, notes)
        if spans and not self._final_token(text[: spans[-1][1]]):
            notes["dialogues without an end token, from which the model cannot learn to stop"] += 1
        return text, spans

    def end_token(self) -> str | None:
        """The token that ends an ordinary answer."""
        chat = Chat([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}], [1])
        try:
            text, spans = self.render(chat, Counter())
        except RecordError:  # it wants more than this dialogue has; real records will tell
            return None
        return self._final_token(text[: spans[-1][1]]) if spans else None

    def _render(self, chat: Chat, messages: list[Json], prompt: bool = False) -> str:
        variables = {
            **self._variables,
            **chat.variables,
            "messages": messages,
            "add_generation_prompt": prompt,
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RecordError(f"the chat template refuses this dialogue: {error}") from error

    def _final_token(self, text: str) -> str | None:
        text = text.rstrip()
        return next(filter(text.endswith, self._markup), None)

    def _past_next_token(self, text: str, at: int) -> int:
        """The end of the token that follows `at`, white space aside; `at` itself if words follow."""
        token = next(filter(text[at:].lstrip().startswith, self._markup), None)
        return text.index(token, at) + len(token) if token else at

    def _marked_spans(self, chat: Chat, text: str) -> list[Span]:
        self._generation.marking = True
        try:
            first, *pieces = self._render(chat, chat.messages).split(_OPEN)
        finally:
            self._generation.marking = False
        if (first + "".join(pieces)).replace(_CLOSE, "") != text or any(
            _CLOSE not in piece for piece in pieces
        ):
            raise RecordError("the chat template nests or filters its {% generation %} blocks; it must not.")

        spans = []
        start = len(first)
        for piece in pieces:
            inside, _, after = piece.partition(_CLOSE)
            end = start + len(inside)
            # Some templates close the block just before the end token.
            spans.append((start, end if self._final_token(inside) else self._past_next_token(text, end)))
            start += len(inside) + len(after)

        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if turns == chat.supervised:
            return spans
        if len(turns) != len(spans):  # the blocks cannot be told apart by turn
            return self._inferred_spans(chat, text)
        return [span for turn, span in zip(turns, spans, strict=True) if turn in chat.supervised]

    def _inferred_spans(self, chat: Chat, text: str) -> list[Span]:
        spans: list[Span] = []
        for turn in chat.supervised:
            start = self._turn_start(chat, turn, text)
            end = self._turn_end(chat, turn, text, start) if start is not None else None
            if start is None or end is None or (spans and start < spans[-1][1]):
                raise RecordError(
                    f"cannot tell where the chat template puts the assistant's turns. {_ADD_MARKERS}"
                )
            spans.append((start, end))
        return spans

    def _turn_start(self, chat: Chat, turn: int, text: str) -> int | None:
        """Where generation would begin: after the prompt that the earlier turns make."""
        messages = chat.messages
        if turn == 0:
            return self._anchor(chat, 0, 0, text)
        prompt = self._render(chat, messages[:turn], prompt=True)
        if text.startswith(prompt):
            return len(prompt)

        # The template rewrites turns once later ones follow. What it puts between the previous turn's words
        # and the answer stays much the same.
        offset = len(messages[turn - 1]["content"].rstrip())
        anchor = self._anchor(chat, turn - 1, offset, text)
        marked = self._render(chat, _with_anchor(messages, turn - 1, offset)[:turn], prompt=True)
        if anchor is None or _ANCHOR not in marked:
            return None
        bridge = marked.partition(_ANCHOR)[2]
        # Token by token: the prompt's "<think>" must not claim the start of an answer's "<table>".
        for piece in re.findall("|".join([*map(re.escape, self._markup), "(?s:.)"]), bridge):
            if not text.startswith(piece, anchor):
                break
            anchor += len(piece)
        return anchor

    def _anchor(self, chat: Chat, turn: int, offset: int, text: str) -> int | None:
        """Where character `offset` of a turn's content lands in `text`."""
        marked = self._render(chat, _with_anchor(chat.messages, turn, offset))
        before, found, after = marked.partition(_ANCHOR)
        return len(before) if found and before + after == text else None

    def _turn_end(self, chat: Chat, turn: int, text: str, start: int) -> int | None:
        """After the end token: as far as the text of the dialogue cut after this turn goes."""
        is_last = turn + 1 == len(chat.messages)
        cut = text if is_last else self._render(chat, chat.messages[: turn + 1])
        token = self._final_token(cut)
        if token is None:
            return len(cut) if text.startswith(cut) else None
        cut = cut.rstrip()
        if text.startswith(cut):
            return len(cut)
        # Some templates end a whole dialogue with one more token, or with another.
        shorter = cut.removesuffix(token)
        if text.startswith(shorter):
            return (
                len(shorter.rstrip())
                if self._final_token(shorter)
                else self._past_next_token(text, len(shorter))
            )

        # A rewritten turn has lost its opening (Qwen3 drops earlier reasoning), and keeps its ending. The
        # answer itself may spell the end token.
        ends = []
        at = text.find(token, start)
        while at >= 0:
            ends.append(at + len(token))
            at = text.find(token, ends[-1])
        return max((end for end in ends if cut.endswith(text[start:end])), default=ends[0] if ends else None)


def _with_anchor(messages: list[Json], turn: int, offset: int) -> list[Json]:
    content = messages[turn]["content"]
    marked = {**messages[turn], "content": content[:offset] + _ANCHOR + content[offset:]}
    return [*messages[:turn], marked, *messages[turn + 1 :]]


def _check_nothing_is_lost(chat: Chat, text: str, spans: list[Span], notes: Counter[str]) -> None:
    """A template passes over whatever it was not written for."""
    answers = "".join(text[start:end] for start, end in spans)
    for turn, message in enumerate(chat.messages):
        for call in message.get("tool_calls", []):
            if call["function"]["name"] not in (answers if spans and turn in chat.supervised else text):
                raise RecordError(
                    f"the chat template leaves out the call to '{call['function']['name']}'. "
                    "Set data.chat_template to one that knows tools."
                )
        if message["role"] in ("system", "developer", "user") and message["content"].strip() not in text:
            notes[f"{message['role']} turns that the chat template leaves out or alters"] += 1
    for tool in chat.variables.get("tools") or []:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and str(function.get("name", "")) not in text:
            notes["tool descriptions that the chat template leaves out"] += 1
