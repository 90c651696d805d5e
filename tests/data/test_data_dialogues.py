"""What a dialogue says reaches the tokens in the form that inference shows, or the dialogue is refused."""

import json

import pytest
from harness.chat_templates import (
    DEEPSEEK_R1,
    GEMMA,
    GPT_OSS,
    LLAMA_3,
    MISTRAL,
    QWEN_3,
    TOOL,
    calling,
    tokenizer_for,
    transformers_ids,
    transformers_text,
)
from harness.text import InputError, build, dialogue, hub_tokenizer, with_template

from upcast.data.template import Template

pytestmark = pytest.mark.quick

WHY = "Five sevens are 35."
QUESTION = {"role": "user", "content": "When?"}
RESULT = {"role": "tool", "content": "Noon"}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(template, messages, record=None, **settings):
    return build([{"messages": messages, **(record or {})}], tokenizer_for(template), **settings)


def assert_as_transformers(built, template, messages, **options):
    assert built.examples[0].ids == transformers_ids(transformers_text(template, messages, **options))


@pytest.mark.parametrize(
    ("last", "learned"),
    [
        (answer(f"<think>{WHY}</think>42"), f"{WHY}</think>42"),
        (answer(f"<think>\n{WHY}\n</think>\n\n42"), f"{WHY}\n</think>\n\n42"),
        (answer(f"{WHY}</think> 42"), f"{WHY}</think> 42"),
        (answer("42", reasoning=WHY), f"{WHY}\n</think>\n\n42"),
        (answer("42"), "</think>\n\n42"),
        (answer("<table>"), "</think>\n\n<table>"),
    ],
)
def test_the_last_answer_follows_a_prompt_that_opens_its_reasoning(last, learned):
    earlier = dialogue("a", "<think>old</think>One", "b")
    built = chat(DEEPSEEK_R1, [*earlier, last])
    prompt = transformers_ids(transformers_text(DEEPSEEK_R1, earlier, add_generation_prompt=True))
    assert built.examples[0].ids[: len(prompt)] == prompt
    assert built.supervised() == ["One<|turn|>", f"{learned}<|turn|>"]
    assert built.text().count("<think>") == 1
    assert "earlier answers without their reasoning" in built.notes


