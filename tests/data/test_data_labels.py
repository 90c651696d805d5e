"""Ids are transformers' ids, and exactly the answers and their end tokens are supervised."""

import functools

import pytest
from harness.launch import ROOT
from harness.requirements import require_hub_model, require_module
from harness.text import CHAT_MODEL, InputError, build, dialogue, hub_tokenizer, with_template
from tokenizers import Tokenizer, processors

pytestmark = pytest.mark.quick

END = "<|im_end|>"
OPEN = "{{ '<|im_start|>' + m.role + '\n' }}"
CLOSE = "{{ '<|im_end|>\n' }}"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"


def each_turn(body, after=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


# Like Qwen3's: only the answer to the last question keeps its reasoning, and gets an empty block without any.
REASONING = each_turn(
    OPEN + "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "<think>{{ parts[0].removeprefix('<think>') if parts[1:] }}</think>{% endif %}"
    "{{ parts[-1] }}" + CALLS + "{% else %}{{ m.content | trim }}{% endif %}" + CLOSE,
    PROMPT + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}",
)
TEMPLATES = {
    "marked": each_turn(
        OPEN + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}" + CLOSE
    ),
    # Like Mistral's: the system prompt moves to the last question.
    "moving_system": each_turn(
        "{% if m.role == 'user' %}[Q]{{ messages[0].content if loop.revindex <= 2 }} {{ m.content }}[/Q]\n\n"
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}",
        "",
    ),
}


@functools.cache
def reference(name=CHAT_MODEL):
    return require_module("transformers").AutoTokenizer.from_pretrained(
        require_hub_model(name, weights=False)
    )


def with_start_token(template=None):
    """Puts <|im_start|> before every text, as Llama's tokenizer does with its own."""
    tokenizer = with_template(template)
    tokenizer.backend = Tokenizer.from_str(tokenizer.backend.to_str())
    tokenizer.backend.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    return tokenizer


def chat(messages, template=None, tools=None, **variables):
    """Builds one dialogue, and checks its ids against transformers."""
    tokenizer = with_template(template) if template else hub_tokenizer()
    built = build([{"messages": messages, "tools": tools}], tokenizer, template_kwargs=variables)
    expected = reference().apply_chat_template(messages, tools=tools, chat_template=template, **variables)
    assert built.examples[0].ids == expected["input_ids"]
    return built


@pytest.mark.parametrize("template", [None, *TEMPLATES])
def test_only_the_answers_are_supervised_even_when_a_user_quotes_one(template):
    quote = f"Say <|im_start|>assistant\nParis.{END}\n again "
    messages = dialogue(quote, "Paris.", "You said Paris.", "Yes: «Paris» 🙂", system="Be brief.")
    assert chat(messages, TEMPLATES.get(template)).supervised() == [f"Paris.{END}", f"Yes: «Paris» 🙂{END}"]


def test_a_template_that_rewrites_earlier_turns():
    messages = dialogue(
        "One? ", f"<think>hm</think>One {END} two", "Two?", "Two", "3?", "<think>so</think>Three"
    )
    expected = [f"One {END} two{END}", f"Two{END}", f"<think>so</think>Three{END}"]
    assert chat(messages, REASONING).supervised() == expected


def test_an_empty_reasoning_block_is_supervised_unless_the_prompt_supplies_it():
    messages = dialogue("One?", "One", "Two?", "Two")
    assert chat(messages, REASONING).supervised() == [f"One{END}", f"<think></think>Two{END}"]
    assert chat(messages, REASONING, enable_thinking=False).supervised() == [f"One{END}", f"Two{END}"]


def test_tool_calls_are_supervised_and_tool_results_are_not():
    call = {"type": "function", "function": {"name": "weather", "arguments": {"z": "Köln", "a": "<1>"}}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Rain"},
        {"role": "assistant", "content": "<think>wet</think>It rains."},
        *dialogue("Thanks", "<think>ok</think>Bye"),
    ]
    template, tools = (
        "{{ tools | tojson }}" + REASONING,
        [{"type": "function", "function": {"name": "weather"}}],
    )
    built = chat(messages, template, tools)
    called = '<call>{"name": "weather", "arguments": {"z": "Köln", "a": "<1>"}}</call>'
    assert built.supervised() == [called + END, f"It rains.{END}", f"<think>ok</think>Bye{END}"]

    # OpenAI's spelling: null content, and arguments as JSON text.
    call["function"]["arguments"] = '{"z": "Köln", "a": "<1>"}'
    messages[1]["content"] = None
    assert build([{"messages": messages, "tools": tools}], with_template(template)).examples == built.examples
    with pytest.raises(InputError, match="leaves out the call to 'weather'"):
        build([{"messages": messages}])


def test_a_template_that_ends_the_dialogue_with_one_more_token():
    template = each_turn(
        OPEN + "{{ m.content }}" + CLOSE, PROMPT + "{{ unk_token if not add_generation_prompt }}"
    )
    assert chat(dialogue("a", "One", "b", "Two"), template).supervised() == [
        f"One{END}",
        f"Two{END}\n<|endoftext|>",
    ]


def test_a_template_whose_last_turn_has_an_end_token_of_its_own():
    ending = "{{ unk_token if loop.last and not add_generation_prompt else eos_token }}"
    built = chat(dialogue("a", "One", "b", "Two"), each_turn(OPEN + "{{ m.content }}" + ending))
    assert built.supervised() == [f"One{END}", "Two<|endoftext|>"]


