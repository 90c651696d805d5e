"""Each field of a record reaches the tokens, is refused, or is named as unused."""

import json

import pytest
from harness.chat_templates import QWEN_3, calling, tokenizer_for
from harness.text import InputError, build, dialogue, hub_tokenizer

pytestmark = pytest.mark.quick

PAIRS = [{"prompt": "2 + 2 =", "completion": "4"}, {"prompt": "a\tb", "completion": " c 🙂"}]


def test_columns_map_other_names(tmp_path):
    expected = build(PAIRS).examples
    nested = [{"text": "spare", "pair": {"en": p["prompt"], "de": p["completion"]}} for p in PAIRS]
    assert build(nested, columns={"prompt": "pair.en", "completion": "pair.de"}).examples == expected
    path = tmp_path / "a.csv"
    path.write_text("Prompt,Answer\n" + "".join(f"{p['prompt']},{p['completion']}\n" for p in PAIRS))
    assert build(path, columns={"completion": "answer"}).examples == expected
    with pytest.raises(InputError, match=r"data\.jsonl:1: the field 'anwser' is missing"):
        build(PAIRS, columns={"completion": "anwser"})
    with pytest.raises(InputError, match="'source' is not a field of Upcast's"):
        build(PAIRS, columns={"source": "prompt"})


def test_one_dialogue_in_every_layout(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    words = ["Be brief.", "Hi", "Hello", "Add\n\n1 and 2", "3"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, words, strict=True)]
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    share_gpt = [{"from": speakers[m["role"]], "value": m["content"]} for m in messages]
    parts = [{**m, "content": [{"type": "text", "text": m["content"]}], "tool_calls": None} for m in messages]
    alpaca = {
        "instruction": "Add",
        "input": "1 and 2",
        "output": "3",
        "history": [words[1:3]],
        "text": "spare",
    }
    layouts = [
        {"messages": messages, "prompt": "spare"},
        {"messages": json.dumps(messages)},
        {"messages": parts},
        {"conversations": share_gpt},
        {"conversations": share_gpt[1:], "system": words[0]},
        {**alpaca, "system": words[0]},
    ]
    first, *others = build(layouts).examples
    assert others == [first] * 5
    renamed = [{"chat": [{"who": m["role"].title(), "says": m["content"]} for m in messages]}]
    assert build(renamed, columns={"messages": "chat", "role": "who", "content": "says"}).examples == [first]


@pytest.mark.parametrize("absent", [None, "", float("nan")])
def test_a_null_optional_field_is_absent(absent):
    record = {"instruction": "Greet", "output": "Hi"}
    assert build([{**record, "input": absent, "system": absent}]).examples == build([record]).examples


USER = {"role": "user", "content": "a"}
BAD_RECORDS = [
    ({"prompt": "a", "completion": None}, "'completion' is null"),
    ({"prompt": "a", "text": "b"}, "'completion' is missing"),
    ({"instruction": "a", "output": None, "text": "b"}, "'output' is null"),
    ({"text": ["a"]}, "'text' must be text"),
    ({"text": "\ud83d"}, "half of a surrogate pair"),
    ({"en": "a", "de": "b"}, r"'en', 'de'.*data\.columns, such as {question: "),
    ({"messages": [USER, {"role": "robot", "content": "b"}]}, "message 2 .* unknown role 'robot'"),
    ({"messages": [USER, {"role": "assistant", "content": None}]}, "message 2 .* null or no 'content'"),
    ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
    ({"messages": "hello"}, "'messages' must be a list"),
    ({"messages": []}, "no messages"),
    ({"input_ids": [1, 2.5]}, "'input_ids' must hold token ids"),
    ({"input_ids": [1, -100]}, "'input_ids' must hold token ids"),
    ({"input_ids": [1, 2], "labels": [1, -1]}, "'labels' must hold token ids or -100"),
    ({"input_ids": [1, 2], "labels": [2]}, "'labels' has 1 entries"),
    ({"input_ids": [1, 0], "attention_mask": [1]}, "'attention_mask'"),
    (17, "must be an object"),
]


@pytest.mark.parametrize(("record", "message"), BAD_RECORDS)
def test_a_bad_record_gives_file_line_and_field(record, message):
    with pytest.raises(InputError, match=rf"data\.jsonl:2: .*{message}"):
        build([PAIRS[0], record, PAIRS[1]])


