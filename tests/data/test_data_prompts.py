"""Prompts for generation: what each kind of record asks, and what it expects."""

import json

import pytest
from harness import chat_templates
from harness.launch import write_jsonl
from harness.text import SETTINGS, InputError, build, dialogue, hub_tokenizer

from upcast.data.prompts import Prompter

T5 = "google-t5/t5-small"
ASKED = dialogue("Hi", "Hello", "Why?", system="Be brief.")
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Because.", "No."))


def prompter(tokenizer=None, rows=60_000, **settings):
    settings = SETTINGS | {"window": 2048, "length_is_the_models": True} | settings
    return Prompter(tokenizer, settings, rows)


@pytest.fixture
def read(tmp_path):
    def read(records, tokenizer=hub_tokenizer, most=None, **settings):
        file = write_jsonl(tmp_path / "a.jsonl", records) if isinstance(records, list) else records
        return prompter(tokenizer(), **settings).read(
            "generate.prompts", [str(file)], SETTINGS | settings, None, most
        )

    return read


def chat_ids(messages, **options):
    return hub_tokenizer().auto.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": ASKED + GOOD}, "Because."),
        ({"messages": [*ASKED, {**GOOD[0], "weight": 0}], "train": False}, "Because."),
        ({"prompt": ASKED, "completion": GOOD}, "Because."),
        ({"prompt": ASKED, "completion": GOOD, "label": True}, "Because."),
        ({"prompt": ASKED, "completion": BAD, "label": False}, None),
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, "Because."),
        ({"prompt": "Hi", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "Because."),
        (
            {
                "system": "Be brief.",
                "history": [["Hi", "Hello"]],
                "instruction": "Why?",
                "output": "Because.",
            },
            "Because.",
        ),
        ({"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Why?"}, None),
        ({"messages": ASKED}, None),
        ({"messages": ASKED, "label": "spam"}, None),
        ({"prompt": ASKED}, None),
        ({"prompt": ASKED, "completion": None}, None),
    ],
)
def test_a_dialogue_of_any_shape_gets_the_generation_prompt(read, record, expected):
    (prompt,) = read([record])
    assert prompt["ids"] == chat_ids(ASKED)
    assert prompt["text"] == "system: Be brief.\n\nuser: Hi\n\nassistant: Hello\n\nuser: Why?"
    assert prompt["expected"] == expected
    assert prompt["expected_ids"] == (
        hub_tokenizer().auto(expected + "<|im_end|>").input_ids if expected else []
    )
    assert prompt["origin"].endswith("a.jsonl:1")


@pytest.mark.parametrize(
    ("record", "text", "expected"),
    [
        ({"prompt": "The sky is", "completion": " blue"}, "The sky is", " blue"),
        ({"prompt": "The sky is", "chosen": " blue", "rejected": " red"}, "The sky is", " blue"),
        ({"chosen": "The sky is grey", "rejected": "The sky is green"}, "The sky is", " grey"),
        (
            {"chosen": "\n\nHuman: Hi\n\nAssistant: I do", "rejected": "\n\nHuman: Hi\n\nAssistant: I can"},
            "\n\nHuman: Hi\n\nAssistant:",
            " I do",
        ),
        ({"prompt": "The sky is"}, "The sky is", None),
        ({"text": "The sky is", "label": 3}, "The sky is", None),
        ({"segments": [{"text": "A:", "label": False}, {"text": " b", "label": True}]}, "A:", " b"),
    ],
)
def test_text_is_continued_as_it_is(read, record, text, expected):
    (prompt,) = read([record])
    assert (prompt["ids"], prompt["text"]) == (hub_tokenizer().auto(text).input_ids, text)
    assert prompt["expected"] == expected


@pytest.mark.parametrize("name", ["LLAMA_3", "QWEN_3", "GEMMA", "MISTRAL", "DEEPSEEK_R1", "GPT_OSS"])
def test_generation_sft_and_dpo_see_one_prompt_and_one_answer(read, name):
    tokenizer = chat_templates.tokenizer_for(getattr(chat_templates, name))
    (prompt,) = read([{"messages": ASKED + GOOD}], lambda: tokenizer)
    (trained,) = build([{"prompt": ASKED, "completion": GOOD}], tokenizer).examples
    (pair,) = build([{"prompt": ASKED, "chosen": GOOD, "rejected": BAD}], tokenizer, objective="dpo").examples
    assert prompt["ids"] == pair.parts[0]
    assert trained.ids == pair.parts[0] + pair.parts[1]
    assert prompt["expected_ids"] == [label for label in trained.labels if label != -100]


