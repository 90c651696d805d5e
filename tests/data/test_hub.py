"""Hub ids, through the real huggingface_hub and a small stand-in for the Hub on the loopback interface."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness.hub import INDEX, NESTED, RECORD, REPOSITORIES, SHARDS, TOKEN, V2, sha1
from harness.launch import Job, write_jsonl


@pytest.fixture
def prepare(hub, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [json.loads(RECORD)])
    job = Job(tmp_path, {"model.path": "acme/tiny", "data.train": data})
    return lambda overrides=None, ranks=None, **options: job.run("prepare", overrides, ranks=ranks, **options)


def model_folder(result):
    return Path(re.search(r"model: (.*)", result.stdout)[1])


def test_a_job_downloads_what_it_needs_once_and_then_works_offline(hub, prepare, tmp_path):
    data = {"data.train": "hf://datasets/acme/set/data/train-*.jsonl"}
    online = prepare(data, ranks=3)
    assert "data.train: 3 examples" in online.stdout
    assert model_folder(online).is_relative_to(tmp_path / "home")
    assert sorted(hub.downloads) == [
        "config.json",
        "data/train-0.jsonl",
        "data/train-1.jsonl",
        *SHARDS,
        INDEX,
    ]

    hub.requests.clear()
    assert prepare(data, env={"HF_HUB_OFFLINE": 1}).stdout == online.stdout
    (model_folder(online) / SHARDS[1]).unlink()
    assert "HF_HUB_OFFLINE" in prepare(env={"HF_HUB_OFFLINE": 1}, status=2).stderr
    assert hub.requests == []


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("data/**/*.jsonl", ["data/b.jsonl", "data/more/c.jsonl"]),
        ("*", ["a.jsonl", "a1.jsonl", "a[1].jsonl"]),
        ("a[1].jsonl", ["a[1].jsonl"]),
        ("v[1]/*.jsonl", ["v[1]/d.jsonl"]),
    ],
)
def test_a_glob_downloads_what_it_trains_on(hub, prepare, pattern, expected):
    result = prepare({"data.train": f"hf://datasets/acme/nested/{pattern}"})
    assert sorted(name for name in hub.downloads if name in NESTED) == expected
    assert f"data.train: {len(expected)} example" in result.stdout


def test_offline_a_glob_is_whole_or_refused(prepare, tmp_path):
    def data(pattern):
        return {"data.train": f"hf://datasets/acme/nested/data/{pattern}"}

    prepare(data("b.jsonl"))
    offline = {"HF_HUB_OFFLINE": 1}
    assert "nor whole in" in prepare(data("**/*.jsonl"), env=offline, status=2).stderr
    shutil.rmtree(tmp_path / "home/hub/datasets--acme--nested/trees")
    assert "does not say which files" in prepare(data("**/*.jsonl"), env=offline, status=2).stderr
    assert "data.train: 1 example" in prepare(data("b.jsonl"), env=offline).stdout


def test_a_commit_needs_neither_the_hub_nor_a_listing(hub, prepare):
    commit = {"model.revision": sha1("main")}
    online = prepare(commit)
    shutil.rmtree(model_folder(online).parents[1] / "trees")
    assert prepare(commit, env={"HF_HUB_OFFLINE": 1}).stdout == online.stdout
    hub.down = True
    assert prepare(commit).stdout == online.stdout
    assert re.search("the Hub gave: .*503", prepare({"model.revision": sha1("v2")}, status=2).stderr)


@pytest.mark.parametrize("revision", ["main", sha1("main")])
def test_offline_a_cache_may_lack_what_training_does_not_need(prepare, revision):
    model = {"model.path": "acme/extras", "model.revision": revision}
    online = prepare(model)
    (model_folder(online) / "hf_quant_config.json").unlink()
    assert prepare(model, env={"HF_HUB_OFFLINE": 1}).stdout == online.stdout


def test_a_hub_that_fails_is_not_needed_for_what_is_cached(hub, prepare):
    cached = prepare().stdout
    hub.down = True
    assert prepare().stdout == cached
    assert re.search("the Hub gave: .*503", prepare({"model.revision": "v2"}, status=2).stderr)


def test_a_revision(prepare):
    folder = model_folder(prepare({"model.revision": "v2"}))
    assert (folder / "model.safetensors").read_bytes() == V2["model.safetensors"]


def test_a_gated_model_needs_the_token(prepare):
    assert re.search("is gated.*HF_TOKEN", prepare({"model.path": "acme/gated"}, status=2).stderr)
    result = prepare({"model.path": "acme/gated"}, env={"HF_TOKEN": TOKEN})
    assert (model_folder(result) / SHARDS[0]).is_file()
    assert TOKEN not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("overrides", "env", "message"),
    [
        ({"model.revision": "v3"}, {}, "has no revision 'v3'"),
        ({"model.path": "acme/absent"}, {}, "is not a local folder, and the Hub does not show it"),
        ({"model.path": "acme/pickled"}, {}, "set model.revision to refs/pr/NUMBER. Or load"),
        ({"data.train": "hf://datasets/acme/set/**.jsonl"}, {}, "The glob '**.jsonl' cannot be used"),
        ({}, {"HF_HUB_OFFLINE": 1}, "HF_HUB_OFFLINE is set. Run `upcast prepare`"),
    ],
)
def test_what_cannot_be_had_is_explained(prepare, overrides, env, message):
    stderr = prepare(overrides, env=env, status=2).stderr
    assert message in stderr
    assert "Traceback" not in stderr


CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: "en/a-*"}, {split: dev, path: en/b.jsonl}]
- {config_name: de, data_files: "de/*"}
---
"""
SUBSETS = {
    "README.md": CARD,
    "en/a-0.jsonl": RECORD * 4,
    "en/a-1.jsonl": RECORD * 6,
    "en/b.jsonl": '{"input_ids": [1, 3]}',
}


def test_a_subset_and_a_split_are_the_files_of_load_dataset(hub, prepare, monkeypatch):
    monkeypatch.setitem(REPOSITORIES, "acme/subsets", {"main": SUBSETS | {"de/c.jsonl": RECORD * 7}})
    address = "hf://datasets/acme/subsets"
    data = {
        "data.train": [address, f"{address}?name=de", "hf://datasets/acme/set?split=train"],
        "data.eval": f"{address}@main?name=en&split=dev",
    }
    online = prepare(data)
    assert "data.train: 20 examples" in online.stdout
    assert "data.eval: 1 example" in online.stdout
    assert "data/test.jsonl" not in hub.downloads
    part = prepare({"data.train": f"{address}?split=train[:50%25]+dev"}, env={"HF_HUB_OFFLINE": 1})
    assert "data.train: 6 examples" in part.stdout
    same = prepare({"data.train": f"{address}?split=dev", "data.eval": f"{address}?split=dev"})
    assert "1 of 1 examples overlap" in same.stdout  # the mark is no wildcard, so nothing is left out
    stderr = prepare({"data.train": f"{address}?split=test"}, status=2).stderr
    assert "'acme/subsets': it has no split 'test', only 'train', 'dev'" in stderr
