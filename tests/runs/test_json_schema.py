"""A real validator, given Upcast's JSON Schema, judges configs as the program does."""

import json
import re
import shutil

import pytest
import yaml
from harness.launch import ROOT, run
from harness.requirements import require_module

PUBLISHED = ROOT / "configs/upcast.schema.json"


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(PUBLISHED.read_text())
    kind = require_module("jsonschema").validators.validator_for(schema, default=None)
    kind.check_schema(schema)
    return kind(schema)


def problems(validator, text):
    return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(yaml.safe_load(text))]


def test_the_program_prints_the_published_file():
    assert run("config", "--schema", ranks=None).stdout == PUBLISHED.read_text()
    assert "no config" in run("config", "--schema", "adapter.r=8", ranks=None, status=2).stderr


def test_shipped_and_released_configs_are_valid(validator):
    files = [*(ROOT / "configs").rglob("*.yaml"), *(ROOT / "tests/fixtures").rglob("config.yaml")]
    assert len(files) > 20
    assert {file: found for file in files if (found := problems(validator, file.read_text()))} == {}


def test_every_key_has_its_description_and_default_and_both_spellings(validator):
    settings = run("config", ranks=None).json()
    assert list(validator.iter_errors(settings)) == []
    for key in settings.keys() - {"output", "cache_dir", "merge.output", "export.output"}:
        described = validator.schema
        for part in key.split("."):
            described = described["properties"][part]
        assert described["description"]
        assert described.get("default") == settings[key], key


def test_the_schema_agrees_with_the_program(validator):
    """tests/unit/config/json_schema_test.cpp holds the program to the same list."""
    lines = (ROOT / "tests/unit/config/judged_configs.txt").read_text().splitlines()[1:]
    assert [("- " if problems(validator, line[2:]) else "+ ") + line[2:] for line in lines] == lines


def test_a_starter_config_points_to_its_schema_wherever_it_moves(validator, tmp_path):
    (tmp_path / "chat.jsonl").touch()
    settings = ["model.path=org/model", "data.train=chat.jsonl"]
    run("init", "new/a.yaml", *settings, cwd=tmp_path, ranks=None)
    folder = shutil.move(tmp_path / "new", tmp_path / "moved")
    text = (folder / "a.yaml").read_text()
    schema = folder / re.search(r"^# yaml-language-server: \$schema=(.*)", text, re.M)[1]
    assert schema.read_text() == PUBLISHED.read_text()
    assert problems(validator, text) == []
    assert problems(validator, re.sub(r"^( *)# (\w+:)", r"\1\2", text, flags=re.M)) == []

    schema.write_text(schema.read_text().replace("lora_alpha", "of_an_earlier_release"))
    run("init", "moved/b.yaml", *settings, cwd=tmp_path, ranks=None)
    assert schema.read_text() == PUBLISHED.read_text()

    schema.write_text("mine")
    assert "not Upcast's" in run("init", "moved/c.yaml", *settings, cwd=tmp_path, ranks=None).stderr
    assert schema.read_text() == "mine"
    assert "$schema" not in (folder / "c.yaml").read_text()
