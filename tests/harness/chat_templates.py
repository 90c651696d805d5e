"""Small chat templates, each with the habits of a well-known one, and a tokenizer that knows their tokens."""

import functools

from harness.requirements import require_hub_model
from harness.text import CHAT_MODEL, load_tokenizer, with_template

_SYSTEM = """
{%- set has_system = messages[0].role == 'system' %}
{%- set system = messages[0].content if has_system else '' %}
{%- set turns = messages[1:] if has_system else messages %}
{%- set at = namespace(question=-1) %}
{%- for m in turns %}{% if m.role == 'user' %}{% set at.question = loop.index0 %}{% endif %}{% endfor %}
"""

# Trims each turn. A call stands alone, with its arguments as an object, and has an end token of its own.
LLAMA_3 = (
    _SYSTEM
    + """
{{- '<|head|>system<|body|>' + system | trim }}
{%- for tool in tools or [] %}{{ '\n' + tool | tojson(indent=2) }}{% endfor %}<|turn|>
{%- for m in turns %}
    {%- if m.tool_calls %}
        {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
        {%- set call = m.tool_calls[0].function %}
        {{- '<|head|>assistant<|body|>' + call.name + call.arguments | tojson + '<|call|>' }}
    {%- elif m.role == 'tool' %}{{ '<|head|>result<|body|>' + m.content | tojson + '<|turn|>' }}
    {%- else %}{{ '<|head|>' + m.role + '<|body|>' + m.content | trim + '<|turn|>' }}
    {%- endif %}
{%- endfor %}
{{- '<|head|>assistant<|body|>' if add_generation_prompt }}"""
)

# Reads reasoning_content or a <think> block, and keeps it only after the last question.
QWEN_3 = (
    _SYSTEM
    + """
{%- if has_system or tools %}{{ '<|head|>system\n' + system + (tools | tojson if tools else '') }}<|turn|>
{%- endif %}
{%- for m in turns %}
    {{- '<|head|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' %}
        {%- set parts = m.content.split('</think>') %}
        {%- set why = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}
        {%- if loop.index0 > at.question and (why or loop.last) %}
            {{- '<think>\n' + why.strip() + '\n</think>\n\n' }}
        {%- endif %}
        {{- parts[-1].lstrip() }}
        {%- for call in m.tool_calls %}{{ '\n<call>' + call.function | tojson + '</call>' }}{% endfor %}
    {%- else %}{{ m.content }}
    {%- endif %}
    {{- '<|turn|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant\n' }}
    {{- '<think>\n\n</think>\n\n' if enable_thinking is false }}
{%- endif %}"""
)

# Refuses a system turn, and knows neither tools nor reasoning.
GEMMA = """
{%- for m in messages %}
    {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns') }}{% endif %}
    {{- '<|head|>' + loop.cycle('user', 'model') + '\n' + m.content | trim + '<|turn|>\n' }}
{%- endfor %}
{{- '<|head|>model\n' if add_generation_prompt }}"""

# Shows the system prompt only while a question is the last turn, and the tools before the last question.
MISTRAL = (
    _SYSTEM
    + """
{%- for m in turns %}
    {%- if m.role == 'user' %}
        {{- '[TOOLS]' + tools | tojson if tools and loop.index0 == at.question }}
        {{- '[Q]' + (system + '\n\n' if has_system and loop.last else '') + m.content + '[/Q]' }}
    {%- elif m.tool_calls %}{{ '[CALLS]' + m.tool_calls | map(attribute='function') | list | tojson }}<|turn|>
    {%- elif m.role == 'tool' %}{{ '[RESULT]' + m.content + '[/RESULT]' }}
    {%- else %}{{ m.content + '<|turn|>' }}
    {%- endif %}
{%- endfor %}"""
)

# Prints only what follows </think>, and its prompt opens that block. A call has no content, and its arguments
# are text. It does not show the tools.
DEEPSEEK_R1 = (
    _SYSTEM
    + """
{{- system }}
{%- for m in turns %}
    {%- if m.role != 'assistant' %}{{ '<|head|>' + m.content }}
    {%- elif m.content is none %}<|body|>
        {%- for call in m.tool_calls %}{{ call.function.name + ':' + call.function.arguments }}{% endfor %}
        {{- '<|turn|>' }}
    {%- else %}{{ '<|body|>' + m.content.split('</think>')[-1] + '<|turn|>' }}
    {%- endif %}
{%- endfor %}
{{- '<|body|><think>\n' if add_generation_prompt }}"""
)

# Gives `thinking` a message of its own, keeps it only after the last question, and ends the last answer with
# another token.
GPT_OSS = (
    _SYSTEM
    + """
{{- '<|head|>developer<|body|>' + system }}
{%- for tool in tools or [] %}{{ '\n' + tool.function.description + ' ' + tool.function.name }}{% endfor %}
{{- '<|turn|>' }}
{%- for m in turns %}
    {%- if m.role != 'assistant' %}{{ '<|head|>' + m.role + '<|body|>' + m.content + '<|turn|>' }}
    {%- else %}
        {%- set why = m.thinking or (m.content if m.tool_calls else '') %}
        {%- if why and loop.index0 > at.question %}{{ '<|head|>assistant/why<|body|>' + why }}<|turn|>
        {%- endif %}
        {%- if m.tool_calls %}
            {%- set call = m.tool_calls[0].function %}
            {{- '<|head|>assistant/' + call.name + '<|body|>' + call.arguments | tojson + '<|call|>' }}
        {%- else %}
            {{- '<|head|>assistant/final<|body|>' + m.content }}
            {{- '<|done|>' if loop.last and not add_generation_prompt else '<|turn|>' }}
        {%- endif %}
    {%- endif %}
{%- endfor %}
{{- '<|head|>assistant' if add_generation_prompt }}"""
)

TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Gives the next high water",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
    },
}


def calling(content=None, arguments=None, **more):
    function = {"name": "tide", "arguments": arguments or {"port": "Hull"}}
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"type": "function", "function": function}],
        **more,
    }


@functools.cache
def _tokenizer():
    tokenizer = load_tokenizer(require_hub_model(CHAT_MODEL, weights=False))
    for token in ("<|head|>", "<|body|>", "<|turn|>", "<|call|>", "<|done|>", "[/Q]", "[/RESULT]"):
        tokenizer.add_token(token, special=True)
    for token in ("<think>", "</think>"):
        tokenizer.add_token(token, special=False)
    return tokenizer


@functools.cache
def tokenizer_for(template):
    return with_template(template, _tokenizer())


def transformers_text(template, messages, **options):
    if (
        "content is none" in template
    ):  # apply_chat_template drops a null, and with it this template's tool calls
        from transformers.utils.chat_template_utils import render_jinja_template

        return render_jinja_template([messages], chat_template=template, **options)[0][0]
    return _tokenizer().auto.apply_chat_template(messages, chat_template=template, tokenize=False, **options)


def transformers_ids(text):
    return _tokenizer().auto(text, add_special_tokens=False)["input_ids"]
