"""Reads the turns of a dialogue, in the spellings of OpenAI, Anthropic, ShareGPT and the common trainers."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import Json, RecordError, Span, brief, outside, to_ignore
from .marks import refuse_judgements, refuse_media, take_mark
from .tools import usual_calls
from .values import Notes, as_flag, as_list, as_text, decoded, folded, is_given

REASONING_NAMES = (
    *("reasoning_content", "thinking", "reasoning", "thought", "thoughts", "think", "reasoning_text"),
    *(
        "thinking_content",
        "reasoning_trace",
        "analysis",
        "rationale",
        "cot",
        "complex_cot",
        "chain_of_thought",
    ),
)
TEXT_BESIDE_CALLS = "text_beside_calls"  # a name for data.ignore

_CALL_ROLES = ("function_call", "tool_call", "tool_calls", "tool_use")
_RESULT_ROLES = ("function_call_output", "function_response", "tool_response", "tool_result", "observation")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("function", "ipython", *_RESULT_ROLES), "tool"),
    "human": "user",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "refusal")
_TEXT_KEYS = ("text", "value", "content", "refusal")
# LLaMA-Factory lets a turn of calls open with its reasoning, and wrap each call.
_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_WRAPPED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


@dataclass
class Turn:
    role: str
    content: str | None  # None only beside calls
    reasoning: str = ""
    reasoning_name: str = ""  # the field that held it
    calls: list[Json] = field(default_factory=list)
    extra: Json = field(default_factory=dict)  # for the template, if it reads them
    learn: bool | None = None  # None: as its role says
    skipped: list[Span] = field(default_factory=list)  # of the content of a turn that is learned
    continues: bool = False  # its calls belong to the assistant's turn before it

    def add_reasoning(self, text: str, name: str) -> None:
        if text.strip() and text.strip() != self.reasoning.strip():
            self.reasoning = f"{self.reasoning}\n\n{text}" if self.reasoning else text
            self.reasoning_name = self.reasoning_name or name


class TurnReader:
    """`columns` may rename role and content. `ignored` holds the names of fields, roles and kinds of part."""

    def __init__(self, columns: dict[str, str], ignored: Collection[str], notes: Notes) -> None:
        self._role_keys = [columns["role"].lower()] if "role" in columns else ["role", "from"]
        self._content_keys = [columns["content"].lower()] if "content" in columns else ["content", "value"]
        self._ignored = ignored
        self._notes = notes

    def holds_turns(self, value: Any) -> bool:
        return (
            isinstance(value, list)
            and bool(value)
            and all(isinstance(item, dict) and folded(item).keys() & self._role_keys for item in value)
        )

    def read(self, value: Any, name: str) -> list[Turn]:
        turns: list[Turn] = []
        for number, raw in enumerate(as_list(value, name), 1):
            for turn in self._turns(decoded(raw), f"message {number} of {name}"):
                if turn.role in self._ignored or (turn.continues and not turn.calls and not turn.reasoning):
                    continue
                last = turns[-1] if turns and turns[-1].role == "assistant" else None
                if (
                    last
                    and turn.role == "assistant"
                    and (turn.continues or (last.content is None and not last.calls))
                ):
                    _join(last, turn, f"message {number} of {name}")
                else:
                    turns.append(turn)
        for turn in turns:
            if turn.calls and TEXT_BESIDE_CALLS in self._ignored:
                turn.content, turn.skipped = None, []
            if turn.content is None and not turn.calls:
                turn.content = ""
        return turns

    def _turns(self, raw: Any, name: str) -> Iterator[Turn]:
        if not isinstance(raw, dict):
            raise RecordError(f"{name} must be an object with a role and content, not {brief(raw)}.")
        message = {key: value for key, value in folded(raw, self._ignored).items() if value is not None}
        role = _pop_first(message, self._role_keys)
        kind = str(message.get("type", "")).lower()
        if role is None and kind in (*_CALL_ROLES, *_RESULT_ROLES, "reasoning"):  # OpenAI's Responses
            turn = Turn("assistant", None, continues=kind in _CALL_ROLES)
            yield from self._read_parts(turn, [message], name)
            if kind not in _RESULT_ROLES:
                turn.content = None
                yield turn
        elif role is None and message.keys() >= {"human", "assistant"}:  # ms-swift's pairs
            yield from self._turns(
                {self._role_keys[0]: "user", self._content_keys[0]: message.pop("human")}, name
            )
            answer = {self._role_keys[0]: "assistant", self._content_keys[0]: message.pop("assistant")}
            yield from self._turns({**message, **answer}, name)
        elif role is None:
            raise RecordError(
                f"{name} has no {brief(self._role_keys[0])}. data.columns can name its role and content."
            )
        elif (spelling := str(role).strip().lower()) in _ROLES:
            yield from self._read_message(spelling, message, name)
        else:
            raise RecordError(
                f"{name} has the unknown role {brief(role)}. Use system, user, assistant or tool."
            )

    def _read_message(self, spelling: str, message: Json, name: str) -> Iterator[Turn]:
        turn = Turn(_ROLES[spelling], None, continues=spelling in _CALL_ROLES)
        content = _pop_first(message, self._content_keys)
        refuse_media(message, name)
        _label_as_mark(message)
        refuse_judgements(message, name)
        if turn.role != "assistant" and as_flag(message.get("weight")):
            del message["weight"]  # OpenAI's weight chooses among the assistant's turns alone
        detail = _pop_first(message, ["train_detail", "training_detail"])
        turn.learn = take_mark(message, name)
        for key in REASONING_NAMES:
            if turn.role == "assistant" and is_given(message.get(key)):
                turn.add_reasoning(self._plain_text(message.pop(key), f"the field '{key}' of {name}"), key)
        for key in ("tool_calls", "function_call"):
            if is_given(calls := decoded(message.pop(key, None))):
                turn.calls += usual_calls(calls, name)
        if not content and message.keys() & {"refusal", "parts"}:
            content = _pop_first(message, ["refusal", "parts"])
        if turn.role == "assistant" and (details := message.pop("reasoning_details", None)):  # OpenRouter's
            texts = (
                part.get("text") or part.get("summary")
                for part in as_list(details, name)
                if isinstance(part, dict)
            )
            turn.add_reasoning("".join(text for text in texts if isinstance(text, str)), "reasoning_details")
        if turn.role == "assistant" and message.get("channel") == "analysis" and not turn.calls:  # Harmony's
            if "reasoning" not in self._ignored:
                turn.add_reasoning(self._plain_text(content, f"the content of {name}"), "reasoning")
            yield turn
            return

        results: list[Turn] = []
        if turn.continues and content is not None:
            self._read_call_text(turn, content, name)
        elif turn.role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
            turn.content = json.dumps(content, ensure_ascii=False)
        elif isinstance(content, dict | list):
            results = list(self._read_parts(turn, content if isinstance(content, list) else [content], name))
        elif content is not None:
            turn.content = as_text(content, f"the content of {name}")
        elif not turn.calls and "tool_calls" not in self._ignored:
            raise RecordError(
                f"{name} has null or no {brief(self._content_keys[0])}. Fill it in, or remove the record."
            )
        if is_given(detail) and not (turn.role == "assistant" and turn.learn is False):
            turn.learn, turn.skipped = True, _skipped_ranges(detail, len(turn.content or ""), name)
        if turn.calls and turn.role != "assistant":
            raise RecordError(f"{name} has tool calls, and is not the assistant's.")
        turn.extra = message
        yield from results
        if turn.content or turn.calls or not results:
            yield turn

    def _read_call_text(self, turn: Turn, content: Any, name: str) -> None:
        if isinstance(content, str) and (thinking := _THINKING.match(content)):
            if "reasoning" not in self._ignored:
                turn.add_reasoning(thinking[1].strip("\n"), "reasoning")
            content = content[thinking.end() :]
        if "tool_calls" in self._ignored:
            return
        at = 0
        while isinstance(content, str) and (wrapped := _WRAPPED_CALL.match(content, at)):
            turn.calls += usual_calls(wrapped[1], name)
            at = wrapped.end()
        if not at or at < len(content):
            turn.calls += usual_calls(content[at:] if at else content, name)

    def _read_parts(self, turn: Turn, parts: list[Any], name: str) -> Iterator[Turn]:
        """Fills in `turn`, and yields the tools' results among the parts as turns of their own."""
        texts: list[tuple[str, bool | None]] = []
        for raw in parts:
            given = raw if isinstance(raw, dict) else {"text": as_text(raw, f"a part of {name}")}
            part = {key: value for key, value in folded(given, self._ignored).items() if value is not None}
            kind = str(part.pop("type", "text")).lower()
            if given.get("thought") is True:  # Gemini's
                kind = "thought"
                part.pop(kind, None)
            if kind in self._ignored or (kind in _CALL_ROLES and "tool_calls" in self._ignored):
                continue
            _label_as_mark(part)
            mark = take_mark(part, f"a part of {name}")
            if kind in _CALL_ROLES:
                inner = _pop_first(part, ["value", kind])
                turn.calls += usual_calls(part if inner is None else inner, name)
                part = {}
            elif kind in _RESULT_ROLES:
                result = _pop_first(part, ["content", "output", "value"])
                is_data = isinstance(result, dict | list) and not _are_parts(result)
                text = (
                    json.dumps(result, ensure_ascii=False)
                    if is_data
                    else self._plain_text("" if result is None else result, name)
                )
                call = _pop_first(part, ["tool_use_id", "call_id", "tool_call_id"])
                yield Turn("tool", text, extra={} if call is None else {"tool_call_id": call})
            elif kind in REASONING_NAMES:
                text = _pop_first(part, [kind, *_TEXT_KEYS, "summary"]) or ""
                turn.add_reasoning(self._plain_text(text, f"the reasoning of {name}"), kind)
            elif kind in _TEXT_PARTS and part.keys() & _TEXT_KEYS:
                texts.append((as_text(_pop_first(part, _TEXT_KEYS), f"a part of {name}"), mark))
                mark = None
                refuse_media(part, f"a part of {name}")
            else:
                raise RecordError(
                    f"{name} has a part that is not text: {brief(raw)}. Upcast trains on text alone. "
                    f"{to_ignore(kind) if kind != 'text' else ''}".rstrip()
                )
            if mark is False and turn.role == "assistant":
                raise RecordError(
                    f"{name} marks a part of the kind {brief(kind)}. Only text or a turn can be."
                )
            for key in part:
                if is_given(part[key]):
                    self._notes.unused("parts", key)
        turn.content = "".join(text for text, _ in texts) if texts or not turn.calls else None
        _apply_part_marks(turn, texts)

    def _plain_text(self, value: Any, name: str) -> str:
        if not isinstance(value, list):
            return as_text(value, name)
        holder = Turn("user", None)
        results = list(self._read_parts(holder, value, name))
        if results or holder.calls:
            raise RecordError(f"{name} must be text, not {brief(value)}.")
        return holder.reasoning + (holder.content or "")