def test_padding_that_the_mask_hides_is_removed():
    record = {"input_ids": [0, 5, 6, 0], "labels": [0, 5, 6, -100], "attention_mask": [0, 1, 1, 0]}
    assert build([record]).examples == build([{"input_ids": [5, 6]}]).examples


@pytest.mark.parametrize(
    ("record", "same_as"),
    [
        (
            {"system": "Be brief.", "prompt": "a", "completion": "b"},
            {"prompt": "Be brief.\n\na", "completion": "b"},
        ),
        (
            {"instruction": "Who?", "context": "Ann.", "response": "b"},
            {"messages": dialogue("Who?\n\nAnn.", "b")},
        ),
        (
            {"instruction": "Who?", "context": "Ann.", "output": "b"},
            {"messages": dialogue("Who?\n\nAnn.", "b")},
        ),
        ({"question": "a", "answer": "b"}, {"messages": dialogue("a", "b")}),
        (
            {"system_prompt": "s", "question": "a", "response": "b"},
            {"messages": dialogue("a", "b", system="s")},
        ),
        (
            {"query": "c", "response": "d", "history": [["a", "b"]]},
            {"messages": dialogue("a", "b", "c", "d")},
        ),
        ({"conversation": [{"human": "a", "assistant": "b"}]}, {"messages": dialogue("a", "b")}),
        ({"problem": "a", "solution": "So 4.", "answer": "4"}, {"messages": dialogue("a", "So 4.")}),
        ({"instruction": "a", "output": "b", "prompt": "Q: a A:"}, {"messages": dialogue("a", "b")}),
        ({"instruction": "", "question": "a", "output": "b"}, {"messages": dialogue("a", "b")}),
        (
            {"question": "Who?", "prompt": "Ann. Who?", "answer": "b"},
            {"messages": dialogue("Ann. Who?", "b")},
        ),
        ({"question": "a", "choices": [10, 12], "answer": 1}, {"messages": dialogue("a\n\n10\n12", "1")}),
        (
            {"messages": dialogue("a", [{"text": "b"}, {"text": "c", "thought": False}])},
            {"messages": dialogue("a", "bc")},
        ),
        ({"response": "a"}, {"text": "a"}),
        ({"text": "a", "images": [], "label": None}, {"text": "a"}),
        (
            {"input_ids": [4, 5, 6], "completion_mask": [0, 0, 1]},
            {"input_ids": [4, 5, 6], "labels": [-100, -100, 6]},
        ),
    ],
)
def test_what_a_record_means(record, same_as):
    assert build([record]).examples == build([same_as]).examples


def test_segments_are_used_as_they_are_written():
    built = build([{"segments": [{"label": False, "text": "a"}, {"label": True, "text": " b<|im_end|>"}]}])
    assert (built.text(), built.supervised()) == ("a b<|im_end|>", [" b<|im_end|>"])


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"prompt": "2+2?", "completion": "5", "label": False}, ["label"]),
        ({"text": "Dull.", "label": 0}, ["label"]),
        ({"input_ids": [5, 6], "label": 1}, ["label"]),
        ({"messages": dialogue("a", "b"), "chosen": "c", "rejected": "d"}, ["chosen", "rejected"]),
        ({"messages": dialogue("a", "b"), "rejected_response": "d"}, ["rejected_response"]),
        ({"messages": dialogue("a", "b"), "images": ["cat.png"]}, ["images"]),
        ({"query": "<img>cat.png</img>What?", "response": "b"}, ["images"]),
        ({"messages": dialogue([{"type": "image"}, {"type": "text", "text": "a"}], "b")}, ["image"]),
        ({"messages": dialogue("Who?", "b"), "context": "Ann."}, ["context"]),
        ({"prompt": "Who?", "completion": "b", "history": [["c", "d"]]}, ["history"]),
        ({"prompt": "Good or bad: ", "input": "dull", "completion": "b"}, ["input"]),
        ({"question": "a", "options": {"A": 12}, "answer": "A"}, ["options"]),
        ({"messages": dialogue("a", "b", "c"), "response": "d"}, ["response"]),
        ({"messages": dialogue("a", "b"), "should_train": False}, ["should_train"]),
        ({"messages": dialogue("a", "b"), "image_paths": ["cat.png"]}, ["image_paths"]),
        ({"input_ids": [5, 6], "label_mask": [0, 1]}, ["label_mask"]),
        ({"text": "Who?", "answer": "Ann"}, ["answer"]),
        ({"question": "a", "response": "Four", "answer": "Five"}, ["answer"]),
        ({"text": "a", "completion_mask": [0, 1]}, ["completion_mask"]),
    ],
)
def test_a_field_that_changes_the_meaning_is_refused_unless_it_is_ignored(record, names):
    with pytest.raises(InputError, match=rf"data\.jsonl:1: .*'{names[-1]}' to data\.ignore"):
        build([record])
    assert len(build([record], ignore=names).examples) == 1


