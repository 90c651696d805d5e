"""Recognises what a raw record is, and checks it. A null field is an absent one."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from . import InputError, Json, RecordError, brief

IGNORED = -100


@dataclass
class Tokens:
    ids: list[int]
    labels: list[int] | None
    mask: list[int] | None  # 0 at padding


@dataclass
class Text:
    text: str


@dataclass
class Pair:
    prompt: str
    completion: str


@dataclass
class Chat:
    messages: list[Json]
    supervised: list[int]  # positions in `messages`
    variables: Json = field(default_factory=dict)  # for the template: tools and the like
    from_instruction: bool = False


Record = Tokens | Text | Pair | Chat

# A record is of the first kind whose leading field it has. Data sets often carry a spare rendering beside the
# real thing: `prompt` beside `messages`, `text` beside `instruction`.
_KINDS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("completion", "prompt"),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("text",),
)
_FIELDS = (
    *("text", "prompt", "completion", "messages", "tools", "system", "instruction", "input", "output"),
    *("history", "input_ids", "labels"),
)
_MESSAGE_FIELDS = ("role", "content")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
    "human": "user",
}


def unknown_fields(names: Iterable[str], columns: dict[str, str]) -> str:
    found = ", ".join(brief(name) for name in list(names)[:12]) or "none"
    if columns:
        return (
            f"data.columns names {', '.join(map(repr, columns.values()))}, and the fields found are {found}."
        )
    return (
        f"The fields found are {found}; expected text, prompt and completion, messages, conversations, "
        "instruction and output, or input_ids. Map other names with data.columns, such as "
        "{prompt: question, completion: answer}."
    )


class RecordParser:
    """`columns` maps our fields to the file's."""

    def __init__(self, columns: dict[str, str], notes: Counter[str]) -> None:
        self._notes = notes
        for ours in columns:
            if ours not in _FIELDS + _MESSAGE_FIELDS:
                raise InputError(
                    f"data.columns: '{ours}' is not a field of Upcast's. Write ours first and the "
                    "file's second, as in {prompt: question}. "
                    f"Ours are {', '.join(_FIELDS + _MESSAGE_FIELDS)}."
                )
        self.columns = {ours: theirs for ours, theirs in columns.items() if ours in _FIELDS}
        self._role_keys = [columns["role"]] if "role" in columns else ["role", "from"]
        self._content_keys = [columns["content"]] if "content" in columns else ["content", "value"]
        self._kinds = [kind for kind in _KINDS if self.columns.keys() & set(kind)] or list(_KINDS)

    def recognised(self, names: list[str]) -> int:
        """If a table with these columns holds records, how many of them that rests on; otherwise 0."""
        present = {name.lower() for name in names}
        complete = (
            k for k in self._kinds if all(self.columns.get(ours, ours).lower() in present for ours in k)
        )
        return max(map(len, complete), default=0)

    def parse(self, raw: Any) -> Record:
        if isinstance(raw, str):
            return Text(raw)
        if not isinstance(raw, dict):
            raise RecordError(f"a record must be an object with fields, not {brief(raw)}.")
        fields = _folded(raw)
        for ours, theirs in self.columns.items():
            fields[ours] = _look_up(raw, theirs)

        lead = next((kind[0] for kind in self._kinds if fields.get(kind[0]) is not None), None)
        lead = lead or next((kind[0] for kind in self._kinds if kind[0] in fields), None)
        if lead is None:
            raise RecordError(unknown_fields(raw, self.columns))
        if lead == "input_ids":
            return self._tokens(fields)
        if lead == "text":
            return Text(self._string(fields, "text"))
        if lead == "instruction":
            return self._alpaca(fields)
        if lead in ("messages", "conversations"):
            return self._chat(fields, [], self._messages(fields, lead))
        if isinstance(fields.get("prompt"), list) or isinstance(fields.get("completion"), list):
            return self._chat(
                fields, self._turns(fields, "prompt", "user"), self._turns(fields, "completion", "assistant")
            )
        if _is_given(fields.get("system")):
            self._notes[
                "'system' fields ignored beside a plain prompt (instruction and output would use them)"
            ] += 1
        return Pair(self._string(fields, "prompt"), self._string(fields, "completion"))

    def _name(self, ours: str) -> str:
        return f"the field '{self.columns.get(ours, ours)}'"

    def _required(self, fields: Json, ours: str) -> Any:
        if ours not in fields:
            raise RecordError(f"{self._name(ours)} is missing. {unknown_fields(fields, {})}")
        if fields[ours] is None:
            raise RecordError(f"{self._name(ours)} is null or empty. Fill it in, or remove the record.")
        return fields[ours]

    def _string(self, fields: Json, ours: str) -> str:
        return _as_string(self._required(fields, ours), self._name(ours))

    def _list(self, fields: Json, ours: str) -> list[Any]:
        value = _decoded(self._required(fields, ours))
        if not isinstance(value, list):
            raise RecordError(f"{self._name(ours)} must be a list, or JSON text of one, not {brief(value)}.")
        return value

    def _integers(self, fields: Json, ours: str) -> list[int]:
        values = self._list(fields, ours)
        for value in values:
            if type(value) is not int or not (0 <= value < 2**31 or (value == IGNORED and ours == "labels")):
                allowed = "token ids or -100" if ours == "labels" else "token ids"
                raise RecordError(f"{self._name(ours)} must hold {allowed}, and holds {brief(value)}.")
        return values

    def _tokens(self, fields: Json) -> Tokens:
        ids = self._integers(fields, "input_ids")
        labels = self._integers(fields, "labels") if fields.get("labels") is not None else None
        if fields.get("attention_mask") is None:
            return Tokens(ids, labels, None)
        mask = self._list(fields, "attention_mask")
        if len(mask) != len(ids) or any(value not in (0, 1) for value in mask):
            raise RecordError(f"the field 'attention_mask' must hold a 0 or a 1 for each of {len(ids)} ids.")
        return Tokens(ids, labels, mask)

    def _alpaca(self, fields: Json) -> Chat:
        messages = []
        for pair in self._list(fields, "history") if fields.get("history") else []:
            if not isinstance(pair, list) or len(pair) != 2:
                raise RecordError(
                    f"{self._name('history')} must hold [question, answer] pairs, not {brief(pair)}."
                )
            for role, content in zip(("user", "assistant"), pair, strict=True):
                messages.append({"role": role, "content": _as_string(content, self._name("history"))})
        question = self._string(fields, "instruction")
        if _is_given(fields.get("input")):
            question += "\n\n" + self._string(fields, "input")
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": self._string(fields, "output")})
        chat = self._chat(fields, [], messages)
        chat.from_instruction = True
        return chat

    def _chat(self, fields: Json, context: list[Json], answer: list[Json]) -> Chat:
        if _is_given(fields.get("system")):
            system = {"role": "system", "content": self._string(fields, "system")}
            if (context + answer)[:1] != [system]:
                context = [system, *context]
        messages = context + answer
        supervised = [
            index
            for index, message in enumerate(messages)
            if index >= len(context) and message["role"] == "assistant" and message.get("weight") != 0
        ]
        variables = _decoded(fields.get("chat_template_kwargs") or {})
        if not isinstance(variables, dict):
            raise RecordError(f"the field 'chat_template_kwargs' must be an object, not {brief(variables)}.")
        if fields.get("tools") and (tools := self._list(fields, "tools")):
            variables = {**variables, "tools": tools}
        return Chat(messages, supervised, variables)

    def _turns(self, fields: Json, ours: str, role: str) -> list[Json]:
        if isinstance(fields.get(ours), list):
            return self._messages(fields, ours)
        return [{"role": role, "content": self._string(fields, ours)}]

    def _messages(self, fields: Json, ours: str) -> list[Json]:
        return [
            self._message(raw, f"message {number} of {self._name(ours)}")
            for number, raw in enumerate(self._list(fields, ours), 1)
        ]

    def _message(self, raw: Any, name: str) -> Json:
        if not isinstance(raw, dict):
            raise RecordError(f"{name} must be an object with a role and content, not {brief(raw)}.")
        message = {key: value for key, value in _folded(raw).items() if value is not None}
        role = next((message.pop(key.lower()) for key in self._role_keys if key.lower() in message), None)
        content = next(
            (message.pop(key.lower()) for key in self._content_keys if key.lower() in message), None
        )
        if role is None:
            raise RecordError(
                f"{name} has no '{self._role_keys[0]}'. data.columns can name its role and content."
            )
        spelling = str(role).strip().lower()
        if spelling not in _ROLES:
            raise RecordError(
                f"{name} has the unknown role {brief(role)}. Use system, user, assistant or tool."
            )

        if spelling == "function_call":
            calls, content = _decoded(content), None
            message["tool_calls"] = calls if isinstance(calls, list) else [calls]
        elif "function_call" in message:
            message["tool_calls"] = [message.pop("function_call")]
        if calls := _decoded(message.pop("tool_calls", None)):
            message["tool_calls"] = _tool_calls(calls, name)
        elif content is None:
            raise RecordError(
                f"{name} has null or no '{self._content_keys[0]}'. Fill it in, or remove the record."
            )
        return {"role": _ROLES[spelling], "content": _content(content, name), **message}


