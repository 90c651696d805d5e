"""Trackers on the loopback interface: a real MLflow server, W&B's offline files, and a stand-in for W&B."""

import gzip
import json
import os
import signal
import socket
import struct
import sys
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

from harness.hub import Hub, serve
from harness.launch import Process
from harness.requirements import require_module
from harness.waiting import wait_until

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "no_proxy": "127.0.0.1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class MlflowServer:
    """`mlflow server` on SQLite. It keeps its port and its data when it is killed and started again."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        options = ["--backend-store-uri", "sqlite:///mlflow.db", "--workers", 1, "--port", self.port]
        alone = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", *options]
        self.process = Process(command, QUIET | alone, self.folder)
        wait_until(self._answers, self.process)

    def kill(self):
        self.process.__exit__()

    @contextmanager
    def frozen(self):
        os.killpg(self.process.popen.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.popen.pid, signal.SIGCONT)

    def _answers(self):
        try:
            return self.call("mlflow/experiments/get", experiment_id=0)
        except OSError:
            return None

    def call(self, path, body=None, **query):
        request = urllib.request.Request(
            f"{self.uri}/api/2.0/{path}?{urllib.parse.urlencode(query)}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def runs(self, experiment):
        """Oldest first. Each has its info's fields, and `params`, `tags` and the latest `metrics` by name."""
        try:
            found = self.call("mlflow/experiments/get-by-name", experiment_name=experiment)["experiment"]
        except urllib.error.HTTPError:
            return []
        search = {"experiment_ids": [found["experiment_id"]], "order_by": ["attributes.start_time ASC"]}
        return [
            run["info"]
            | {
                part: {each["key"]: each["value"] for each in run["data"].get(part, [])}
                for part in ("params", "tags", "metrics")
            }
            for run in self.call("mlflow/runs/search", search).get("runs", [])
        ]

    def curve(self, run, name):
        """Every point that the server holds, as (step, value)."""
        history = self.call(
            "mlflow/metrics/get-history", run_id=run["run_id"], metric_key=name, max_results=25000
        )
        return sorted((int(point["step"]), point["value"]) for point in history.get("metrics", []))


def offline_records(path):
    """The records of a .wandb file, which is a LevelDB log after a header of seven bytes."""
    record_type = require_module("wandb.proto.wandb_internal_pb2").Record
    data, at, parts, records = path.read_bytes(), 7, b"", []
    block, header, ends_record = 32768, struct.Struct("<IHB"), (1, 4)
    while at + header.size <= len(data):
        if block - at % block < header.size:
            at += block - at % block
            continue
        _, length, kind = header.unpack_from(data, at)
        at += header.size + length
        parts += data[at - length : at]
        if kind in ends_record:
            records.append(record_type.FromString(parts))
            parts = b""
    return records


def items_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Wandb(Hub):
    """As much of W&B's service as its client needs to start, resume and finish a run."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.down:
            return self.reply(503)
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("/file_stream"):
            if self.server.refuses_rows:
                return self.reply(401)
            run = self.server.runs[self.path.split("/")[-2]]
            if history := request.get("files", {}).get("wandb-history.jsonl"):
                run["rows"][history["offset"] :] = map(json.loads, history["content"])
            run["exit_code"] = request.get("exitcode")
            return self.reply(200, "{}")
        given = request.get("variables") or {}
        run_id = given.get("name")
        project = {"name": given.get("project") or "uncategorized", "entity": {"name": "me"}}
        data = {}
        if "upsertBucket" in request["query"]:
            run_id = run_id or given["id"]
            if run_id in self.server.deleted:
                gone = f"run {run_id} was previously created and deleted; try a new run name"
                return self.reply(409, json.dumps({"errors": [{"message": gone}]}))
            run = self.server.runs.setdefault(run_id, {"rows": [], "project": project["name"]})
            run["name"] = given.get("displayName") or run.get("name")
            bucket = {"id": run_id, "name": run_id, "displayName": run["name"], "project": project}
            data = {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run["rows"])}}}
        elif "RunResumeStatus" in request["query"] and run_id in self.server.runs:
            rows = self.server.runs[run_id]["rows"]
            bucket = {
                **{"id": run_id, "name": run_id, "config": "{}", "wandbConfig": '{"t": 1}'},
                **{"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0},
                **{"historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]), "eventsTail": "[]"},
                "summaryMetrics": json.dumps(rows[-1] if rows else {}),
            }
            data = {"model": project | {"bucket": bucket}}
        elif "createRunFiles" in request["query"]:
            data = {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
        elif "viewer" in request["query"]:
            data = {"viewer": {"id": "me", "entity": "me", "username": "me"}}
        return self.reply(200, json.dumps({"data": data}))


@contextmanager
def serve_wandb():
    """The server has `runs` by id, and refuses the ids in `deleted`. It fails while `down` is set, and
    takes no data while `refuses_rows` is."""
    with serve(Wandb) as server:
        server.runs, server.deleted, server.refuses_rows = {}, set(), False
        yield server