@pytest.mark.parametrize(("template", "name"), [(QWEN_3, "reasoning_content"), (GPT_OSS, "thinking")])
@pytest.mark.parametrize("given", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_goes_to_the_template_under_the_name_that_it_reads(template, name, given):
    def messages(key):
        return [QUESTION, answer("One", **{key: "old"}), QUESTION, answer("42", **{key: WHY})]

    built = chat(template, messages(given))
    assert_as_transformers(built, template, messages(name))
    first, last = built.supervised()
    assert first.endswith("One<|turn|>") and WHY in last
    beside = build([{"question": "When?", "answer": "42", given: WHY}], tokenizer_for(template))
    assert_as_transformers(beside, template, messages(name)[2:])


def test_a_token_inside_an_answer_is_no_stop_token():
    messages = [QUESTION, answer("One"), QUESTION, calling(), RESULT, answer("Two")]
    assert sorted(chat(GPT_OSS, messages).end_tokens) == ["<|call|>", "<|done|>"]
    assert sorted(chat(GPT_OSS, messages, train_on="all").end_tokens) == ["<|call|>", "<|done|>"]
    assert chat(GPT_OSS, messages[:3]).end_tokens == ["<|done|>"]


def test_an_answer_that_a_later_one_follows_is_history_even_if_that_one_is_not_learned():
    messages = [QUESTION, answer("One", reasoning_content="old"), QUESTION, answer("Two", weight=0)]
    assert_as_transformers(chat(QWEN_3, messages), QWEN_3, messages)


def test_reasoning_that_a_template_has_no_place_for_is_refused():
    messages = [QUESTION, answer("42", thinking=WHY)]
    with pytest.raises(InputError, match=r"data\.jsonl:1: .*'thinking' to data\.ignore"):
        chat(LLAMA_3, messages)
    assert chat(LLAMA_3, messages, ignore=["thinking"]).supervised() == ["42<|turn|>"]
    with pytest.raises(InputError, match=r"'reasoning' would not reach the model.*data\.ignore"):
        build([{"prompt": "When?", "completion": "42", "reasoning": WHY}])


def test_a_question_after_the_last_answer_does_not_cost_its_reasoning():
    assert WHY in chat(QWEN_3, [QUESTION, answer("42", reasoning=WHY), QUESTION]).supervised()[0]


def test_a_system_prompt_that_only_the_generation_prompt_shows():
    messages = dialogue("a", "One", "b", "Two", system="Be brief.")
    built = chat(MISTRAL, messages)
    assert (
        built.text() == transformers_text(MISTRAL, messages[:-1], add_generation_prompt=True) + "Two<|turn|>"
    )
    assert built.supervised() == ["One<|turn|>", "Two<|turn|>"]


SKIPS = "{% for m in messages if KEPT %}<|head|>{{ m.content }}<|turn|>{% endfor %}"


@pytest.mark.parametrize("template", [GEMMA, SKIPS.replace("KEPT", "m.role != 'system'")])
def test_a_system_turn_without_a_place_joins_the_first_question(template):
    built = chat(template, dialogue("a", "One", system="Be brief."))
    assert_as_transformers(built, template, dialogue("Be brief.\n\na", "One"))
    assert "system turns put at the start" in built.notes


@pytest.mark.parametrize(
    ("template", "messages", "record", "message"),
    [
        (SKIPS.replace("KEPT", "m.role != 'user'"), dialogue("a", "a"), {}, "the user's turns"),
        (SKIPS.replace("KEPT", "m.role != 'tool'"), [QUESTION, RESULT, answer("b")], {}, "a tool turn"),
        (
            SKIPS.replace("KEPT", "1").replace("content", "content[:15]"),
            dialogue("a " * 9 + "z", "b"),
            {},
            "a user",
        ),
        (DEEPSEEK_R1, dialogue("a", "b"), {"tools": [TOOL]}, "the tools.*'tools' to data.ignore"),
        (GEMMA, dialogue("a", "b"), {"documents": [{"text": "Tides"}]}, "the documents"),
        (LLAMA_3, [QUESTION, calling("Let me see")], {}, "the text beside a tool call"),
        (
            GPT_OSS,
            [QUESTION, {**calling(), "tool_calls": [TOOL["function"], {"name": "moon"}]}],
            {},
            "the call to 'moon'",
        ),
    ],
)
def test_words_that_a_template_leaves_out_are_refused(template, messages, record, message):
    with pytest.raises(InputError, match=f"the chat template leaves out {message}"):
        chat(template, messages, record)


def test_what_is_left_out_on_purpose():
    built = chat(LLAMA_3, [QUESTION, calling("Let me see")], ignore=["text_beside_calls"])
    assert_as_transformers(built, LLAMA_3, [QUESTION, calling()])
    built = chat(DEEPSEEK_R1, dialogue("a", "b", system="c"), {"tools": [TOOL]}, ignore=["tools", "system"])
    assert built.examples == chat(DEEPSEEK_R1, dialogue("a", "b")).examples


@pytest.mark.parametrize("call", [calling(None, '{"port": "Hull"}'), calling("", {"port": "Hull"})])
def test_a_template_that_reads_arguments_as_text_and_content_as_null(call):
    template = DEEPSEEK_R1.replace("<think>\n", "")
    built = chat(template, [QUESTION, call, RESULT, answer("At noon")])
    assert_as_transformers(
        built, template, [QUESTION, calling(None, '{"port": "Hull"}'), RESULT, answer("At noon")]
    )
    assert built.supervised()[0] == 'tide:{"port": "Hull"}<|turn|>'


@pytest.mark.parametrize("mark", ["weight", "loss", "train", "loss_weight", "training", "loss_scale"])
@pytest.mark.parametrize("value", [False, 0, "false"])
def test_a_turn_marked_as_not_to_be_learned(mark, value):
    messages = [QUESTION, answer("Thirty-six.", **{mark: value}), QUESTION, answer("35", **{mark: 1})]
    assert chat(LLAMA_3, messages).supervised() == ["35<|turn|>"]
    assert "Thirty-six" not in "".join(chat(LLAMA_3, messages, train_on="all").supervised())
    marked = build([{"messages": dialogue("a", "b"), mark: value}, {"text": "a", mark: True}])
    assert (len(marked.examples), marked.counts) == (1, {"dropped_marked": 1})


@pytest.mark.parametrize("marks", [{"weight": 0.5}, {"loss": "maybe"}, {"mask": True}])
def test_a_mark_that_cannot_be_obeyed_is_refused(marks):
    with pytest.raises(InputError, match=f"'{next(iter(marks))}' to data.ignore"):
        chat(LLAMA_3, [QUESTION, answer("b", **marks)])


def test_marks_on_parts_ranges_and_questions():
    parts = [{"type": "text", "text": "Wrong.", "train": False}, {"type": "text", "text": " Right."}]
    detail = [
        {"begin_offset": 0, "end_offset": 5, "train": False},
        {"begin_offset": 6, "end_offset": 12, "train": True},
    ]
    for last in (answer(parts), answer("Wrong. Right.", train_detail=detail)):
        assert chat(LLAMA_3, [QUESTION, last]).supervised() == [" Right.<|turn|>"]
    quoted = chat(QWEN_3, [QUESTION, answer(parts, reasoning="Wrong. Right.")])
    assert quoted.supervised() == ["<think>\nWrong. Right.\n</think>\n\n", " Right.<|turn|>"]
    assert chat(LLAMA_3, [{**QUESTION, "train": True}, answer("b")]).supervised() == ["When?", "b<|turn|>"]
    assert chat(LLAMA_3, [{**QUESTION, "weight": 1}, answer("b")]).supervised() == ["b<|turn|>"]


def test_a_template_without_an_end_token_gets_one_and_is_saved():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    messages = dialogue("a", "One", "b", "Two")
    built = chat(template, messages)
    assert built.supervised() == [" One<|im_end|>", " Two<|im_end|>"]
    assert built.end_tokens == ["<|im_end|>"]
    saved = built.facts["templates"]["default"]
    assert_as_transformers(built, saved, messages)
    again = chat(saved, messages)
    assert (again.examples, again.facts["templates"]) == (built.examples, {})


def test_the_layout_of_instructions_is_saved_and_gives_the_ids_of_its_text():
    base = hub_tokenizer("distilbert/distilgpt2")
    record = {"system": "Be brief.", "instruction": "Greet", "output": "Hi"}
    built = build([record], base)
    plain = {"prompt": "Be brief.\n\n### Instruction:\nGreet\n\n### Response:\n", "completion": "Hi"}
    assert built.examples == build([plain], base).examples
    assert (
        build([record], with_template(built.facts["templates"]["default"], base)).examples == built.examples
    )


def test_a_call_that_nothing_would_end_is_refused():
    template = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}\n{% endfor %}"
    )
    with pytest.raises(InputError, match="ends a tool call with no token"):
        chat(template, [QUESTION, calling(), RESULT, answer("b")])


