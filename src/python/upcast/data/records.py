"""Recognises what a raw record is, and accounts for each of its fields. A null field is an absent one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from . import IGNORED, InputError, Json, RecordError, Span, brief, to_ignore
from .marks import refuse_inline_image, refuse_judgements, refuse_media, take_mark
from .messages import REASONING_NAMES, Turn, TurnReader
from .tools import drop_padding, usual_tools
from .values import (
    Cell,
    Notes,
    as_flag,
    as_list,
    as_text,
    decoded,
    folded,
    is_given,
    require_shallow,
    strings_in,
    texts_in,
)


@dataclass
class Tokens:
    ids: list[int]
    labels: list[int] | None
    mask: list[int] | None  # 0 at padding
    learned: list[list[int]]  # each is 0 where a label does not count


@dataclass
class Text:
    text: str


@dataclass
class Pair:
    prompt: str
    completion: str


@dataclass
class Segments:
    """Text that is used as it is written, of which some is learned."""

    text: str
    learned: list[Span]


@dataclass
class Chat:
    turns: list[Turn]
    context: int = 0  # so many turns are the prompt
    tools: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)  # for the template
    from_instruction: bool = False


Record = Tokens | Text | Pair | Segments | Chat

DIALOGUES = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "query", "problem", "prompt", "input")
_ANSWERS = ("output", "response", "solution", "answer", "completion")
_SYSTEMS = ("system", "system_prompt", "system_message", "instructions")
_PASSAGES = ("context", "contexts", "passage", "passages")
_CHOICES = ("choices", "options")
_TOOLS = ("tools", "functions")
_TOKEN_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
# An answer rests on these, or is made of them, so none may be passed over.
_MEANINGFUL = (
    *(*_SYSTEMS, *_PASSAGES, *_CHOICES, *_TOOLS, *REASONING_NAMES),
    *("instruction", "input", "history", "document", "documents"),
)

# A record is of the first kind whose fields it has. Data sets often carry a spare rendering beside the real
# thing: `prompt` beside `messages`, `text` beside `instruction`.
_KINDS: tuple[tuple[str, ...], ...] = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
    ("conversation",),
    ("segments",),
    *((question, answer) for question in QUESTIONS for answer in _ANSWERS),
    ("response",),  # by itself, ms-swift's name for a plain text
)
# A table of these is read, so that its first record can be refused with the remedy.
_JUDGED_KINDS = (
    *(("chosen", "rejected"), ("chosen_response", "rejected_response"), ("chosen_ids", "rejected_ids")),
    *(("completion_ids", "label"), ("sentence", "label")),
)
# With one of these, a record's `text` does not stand in for its missing half.
_HALVES = {"completion": _KINDS[3], "instruction": _KINDS[4], "prompt": _KINDS[3]}
_FIELDS = (
    *("text", "prompt", "completion", "question", "answer", "reasoning", "messages", "tools", "system"),
    *("context", "instruction", "input", "output", "history", "input_ids", "labels"),
    *("chosen", "rejected", "label", "margin", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids"),
)
_MESSAGE_FIELDS = ("role", "content")


def unknown_fields(names: Iterable[str], columns: dict[str, str]) -> str:
    found = ", ".join(map(brief, islice(names, 12))) or "none"
    if columns:
        return (
            f"data.columns names {', '.join(map(brief, columns.values()))}, and the fields found are {found}."
        )
    return (
        f"The fields found are {found}; expected messages, conversations, question and answer, instruction "
        "and output, prompt and completion, text, or input_ids. Map other names with data.columns, such as "
        "{question: source, answer: target}."
    )


class RecordParser:
    """`columns` maps our fields to the file's."""

    def __init__(self, columns: dict[str, str], ignore: Collection[str], notes: Notes) -> None:
        for ours in columns:
            if ours not in _FIELDS + _MESSAGE_FIELDS:
                raise InputError(
                    f"data.columns: {brief(ours)} is not a field of Upcast's. Write ours first and the "
                    "file's second, as in {question: source}. "
                    f"Ours are {', '.join(_FIELDS + _MESSAGE_FIELDS)}."
                )
        self._notes = notes
        self._ignored = {name.strip().lower() for name in ignore}
        if "reasoning" in self._ignored:
            self._ignored |= {*REASONING_NAMES, "reasoning_details"}
        self._turns = TurnReader(columns, self._ignored, notes)
        self.columns = {ours: theirs for ours, theirs in columns.items() if ours in _FIELDS}
        # What the user has mapped is what they mean to train on.
        named = self.columns.keys() - {"input"}
        chosen = [kind for kind in _KINDS if named & set(kind)]
        self._kinds = sorted(chosen, key=lambda kind: -len(named & set(kind))) or list(_KINDS)

    def recognised(self, names: list[str]) -> int:
        """If a table with these columns holds records, how many of them that rests on; otherwise 0."""
        return self._most_of([*self._kinds, *_JUDGED_KINDS], names)

    def unknown(self, names: Iterable[str]) -> str:
        """What to say of a table with these columns, if it holds no records."""
        return unknown_fields(names, self.columns)

    def _most_of(self, kinds: Iterable[tuple[str, ...]], names: list[str]) -> int:
        present = {name.lower() for name in names}

        def is_present(ours: str) -> bool:
            theirs = self.columns.get(ours, ours).lower()
            return theirs in present or theirs.partition(".")[0] in present

        return max((len(kind) for kind in kinds if all(map(is_present, kind))), default=0)

    def parse(self, raw: Any) -> Record | None:
        """None if the record is marked as not to be learned."""
        if isinstance(raw, str):
            return Text(raw)
        if not isinstance(raw, dict):
            raise RecordError(f"a record must be an object with fields, not {brief(raw)}.")
        require_shallow(raw)
        fields = self._fields(raw)
        refuse_media(fields, "the record")
        kind = self._kind(fields)
        record = self._tokens(fields) if kind == ("input_ids",) else None
        refuse_judgements(fields, "the record")
        if kind is None:
            raise RecordError(unknown_fields(raw, self.columns))
        if record is None and (missing := [name for name in kind if name not in fields]):
            raise RecordError(f"{self._name(missing[0])} is missing. {unknown_fields(raw, {})}")
        if take_mark(fields, "the record") is False:
            return None
        result = record or self._with_text(fields, kind)
        self._account_for(fields, result)
        return result

    def _columns_for(self, fields: Json) -> dict[str, str]:
        """Those that a record with these fields must have."""
        return self.columns

    def _fields(self, raw: Json) -> Json:
        """By our names. Each is removed as it is read."""
        fields = folded(raw, self._ignored)
        columns = self._columns_for(fields)
        mapped = {
            ours: _look_up(raw, theirs)
            for ours, theirs in columns.items()
            if not self._ignored & {ours, theirs.lower()}
        }
        taken = [theirs.lower() for theirs in columns.values()]
        for outer in {name.partition(".")[0] for name in taken if name not in fields} & fields.keys():
            # The fields beside a mapped one count as the record's own.
            if isinstance(nested := decoded(fields.pop(outer)), dict):
                for key, value in folded(nested, self._ignored).items():
                    is_taken = any(f"{name}.".startswith(f"{outer}.{key}.") for name in taken)
                    if not is_taken and not has(fields, key):
                        fields[key] = value
        for name in taken:
            fields.pop(name, None)
        for ours in mapped.keys() & fields.keys():
            if is_given(fields[ours]):
                self._notes.unused("records", ours)
        return fields | mapped

    def _kind(self, fields: Json) -> tuple[str, ...] | None:
        given = {name for name, value in fields.items() if value is not None}
        whole = [kind for kind in self._kinds if given.issuperset(kind)]
        half = next((kind for name, kind in _HALVES.items() if name in given and kind in self._kinds), None)
        if whole and not (whole[0] == ("text",) and half):
            return whole[0]
        # The message then names what is null or missing.
        nearly = (kind for kind in self._kinds if kind != ("text",) and fields.keys() >= set(kind))
        return next(nearly, None) or half or (("text",) if "text" in fields else None)

    def _with_text(self, fields: Json, kind: tuple[str, ...]) -> Record:
        if kind == ("response",) and len(fields) > 1:  # one of the others may be its question
            raise RecordError(unknown_fields(fields, {}))
        if kind in (("text",), ("response",)):
            return Text(self._string(fields, kind[0]))
        if kind == ("segments",):
            return self._segments(fields)
        if kind[0] in DIALOGUES:
            return self._chat(
                fields, [], self._turns.read(self._required(fields, kind[0]), self._name(kind[0]))
            )
        question, answer = kind
        for name in kind:
            self._decode_turns(fields, name)
        if self._turns.holds_turns(fields.get(question)) or self._turns.holds_turns(fields.get(answer)):
            prompt = self._either(fields, question, "user")
            return self._chat(fields, prompt, self._either(fields, answer, "assistant"))
        if kind == ("prompt", "completion"):
            return Pair(self._joined_prompt(fields), self._string(fields, "completion"))
        return self._question(fields, question, answer)

    def _decode_turns(self, fields: Json, name: str) -> None:
        if not isinstance(cell := fields.get(name), Cell):
            return
        if self._turns.holds_turns(turns := decoded(cell)):
            fields[name] = turns
        elif cell.removeprefix("[").startswith(("{'role': ", "{'content': ", "{'from': ")):
            raise RecordError(
                f"{self._name(name)} holds messages in Python's syntax, as pandas writes a list to CSV. "
                "Save the table as JSONL or Parquet, or write those cells with json.dumps."
            )

    def _joined_prompt(self, fields: Json) -> str:
        prompt = self._string(fields, "prompt")
        return "\n\n".join([*self._before_prompt(fields, prompt), prompt])

    def _before_prompt(self, fields: Json, prompt: str) -> list[str]:
        return self._take_texts(fields, (*_SYSTEMS, "instruction", *_PASSAGES), prompt)

    def _question(self, fields: Json, question: str, answer: str) -> Chat:
        turns = self._asked(fields, question, is_alpaca=(question, answer) == ("instruction", "output"))
        chat = self._chat(
            fields, [], [*turns, Turn("assistant", self._string(fields, answer))], REASONING_NAMES
        )
        chat.from_instruction = True
        if answer != "output":
            self._refuse_unread(fields, _ANSWERS, chat)
        return chat

    def _asked(self, fields: Json, question: str, is_alpaca: bool) -> list[Turn]:
        """The history, and the question with all that goes with it."""
        turns = []
        for pair in as_list(fields.pop("history"), self._name("history")) if has(fields, "history") else []:
            if not isinstance(pair, list) or len(pair) != 2:
                raise RecordError(
                    f"{self._name('history')} must hold [question, answer] pairs, not {brief(pair)}."
                )
            for role, content in zip(("user", "assistant"), pair, strict=True):
                turns.append(Turn(role, as_text(content, self._name("history"))))
        texts = [self._string(fields, question)]
        if has(fields, "input"):
            texts.append(self._string(fields, "input"))
        for other in ["question"] if is_alpaca else QUESTIONS:
            if has(fields, other) and texts[0].strip() in str(fields[other]):  # it says the same, and more
                texts[0] = self._string(fields, other)
            texts += self._take_texts(fields, [other], "\n".join(texts))
        texts += self._take_texts(fields, (*_PASSAGES, *_CHOICES), "\n".join(texts))
        return [*turns, Turn("user", "\n\n".join(texts))]

    def _chat(
        self,
        fields: Json,
        context: list[Turn],
        answer: list[Turn],
        reasoning_names: Iterable[str] = REASONING_NAMES[:3],
    ) -> Chat:
        """`reasoning_names` are the fields that count as the last answer's reasoning."""
        spoken = [turn.content for turn in (context + answer)[:1] if turn.role in ("system", "developer")]
        systems = [
            Turn("system", text) for text in self._take_texts(fields, _SYSTEMS, "") if [text] != spoken
        ]
        chat = Chat(systems + context + answer, len(systems + context))

        variables = decoded(fields.pop("chat_template_kwargs", None))
        if is_given(variables) and not isinstance(variables, dict):
            raise RecordError(f"the field 'chat_template_kwargs' must be an object, not {brief(variables)}.")
        if is_given(variables):
            chat.variables = {name: value for name, value in variables.items() if value is not None}
        if has(fields, "documents"):
            chat.variables["documents"] = as_list(fields.pop("documents"), self._name("documents"))
        for name in _TOOLS:
            if has(fields, name):
                chat.tools += usual_tools(fields.pop(name), self._name(name))
        for turn in chat.turns:
            for call in turn.calls:
                drop_padding(call, chat.tools)
            if turn.role == "user" and "images" not in self._ignored:
                refuse_inline_image(turn.content or "")

        last = next((turn for turn in reversed(answer) if turn.role == "assistant"), None)
        for name in reasoning_names:
            if (
                last
                and not last.reasoning
                and isinstance(fields.get(name), str)
                and not _repeats(fields[name], chat)
            ):
                last.add_reasoning(fields.pop(name), self.columns.get(name, name))
        return chat

    def _either(self, fields: Json, ours: str, role: str) -> list[Turn]:
        if isinstance(fields.get(ours), list):
            return self._turns.read(fields.pop(ours), self._name(ours))
        return [Turn(role, self._string(fields, ours))]

    def _segments(self, fields: Json) -> Segments:
        texts, learned = [], []
        at = 0
        for segment in as_list(self._required(fields, "segments"), self._name("segments")):
            flag = as_flag(segment.get("label")) if isinstance(segment, dict) else None
            if flag is None:
                raise RecordError(
                    f"each of the 'segments' needs a text and a label, unlike {brief(segment)}."
                )
            texts.append(as_text(segment.get("text"), "a segment's text"))
            if flag:
                learned.append((at, at + len(texts[-1])))
            at += len(texts[-1])
        return Segments("".join(texts), learned)

    def _tokens(self, fields: Json) -> Tokens:
        ids = self._integers(fields, "input_ids")
        labels = self._integers(fields, "labels") if fields.get("labels") is not None else None
        masks = {}
        for name in ("attention_mask", *_TOKEN_MASKS):
            if fields.get(name) is not None:
                masks[name] = as_list(fields.pop(name), self._name(name))
                if len(masks[name]) != len(ids) or any(value not in (0, 1) for value in masks[name]):
                    raise RecordError(f"the field '{name}' must hold a 0 or a 1 for each of {len(ids)} ids.")
        return Tokens(ids, labels, masks.pop("attention_mask", None), list(masks.values()))

    def _account_for(self, fields: Json, record: Record) -> None:
        """`fields` are those that nothing has read."""
        self._refuse_unread(fields, _TOKEN_MASKS, record)
        if isinstance(record, Text):
            self._refuse_unread(fields, (*_MEANINGFUL, *_ANSWERS), record)
        elif not isinstance(record, Tokens):  # ids come with the text that they were made from
            spare = ("instruction", "input") if has(fields, "output") else ()
            self._refuse_unread(fields, [name for name in _MEANINGFUL if name not in spare], record)
        if isinstance(record, Chat) and record.turns and record.turns[-1].role != "assistant":
            self._refuse_unread(fields, _ANSWERS, record)
        for name, value in fields.items():
            if is_given(value):
                self._notes.unused("records", name)

    def _refuse_unread(self, fields: Json, names: Iterable[str], record: Record) -> None:
        for name in names:
            if has(fields, name) and (name in _TOKEN_MASKS or not _repeats(fields[name], record)):
                raise RecordError(
                    f"{self._name(name)} would not reach the model: this kind of record has no place for it. "
                    f"Put its text in the record's own, or map it in data.columns. {to_ignore(name)}"
                )

    def _take_texts(self, fields: Json, names: Iterable[str], prompt: str) -> list[str]:
        """The text of those fields, unless `prompt` has it already."""
        texts: list[str] = []
        for name in names:
            if not has(fields, name):
                continue
            value = fields[name]
            if isinstance(value, Cell) and _are_texts(items := decoded(value)):
                value = items
            if name not in _SYSTEMS and _are_texts(value):
                value = "\n".join(as_text(item, self._name(name)) for item in value)
            if isinstance(value, list | dict):  # left for _account_for
                continue
            del fields[name]
            text = as_text(value, self._name(name))
            # A single word may be there by chance.
            is_there = text.strip() in prompt and (len(text.split()) != 1 or text.strip() == prompt.strip())
            if not is_there and text not in texts:
                texts.append(text)
                self._notes[
                    f"records whose field {brief(self.columns.get(name, name))} joins the prompt"
                ] += name not in ("system", "input")
        return texts

    def _name(self, ours: str) -> str:
        return f"the field {brief(self.columns.get(ours, ours))}"

    def _required(self, fields: Json, ours: str) -> Any:
        if fields[ours] is None:
            raise RecordError(f"{self._name(ours)} is null or empty. Fill it in, or remove the record.")
        return fields.pop(ours)

    def _string(self, fields: Json, ours: str) -> str:
        return as_text(self._required(fields, ours), self._name(ours))

    def _integers(self, fields: Json, ours: str) -> list[int]:
        values = as_list(self._required(fields, ours), self._name(ours))
        for value in values:
            if type(value) is not int or not (0 <= value < 2**31 or (value == IGNORED and ours == "labels")):
                allowed = "token ids or -100" if ours == "labels" else "token ids"
                raise RecordError(f"{self._name(ours)} must hold {allowed}, and holds {brief(value)}.")
        return values


def texts_of(record: Record) -> Iterator[str]:
    """What the record itself says, without what a template adds."""
    if isinstance(record, Text | Segments):
        yield record.text
    elif isinstance(record, Pair):
        yield from (record.prompt, record.completion)
    elif isinstance(record, Chat):
        for turn in record.turns:
            arguments = [call["function"]["arguments"] for call in turn.calls]
            yield from strings_in([turn.reasoning, turn.content, arguments])


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)


def has(fields: Json, name: str) -> bool:
    return name in fields and is_given(fields[name])


def _repeats(value: Any, record: Record) -> bool:
    whole = "\n".join(texts_of(record))
    return all(
        text.strip() in whole for text in texts_in(decoded(value) if isinstance(value, Cell) else value)
    )


def _look_up(raw: Json, name: str) -> Any:
    """The field `name`, in any letter case; dots reach into objects."""
    if name in raw:
        return raw[name]
    fields = folded(raw)
    if name.lower() in fields:
        return fields[name.lower()]
    outer, _, inner = name.partition(".")
    if inner and isinstance(nested := decoded(fields.get(outer.lower())), dict):
        return _look_up(nested, inner)
    raise RecordError(f"the field {brief(name)} is missing. {unknown_fields(raw, {name: name})}")
