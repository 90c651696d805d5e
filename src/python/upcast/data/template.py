"""Runs a chat template in transformers' sandbox, under limits, and finds out what the template reads."""

from __future__ import annotations

import inspect
import json
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, NoReturn

import jinja2

from . import InputError, Json, RecordError
from .memory import memory_limit
from .messages import REASONING_NAMES

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer

# Noncharacters, which Unicode reserves for a program's own use.
OPEN_MARK, CLOSE_MARK = "\ufdd0", "\ufdd1"

_MAX_SECONDS = 10  # of processor time, for one rendering
_MAX_BYTES = 1 << 30
_MAX_CHARACTERS = 1 << 27
_LONGEST_HEADER = 256
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))

_PROBE = "upcastprobe"
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_TOOL_NAME = "probetool"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "Tool", "parameters": _SCHEMA}}
_CALL_ID = "probecall"  # Mistral's template wants nine characters
_RESULT = {"role": "tool", "content": "Result", "tool_call_id": _CALL_ID}


class Refusal(RecordError):
    """The template raised an error."""


class _OutOfTime(BaseException):
    """Jinja catches any Exception while it folds constants."""


def _compiled(source: str) -> jinja2.Template:
    """In transformers' sandbox. Its apply_chat_template would drop the functions among the variables, and the
    null content by which some templates know a tool call."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template: jinja2.Template = _compile_jinja_template(source)
    return template


class Template:
    """A template with its variables. Templates pass over whatever they were not written for, so each property
    renders a small dialogue to see what becomes of one thing in it."""

    def __init__(
        self, tokenizer: TextTokenizer, source: str, variables: Json, with_tools: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self._probe_tools = [_TOOL] if with_tools else []
        reserved = {
            *inspect.signature(tokenizer.auto.apply_chat_template).parameters,
            "messages",
            "conversations",
        }
        self.variables = {k: v for k, v in variables.items() if k not in reserved - {"tools", "documents"}}
        self._marking = _GENERATION.sub(
            lambda tag: tag[1] + ("endcall" if tag[2] else "call upcast_mark()") + tag[3], source
        )
        self.has_marks = self._marking != source
        self.tags = next((tags for tags in _REASONING_TAGS if tags[0] in source), _REASONING_TAGS[0])

    def render(
        self, messages: list[Json], tools: list[Json], prompt: bool = False, mark: bool = False
    ) -> str:
        """`prompt` adds the generation prompt. `mark` puts each {% generation %} block between the marks.
        Call this, and the properties, within limits()."""
        variables = {**self.variables, **({"tools": tools} if tools else {})}
        if mark:
            variables["upcast_mark"] = _mark
        try:
            signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
            text = _compiled(self._marking if mark else self.source).render(
                {"tools": None, "documents": None, **self.tokenizer.auto.special_tokens_map, **variables},
                messages=messages,
                add_generation_prompt=prompt,
            )
            if len(text) > _MAX_CHARACTERS:
                raise MemoryError
        except MemoryError:
            raise
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error}"
            ) from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refusal(f"the chat template refuses this dialogue: {str(error)[:500]}") from error
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return str(text)

    @cached_property
    def after_answer(self) -> str | None:
        """What follows the words of a dialogue's last answer. None if the template refuses the probe."""
        _, found, after = self._try(_QUESTION, {**_ANSWER, "content": _PROBE}).partition(_PROBE)
        return self.without_trailer(after) if found else None

    def without_trailer(self, text: str) -> str:
        return next((text.removesuffix(each) for each in self._trailers if text.endswith(each)), text)

    @cached_property
    def _trailers(self) -> list[str]:
        """The next turn's header, if the template prints one after every dialogue."""
        markup = self.tokenizer.markup
        question = {**_QUESTION, "content": _PROBE}
        asked = self._try(question)
        before, _, after_question = asked.partition(_PROBE)
        after_answer = self._try(_QUESTION, {**_ANSWER, "content": _PROBE}).partition(_PROBE)[2]
        # Each without the token that ends its turn.
        answers, questions = (
            "".join(markup.split(after, maxsplit=1)[1:]) for after in (after_question, after_answer)
        )
        questions = questions[-_LONGEST_HEADER:]
        while not before.endswith(questions):
            questions = questions[1:]
        is_fixed = answers.strip() and self._try(question, _ANSWER).startswith(asked)
        return [
            header for header, holds in [(answers, is_fixed), (questions, markup.search(questions))] if holds
        ]

    @cached_property
    def end_token(self) -> str | None:
        """The token that ends a dialogue's last answer."""
        return next(iter(self.tokenizer.markup.findall(self.after_answer or "")[-1:]), None)

    @cached_property
    def earlier_end_token(self) -> str | None:
        """The token that ends an answer which other turns follow."""
        text = self._try(_QUESTION, {**_ANSWER, "content": _PROBE}, _QUESTION, _ANSWER)
        found = self.tokenizer.markup.match(text.partition(_PROBE)[2].lstrip())
        return found[0] if found else None

    @cached_property
    def call_end_token(self) -> str | None:
        """The token that ends a turn of calls, and not just one call."""
        once = self._plain_call
        text = self._try(_QUESTION, {**once, "tool_calls": once["tool_calls"] * 2}) or self._try(
            _QUESTION, once
        )
        return next(
            iter(self.tokenizer.markup.findall(self.without_trailer(text).rpartition(_TOOL_NAME)[2])[-1:]),
            None,
        )

    @cached_property
    def inner_tokens(self) -> set[str]:
        """Those between an answer's reasoning and its words, or its words and a call. Generation must not
        stop at one."""
        answer = {**_ANSWER, self.reasoning_names[0]: _PROBE} if self.reasoning_names else _ANSWER
        tokens = set()
        for turn, later in ((answer, _ANSWER["content"]), (_calling({}, _PROBE), _TOOL_NAME)):
            between, found, _ = self._try(_QUESTION, turn).partition(_PROBE)[2].partition(later)
            tokens.update(self.tokenizer.markup.findall(between if found else ""))
        return tokens

    @cached_property
    def shows_system_only_in_prompts(self) -> bool:
        finished = self._text([{"role": "system", "content": _PROBE}, _QUESTION, _ANSWER], prompt=False)
        return "system" in self.opening_roles and _PROBE not in finished.lower()

    @cached_property
    def opening_roles(self) -> list[str]:
        """Those of system and developer that reach the generation prompt."""
        return [
            role
            for role in ("system", "developer")
            if _PROBE in self._text([{"role": role, "content": _PROBE}, _QUESTION], prompt=True).lower()
        ]

    @cached_property
    def takes_probes(self) -> bool:
        return bool(self._try(_QUESTION, _ANSWER))

    @cached_property
    def skips_questions(self) -> bool:
        return (
            self.takes_probes and _PROBE not in self._try({**_QUESTION, "content": _PROBE}, _ANSWER).lower()
        )

    @cached_property
    def skips_results(self) -> bool:
        text = self._try(_QUESTION, self._plain_call, {**_RESULT, "content": _PROBE}, _ANSWER)
        return bool(text) and _PROBE not in text.lower()

    @cached_property
    def skips_tools(self) -> bool:
        return self.takes_probes and _TOOL_NAME not in self._try(_QUESTION, prompt=True)

    @cached_property
    def reasoning_names(self) -> list[str]:
        """The fields of an answer under which it reads reasoning."""
        names = (name for name in REASONING_NAMES if name in self.source)
        return [name for name in names if _PROBE in self._try(_QUESTION, {**_ANSWER, name: _PROBE})]

    @cached_property
    def strips_reasoning(self) -> bool:
        """Whether even the last answer's reasoning is cut off, or comes after an empty block."""
        text = self._try(_QUESTION, {**_ANSWER, "content": _PROBE.join(self.tags) + _ANSWER["content"]})
        before, found, _ = text.partition(_PROBE)
        is_displaced = "".join(before.split()).endswith("".join(self.tags) + self.tags[0])
        return _ANSWER["content"] in text and (not found or is_displaced)

    @cached_property
    def knows_reasoning(self) -> bool:
        return bool(self.reasoning_names) or self.strips_reasoning or any(t in self.source for t in self.tags)

    @cached_property
    def call_forms(self) -> list[tuple[bool, str | None]]:
        """How it takes a call: whether the arguments are JSON text, and what stands for no content."""
        return self._call_forms(_RESULT, _ANSWER) or self._call_forms() or [(False, "")]

    @cached_property
    def forgets_text_beside_calls(self) -> bool:
        """Whether it takes such text for reasoning, which it shows only until the next answer."""
        calling = _calling({"key": "value"}, _PROBE)
        later = self._try(_QUESTION, calling, _RESULT, _ANSWER, _QUESTION, _ANSWER)
        return bool(later) and _PROBE not in later and _PROBE in self._try(_QUESTION, calling)

    @property
    def _plain_call(self) -> Json:
        as_text, content = self.call_forms[0]
        return _calling("{}" if as_text else {}, content)

    def _call_forms(self, *later: Json) -> list[tuple[bool, str | None]]:
        forms = []
        arguments = {"key": _PROBE}
        own_nulls = self._try(_QUESTION).count("None")
        for as_text, content in product((False, True), ("", None)):
            text = self._try(
                _QUESTION, _calling(json.dumps(arguments) if as_text else arguments, content), *later
            )
            # Jinja prints an object, or a null, in Python's syntax; tojson would quote JSON text.
            is_garbled = f"'{_PROBE}'}}" in text or f'\\"{_PROBE}' in text or text.count("None") > own_nulls
            if _PROBE in text and not is_garbled:
                forms.append((as_text, content))
        return forms

    def _try(self, *messages: Json, prompt: bool = False) -> str:
        """Empty if the template refuses them, with a system turn or without."""
        opened = [{"role": "system", "content": "System"}, *messages]
        return self._text(list(messages), prompt) or self._text(opened, prompt)

    def _text(self, messages: list[Json], prompt: bool) -> str:
        try:
            return self.render(messages, self._probe_tools, prompt)
        except Refusal:
            return ""


def _calling(arguments: Any, content: str | None) -> Json:
    function = {"name": _TOOL_NAME, "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _mark(caller: Callable[[], str]) -> str:
    return OPEN_MARK + caller() + CLOSE_MARK


def _out_of_time(*_: object) -> NoReturn:
    raise _OutOfTime


@contextmanager
def limits() -> Iterator[None]:
    """Processor time, unlike the clock, does not pass while a busy machine or a scheduler holds the job."""
    signal.signal(signal.SIGPROF, _out_of_time)
    try:
        with memory_limit(_MAX_BYTES):
            yield
    except _OutOfTime:
        raise RecordError(f"the chat template ran past its limit of {_MAX_SECONDS} seconds.") from None
    except MemoryError:
        raise RecordError(
            f"the chat template passed its limit of {_MAX_BYTES >> 30} GiB of memory, or of "
            f"{_MAX_CHARACTERS:,} characters."
        ) from None
