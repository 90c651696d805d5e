"""Python's values reach the program as they are, and mean what they do in a file and on the command line."""

import copy
import datetime
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from harness import launch

import upcast
from upcast.program import resolve
from upcast.settings import Settings

TEXTS = [
    *(
        'it\'s "quoted"',
        "a=b",
        "*",
        "*alias",
        "&anchor",
        "🦙 \U0010ffff",
        "two\nlines\r\n\n",
        " spaced\t",
        "\\n",
    ),
    *("null", "no", "007", "1e-4", "#: {[,", "<<", "$(id) `id`", "\x04\x1b\x7f\x85\xa0\u2028\ufeff", "---"),
]


def resolved(config, **overrides):
    return resolve(settings=Settings(config, overrides))


def test_importing_loads_nothing_else_and_works_from_any_folder():
    code = (
        "import sys, upcast\n"
        "assert [name for name in sys.modules if name.startswith('upcast')] == ['upcast']\n"
        "from upcast import *\n"
        "assert not {'torch', 'transformers', 'datasets', 'numpy', 'pyarrow', 'IPython'} & set(sys.modules)\n"
        "print('upcast', upcast.__version__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env={})
    assert printed == launch.run("--version", ranks=None).stdout


def test_values_arrive_intact(tmp_path):
    many_tokens = [f"<token {index}>" for index in range(20_000)]  # twice what one argument may hold
    long_pattern = "|".join(f"layer_{index}" for index in range(200))
    config = {
        "model": {"special_tokens": many_tokens},
        "adapter": {"target_modules": {"v_proj", "q_proj"}, "rank_pattern": {long_pattern: 4, "a__b": 2}},
        "data": {"train": Path("sub/*.jsonl"), "template_kwargs": {text: text for text in TEXTS}},
        "optimizer": {"betas": (0.5, numpy.float32(0.75)), "max_grad_norm": None, "learning_rate": 1e-5},
        "train.seed": numpy.int64(2**62 + 1),
        "train": {"recompute": numpy.True_, "time_limit": datetime.timedelta(minutes=90)},
        "adapter.layers_to_transform": numpy.arange(2),
    }
    before = copy.deepcopy(config)
    settings = resolved(config, model={"new_tokens": TEXTS}, output="a b=c")
    assert str(config) == str(before)

    assert settings["model.special_tokens"] == many_tokens
    assert settings["model.new_tokens"] == TEXTS
    assert settings["data.template_kwargs"] == {text: text for text in TEXTS}
    assert settings["adapter.target_modules"] == ["q_proj", "v_proj"]
    assert settings["adapter.rank_pattern"] == {long_pattern: 4, "a__b": 2}
    assert settings["adapter.layers_to_transform"] == [0, 1]
    assert settings["data.train"] == [str(tmp_path / "sub/*.jsonl")]
    assert settings["output"] == str(tmp_path / "a b=c")
    assert (settings["optimizer.betas"], settings["optimizer.learning_rate"]) == ([0.5, 0.75], 1e-5)
    assert settings["optimizer.max_grad_norm"] == 0
    assert (settings["train.seed"], settings["train.recompute"]) == (2**62 + 1, True)
    assert settings["train.time_limit"] == "1h30m"


@pytest.mark.parametrize(
    "override", [{"train": {"epochs": 3}}, {"train.epochs": 3}, {"train__epochs": 3}], ids=str
)
def test_an_override_changes_only_its_key(override):
    settings = resolved(
        {"train": {"epochs": 2, "seed": 5, "max_steps": 9}}, **override, train__max_steps=None
    )
    assert (settings["train.epochs"], settings["train.seed"], settings["train.max_steps"]) == (3, 5, None)


def test_a_files_paths_are_relative_to_it_and_an_overrides_to_the_working_directory(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text("data: {train: a.jsonl}")
    settings = resolve("jobs/job.yaml", settings=Settings({}, {"data": {"eval": "b.jsonl"}}))
    assert settings["data.train"] == [str(tmp_path / "jobs/a.jsonl")]
    assert settings["data.eval"] == [str(tmp_path / "b.jsonl")]


def test_a_sweep_replaces_a_dicts_value_as_it_does_a_files():
    settings = resolved({"adapter": {"r": 4}}, sweep={"adapter.r": range(1, 3)})
    assert [member["adapter.r"] for member in settings["members"]] == [1, 2]


def test_another_runs_config_does_not_write_into_that_run(tmp_path):
    settings = resolved(resolved({"output": "old"}), output="new")
    assert settings["export.output"] == str(tmp_path / "new/adapter")


def test_records_are_told_from_files_and_sources():
    code = [{"path": "a.py", "text": "pass"}]
    sources = [{"path": "a.jsonl", "weight": 3}, {"path": code, "name": "code"}, "b.jsonl"]
    for data, count in [(code, 1), (sources, 1), (sources[:1], 0), (["a.jsonl"], 0), ([code, code], 2)]:
        assert len(Settings({"data": {"train": data}}, {}).data) == count


@pytest.mark.parametrize(
    ("config", "keywords", "message"),
    [
        ({"train": {"epoch": 2}}, {}, r"^config: unknown key 'train.epoch'\. Did you mean 'train.epochs'\?$"),
        ({}, {"learning_rate": 1e-4}, "Did you mean 'optimizer.learning_rate'"),
        ({"train.epochs": float("nan")}, {}, "train.epochs must be a number"),
        ({"model.revision": "\ud800"}, {}, "not UTF-8"),
        ({"model.revision": "x" * 2**20}, {}, "over the limit of 1.0 MiB"),
        ({"model": {"path": object()}}, {}, "model.path: .*object"),
        ({"data.train": iter([{"text": "a"}])}, {}, "data.train takes .* give a list"),
        ({"data.train": [{"text": "a"}, {"text": b"b"}]}, {}, "data.train: record 2 .* bytes"),
        ({"data.train": [{"text": "a"}]}, {}, "model.path is required"),
        ({}, {"ranks": 0}, "ranks must be a whole number"),
        ([], {}, "config must be a file"),
        ("missing.yaml", {}, "missing.yaml"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, config, keywords, message):
    with pytest.raises(upcast.InputError, match=message):
        upcast.train(config, **keywords)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
