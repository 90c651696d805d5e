"""Checks that the words of a dialogue are in the text that its template made."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from . import Json, RecordError, brief, to_ignore
from .adapt import split_reasoning, without_tags
from .messages import TEXT_BESIDE_CALLS, Turn
from .template import Template
from .values import decoded, strings_in, texts_in

_WORD = re.compile(r"\w+|[^\w\s\"'\\]")
_ESCAPE = re.compile(
    r"\\{1,2}u(d[89ab][0-9a-f]{2})\\{1,2}u(d[c-f][0-9a-f]{2})|\\{1,2}u([0-9a-f]{4})|\\{1,2}[nrtbf]"
)


class Passage(NamedTuple):
    text: str
    name: str  # for a message
    ignorable_as: str | None = None  # its name in data.ignore


def require_every_word(
    template: Template, turns: list[Turn], last: int, tools: list[Json], text: str
) -> None:
    """`last` is the last turn that is learned."""
    if tools and template.skips_tools:
        raise _refusal(Passage("", "the tools", "tools"))
    if template.skips_questions and any(turn.role == "user" for turn in turns):
        raise _refusal(Passage("", "the user's turns"))
    if any(turn.role == "tool" for turn in turns) and template.skips_results:
        raise _refusal(Passage("", "a tool turn", "tool"))
    documents = strings_in(template.variables.get("documents"))
    elsewhere = [Passage(words, "the documents", "documents") for words in documents]
    for function in (tool["function"] for tool in tools if "function" in tool):
        texts = strings_in([function["name"], function.get("description")])
        elsewhere += [Passage(words, f"the tool {brief(function['name'])}", "tools") for words in texts]
    passages = [passage for n, turn in enumerate(turns) for passage in _passages(turn, n == last, template)]
    if lost := _first_lost(passages, elsewhere, text):
        raise _refusal(*lost)


def _passages(turn: Turn, is_last: bool, template: Template) -> Iterator[Passage]:
    """What must be in the text. An earlier answer's reasoning need not, as inference drops it too."""
    content = turn.content or ""
    if turn.role != "assistant":
        yield Passage(content, f"a {turn.role} turn", turn.role if turn.role != "user" else None)
        return
    block, answer = split_reasoning(content, template)
    if is_last:
        yield Passage(without_tags(turn.reasoning, template), "the answer's reasoning", turn.reasoning_name)
        yield Passage(without_tags(block, template), "the answer's reasoning", "reasoning")
    if not turn.calls:
        yield Passage(answer, "an answer")
    elif answer and (is_last or not template.forgets_text_beside_calls):
        yield Passage(answer, "the text beside a tool call", TEXT_BESIDE_CALLS)
    for function in (call["function"] for call in turn.calls):
        name = f"the call to {brief(function['name'])}"
        for words in texts_in([function["name"], decoded(function["arguments"])]):
            yield Passage(words, name, "tool_calls")


def _refusal(passage: Passage, word: str = "") -> RecordError:
    example = f" ({brief(word)} is lost)" if word else ""
    way_out = f" {to_ignore(passage.ignorable_as)}" if passage.ignorable_as else ""
    return RecordError(
        f"the chat template leaves out {passage.name}{example}. Set data.chat_template to one that shows it."
        + way_out
    )


def _first_lost(passages: list[Passage], elsewhere: list[Passage], text: str) -> tuple[Passage, str] | None:
    """A passage, and a word of it that `text` lacks. Templates keep the order of `passages`, as a rule."""
    at = 0
    for passage in passages:
        words = passage.text.strip()
        if (at := text.find(words, at)) < 0:
            break
        at += len(words)
    if at >= 0 and all(passage.text.strip() in text for passage in elsewhere):
        return None

    # The template may move a passage, trim it, or escape it as JSON. Each word must then be there as often as
    # it was said.
    text = _plain(text)
    whole_words = Counter(found[0] for found in _WORD.finditer(text))
    within_words: dict[str, int] = {}
    said: Counter[str] = Counter()
    for passage in elsewhere + passages:
        for found in _WORD.finditer(_plain(passage.text)):
            word = found[0]
            said[word] += 1
            if said[word] <= whole_words[word]:
                continue
            if word not in within_words:  # the template may have set it against a word of its own
                within_words[word] = text.count(word)
            if said[word] > within_words[word]:
                return passage, word
    return None


def _plain(text: str) -> str:
    return _ESCAPE.sub(_unescaped, text.lower()).lower()


def _unescaped(escape: re.Match[str]) -> str:
    if escape[3]:
        return chr(int(escape[3], 16))
    return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be") if escape[1] else " "
