"""Files as people have them give the tokens of a clean file, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from harness.requirements import require_module
from harness.text import InputError, build

PAIRS = [
    {"prompt": "Grüße, 世界; ok?", "completion": ' He said "yes",\nthen left.'},
    {"prompt": "2 + 2 =", "completion": "4"},
    {"prompt": "a\tb", "completion": " c 🙂"},
]
JSONL = "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS)


def table(separator=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(
        [header, *(p.values() for p in PAIRS)]
    )
    return text.getvalue()


def saved(tmp_path, name, contents):
    path = tmp_path / name
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


SAME_RECORDS = {
    "mark.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": "\ufeff" + JSONL.replace("}\n", "}\n\ufeff"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n\n"),
    "unended.jsonl": JSONL.rstrip(),
    "wide.jsonl": JSONL.encode("utf-16"),
    "unmarked.jsonl": JSONL.encode("utf-16-be"),
    "case.JSONL": JSONL.replace('"prompt"', '"Prompt "'),
    "number.jsonl": JSONL.replace('"4"', "4"),
    "nulls.jsonl": JSONL.replace("{", '{"messages": null, "id": 1, '),
    "a.jsonl.gz": gzip.compress(JSONL.encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "nameless": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(PAIRS),
    "indented.json": json.dumps(PAIRS, indent=2),
    "array.jsonl": json.dumps(PAIRS),
    "objects.jsonl": "\n".join(json.dumps(pair, indent=1) for pair in PAIRS),
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "excel.csv": ("sep=;\n" + table(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "Our prompts, 2026\n,\n" + table(header=("PROMPT", "Completion ")) + ",\n\n",
    "tabs.csv": table("\t").encode("utf-16"),
    "plain.tsv": table("\t"),
    "a.tsv.gz": gzip.compress(table("\t").encode()),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_every_spelling_gives_the_same_tokens(tmp_path, name):
    assert build(saved(tmp_path, name, SAME_RECORDS[name])).examples == build(PAIRS).examples


def test_an_array_longer_than_the_read_window(tmp_path):
    records = [{"input_ids": [n, n + 1], "pad": "é" * (n % 97), "flag": True} for n in range(3000)]
    records[1500]["pad"] = "x" * 200_000
    built = build(saved(tmp_path, "long.json", json.dumps(records)))
    assert [example.ids for example in built.examples] == [record["input_ids"] for record in records]


def test_parquet_nulls_are_absent_fields(tmp_path):
    arrow, parquet = require_module("pyarrow"), require_module("pyarrow.parquet")
    turns = [{"role": "user", "content": "Hi", "name": "Ann"}, {"role": "assistant", "content": "Hello"}]
    records = [{"messages": turns, "text": None}, {"messages": None, "text": "Plain."}, {"text": None}]
    parquet.write_table(arrow.Table.from_pylist(records[:2]), tmp_path / "a.parquet")
    assert build(tmp_path / "a.parquet").examples == build(records[:2]).examples
    parquet.write_table(arrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, record 3: .* null"):
        build(tmp_path / "a.parquet")


def test_a_text_file_has_a_record_a_line_and_markdown_is_one(tmp_path):
    text = "One.\r\n\r\n  Two.\r\n"
    assert build(saved(tmp_path, "a.txt", text)).examples == build(["One.", {"text": "  Two."}]).examples
    assert build(saved(tmp_path, "a.md", text)).examples == build([{"text": "One.\n\n  Two."}]).examples


def test_quotes_in_a_raw_tsv_are_characters(tmp_path):
    path = saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi," he said\tone\n"open\ttwo\n')
    expected = [{"prompt": '"Hi," he said', "completion": "one"}, {"prompt": '"open', "completion": "two"}]
    assert build(path).examples == build(expected).examples


def test_skipped_rows_are_reported(tmp_path):
    built = build(saved(tmp_path, "a.csv", "Title\n" + table() + table()))
    assert built.examples == build(PAIRS * 2).examples
    notes = built.facts["notes"]
    assert notes["lines skipped above a header row"] == notes["repeated header rows skipped"] == 1


BAD_FILES = {
    "cut.jsonl": (JSONL[:-9], ":3: the record is not valid JSON"),
    "open.jsonl": ('{"text": "a"\n{"text": "b"}\n', ":1: the record is not valid JSON"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', ":1: the field 'text' appears twice"),
    "latin.jsonl": ('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), ":2: the byte 0xE9 is not UTF-8"),
    "latin.csv": ("text\na\né".encode("cp1252"), ":3: the byte 0xE9 is not UTF-8"),
    "cut.json": (json.dumps(PAIRS)[:-1], ":1: the file ends before"),
    "one-line.json": (json.dumps([*PAIRS, {"text": None}]), ", record 4: the field 'text' is null"),
    "indented.json": (json.dumps([PAIRS[0], {"text": None}], indent=1), ":6: the field 'text' is null"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], ": the compressed data is damaged"),
    "wide.csv": ("prompt,completion\na,b\nc,d, e\n", ":3: .* has 3 cells and the header has 2"),
    "short.csv": ('prompt,completion\n"a\nb",c\nd\n', ":4: .* has 1 cells"),
    "quote.csv": ('prompt,completion\n"a,b\nc,d\n', ":2: the row's quotes do not pair up"),
    "hole.csv": ("prompt,completion\na,\n", ":2: the field 'completion' is null or empty"),
    "twice.csv": ("text,text\na,b\n", ":1: the column 'text' appears twice"),
    "names.csv": ("en;de\na;b\n", r": found no header row.*'en', 'de'.*data\.columns"),
    "kinds.csv": ("kind,body\ntext,a\ntext,b\n", ": found no header row.*'kind', 'body'"),
    "book.csv": (b"PK\x03\x04...", " is a zip archive or an Excel workbook"),
    "bad.parquet": (b"PAR1 and no more", " cannot be read as Parquet"),
    "data.bin": ("hello", ": cannot tell the file's format"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gives_its_cause(tmp_path, name):
    contents, message = BAD_FILES[name]
    with pytest.raises(InputError, match=name + message):
        build(saved(tmp_path, name, contents))
