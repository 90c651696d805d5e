"""What one record of a text file is, and when the user has to say so."""

import random
import re
import textwrap

import pytest
from harness.text import InputError, build

from upcast.data.wrapping import find_wrapping

PROSE = (
    "The ferry left Hull an hour late, because the tide had turned before the last of the lorries was "
    "aboard. Nobody on deck seemed to mind. A woman with a basket of lamps counted them twice, and then "
    "asked the mate whether the crossing would be rough. He said that it depended on what she was used "
    "to, which told her nothing at all. By midnight the wind had dropped, and the lights of the rigs "
    "stood over the water like a town that somebody had forgotten to finish. She slept until the engines "
    "changed their note."
)
WORDS = re.findall(r"\w+", PROSE.lower())
SENTENCES = re.findall(r"\w.*?\.", PROSE)


def phrases(fewest, most, count=200, words=WORDS):
    chance = random.Random(0)
    return [" ".join(chance.choices(words, k=chance.randint(fewest, most))) for _ in range(count)]


def texts(tmp_path, name, contents, **settings):
    (tmp_path / name).write_bytes(contents.encode())
    built = build(tmp_path / name, **settings)
    return [built.tokenizer.backend.decode(example.ids) for example in built.examples]


TEXT = "\r\nOne,\r\n  two.\r\n \r\n\r\n\ufeffThree.\r\n"
LINES, PARAGRAPHS = ["One,", "  two.", "Three."], ["One,\n  two.", "Three."]
WHOLE = ["One,\n  two.\n \n\n\ufeffThree."]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("a.txt", {}, LINES),
        ("a.txt", {"text_unit": "paragraph"}, PARAGRAPHS),
        ("a.txt", {"text_unit": "file"}, WHOLE),
        ("a.txt", {"format": "md"}, WHOLE),
        ("a.md", {}, WHOLE),
        ("a.md", {"format": "jsonl"}, WHOLE),
        ("a.md", {"text_unit": "line"}, LINES),
        ("a.md", {"text_unit": "paragraph"}, PARAGRAPHS),
        ("a.rst", {"format": "text"}, LINES),
        ("a.rst", {"format": "md"}, WHOLE),
        ("a", {"format": "txt", "text_unit": "paragraph"}, PARAGRAPHS),
    ],
)
def test_the_unit(tmp_path, name, settings, expected):
    assert texts(tmp_path, name, TEXT, **settings) == expected


def test_paragraphs_and_their_lines_across_the_read_blocks(tmp_path, monkeypatch):
    for size in range(1, 12):
        monkeypatch.setattr("upcast.data.text_files._BLOCK", size)
        assert texts(tmp_path, "a.txt", TEXT, text_unit="paragraph") == PARAGRAPHS
        samples = build(tmp_path / "a.txt", text_unit="paragraph").facts["samples"]
        assert [sample["place"][1] for sample in samples] == [2, 6]


def test_wrapped_prose_is_refused_until_the_user_chooses(tmp_path):
    paragraph = textwrap.fill(PROSE, 80)
    text = f"Title\n\n{paragraph}\n\n{paragraph}\n"
    with pytest.raises(InputError, match=r"a\.txt:3: .*wrapped.*data\.text_unit to paragraph .* file.* line"):
        texts(tmp_path, "a.txt", text)
    assert texts(tmp_path, "a.txt", text, text_unit="paragraph") == ["Title", paragraph, paragraph]
    assert texts(tmp_path, "a.txt", text, text_unit="line") == list(filter(None, text.split("\n")))
    assert texts(tmp_path, "a.md", text) == [text.rstrip()]


WRAPPED = {
    "prose": [PROSE] * 5,
    "lower case": [PROSE.lower()] * 5,
    "upper case": [PROSE.upper()] * 5,
    "no punctuation": phrases(50, 90, 20),
    "short": [" ".join(SENTENCES[1:4])],
    "short paragraphs": [f"{phrase.capitalize()}." for phrase in phrases(15, 35)],
}


@pytest.mark.parametrize("kind", WRAPPED)
@pytest.mark.parametrize("between", ["\n", "\n\n"])
def test_wrapping_is_found_at_any_usual_width(kind, between):
    for width in range(60, 121):
        text = between.join(textwrap.fill(paragraph, width) for paragraph in WRAPPED[kind])
        assert find_wrapping(text.split("\n")), width


def test_wrapping_is_found_without_spaces():
    assert find_wrapping(textwrap.wrap("渡轮晚了一个小时才离开港口因为潮水已经转向了。" * 20, 37))


UNWRAPPED = {
    "sentences": SENTENCES * 5,
    "sentences of one length": [f"{phrase[:75]}." for phrase in phrases(25, 25)],
    "paragraphs": [PROSE] * 5,
    "paragraphs without punctuation": phrases(60, 70),
    "transcripts": phrases(8, 20),
    "titles of one length": [phrase[:70].capitalize() for phrase in phrases(25, 25)],
    "items": phrases(1, 5),
    "bullets": [f"- {phrase[:70]}" for phrase in phrases(25, 25)],
    "orders": [
        f"send {n} lamps to the harbour master at Hull. Mark them for the {w}" for n, w in enumerate(WORDS)
    ],
    **{f"{n} tokens": phrases(n, n, words=[f"w{k}" for k in range(30)]) for n in (3, 20, 30)},
}


@pytest.mark.parametrize("kind", UNWRAPPED)
def test_a_record_to_a_line_is_not_wrapping(kind):
    for count in (1, 5, 200):
        assert find_wrapping(UNWRAPPED[kind][:count]) is None