def _pop_first(fields: Json, keys: Collection[str]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _are_parts(content: Any) -> bool:
    """A tool's result may be any JSON."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    keys = {key for key, value in item.items() if is_given(value)} - {"type", "cache_control", "annotations"}
    is_text = item.get("type") in _TEXT_PARTS and keys.issubset(_TEXT_KEYS)
    return is_text or item.get("type") in ("image", "image_url", "input_image")


def _label_as_mark(fields: Json) -> None:
    if as_flag(fields.get("label")) is not None:
        fields["supervised"] = fields.pop("label")


def _join(first: Turn, second: Turn, name: str) -> None:
    """Some formats give reasoning, text and each call a message, where templates expect one for all."""
    differ = (first.learn is False) != (second.learn is False)
    if differ and (first.content or first.calls or first.learn is False):
        raise RecordError(f"{name} continues a turn that is marked otherwise. Mark them alike.")
    first.learn = first.learn if second.learn is None else second.learn
    first.add_reasoning(second.reasoning, second.reasoning_name)
    first.calls += second.calls
    first.extra.update(second.extra)
    if second.content is not None:
        first.content, first.skipped = second.content, second.skipped


def _apply_part_marks(turn: Turn, texts: list[tuple[str, bool | None]]) -> None:
    if all(mark is None for _, mark in texts) or (turn.role == "assistant" and turn.learn is False):
        return
    usually = turn.role == "assistant" if turn.learn is None else turn.learn
    at = 0
    for text, mark in texts:
        if not (usually if mark is None else mark):
            turn.skipped.append((at, at + len(text)))
        at += len(text)
    turn.learn = len(turn.skipped) < len(texts) or (usually and bool(turn.calls or turn.reasoning))


def _skipped_ranges(detail: Any, length: int, name: str) -> list[Span]:
    """Axolotl's train_detail lists ranges of characters, with both ends included. The rest is not learned."""
    learned = []
    for entry in as_list(detail, f"the train_detail of {name}"):
        first, last, flag = (
            entry.get(key) if isinstance(entry, dict) else None
            for key in ("begin_offset", "end_offset", "train")
        )
        if type(first) is not int or type(last) is not int or not 0 <= first <= last or as_flag(flag) is None:
            raise RecordError(
                f"the train_detail of {name} needs begin_offset, end_offset and train, not {brief(entry)}."
            )
        if as_flag(flag):
            learned.append((first, last + 1))
    return outside(learned, length)
