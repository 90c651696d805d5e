"""Weights & Biases. Its own step is the position in the journal, so a resumed run says how much it holds.
Charts are drawn over train/global_step, as transformers' are."""

from __future__ import annotations

import functools
import os
import shutil
from pathlib import Path

import wandb

from . import SAMPLE_COLUMNS, Json, Launch, Session, TrackerError, figures, sample_rows
from .journal import Journal, new_id
from .messages import NOTHING_IS_LOST, Messages, public_address

ADVICE = "Check the network, `wandb login` and report.project, or set WANDB_MODE=offline"

_AXIS = "train/global_step"
_FIRST_TIMEOUT = 8  # seconds
_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # W&B's code for an interrupt

# A notebook's own W&B run leaves these to its children.
for _name in ("WANDB_SERVICE", "WANDB_RESUME"):
    os.environ.pop(_name, None)
_GIVEN_ID = os.environ.pop("WANDB_RUN_ID", None)


def server() -> str:
    return f"W&B at {public_address(os.environ.get('WANDB_BASE_URL', 'api.wandb.ai'))}"


class _Client:
    """The client uploads in the background, and tells of its failures only in what it would print."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self.settings = wandb.setup().settings
        self.lost_uploads = 0  # how often it has given up on some run's data
        self.open_runs: dict[Path, wandb.Run] = {}
        self.attempted: set[Path] = set()
        wandb.termsetup(wandb.Settings(silent=True), self)

    def info(self, msg: str) -> None:
        self.lost_uploads += "Fatal error" in msg
        if "Fatal error" in msg or "retrying" in msg:
            self._messages.warn(f"{server()} does not take the run's data. {ADVICE}. {NOTHING_IS_LOST}")

    warning = error = info


_shared_client = functools.cache(_Client)


class _Complete:
    """In place of a session with nothing to send, since opening a W&B run restarts it."""

    address = ""

    def __init__(self, position: int) -> None:
        self.position = position

    def send(self, entries: list[Json]) -> None:
        self.position += len(entries)

    def close(self, state: str, summary: Json) -> None:
        pass


class WandbSession:
    def __init__(
        self,
        client: _Client,
        launch: Launch,
        journal: Journal,
        project: str | None,
        destination: list[object],
    ) -> None:
        self._client, self._journal, self._destination = client, journal, destination
        if failed := client.open_runs.pop(launch.output, None):
            failed.finish(_EXIT_CODES["failed"])  # an id cannot be open twice
        self._lost_before = client.lost_uploads
        self._offline = client.settings.mode in ("offline", "dryrun")
        if not self._offline and not wandb.login(prompt=False, verify=False):
            raise TrackerError(
                "W&B has no login. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
            )
        notes = journal.notes
        given = None if notes.get("replaces") or launch.sweep else _GIVEN_ID
        if notes.get("run_name") != launch.run_name:
            journal.note(run_name=launch.run_name, name=launch.name(os.environ.get("WANDB_NAME")))
        # The client may retry a deleted run's id until its time is up, and only then gives the reason.
        is_hurried = "run_id" in notes and launch.output not in client.attempted
        client.attempted.add(launch.output)
        journal.note(run_id=notes.get("run_id") or given or notes["id"])
        try:
            self._run = self._start(launch, project, _FIRST_TIMEOUT if is_hurried else None)
        except wandb.Error as error:
            if "deleted" not in str(error):  # the id of a deleted run cannot be used again
                raise
            journal.note(run_id=new_id(), first_step=0)
            self._run = self._start(launch, project, None)
        run = client.open_runs[launch.output] = self._run
        run.define_metric(_AXIS)
        run.define_metric("*", step_metric=_AXIS)
        # A run that the user names may hold rows of their own.
        self._first_step = 0 if self._offline else min(notes.get("first_step", run.step), run.step)
        self.position = run.step - self._first_step
        journal.note(first_step=self._first_step, project=run.project)
        self._folder = Path(run.dir).parent
        if self._offline:
            journal.note(offline=[*notes.get("offline", []), self._folder.name])
        self.address = f"offline, for `wandb sync`, in {self._folder}" if self._offline else run.url or ""

    def _start(self, launch: Launch, project: str | None, timeout: float | None) -> wandb.Run:
        # An offline run is not resumed. It holds the whole history, and replaces the earlier ones of its id.
        return wandb.init(
            id=self._journal.notes["run_id"],
            resume=None if self._offline else "allow",
            project=project,
            name=self._journal.notes["name"],
            group=os.environ.get("WANDB_RUN_GROUP") or launch.sweep or None,
            dir=os.environ.get("WANDB_DIR") or launch.output,
            config=launch.settings,
            allow_val_change=True,
            reinit="create_new",
            # The console, the code and the packages would be those of this process, which does not train.
            settings=wandb.Settings(
                console="off",
                silent=True,
                save_code=False,
                x_disable_meta=True,
                x_save_requirements=False,
                init_timeout=timeout or self._client.settings.init_timeout,
            ),
        )

    def send(self, entries: list[Json]) -> None:
        self._require_nothing_lost()
        for record in (entry["record"] for entry in entries):
            row: Json = {_AXIS: record["step"]}
            if "samples" in record:
                row["eval/samples"] = wandb.Table(columns=list(SAMPLE_COLUMNS), data=sample_rows(record))
            for name, value in figures(record).items():
                row[f"train/{name}" if "loss" in record else f"eval/{name.removeprefix('eval_')}"] = value
            self._run.log(row, step=self._first_step + self.position, commit=True)
            self.position += 1

    def close(self, state: str, summary: Json) -> None:
        self._run.summary.update(summary | {"state": state})
        self._run.finish(_EXIT_CODES[state])
        self._require_nothing_lost()
        self._journal.note(complete=[self._destination, len(self._journal), summary])
        if not self._offline:
            return
        for name in self._journal.notes["offline"][:-1]:
            shutil.rmtree(self._folder.with_name(name), ignore_errors=True)
        self._journal.note(offline=[self._folder.name])

    def _require_nothing_lost(self) -> None:
        if self._client.lost_uploads != self._lost_before:
            raise TrackerError(f"{server()} did not take the run's data")


def open_session(launch: Launch, journal: Journal, messages: Messages) -> Session:
    client = _shared_client(messages)
    settings = client.settings
    project = launch.settings["report.project"] or settings.project or journal.notes.get("project")
    asked = [launch.settings["report.project"], launch.run_name, settings.project, settings.entity]
    destination: list[object] = [settings.mode, public_address(settings.base_url), *asked]
    is_complete = journal.notes.get("complete") == [destination, len(journal), launch.summary()]
    if settings.mode == "disabled" or (launch.is_idle and is_complete):
        return _Complete(len(journal))
    journal.note(complete=None)
    return WandbSession(client, launch, journal, project, destination)
