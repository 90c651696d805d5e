"""A small stand-in for the Hugging Face Hub on the loopback interface. The `hub` fixture runs it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from safetensors.numpy import save

from harness import fixed_run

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
        if self.command != "HEAD":
            self.wfile.write(as_bytes(body))

    def log_message(self, *_):
        pass


@contextmanager
def serve(handler=Hub):
    """The server lists its `requests` and `downloads`, and answers 503 while `down` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests, server.downloads, server.down = [], [], False
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
