"""Each command's help is short, and its examples run as they are printed."""

import re
import shlex

import pytest
from harness import small_runs
from harness.launch import MPIRUN, NO_GRACE, PROGRAM, Process, run, write_jsonl
from harness.small_runs import counting

IN_PYTHON = {"import", "push"}


@pytest.fixture(scope="module")
def helps():
    names = re.findall(r"^  (\w+)  ", run("--help", ranks=None).stdout, re.M)
    assert {"train", "eval", "compare", "config", *IN_PYTHON} < set(names)
    return {name: run(name, "--help", ranks=None).stdout for name in names if name not in IN_PYTHON}


def keys_in(text):
    return set(re.findall(r"^  ([\w.]+)=", text, re.M))


def test_a_help_has_its_own_keys_and_one_has_them_all(helps):
    assert keys_in(helps["config"]) >= run("config", ranks=None).json().keys()
    for name, text in helps.items():
        assert name == "config" or (len(text.splitlines()) <= 50 and max(map(len, text.splitlines())) <= 100)
        assert name == "config" or not keys_in(text) or "`upcast config --help` lists every key" in text
    for name, key in {"train": "train.epochs", "merge": "merge.dtype", "generate": "generate.top_p"}.items():
        assert {other for other, text in helps.items() if key in keys_in(text)} == {name, "config"}
    assert "`upcast config --help`" in run("train", "qqqqqq=1", ranks=None, status=2).stderr


def test_help_takes_a_command(helps):
    assert run("help", "merge", ranks=2).stdout == helps["merge"]
    assert run("plan", "job.yaml", "--nothing", "-h", ranks=None).stdout == helps["plan"]
    assert "Did you mean 'train'" in run("help", "trian", ranks=None, status=2).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "--rank=8"], "has no option --rank. Did you mean '--ranks'?"),
        (["plan", "--ranks="], "--ranks needs a value"),
        (["train", "--epochs", "2"], "Settings are written key=value"),
        (["config", "--schema=yes"], "--schema takes no value"),
    ],
)
def test_a_wrong_option_is_named(words, message):
    assert message in run(*words, ranks=None, status=2).stderr


def test_every_example_runs(helps, tmp_path):
    job = small_runs.make_job(tmp_path, {"output": tmp_path / "runs/job", "train.max_steps": None})
    job.run("train", {"output": "runs/other"})
    for name in "chat", "test", "new":
        write_jsonl(tmp_path / f"{name}.jsonl", counting(2, 2))
    launcher = shlex.join(MPIRUN)
    for name, text in helps.items():
        examples = re.findall(r"^  # .*\n  (.*)", text, re.M)
        assert examples, name
        for example in examples:
            assert f"upcast {name}" in example
            line = example.replace("upcast ", shlex.quote(str(PROGRAM)) + " ", 1).replace(
                "mpirun", launcher, 1
            )
            with Process(["bash", "-c", line], NO_GRACE, tmp_path) as process:
                process.wait()
    for made in "my.yaml", "runs/job/merged", "best-model", "best-adapter", "both.html", "runs/compare.html":
        assert (tmp_path / made).exists()
