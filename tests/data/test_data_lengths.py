"""Long records: what is kept of them, and which side of a held-out share they fall on."""

import hashlib
import random

import pytest
from harness.text import CHAT_MODEL, InputError, build, hub_tokenizer

from upcast.data import encoding


def prose(seed, words):
    rng = random.Random(seed)
    return " ".join(
        rng.choice(["tide", "harbour", "12345", "Zürich 🙂", "it's", "\n\n", "a" * 30]) for _ in range(words)
    )


@pytest.mark.parametrize("name", [CHAT_MODEL, "google-t5/t5-small"])
@pytest.mark.parametrize(
    "text", [prose(0, 3000), "7" * 9000, "ab" * 4000 + " " * 5000 + "c"], ids=["prose", "digits", "runs"]
)
def test_a_long_text_gets_the_ids_of_one_call(name, text, monkeypatch):
    monkeypatch.setattr(encoding, "LONG", 1024)
    monkeypatch.setattr(encoding, "_OVERLAP", 256)
    tokenizer = hub_tokenizer(name)
    pieces = list(encoding.encode_in_pieces(tokenizer, text))
    assert [token for ids, _ in pieces for token in ids] == tokenizer.auto(
        text, add_special_tokens=False
    ).input_ids
    assert len(pieces) > 10 or " tide " not in text


def test_what_will_be_cut_off_is_not_tokenised(monkeypatch):
    tokenizer, sizes = hub_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda texts: sizes.extend(map(len, texts)) or encode(texts))
    built = build([{"prompt": "a", "completion": " tide" * 800_000}], overlong="truncate")
    assert built.examples[0].ids == tokenizer.auto("a" + " tide" * 2047).input_ids
    assert sum(sizes) < 250_000


def test_the_default_refuses_data_in_which_most_answers_lose_their_end():
    short, long = ({"prompt": "a", "completion": " word" * count} for count in (1, 20))
    assert build([short, long], max_length=8).counts == {"truncated": 1}
    with pytest.raises(
        InputError, match=r"2 of 3 answers would lose their end .*data\.jsonl:2.*data\.overlong"
    ):
        build([short, long, long], max_length=8)
    assert build([{"input_ids": [5] * 20}], max_length=8).counts == {"truncated": 1}


def numbered(count):
    return [{"input_ids": [1, number, *[2] * (number % 7)]} for number in range(count)]


def numbers(examples):
    return [example.ids[1] for example in examples]


def test_distinct_records_are_drawn_by_their_position():
    wanted, expected = 10, []
    for index in range(100):
        draw = int.from_bytes(hashlib.sha256(index.to_bytes(8, "little")).digest()[:8], "little")
        if draw % (100 - index) < wanted - len(expected):
            expected.append(index)
    assert numbers(build(numbered(100), fraction=0.1).held_out) == expected


def test_copies_stay_on_one_side():
    once = numbers(build(numbered(50), fraction=0.1).held_out)
    built = build(numbered(50) * 3, fraction=0.1)
    assert numbers(built.held_out) == once * 3
    assert not set(numbers(built.examples)) & set(once)
    respelt = [{"text": f"Tide {n}"} for n in range(30)] + [
        {"Text": f"Tide {n}\r\n", "id": n} for n in range(30)
    ]
    assert len(build(respelt, fraction=0.1).held_out) == 6
    with pytest.raises(InputError, match="only 1 distinct record"):
        build(numbered(1) * 9, fraction=0.1)


def test_a_length_limit_does_not_redraw_the_split():
    whole = numbers(build(numbered(100), fraction=0.2).held_out)
    assert numbers(build(numbered(100), fraction=0.2, max_length=4).held_out) == whole
    kept = numbers(build(numbered(100), fraction=0.2, max_length=4, overlong="drop").held_out)
    assert kept == [number for number in whole if number % 7 < 3]


def predicted(examples):
    return [label for example in examples for label in example.labels[1:]]


@pytest.mark.parametrize("length", [16, 50])
def test_the_windows_of_a_document_stay_together(length):
    documents = [{"text": word * 100} for word in (" tide", " sea", " port", " ship", " moon")]
    built = build(documents, fraction=0.2, max_length=length)
    assert set(predicted(built.examples)) & set(predicted(built.held_out)) == {2}  # the end token
    assert predicted(built.held_out) == predicted(build(documents, fraction=0.2).held_out)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("length", [64, 2048])
def test_of_too_few_documents_the_end_is_held_out(count, length):
    documents = [{"text": prose(seed, 900)} for seed in range(count)]
    whole = predicted(build(documents).examples)
    built = build(documents, fraction=0.1, max_length=length)
    assert predicted(built.examples) + predicted(built.held_out) == whole
    assert len(predicted(built.held_out)) == (len(whole) + count) // 10