def test_tools_and_variables_reach_the_template(read):
    tokenizer = chat_templates.tokenizer_for(chat_templates.LLAMA_3)
    record = {"messages": [*dialogue("When?"), chat_templates.calling()], "tools": [chat_templates.TOOL]}
    (prompt,) = read([record], lambda: tokenizer)
    assert prompt["ids"] + prompt["expected_ids"] == build([record], tokenizer).examples[0].ids
    assert prompt["expected"] == 'tide{"port": "Hull"}'


def test_ids_need_no_tokenizer(read):
    records = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 8, 9, 3], "labels": [-100, 6, -100, 8, 9, -100]},
        {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "label": 2},
        {"prompt_ids": [5, 6]},
        {"prompt_ids": [5, 6], "completion_ids": [7], "label": True},
        {"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]},
    ]
    prompts = read(records, lambda: None)
    assert [(prompt["ids"], prompt["expected_ids"]) for prompt in prompts] == [
        *(([5, 6, 7], []), ([5, 6, 7], [8, 9]), ([5, 6], [])),
        *(([5, 6], []), ([5, 6], [7]), ([5, 6], [7, 8])),
    ]
    assert {(prompt["text"], prompt["expected"]) for prompt in prompts} == {(None, None)}


def test_an_encoder_decoder_gets_its_source(read):
    auto = hub_tokenizer(T5).auto
    records = [{"question": "Why?", "answer": "So."}, {"prompt": "Why?"}, {"text": "Why?"}]
    prompts = read(records, lambda: hub_tokenizer(T5), encoder_decoder=True)
    assert [prompt["ids"] for prompt in prompts] == [auto("Why?").input_ids] * 3
    assert prompts[0]["expected_ids"] == auto("So.").input_ids


def test_tables_and_lines_give_one_prompt_each_in_order(read, tmp_path):
    (tmp_path / "a.csv").write_text("id,Question\n1,Why?\n2,Why?\n3,How?\n")
    assert [prompt["ids"] for prompt in read(tmp_path / "a.csv")] == [
        chat_ids(dialogue(text)) for text in ("Why?", "Why?", "How?")
    ]
    (tmp_path / "a.txt").write_text("One\n\nTwo\nThree\n")
    assert [(p["text"], p["origin"][-1]) for p in read(tmp_path / "a.txt", most=2)] == [
        ("One", "1"),
        ("Two", "3"),
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": " word" * 65}, "has 65 tokens, beyond the model's 64 positions"),
        ({"text": " word" * 100_000}, "has at least .* tokens"),
        ({"input_ids": [5] * 65}, "has 65 tokens"),
        ({"prompt": ""}, "is empty"),
        ({"prompt": None}, "null or empty"),
        ({"question": " "}, "is empty"),
        ({"input_ids": []}, "is empty"),
        ({"messages": GOOD}, "no prompt"),
        ({"input_ids": [5, 60_000]}, "the token id 60000, and the vocabulary has 60000"),
        ({"source": "Why?"}, "data.columns"),
    ],
)
def test_a_prompt_that_cannot_be_answered_is_refused_with_its_place(read, record, message):
    with pytest.raises(InputError, match=rf"a\.jsonl:2: .*{message}"):
        read([{"prompt": " word" * 64}, record], max_length=64)


def test_a_chat_goes_through_the_template_if_there_is_one():
    messages = [(turn["role"], turn["content"].encode()) for turn in ASKED]
    assert prompter(hub_tokenizer()).encode_chat(messages) == chat_ids(ASKED)
    for name, is_t5 in (("distilbert/distilgpt2", False), (T5, True)):
        plain = prompter(hub_tokenizer(name), encoder_decoder=is_t5)
        assert not plain.takes_dialogues
        assert plain.encode_chat(messages) == hub_tokenizer(name).auto("Be brief.\n\nWhy?").input_ids
    with pytest.raises(InputError, match="not UTF-8"):
        prompter(hub_tokenizer()).encode_chat([("user", b"\xff")])


def test_answers_are_decoded_as_transformers_does():
    auto = hub_tokenizer().auto
    ids = auto(json.dumps("Zürich 🙂 , it 's", ensure_ascii=False) + "<|im_end|>").input_ids
    spare_row = len(auto) + 5
    assert [prompter(hub_tokenizer()).decode([*ids, spare_row])] == auto.batch_decode(
        [ids], skip_special_tokens=True
    )


def test_the_training_columns_do_not_ask_a_prompt_for_its_answer(read):
    columns = {"question": "q", "answer": "a", "system": "s"}
    records = [{"s": "Be brief.", "q": "Why?"}, {"messages": dialogue("Why?", system="Be brief.")}]
    expected = chat_ids(dialogue("Why?", system="Be brief."))
    assert [prompt["ids"] for prompt in read(records, columns=columns)] == [expected] * 2
    with pytest.raises(InputError, match="the field 's' is missing"):
        read([{"q": "Why?"}], columns=columns)