@pytest.mark.parametrize("otherwise", ["", " if messages[-1].role == 'user' else '<|head|>user<|body|>'"])
def test_a_template_that_always_prints_the_next_header(otherwise):
    template = SKIPS.replace("KEPT", "1").replace("<|head|>", "<|head|>{{ m.role }}<|body|>")
    built = chat(
        template + "{{ '<|head|>assistant<|body|>'" + otherwise + " }}", dialogue("a", "One", "b", "Two")
    )
    assert (built.supervised(), built.end_tokens) == (["One<|turn|>", "Two<|turn|>"], ["<|turn|>"])


@pytest.mark.parametrize("template", [LLAMA_3, QWEN_3, GEMMA, MISTRAL, DEEPSEEK_R1, GPT_OSS])
@pytest.mark.parametrize("exchange", ["plain", "calls"])
def test_the_rendered_text_grows_in_step_with_the_turns(template, exchange, monkeypatch):
    def rendered(turns):
        sizes = []
        render = Template.render
        with monkeypatch.context() as patch:
            patch.setattr(
                Template, "render", lambda *a, **k: sizes.append(len(text := render(*a, **k))) or text
            )
            is_plain = exchange == "plain" or template == GEMMA
            messages = (
                dialogue("a", "b") * turns
                if is_plain
                else [QUESTION, *[calling(), RESULT] * turns, answer("b")]
            )
            assert len(chat(template, messages, max_length=10**6).supervised()) == turns + (not is_plain)
        return sum(sizes)

    assert rendered(100) < 11 * rendered(10)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "limit of 0.2 seconds",
        ),
        ("{{ 'a' * (messages | length * 10**10) }}", "limit of 1 GiB"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_a_template_that_does_not_end(template, message, monkeypatch):
    monkeypatch.setattr("upcast.data.template._MAX_SECONDS", 0.2 if "seconds" in message else 10)
    with pytest.raises(InputError, match=rf"data\.jsonl:1: .*{message}"):
        chat(template, dialogue("a", "b"))


def test_a_name_in_a_refusal_cannot_steer_the_terminal():
    tool = json.loads(json.dumps(TOOL).replace("tide", "\\u001b[2J"))
    with pytest.raises(InputError) as refusal:
        chat(GEMMA, [QUESTION, {**calling(), "tool_calls": [tool["function"]]}])
    assert "\\x1b[2J" in str(refusal.value) and "\x1b" not in str(refusal.value)