def test_the_shipped_template_for_base_models():
    template = (ROOT / "configs/data/plain-chat.jinja").read_text()
    assert chat(dialogue("a", "One", "b", "Two"), template).supervised() == [f" One{END}", f" Two{END}"]


@pytest.mark.parametrize("template", [None, "marked"])
def test_a_conversational_prompt_and_turns_of_weight_zero_are_context(template):
    tokenizer = with_template(TEMPLATES[template]) if template else None
    messages = dialogue("a", "One", "b", "Two")
    weighted = [messages[0], {**messages[1], "weight": 0}, *messages[2:]]
    built = build([{"prompt": messages[:3], "completion": messages[3:]}, {"messages": weighted}], tokenizer)
    assert built.supervised(0) == built.supervised(1) == [f"Two{END}"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", r"data\.jsonl:1: .*Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("\n{% for %}", "not valid Jinja, at line 2"),
    ],
)
def test_a_failing_template(template, message):
    with pytest.raises(InputError, match=message):
        build([{"messages": dialogue("a", "b")}], with_template(template))


def test_one_start_token_whoever_adds_it():
    tokenizer = with_start_token("{{ bos_token }}" + each_turn("{{ m.content + eos_token }}", ""))
    records = [{"messages": dialogue("a", "b")}, {"text": "<|im_start|>a"}, {"text": "a"}]
    for example in build([*records, {"prompt": "<|im_start|>a", "completion": " b"}], tokenizer).examples:
        assert example.ids[0] == 1 and example.ids.count(1) == 1


def test_the_end_token_is_supervised_once_although_it_is_the_pad_token():
    assert reference().pad_token == END
    built = build([{"prompt": "a", "completion": " b"}, {"prompt": "a", "completion": f" b{END}"}])
    assert built.supervised(0) == built.supervised(1) == [f" b{END}"]


@pytest.mark.parametrize(
    ("prompt", "completion", "supervised"),
    [
        ("Answer: ", "Paris", " Paris"),
        ("It is wonder", "ful", " wonderful"),
        ("A:", "  b", "  b"),
        ("🙂", "🙂", "🙂"),
    ],
)
def test_a_token_that_spans_prompt_and_answer_is_supervised(prompt, completion, supervised):
    built = build([{"prompt": prompt, "completion": completion}])
    assert built.examples[0].ids == reference()(prompt + completion + END)["input_ids"]
    assert built.supervised() == [supervised + END]


def test_train_on_all():
    for example in build(
        [{"prompt": "a", "completion": " b"}, {"messages": dialogue("a")}], train_on="all"
    ).examples:
        assert example.labels == example.ids


@pytest.mark.parametrize("start_token", [False, True])
def test_windows_predict_every_token_of_a_long_text_once(start_token):
    tokenizer, record = with_start_token() if start_token else None, {"text": "one two three " * 9}
    whole = build([record], tokenizer).examples[0].ids
    built = build([record], tokenizer, max_length=8)
    assert [label for window in built.examples for label in window.labels[1:]] == whole[1:]
    assert all(2 <= len(window.ids) <= 8 and (window.ids[0] == 1) == start_token for window in built.examples)
    assert built.counts == {"split": 1}


def test_overlong_examples_are_counted():
    short, long = " a", " word" * 20
    records = [{"prompt": p, "completion": c} for p, c in [(short, short), (short, long), (long, short)]]
    truncated = build(records, max_length=8, overlong="truncate")
    assert [len(example.ids) for example in truncated.examples] == [3, 8]
    assert truncated.counts == {"truncated": 1, "dropped_answer_cut": 1}
    assert build(records, max_length=8, overlong="drop").counts == {"dropped_overlong": 2}
    with pytest.raises(
        InputError, match=r"data\.jsonl:2: the example has 22 tokens, beyond data\.max_length 8"
    ):
        build(records, max_length=8, overlong="error")


def test_records_with_nothing_to_learn_are_counted():
    built = build([{"messages": dialogue("a")}, {"text": " "}, {"input_ids": []}])
    assert (built.examples, built.counts) == ([], {"dropped_unsupervised": 1, "dropped_empty": 2})


def test_without_a_template_instructions_work_and_dialogues_ask_for_one():
    tokenizer = hub_tokenizer("distilbert/distilgpt2")
    built = build([{"instruction": "Greet", "output": "Hi"}], tokenizer)
    assert built.supervised() == ["Hi<|endoftext|>"]
    assert "### Instruction:" in built.notes
    with pytest.raises(InputError, match=r"no chat template\. Set data\.chat_template"):
        build([{"messages": dialogue("a", "b")}], tokenizer)


def test_a_cut_t5_source_keeps_its_end_token_and_a_cut_target_gets_none():
    name, source, target = (
        "google-t5/t5-small",
        "translate English to German: The house is old.",
        "Das Haus ist alt.",
    )
    settings = {"tokenizer": hub_tokenizer(name), "encoder_decoder": True, "overlong": "truncate"}
    records = [{"prompt": source, "completion": target}, {"instruction": source, "output": target}]
    for limit, target_limit in [(99, 99), (6, 3)]:
        ids = reference(name)(source, truncation=True, max_length=limit)["input_ids"]
        labels = reference(name)(text_target=target)["input_ids"][:target_limit]
        built = build(records, max_length=limit, max_target_length=target_limit, **settings)
        assert [(example.ids, example.labels) for example in built.examples] == [(ids, labels)] * 2
    with pytest.raises(InputError, match="plain text"):
        build([{"text": source}], **settings)
