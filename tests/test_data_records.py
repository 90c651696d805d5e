"""Each field of a record reaches the tokens, is refused, or is named as unused."""

import json

import pytest
from harness.text import InputError, build, dialogue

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
