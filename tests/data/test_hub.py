"""Hub ids, through the real huggingface_hub and a small stand-in for the Hub on the loopback interface."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from harness import fixed_run
from harness.launch import Job, write_jsonl
from safetensors.numpy import save

TOKEN = "hf_made_up_for_this_test"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
WEIGHTS = fixed_run.make_weights()
WEIGHT_MAP = {name: SHARDS[n % 2] for n, name in enumerate(WEIGHTS)}
MODEL = {
    "config.json": json.dumps(fixed_run.CONFIG),
    INDEX: json.dumps({"weight_map": WEIGHT_MAP}),
    **{shard: save({k: v for k, v in WEIGHTS.items() if WEIGHT_MAP[k] == shard}) for shard in SHARDS},
    **{name: name for name in ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"]},
}
V2 = {"config.json": MODEL["config.json"], "model.safetensors": save(WEIGHTS)}
RECORD = '{"input_ids": [1, 2]}\n'
NESTED = [
    *(".gitattributes", "a.jsonl", "a1.jsonl", "a[1].jsonl"),
    *("data/b.jsonl", "data/more/c.jsonl", "v1/d.jsonl", "v[1]/d.jsonl"),
]
REPOSITORIES = {
    "acme/tiny": {"main": MODEL, "v2": V2},
    "acme/gated": {"main": MODEL},
    "acme/pickled": {"main": {"config.json": MODEL["config.json"], "pytorch_model.bin": ""}},
    "acme/extras": {"main": MODEL | {"hf_quant_config.json": "{}"}},
    "acme/nested": {"main": {name: json.dumps({"input_ids": [1, n]}) for n, name in enumerate(NESTED)}},
    "acme/set": {
        "main": {"data/train-0.jsonl": RECORD, "data/train-1.jsonl": RECORD * 2, "data/test.jsonl": ""}
    },
}
INFO = r"/api/(?:models|datasets)/(\w+/\w+)/(revision|tree)/(\w+)"
FILE = r"(?:/datasets)?/(\w+/\w+)/(resolve)/(\w+)/(.+)"


def as_bytes(contents):
    return contents if isinstance(contents, bytes) else contents.encode()


def sha1(contents):
    return hashlib.sha1(as_bytes(contents)).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        if self.server.down:
            return self.reply(503)
        match = re.fullmatch(INFO, path) or re.fullmatch(FILE, path)
        if not match or match[1] not in REPOSITORIES:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, verb, revision = match.groups()[:3]
        branch = next((name for name in REPOSITORIES[repo] if revision in (name, sha1(name))), None)
        if branch is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = REPOSITORIES[repo][branch]
        if verb == "revision":
            info = {"id": repo, "sha": sha1(branch), "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info))
        if verb == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(text), "oid": sha1(text)} for n, text in files.items()
            ]
            return self.reply(200, json.dumps(tree))
        if repo == "acme/gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            self.server.downloads.append(match[4])
        return self.reply(
            200, files[match[4]], {"ETag": sha1(files[match[4]]), "X-Repo-Commit": sha1(branch)}
        )

    do_HEAD = do_GET

    def reply(self, status, body="", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(as_bytes(body))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        server.requests, server.downloads, server.down = [], [], False
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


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
