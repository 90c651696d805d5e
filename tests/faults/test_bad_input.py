"""Bad files and configs get status 2 and their cause. `upcast init` writes a config that works."""

import json
import os
import re
import struct

import pytest
import safetensors.numpy
import yaml
from harness import fixed_run
from harness.launch import run, start, write_jsonl

WEIGHTS = "model.safetensors"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def job(tmp_path):
    return fixed_run.make_job(tmp_path)


def edit_header(model, **changes):
    contents = (model / WEIGHTS).read_bytes()
    (length,) = struct.unpack("<Q", contents[:8])
    header = json.loads(contents[8 : 8 + length])
    header[UP] |= changes
    text = json.dumps(header).encode()
    (model / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text + contents[8 + length :])


def index_to(model, file):
    os.rename(model / WEIGHTS, model.parent / WEIGHTS)
    index = {"weight_map": dict.fromkeys(fixed_run.SHAPES, file)}
    (model / f"{WEIGHTS}.index.json").write_text(json.dumps(index))


def edit_config(model, **changes):
    (model / "config.json").write_text(json.dumps(fixed_run.CONFIG | changes))


def drop_a_tensor(model):
    weights = {name: values for name, values in fixed_run.make_weights().items() if name != UP}
    safetensors.numpy.save_file(weights, model / WEIGHTS)


MODEL_FAULTS = {
    "truncated": (lambda model: os.truncate(model / WEIGHTS, 5000), "is truncated"),
    "endless header": (lambda model: (model / WEIGHTS).write_bytes(b"\xff" * 64), "claims a header of"),
    "lying shape": (lambda model: edit_header(model, shape=[2**20, 2**20]), "data_offsets"),
    "wrong shape": (lambda model: edit_header(model, shape=[16, 24]), UP),
    "integer weights": (lambda model: edit_header(model, dtype="I32"), UP),
    "missing tensor": (drop_a_tensor, UP),
    "missing shard": (lambda model: index_to(model, "model-00002-of-00002.safetensors"), "missing the shard"),
    "index points outside": (lambda model: index_to(model, f"../{WEIGHTS}"), "outside the model's folder"),
    "lfs pointer": (
        lambda model: (model / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
        "Git LFS pointer",
    ),
    "pickle only": (
        lambda model: os.rename(model / WEIGHTS, model / "pytorch_model.bin"),
        "pytorch_model.bin",
    ),
    "cut config": (lambda model: os.truncate(model / "config.json", 40), "config.json is not valid JSON"),
    "text for a size": (lambda model: edit_config(model, hidden_size="wide"), "hidden_size"),
    "endless layers": (lambda model: edit_config(model, num_hidden_layers=10**9), "num_hidden_layers"),
    "endless vocabulary": (lambda model: edit_config(model, vocab_size=10**9), "embed_tokens"),
}


@pytest.mark.parametrize("fault", MODEL_FAULTS)
def test_a_bad_model_is_refused_with_the_cause(job, fault):
    damage, words = MODEL_FAULTS[fault]
    damage(job.settings["model.path"])
    assert words in job.run(status=2, ranks=None).stderr
    assert words in run("inspect", job.settings["model.path"], status=2, ranks=None).stderr


@pytest.mark.quick
def test_several_ranks_give_one_message(job):
    os.truncate(job.settings["model.path"] / WEIGHTS, 5000)
    assert job.run(status=2, ranks=3).stderr.count("is truncated") == 1


@pytest.mark.parametrize(
    "record", [{"input_ids": [1, 32]}, {"input_ids": [1, -2]}, {"input_ids": [1, 2], "labels": [1, 32]}]
)
def test_a_token_beyond_the_vocabulary_names_its_line(job, record):
    write_jsonl(job.settings["data.train"], [{"input_ids": [1, 2]}, record])
    assert re.search(r"train\.jsonl(:|, line )2", job.run(status=2, ranks=None).stderr)


def peak_memory_of_refusal(config):
    """In MiB, with the message."""
    with start("train", config, ranks=None) as process:
        _, status, usage = os.wait4(process.popen.pid, 0)
        process.popen.returncode = os.waitstatus_to_exitcode(status)
        return usage.ru_maxrss / 1024, process.wait(2).stderr


def test_an_alias_bomb_is_refused_in_bounded_memory(tmp_path):
    levels = [f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(25)]
    (tmp_path / "bomb.yaml").write_text("a0: &a0 boom\n" + "".join(levels))
    (tmp_path / "typo.yaml").write_text("train:\n  epoch: 1\n")
    usual, message = peak_memory_of_refusal(tmp_path / "typo.yaml")
    assert "typo.yaml:2: unknown key 'train.epoch'. Did you mean 'train.epochs'?" in message
    peak, message = peak_memory_of_refusal(tmp_path / "bomb.yaml")
    assert "aliases expanded" in message
    assert peak < usual + 100


def test_init_writes_a_config_that_trains_and_never_overwrites(job):
    words = ["model.path=model", "data.train=train.jsonl", "train.max_steps=2", "cache_dir=cache"]
    options = {"cwd": job.folder, "ranks": None}
    run("init", "mine.yaml", *words, **options)
    text = (job.folder / "mine.yaml").read_text()
    assert yaml.safe_load(text)["data"] == {"train": "./train.jsonl"}
    assert "already exists" in run("init", "mine.yaml", *words, status=2, **options).stderr

    # Every commented key can be switched on as it stands.
    (job.folder / "mine.yaml").write_text(re.sub(r"^( *)# (\w+:)", r"\1\2", text, flags=re.M))
    run("train", "mine.yaml", **options)
    resolved = yaml.safe_load((job.folder / "runs/mine/config.yaml").read_text())
    assert (resolved["train"]["max_steps"], resolved["optimizer"]["eps"]) == (2, 1e-8)

    printed = yaml.safe_load(run("init", *words, **options).stdout)
    assert printed["model"] == {"path": str(job.settings["model.path"].resolve())}
    assert (
        "typo.jsonl does not exist"
        in run("init", *words, "data.train=typo.jsonl", status=2, **options).stderr
    )
