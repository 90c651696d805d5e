"""Hands each part of a dialogue to a template in the form that the template reads."""

from __future__ import annotations

import json
from dataclasses import replace

from . import Json, RecordError, brief, to_ignore
from .messages import Turn
from .template import Template
from .values import Notes, decoded, is_given


def with_system_in_reach(turns: list[Turn], template: Template, notes: Notes) -> list[Turn]:
    """Opening system and developer turns take a role that the template shows, or join the first question."""
    count = next((n for n, turn in enumerate(turns) if turn.role not in ("system", "developer")), len(turns))
    opening, rest = turns[:count], turns[count:]
    if (
        not opening
        or not template.takes_probes
        or all(turn.role in template.opening_roles for turn in opening)
    ):
        return turns
    text = "\n\n".join(turn.content for turn in opening if turn.content)
    # A template that prints any role has not thereby taught its model the developer's.
    if roles := [role for role in template.opening_roles if role == "system" or role in template.source]:
        return [replace(opening[0], role=roles[0], content=text, skipped=[]), *rest]
    if not rest or rest[0].role != "user":
        return turns
    if not text.strip():
        return rest
    notes[
        "system turns put at the start of the first question, as the chat template has no place for them"
    ] += 1
    shift = len(text) + 2
    skipped = [(0, shift), *((start + shift, end + shift) for start, end in rest[0].skipped)]
    question = replace(
        rest[0], content=f"{text}\n\n{rest[0].content}", skipped=skipped if rest[0].learn else []
    )
    return [question, *rest[1:]]


def split_reasoning(content: str, template: Template) -> tuple[str, str]:
    """The reasoning that opens an answer, as it is written, with its tags; and the rest."""
    _, closing, rest = content.rpartition(template.tags[1])
    answer = rest.lstrip() if closing else rest
    return content[: len(content) - len(answer)], answer


def without_tags(block: str, template: Template) -> str:
    return block.strip().removeprefix(template.tags[0]).removesuffix(template.tags[1]).strip()


def as_message(
    turn: Turn, template: Template, notes: Notes, is_learned: bool, is_last: bool
) -> tuple[Json, str]:
    """The message, and the reasoning of a last answer that the template would strip."""
    for key, value in turn.extra.items():
        if key not in template.source and is_given(value) and (key, value) != ("type", "message"):
            notes.unused("turns", key)
    message = {"role": turn.role, "content": turn.content, **turn.extra}
    withheld = (
        _hand_over_reasoning(turn, message, template, is_learned, is_last) if turn.role == "assistant" else ""
    )
    if turn.calls:
        _hand_over_calls(turn.calls, message, template)
    return message, withheld


def _hand_over_reasoning(
    turn: Turn, message: Json, template: Template, is_learned: bool, is_last: bool
) -> str:
    opening, closing = template.tags
    content = turn.content or ""
    if not turn.reasoning and (closing not in content or not template.strips_reasoning):
        return ""
    names = template.reasoning_names
    if names and turn.reasoning:
        message[turn.reasoning_name if turn.reasoning_name in names else names[0]] = turn.reasoning
        return ""
    if not template.knows_reasoning:
        if not is_learned:
            return ""
        raise RecordError(
            f"an answer has reasoning in {brief(turn.reasoning_name)}, and the chat template has no place "
            "for it. Set data.chat_template to one that has, or write the reasoning into the answer. "
            + to_ignore(turn.reasoning_name)
        )

    if turn.reasoning:
        gap = "\n" if opening == "<think>" else ""  # as the models that use each tag write it
        block, answer = (
            f"{opening}{gap}{without_tags(turn.reasoning, template)}{gap}{closing}{gap}{gap}",
            content,
        )
    else:
        block, answer = split_reasoning(content, template)
    if names:
        message.update({names[0]: without_tags(block, template), "content": answer})
    elif not template.strips_reasoning:
        message["content"] = block + answer
    elif is_last:
        message["content"] = answer or (None if turn.calls else "")
        return block
    return ""


def _hand_over_calls(calls: list[Json], message: Json, template: Template) -> None:
    forms = template.call_forms
    as_text = forms[0][0]
    if not message["content"] and (as_text, message["content"]) not in forms:
        message["content"] = forms[0][1]
    message["tool_calls"] = []
    for call in calls:
        arguments = call["function"]["arguments"]
        if not as_text:
            arguments = decoded(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        message["tool_calls"].append({**call, "function": {**call["function"], "arguments": arguments}})