def test_a_label_that_data_columns_maps_is_an_answer():
    built = build([{"text": "Dull.", "label": "bad"}], columns={"question": "text", "answer": "label"})
    assert built.supervised() == ["bad<|im_end|>"]


def test_the_fields_beside_a_nested_one_count_too():
    with pytest.raises(InputError, match="'label'"):
        build(
            [{"data": {"q": "a", "a": "b", "label": False}}],
            columns={"question": "data.q", "answer": "data.a"},
        )


def test_unused_fields_are_named_once_with_their_count():
    messages = dialogue([{"type": "text", "text": "a", "lang": "en"}], "b")
    messages[1]["mood"] = "calm"
    records = [{"messages": messages, "id": number, "source": None} for number in range(3)]
    assert build(records).facts["notes"] == {
        f"{owners} with the field '{name}', which training does not use": 3
        for owners, name in [("parts", "lang"), ("records", "id"), ("turns", "mood")]
    }
    assert build(records, ignore=["ID", "lang", "mood"]).facts["notes"] == {}
    assert "'fr'" in build([{"pair": {"en": "a", "fr": "b"}}], columns={"text": "pair.en"}).notes
    assert len(build([{"text": "a", f"field{n}": 1} for n in range(500)]).facts["notes"]) == 41


def test_joined_strings_are_pointed_out_where_there_is_a_template():
    assert "joined as they are, without the chat template" in build(PAIRS).notes


def test_nesting_has_a_limit():
    deep = "[" * 101 + "]" * 101
    for record in ({"text": "a", "more": json.loads(deep)}, {"messages": deep}, {"messages": "[" * 10**5}):
        with pytest.raises(InputError, match=r"data\.jsonl:1: .*limit of 100 levels"):
            build([record])


def test_nulls_that_a_table_added_do_not_reach_the_template():
    def record(arguments, properties):
        tool = {"name": "tide", "parameters": {"properties": properties}}
        return {"messages": [USER, calling("", arguments)], "tools": [tool]}

    schema = {"port": {"type": "string", "default": None}, "day": {"type": "string"}}
    padded = {"port": {**schema["port"], "enum": None}, "day": schema["day"], "city": None}
    records = [
        record({"port": "Hull", "day": None}, schema),
        record({"port": "Hull", "day": None, "city": None}, padded),
    ]
    built = build(records, tokenizer_for(QWEN_3))
    assert built.examples[0] == built.examples[1]
    assert '"default": null' in built.text() and '"day": null' in built.text()


def test_unknown_characters_are_masked_counted_and_past_a_share_refused():
    settings = {"tokenizer": hub_tokenizer("google-t5/t5-small"), "encoder_decoder": True}
    odd, plain = {"prompt": "a", "completion": '{"a": 1}'}, {"prompt": "a", "completion": "b <unk>"}
    built = build([odd] + [plain] * 9, **settings)
    assert built.counts == {"unknown_characters": 1}
    assert built.examples[0].labels.count(-100) == 2 and 2 not in built.examples[0].labels
    assert 2 in built.examples[1].labels
    for record in (odd, {"prompt": "{a}", "completion": "b"}):
        with pytest.raises(InputError, match=r'(?s)1 of 2 records.*model\.new_tokens: \["{", "}"\]'):
            build([record, plain], **settings)
    assert build([odd], ignore=["unknown_characters"], **settings).counts == {"unknown_characters": 1}


def test_a_cell_that_only_looks_like_a_list_or_is_one_in_pythons_syntax(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("instruction,input,output,images\nSort,[],Empty,[]\n")
    assert build(path).examples == build([{"instruction": "Sort", "input": "[]", "output": "Empty"}]).examples
    path.write_text(f'prompt,completion\n"{[USER]}",b\n')
    with pytest.raises(InputError, match=r"a\.csv:2: .*Python's syntax"):
        build(path)
