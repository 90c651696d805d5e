"""The chat templates that Upcast writes, where the tokenizer has none or its own never ends a turn. They are
saved with the outputs, so that inference sees the layout that was trained."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer

_INSTRUCTIONS = """\
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- message.content + ('' if message.content.endswith(eos_token) else eos_token) }}
    {%- elif message.role == 'user' %}
        {{- '### Instruction:\\n' + message.content + '\\n\\n### Response:\\n' }}
    {%- else %}
        {{- message.content + '\\n\\n' }}
    {%- endif %}
{%- endfor %}"""

# One line, which src/run/set_up.cpp knows by its start.
_END_ANSWERS = (
    "{#- Upcast: ends each answer with the end token. -#}"
    "{%- set ended = namespace(messages=[]) %}"
    "{%- for message in messages %}"
    "{%- set is_open = message.role == 'assistant' and message.content is string and not message.tool_calls"
    " and not message.content.rstrip().endswith(eos_token) %}"
    "{%- set ended.messages = ended.messages"
    " + [dict(message, content=message.content + eos_token) if is_open else message] %}"
    "{%- endfor %}"
    "{%- set messages = ended.messages %}\n"
)


def instruction_template(tokenizer: TextTokenizer) -> str:
    """Alpaca's headings. Its ids are those of the same text outside a template."""
    before, _ = tokenizer.frame
    start = "".join(tokenizer.auto.convert_ids_to_tokens(before))
    if not start:
        return _INSTRUCTIONS
    # SentencePiece puts a space before a text, but not after a token that the text spells.
    plain, spelt = (encoding.ids for encoding in tokenizer.encode(["###", f"{start}###"]))
    gap = "" if before + plain == spelt else " "
    return f"{{{{- {start + gap!r} }}}}\n{_INSTRUCTIONS}"


def has_added_end_token(source: str) -> bool:
    return source.startswith(_END_ANSWERS)


def with_end_token(source: str) -> str:
    return _END_ANSWERS + source
