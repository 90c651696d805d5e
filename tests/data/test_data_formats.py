"""Files as people have them give the tokens of a clean file, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from datetime import date
from decimal import Decimal

import pytest
from harness.requirements import require_module
from harness.text import InputError, build, dialogue, with_template

pytestmark = pytest.mark.quick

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
    "widest.jsonl": JSONL.encode("utf-32"),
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
    "low.csv": "\n" * 40 + table(),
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


@pytest.mark.parametrize(
    ("name", "kind", "contents"),
    [
        ("a.txt", "jsonl", JSONL),
        ("a.dat", "json", JSONL),
        ("a", "tsv", table("\t")),
        ("a.csv", "md", table()),
    ],
)
def test_the_format_applies_where_the_ending_does_not_say(tmp_path, name, kind, contents):
    assert build(saved(tmp_path, name, contents), format=kind).examples == build(PAIRS).examples


def test_a_number_trains_as_it_is_written(tmp_path):
    built = build(saved(tmp_path, "a.jsonl", '{"prompt": 1e3, "completion": 3.10}'))
    assert built.examples == build([{"prompt": "1e3", "completion": "3.10"}]).examples


def test_quotes_in_a_raw_tsv_are_characters(tmp_path):
    path = saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi," he said\tone\n"open\ttwo\n')
    expected = [{"prompt": '"Hi," he said', "completion": "one"}, {"prompt": '"open', "completion": "two"}]
    assert build(path).examples == build(expected).examples


def test_skipped_rows_are_reported(tmp_path):
    built = build(saved(tmp_path, "a.csv", "Title\n" + table() + table()))
    assert built.examples == build(PAIRS * 2).examples
    notes = built.facts["notes"]
    assert notes["lines skipped above a header row"] == notes["repeated header rows skipped"] == 1


@pytest.mark.parametrize(
    "second",
    [
        "Prompt,Completion\nc, d\n",
        '\ufeff"PROMPT","completion "\nc, d\n',
        'prompt, completion\nc, " d"\n',
        "Completion,Prompt\n d,c\n",
        ",completion,id,prompt\n0, d,7,c\n",
    ],
)
def test_a_second_export_is_read_by_its_own_header(tmp_path, second):
    built = build(saved(tmp_path, "a.csv", "prompt,completion\nprompt, b\n" + second))
    expected = [{"prompt": "prompt", "completion": " b"}, {"prompt": "c", "completion": " d"}]
    assert built.examples == build(expected).examples
    assert built.facts["notes"]["repeated header rows skipped"] == 1


def test_the_header_of_a_single_column_is_not_trained(tmp_path):
    assert build(saved(tmp_path, "a.csv", "text\na\nText\nb\n")).examples == build(["a", "b"]).examples


def test_a_space_within_a_name_does_not_strip_the_cells(tmp_path):
    built = build(saved(tmp_path, "a.csv", 'prompt,completion,"date, time"\na, b,\n'))
    assert built.examples == build([{"prompt": "a", "completion": " b"}]).examples


def test_cells_under_no_name_are_reported_but_not_an_index(tmp_path):
    notes = build(saved(tmp_path, "a.csv", ",text,,\n0,a,lost,\n1,b,too,\n2,c,,\n")).facts["notes"]
    assert notes == {"records with the field 'column 3 (no name)', which training does not use": 2}


def saved_parquet(tmp_path, columns, names=None):
    arrow, parquet = require_module("pyarrow"), require_module("pyarrow.parquet")
    parquet.write_table(arrow.table(columns, names=names), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TURNS = dialogue('Say "hi",\ttwice', "Hi,\nhi", "Again?", "No")


def tool_record(name, arguments):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [TURNS[0], {"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


SHAPES = {
    "messages": [{"messages": TURNS, "system": "Be brief."}, {"messages": TURNS[:2]}, {"text": "[1] Plain"}],
    "tools": [tool_record("tide", {"port": "Hull"}), tool_record("wind", {"day": "Monday"})],
    "turns": [{"prompt": TURNS[:3], "completion": TURNS[3:]}],
    "json answer": [{"prompt": "[1, 2]", "completion": '{"a": 3.10}'}],
    "history": [
        {"instruction": "Add", "input": "[1, 2]", "output": 3, "history": [["Hi", "Hello"]]},
        {"instruction": "Count", "input": "", "output": 4, "history": []},
    ],
    "ids": [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "attention_mask": [1, 1, 0]},
        {"input_ids": [8, 9]},
    ],
    "marks": [
        {"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]], "train": True},
        {"messages": TURNS[:2], "train": False},
    ],
    "nested": [{"pair": {"en": "Yes", "de": "Ja"}}],
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ending", ["csv", "tsv", "parquet"])
def test_a_table_holds_any_record(tmp_path, shape, ending):
    records = SHAPES[shape]
    columns = {name: [record.get(name) for record in records] for each in records for name in each}
    if ending == "parquet":
        path = saved_parquet(tmp_path, columns)
    else:
        text = io.StringIO()
        writer = csv.writer(text, delimiter="," if ending == "csv" else "\t")
        writer.writerow(columns)
        for row in zip(*columns.values(), strict=True):
            writer.writerow(json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row)
        path = saved(tmp_path, f"a.{ending}", text.getvalue())
    settings = {"columns": {"prompt": "pair.en", "completion": "pair.de"} if shape == "nested" else {}}
    tokenizer = with_template(TEMPLATE)
    assert build(path, tokenizer, **settings).examples == build(records, tokenizer, **settings).examples != []


def test_parquets_own_types_become_json_values(tmp_path):
    arrow = require_module("pyarrow")
    cases = [
        ("Grüße".encode(), arrow.binary(), "Grüße"),
        (date(2026, 1, 2), arrow.date32(), "2026-01-02"),
        (1, arrow.timestamp("ns"), "1970-01-01 00:00:00.000000001"),
        (Decimal("3.10"), arrow.decimal128(5, 2), "3.10"),
        ("yes", arrow.dictionary(arrow.int8(), arrow.string()), "yes"),
        ("3.10", arrow.json_(), "3.10"),
    ]
    for value, kind, text in cases:
        columns = {"text": arrow.array([value], kind), "thumbnail": [b"\xff"]}
        assert build(saved_parquet(tmp_path, columns)).examples == build([text]).examples

    turns = arrow.array([TURNS], arrow.list_(arrow.map_(arrow.string(), arrow.string())))
    assert (
        build(saved_parquet(tmp_path, {"messages": turns})).examples == build([{"messages": TURNS}]).examples
    )

    tokenizer = with_template(TEMPLATE)
    record = tool_record("tide", {"day": date(2026, 1, 2), "port": b"Hull"})
    path = saved_parquet(tmp_path, {name: [value] for name, value in record.items()})
    expected = build([tool_record("tide", {"day": "2026-01-02", "port": "Hull"})], tokenizer)
    assert build(path, tokenizer).examples == expected.examples


def test_bad_parquet_gives_its_cause(tmp_path):
    arrow = require_module("pyarrow")
    with pytest.raises(InputError, match=r"the column 'a\\x1b' appears twice"):
        build(saved_parquet(tmp_path, [["a"], ["b"]], ["a\x1b", "A\x1b"]))
    with pytest.raises(InputError, match="record 2: the column 'text' holds text that is not UTF-8"):
        build(saved_parquet(tmp_path, {"text": arrow.array([b"a", b"\xff"]).view(arrow.string())}))
    with pytest.raises(InputError, match="record 1: "):
        build(saved_parquet(tmp_path, {"text": [b"\xff"]}))


def test_a_parquet_row_has_a_limit(tmp_path, monkeypatch):
    arrow = require_module("pyarrow")
    monkeypatch.setattr("upcast.data.text_files.MAX_CHARACTERS", 100)
    with pytest.raises(InputError, match="record 2: the row is longer than the limit"):
        build(saved_parquet(tmp_path, {"text": ["é" * 100, "a" * 101]}))
    # 8 GiB in a few kilobytes
    repeated = arrow.DictionaryArray.from_arrays([0] * 8192, ["a" * (1 << 20)])
    monkeypatch.setattr("upcast.data.parquet_files._MAX_BYTES", 64 << 20)
    with pytest.raises(InputError, match="record 1: the row takes more than 64 MiB"):
        build(saved_parquet(tmp_path, {"text": arrow.ListArray.from_arrays([0, 8192], repeated)}))


ENDLESS = {
    "line.txt": ("a\n", "a", ":2: the line"),
    "line.jsonl": ('"a"\n{"text": "', "a", ":2: the record"),
    "list.json": ('[\n{"input_ids": [', "1,\n", ":2: the record"),
    "first.csv": ("", "a,", ":1: the line"),
    "quote.csv": ('text\na\n"', "aaaaaaa\n", ":3: the row"),
    "cell.tsv": ("text\n", "a", ":2: the line"),
    "whole.md": ("", "a\n", ":1: the file"),
    "paragraph.txt": ("a\n\n", "a\n", ":3: the paragraph"),
    "blank.txt": ("", "\n", ":1: the white space"),
    "blank.csv": ("", " \n", ":1: the white space"),
    "blank.json": ("", " ", ":1: the white space"),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_record_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch, name):
    start, unit, message = ENDLESS[name]
    monkeypatch.setattr("upcast.data.text_files.MAX_CHARACTERS", 1 << 17)
    for module in ("json_files", "csv_files"):
        monkeypatch.setattr(f"upcast.data.{module}.MAX_CHARACTERS", 1 << 17)
    more = gzip.compress(unit.encode() * (1 << 20))
    path = saved(tmp_path, f"{name}.gz", gzip.compress(start.encode()) + more * 64)
    build(PAIRS)  # loads the tokenizer
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}.gz{message}.* longer than the limit of 131,072"):
            build(path, text_unit="paragraph" if name == "paragraph.txt" else "auto")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


BAD_FILES = {
    "unmarked.jsonl": (JSONL.encode("utf-16-be"), ":1: .*NUL.*UTF-16 .*without a byte-order mark"),
    "unmarked.txt": ("é世界\n".encode("utf-16-le"), ":1: .*NUL.*UTF-16"),
    "nul.csv": ("text\na\0\n", ":2: .*NUL"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, ":1: .*nested deeper than the limit of 100"),
    "digits.jsonl": ('{"text": ' + "9" * 5000 + "}", ":1: a whole number has thousands of digits"),
    "escape.jsonl": ('{"\\u001b": 1, "\\u001b": 2}', r":1: the field '\\x1b' appears twice"),
    "escape.csv": ("text,\x1b,\x1b\n", r":1: the column '\\x1b' appears twice"),
    "case.csv": ("prompt,Completion,completion\na,,c\n", ":1: the column 'completion' appears twice"),
    "links.rst": ("[1] A note", r": cannot tell the file's format.*data\.format"),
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
