"""MLflow. A tag on the run counts the journal's entries that it holds. If a batch arrives and its reply is
lost, it is sent again with the same times, and MLflow's databases keep such a point once."""

from __future__ import annotations

import getpass
import hashlib
import json
import os
import re
from contextlib import suppress

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from . import SAMPLE_COLUMNS, Json, Launch, figures, sample_rows
from .journal import Journal
from .messages import Messages, brief_error, public_address

ADVICE = "Check the server, MLFLOW_TRACKING_URI and your credentials"

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_ID_TAG = "upcast.id"
_SAMPLES_FILE = "samples.json"
_LONGEST_NAME = 250
_LONGEST_VALUE = 5000


def server() -> str:
    return f"MLflow at {public_address(mlflow.get_tracking_uri())}"


def metric_name(name: str, beside: Json) -> str:
    """A name that every store takes, and that no other figure of the record `beside` gets.

    A server that keeps its metrics in files cannot hold both `loss` and `loss/NAME`."""
    group, slash, rest = name.partition("/")
    plain = [re.sub(r"[^\w.\- ]|\.(?=\.)|\.$", "_", part) for part in (group, rest or "_")]
    safe = plain[0] + (("." if group in beside else "/") + plain[1] if slash else "")
    if plain == [group, rest if slash else "_"] and len(safe.encode()) <= _LONGEST_NAME:
        return safe
    start = safe.encode()[: _LONGEST_NAME - 9].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_VALUE]


class MlflowSession:
    def __init__(self, launch: Launch, journal: Journal, messages: Messages) -> None:
        self._launch, self._journal, self._messages = launch, journal, messages
        self._client = mlflow.MlflowClient()
        run = self._find_run()
        self._id: str = run.info.run_id
        self._status: str = run.info.status
        journal.note(run_id=self._id)
        self._counter = f"upcast.records.{journal.notes['id']}"
        self.position = int(run.data.tags.get(self._counter, 0))
        self._owes_samples = bool(journal.samples())

        self._log_settings(run)
        renamed = journal.notes.get("run_name", launch.run_name) != launch.run_name
        if renamed or (self._status != "RUNNING" and not launch.is_idle):
            self._status = self._status if launch.is_idle else "RUNNING"
            self._client.update_run(self._id, self._status, launch.name() if renamed else None)
        journal.note(run_name=launch.run_name)
        uri = public_address(mlflow.get_tracking_uri()).rstrip("/")
        page = f"{uri}/#/experiments/{run.info.experiment_id}/runs/{self._id}"
        self.address = page if uri.startswith("http") else f"{self._id} in {uri}"

    def send(self, entries: list[Json]) -> None:
        metrics = [
            Metric(metric_name(name, record), value, int(1000 * time), record["step"])
            for record, time in ((entry["record"], entry["time"]) for entry in entries)
            for name, value in figures(record).items()
        ]
        # Apart, because the client splits a large batch, and would send the tag with its first part.
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)
        self._set_tags({self._counter: self.position + len(entries)})
        self.position += len(entries)
        if any("samples" in entry["record"] for entry in entries):
            self._owes_samples = True
            if self.position >= len(self._journal):
                self._send_samples()

    def close(self, state: str, summary: Json) -> None:
        self._set_tags(
            {f"summary.{metric_name(name, summary)}"[:_LONGEST_NAME]: summary[name] for name in summary}
        )
        if self._status != _STATUSES[state]:
            self._client.set_terminated(self._id, _STATUSES[state])
        if self._owes_samples:
            self._send_samples()

    def _find_run(self) -> Run:
        """The journal's run, unless it was deleted, or the server or the experiment is another."""
        client, notes = self._client, self._journal.notes
        name = self._launch.settings["report.project"] or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        experiment = client.get_experiment_by_name(name) if name else None
        wanted = experiment.experiment_id if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        given = None if notes.get("replaces") or self._launch.sweep else os.environ.get("MLFLOW_RUN_ID")
        if run_id := notes.get("run_id", given):
            try:
                run = client.get_run(run_id)
                is_elsewhere = (name or wanted) and run.info.experiment_id != wanted and run_id != given
                if run.info.lifecycle_stage == "active" and not is_elsewhere:
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        if name and not experiment:
            wanted = client.create_experiment(name)
        wanted = wanted or "0"  # MLflow's default experiment
        # The reply to an earlier attempt may have been lost.
        if found := client.search_runs([wanted], f"tags.`{_ID_TAG}` = '{notes['id']}'", max_results=1):
            return client.get_run(found[0].info.run_id)
        return client.create_run(wanted, tags=self._first_tags(), run_name=self._launch.name())

    def _first_tags(self) -> dict[str, str]:
        tags = {"mlflow.source.name": "upcast", _ID_TAG: self._journal.notes["id"]}
        with suppress(KeyError, OSError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        if self._launch.sweep:
            tags["upcast.sweep"] = self._launch.sweep
        try:
            own = {
                name: _text(value)
                for name, value in json.loads(os.environ.get("MLFLOW_TAGS") or "{}").items()
            }
        except (ValueError, AttributeError):
            self._messages.warn("MLFLOW_TAGS is not a JSON object, so the MLflow run does not get those tags")
            return tags
        return own | tags

    def _log_settings(self, run: Run) -> None:
        """A parameter cannot be changed, so a later value goes into a tag."""
        settings = {key: _text(value) for key, value in self._launch.settings.items()}
        known = run.data.params
        new = [Param(key, value) for key, value in settings.items() if key not in known]
        self._client.log_batch(self._id, params=new, synchronous=True)
        latest = {key: run.data.tags.get(f"changed.{key}", value) for key, value in known.items()}
        self._set_tags(
            {f"changed.{key}": now for key, now in settings.items() if latest.get(key, now) != now}
        )

    def _set_tags(self, values: Json) -> None:
        tags = [RunTag(name, _text(value)) for name, value in values.items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)

    def _send_samples(self) -> None:
        """As a table. Artifacts may go to another store, whose failure must not hold the metrics up."""
        rows = [row for record in self._journal.samples() for row in sample_rows(record)]
        try:
            self._client.log_dict(self._id, {"columns": SAMPLE_COLUMNS, "data": rows}, _SAMPLES_FILE)
        except Exception as error:
            self._messages.warn(
                f"{server()} did not take the samples: {brief_error(error)}. Check its artifact store. They "
                "are sent again with the next ones, and training does not wait for it"
            )
            return
        self._set_tags({"mlflow.loggedArtifacts": [{"path": _SAMPLES_FILE, "type": "table"}]})
        self._owes_samples = False


open_session = MlflowSession
