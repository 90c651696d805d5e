"""Brings tools and calls to the form that transformers documents for chat templates."""

from __future__ import annotations

from typing import Any

from . import Json, RecordError, brief
from .values import decoded, is_given

_SCHEMA_NAMES = ("parameters", "input_schema", "inputSchema")
_ARGUMENT_NAMES = ("arguments", "parameters", "input", "args")
_ID_NAMES = ("call_id", "id")


def usual_tools(value: Any, name: str) -> list[Json]:
    """Each as {"type": "function", "function": {"name": ..., "parameters": ...}}."""
    tools = decoded(value)
    return [_tool(decoded(tool), name) for tool in (tools if isinstance(tools, list) else [tools])]


def usual_calls(value: Any, name: str) -> list[Json]:
    """Likewise, with "arguments". Those stay JSON text if they were, since some templates read that."""
    calls = decoded(value)
    return [_call(decoded(call), name) for call in (calls if isinstance(calls, list) else [calls])]


def drop_padding(call: Json, tools: list[Json]) -> None:
    """A table gives each call the arguments of all, as nulls. Its schema tells those from real ones."""
    function = call["function"]
    arguments = function["arguments"]
    if not isinstance(arguments, dict) or None not in arguments.values():
        return
    for tool in tools:
        declared = tool.get("function", {})
        if declared.get("name") == function["name"] and isinstance(declared.get("parameters"), dict):
            properties = declared["parameters"].get("properties")
            known = properties if isinstance(properties, dict) else {}
            function["arguments"] = {k: v for k, v in arguments.items() if v is not None or k in known}


def _tool(tool: Any, name: str) -> Json:
    if not isinstance(tool, dict):
        raise RecordError(f"{name} must hold objects that describe tools, not {brief(tool)}.")
    tool = _without_nulls(tool)
    if "function" in tool:
        envelope, function = tool, decoded(tool["function"])
    elif "name" in tool:
        envelope, function = {}, {k: v for k, v in tool.items() if (k, v) != ("type", "function")}
    elif (
        isinstance(tool.get("type"), str) and tool["type"] != "function"
    ):  # built in, such as code_interpreter
        return dict(tool)
    else:
        envelope, function = {}, None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"{name} has a tool without a function's name: {brief(tool)}.")
    function = dict(
        ("parameters", decoded(value)) if key in _SCHEMA_NAMES else (key, value)
        for key, value in function.items()
    )
    return _in_envelope(envelope, function)


def _call(call: Any, name: str) -> Json:
    envelope = {k: v for k, v in call.items() if v is not None} if isinstance(call, dict) else {}
    if "function" in envelope:
        function = decoded(envelope["function"])
    else:
        function = {k: v for k, v in envelope.items() if k not in ("type", *_ID_NAMES)}
        ids = [{"id": envelope[key]} for key in _ID_NAMES if key in envelope]
        envelope = ids[0] if ids else {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"{name} has a tool call without a function's name: {brief(call)}.")
    function = {k: v for k, v in function.items() if v is not None}
    spellings = [key for key in _ARGUMENT_NAMES if is_given(function.get(key))]
    others = [key for key in function if key not in ("name", *_ARGUMENT_NAMES)]
    if len(spellings) > 1 or (others and not function.keys() & set(_ARGUMENT_NAMES)):
        raise RecordError(f"{name} has a tool call whose arguments are not under 'arguments': {brief(call)}.")
    arguments = function[spellings[0]] if spellings else {}
    function = {k: v for k, v in function.items() if k == "arguments" or k not in _ARGUMENT_NAMES}
    return _in_envelope(envelope, {**function, "arguments": arguments})


def _in_envelope(envelope: Json, function: Json) -> Json:
    """Templates print these as JSON, so the keys that were given keep their order."""
    if "type" not in envelope:
        envelope = {**{k: v for k, v in envelope.items() if k != "function"}, "type": "function"}
    return {**envelope, "function": function}


def _without_nulls(value: Any, holds_names: bool = False) -> Any:
    """In a schema, null means something only as a default or a constant. Any other is a table's padding."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_nulls(item, key == "properties" and not holds_names)
        for key, item in value.items()
        if item is not None or (key in ("default", "const") and not holds_names)
    }
