"""Turns what `Run.generate` is given into records of prompts."""

from __future__ import annotations

import glob
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from .displays import choose_display
from .errors import InputError
from .records import is_dataset


def is_dialogue(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and all(isinstance(turn, Mapping) and "role" in turn for turn in value)
        and any("content" in turn for turn in value)
    )


def prompt_records(prompts: Any, config: Mapping[str, Any]) -> Any:
    """The records that put a list of prompts, or a Dataset, to the run with that config."""
    if is_dataset(prompts):
        return prompts
    field = _text_field(config) if any(isinstance(prompt, str) for prompt in prompts) else ""
    return [_as_record(prompt, field) for prompt in prompts]


def _as_record(prompt: object, text_field: str) -> object:
    if isinstance(prompt, Mapping):
        return prompt
    if isinstance(prompt, str):
        return {text_field: prompt}
    if is_dialogue(prompt):
        return {"messages": prompt}
    raise InputError(
        "A prompt is a string, a list of messages with role and content, or a record such as "
        f"{{'input_ids': [...]}}; found {repr(prompt)[:100]}."
    )


def _text_field(config: Mapping[str, Any]) -> str:
    """The field under which a string is put to the model in the way that its training prompts were."""
    from . import data
    from .data.prompt_records import PromptParser
    from .data.readers import read_records
    from .data.records import Chat, Tokens
    from .data.values import Notes

    first = config["data.train"][0]
    source = first if isinstance(first, dict) else {"path": first}
    pattern = source["path"] if isinstance(source["path"], str) else source["path"][0]
    name = pattern if Path(pattern).exists() else min(glob.glob(pattern), default=pattern)
    columns = source.get("columns", config["data.columns"])
    parser = PromptParser(columns, [*config["data.ignore"], *source.get("ignore", [])], Notes())
    reading = {"format": config["data.format"], "text_unit": "line", "objective": "sft"}
    try:
        with open(name, "rb") as file, closing(read_records(file, name, reading, parser, Notes())) as records:
            prompt, _ = parser.parse_prompt(next(records)[1])
    except (OSError, StopIteration, data.InputError, data.RecordError):
        choose_display().line(
            f"No prompt can be read from the start of {pattern}, so a string is taken as a user's message. "
            "To have a text continued, give {'prompt': text}"
        )
        return "question"
    return "question" if isinstance(prompt, Chat | Tokens) else "prompt"
