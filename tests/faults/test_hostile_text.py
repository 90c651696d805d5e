"""Names and values stay text: in the terminal, a suggested command, config.yaml, the card and the report."""

import ast
import html.parser
import json
import os
import re
import subprocess

import pytest
import yaml
from harness import released_runs
from harness.launch import run
from harness.requirements import require_module
from harness.small_runs import make_job

CONTROLS = "\x1b[2J\x07\r\x7f\x85\x9b\u202e\u2028\ufffe"
SHOWN = r"\x1b[2J\x07\x0d\x7f\x85\x9b\u202e\u2028\ufffe"
NAME = f"<img src x> `a` 'b' \"c\" $(d) #e: |f| _g_\n```\n---\n{CONTROLS}"
VALUES = [
    *(chr(code) for code in range(1, 0x100)),
    *"\u2028\u2029\ufeff\ufffe\uffff\U0001f600",
    *[
        "",
        "no",
        "null",
        "~",
        "<<",
        "=",
        "0x1f",
        "1:30",
        "2001-01-01",
        ".inf",
        "a: b",
        NAME,
    ],
    *[True, False, None, 1, 1.0, 1e-8, 1e20],
]
VARIABLES = {"values": VALUES, NAME: 1, "k" * 2000: 2}
QUOTED = ["nO", "1e3"]  # PyYAML would write these bare, and any key takes them for false and 1000


def assert_harmless(text):
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\ufffd\ufffe]", text)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Finished and merged, with NAME as the name of the model, the data and the run."""
    folder = tmp_path_factory.mktemp("names")
    job = make_job(folder, {"train.max_steps": 2, "merge.after_training": True})
    job.output = folder / f"run {NAME}"
    job.settings |= {
        "output": job.output,
        "model.path": (folder / "model").rename(folder / NAME),
        "data.train": (folder / "train.jsonl").rename(folder / f"{NAME.replace('[', '')}.jsonl"),
        "data.template_kwargs": VARIABLES,
        "adapter.exclude_modules": [NAME],
    }
    job.trained = job.run("train", {"data.template_kwargs.quoted": QUOTED}, env={"HOME": folder})
    return job


def test_no_command_prints_a_control(job):
    inspected = job.in_folder("inspect")
    assert SHOWN in inspected.stdout
    for result in (job.trained, inspected, *map(job.in_folder, ["prepare", "plan", "eval", "export"])):
        assert_harmless(result.stdout + result.stderr)


@pytest.mark.parametrize("ranks", [None, 2])
def test_an_error_shows_controls_as_escapes(tmp_path, ranks):
    message = run("train", tmp_path / os.fsdecode(CONTROLS.encode() + b"\xe9"), status=2, ranks=ranks).stderr
    assert SHOWN + r"\xe9" in message
    assert_harmless(message)


def test_pyyaml_and_upcast_read_the_values_that_were_written(job):
    expected = json.dumps(VARIABLES | {"quoted": QUOTED})
    written = yaml.safe_load((job.output / "config.yaml").read_text())
    assert json.dumps(written["data"]["template_kwargs"]) == expected
    assert written["model"]["path"] == str(job.settings["model.path"])

    job.in_folder("train", {"train.max_steps": 3, "checkpoint.allow_changes": ["train.max_steps"]})
    settings = json.loads((job.checkpoint(3) / "manifest.json").read_text())["settings"]
    assert json.dumps(settings["data.template_kwargs"]) == expected


class Elements(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_report_holds_names_as_text(job):
    page = Elements((job.output / "report.html").read_text())
    assert "img" not in page.tags
    assert "<img src x> `a`" in page.text


def test_the_card_holds_names_as_text(job):
    card = (job.adapter / "README.md").read_bytes().decode()
    assert_harmless(card)
    _, front, body = card.split("---\n", 2)
    assert yaml.safe_load(front) == {"library_name": "peft", "tags": ["lora", "upcast"]}
    blocks = require_module("markdown_it").MarkdownIt("commonmark").enable("table").parse(body)
    parts = [part for block in blocks for part in block.children or []]
    assert {part.type for part in parts} <= {"text", "code_inline", "softbreak"}
    assert any(part.type == "code_inline" and part.content.startswith('["\\u003cimg') for part in parts)
    (code,) = [block.content for block in blocks if block.type == "fence"]
    texts = [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]
    assert any(str(text).replace("[[]", "[").endswith(NAME) for text in texts)


def test_init_suggests_commands_that_a_shell_reads_rightly(job, tmp_path):
    file = tmp_path / f"{NAME}.yaml"
    given = {key: job.settings[key] for key in ("model.path", "data.train")}
    message = run("init", file, overrides=given, ranks=None).stderr
    text = file.read_text()
    assert_harmless(message + text)
    assert yaml.safe_load(text)["model"] == {"path": str(given["model.path"])}
    for word in (
        re.search(r"`upcast train (.*)` trains", message)[1],
        text.split("\n")[0].split("prepare")[1],
    ):
        assert subprocess.check_output(["bash", "-c", f"printf %s {word}"], cwd=tmp_path) == bytes(file)


def test_a_working_folder_that_is_not_utf8_is_named(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    message = run("train", "model.path=./model", cwd=folder, status=2, ranks=None).stderr
    assert r"caf\xe9" in message
    assert "not UTF-8" in message


def test_a_released_run_keeps_the_text_no(tmp_path):
    job, _ = released_runs.restore("00b3dbf", "nf4-adam8", tmp_path)
    config = job.output / "config.yaml"
    config.write_text(config.read_text().replace("template_kwargs: {}", 'template_kwargs: {think: "no"}'))
    run("train", job.output, "checkpoint.allow_changes=[data.template_kwargs]", ranks=None)
    assert yaml.safe_load(config.read_text())["data"]["template_kwargs"] == {"think": "no"}