def _folded(raw: Json) -> Json:
    """The fields by lower-case name. One that is spelt so already wins."""
    fields: Json = {}
    for key, value in raw.items():
        name = key.strip().lower()
        if name == key or name not in fields:
            fields[name] = value
    return fields


def _look_up(raw: Json, name: str) -> Any:
    """The field `name`, in any letter case; dots reach into objects."""
    if name in raw:
        return raw[name]
    fields = _folded(raw)
    if name.lower() in fields:
        return fields[name.lower()]
    outer, _, inner = name.partition(".")
    if inner and isinstance(nested := fields.get(outer.lower()), dict):
        return _look_up(nested, inner)
    raise RecordError(f"the field '{name}' is missing. {unknown_fields(raw, {name: name})}")


def _is_given(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value not in (None, "") and not (isinstance(value, float) and math.isnan(value))


def _decoded(value: Any) -> Any:
    """Tables, and OpenAI's format, hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError:
            return value
    return value


def _as_string(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise RecordError(f"{name} must be text, not {brief(value)}.")


def _content(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return "" if content is None else _as_string(content, f"the content of {name}")
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise RecordError(
                f"{name} has a part that is not text: {brief(part)}. Upcast trains on text alone."
            )
    return "".join(part["text"] for part in content)


def _tool_calls(calls: Any, name: str) -> list[Json]:
    """In the form that chat templates expect, with the arguments as an object."""
    result = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RecordError(f"{name} has a tool call without a function's name: {brief(call)}.")
        envelope = call if "function" in call else {"type": "function"}
        result.append(
            {**envelope, "function": {**function, "arguments": _decoded(function.get("arguments", {}))}}
        )
    return result
