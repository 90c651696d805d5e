"""The process that sends a job's runs to one tracker. src/run/trackers.cpp writes lines of JSON to its stdin:

{"tracker": NAME, "on_terminal": BOOL}  first
{"follow": LAUNCH}                      a run starts
{"end": OUTPUT, "state": STATE}         it has ended, and its files are complete
{"close": SECONDS}                      the job waits that long at most, for the reply "done"

A thread follows each run, and may hang in a client. The main thread never does, and ends the process.
"""

from __future__ import annotations

import importlib
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import Json, Launch, Session, TrackerError
from .journal import Journal
from .messages import NOTHING_IS_LOST, Messages, brief_error

_TITLES = {"mlflow": "MLflow", "wandb": "W&B"}
_PACKAGES = {"mlflow": "mlflow-skinny", "wandb": "wandb"}
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a new session finds out what arrived
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
}
_BATCH = 200  # entries
# In seconds.
_READ_EVERY = 1
_LONGEST_PAUSE = 15  # between attempts
_PATIENCE = 15  # for one call to a client
_AFTER_A_KILL = 5  # how long it outlives a job that did not close it


class _Tracker:
    """What the runs share."""

    def __init__(self, name: str, messages: Messages) -> None:
        self.name, self.title, self.messages = name, _TITLES[name], messages
        self.closing = threading.Event()
        self.opening = threading.Lock()  # so that a sweep's members do not all create their project

    def client(self) -> Any:
        """to_mlflow or to_wandb, which import the tracker's own package."""
        return importlib.import_module(f"{__package__}.to_{self.name}")


class _Run(threading.Thread):
    def __init__(self, tracker: _Tracker, launch: Launch) -> None:
        super().__init__(daemon=True)
        self._tracker, self._launch = tracker, launch
        self._state = ""
        self.wake = threading.Event()
        self._session: Session | None = None
        self._address = ""
        self.waiting_since: float | None = None  # for the client

    def end(self, state: str) -> None:
        self._state = state
        self.wake.set()

    def run(self) -> None:
        tracker = self._tracker
        try:
            journal = Journal(tracker.name, self._launch)
            try:
                self._follow(journal, tracker.client())
            finally:
                journal.close()
        except ImportError as error:
            tracker.messages.warn(
                f"{tracker.title}'s client cannot be imported ({brief_error(error)}), so nothing is sent. "
                f"Run `{sys.executable} -m pip install {_PACKAGES[tracker.name]}`. The same command then "
                "sends every step, even of a finished run"
            )
        except Exception as error:
            tracker.messages.warn(f"nothing more is sent to {tracker.title}: {brief_error(error)}")

    def _follow(self, journal: Journal, client: Any) -> None:
        pause, next_attempt = _READ_EVERY, 0.0
        while True:
            self.wake.clear()
            is_last = self._tracker.closing.is_set()
            state = self._state or ("failed" if is_last else "")
            journal.collect()
            if is_last or time.monotonic() >= next_attempt:
                try:
                    # With nothing to train, the tracker's run is not marked as running.
                    if state or not self._launch.is_idle:
                        self._send(journal, client, state)
                    pause = _READ_EVERY
                    if state:
                        return
                except Exception as error:  # the clients' errors have no common base
                    self._session = None
                    self._warn(error, client)
                    if is_last:
                        return
                    pause = min(2 * pause, _LONGEST_PAUSE)
                    next_attempt = time.monotonic() + pause
            self.wake.wait(_READ_EVERY)

    def _send(self, journal: Journal, client: Any, state: str) -> None:
        if self._session is None:
            with self._tracker.opening, self._calling():
                self._session = client.open_session(self._launch, journal, self._tracker.messages)
        session = self._session
        if session.address != self._address:
            self._address = session.address
            member = f"[{self._launch.output.name}] " if self._launch.sweep else ""
            why = f" is a new one, since {journal.why_new}" if journal.why_new else ""
            self._tracker.messages.info(f"{member}The {self._tracker.title} run{why}: {session.address}")
        while session.position < len(journal):
            with self._calling():
                session.send(journal.entries(session.position, session.position + _BATCH))
        if state:
            with self._calling():
                session.close(state, self._launch.summary())

    def _warn(self, error: Exception, client: Any) -> None:
        problem = f"{client.server()} failed: {brief_error(error)}. {client.ADVICE}"
        self._tracker.messages.warn(
            f"{error if isinstance(error, TrackerError) else problem}. {NOTHING_IS_LOST}"
        )

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None


def _receive(inbox: queue.SimpleQueue[Json]) -> None:
    with suppress(OSError, ValueError):
        for line in sys.stdin.buffer:
            inbox.put(json.loads(line))
    inbox.put({"close": _AFTER_A_KILL})


def _serve(tracker: _Tracker, inbox: queue.SimpleQueue[Json]) -> None:
    runs: dict[str, _Run] = {}
    deadline = float("inf")
    while not tracker.closing.is_set() or any(run.is_alive() for run in runs.values()):
        message: Json = {}
        with suppress(queue.Empty):
            message = inbox.get(timeout=0.05 if tracker.closing.is_set() else 1)
        if launch := message.get("follow"):
            runs[launch["output"]] = _Run(tracker, Launch(**launch | {"output": Path(launch["output"])}))
            runs[launch["output"]].start()
        elif "end" in message:
            runs[message["end"]].end(message["state"])
        elif "close" in message:
            deadline = min(deadline, time.monotonic() + message["close"])
            tracker.closing.set()
            for run in runs.values():
                run.wake.set()

        now = time.monotonic()
        hangs = any(now - (run.waiting_since or now) > _PATIENCE for run in runs.values())
        if hangs or now > deadline:
            tracker.messages.warn(
                f"{tracker.title} is slow, or does not answer. Check its server and the network. "
                f"{NOTHING_IS_LOST}"
            )
            if tracker.closing.is_set():
                return


def main() -> None:
    # MPI's sockets must close when the rank ends, and what the clients print must reach nobody.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    replies, errors = os.dup(1), os.dup(2)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    # The clients read these when they are imported. The user's own values count.
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        inbox: queue.SimpleQueue[Json] = queue.SimpleQueue()
        threading.Thread(target=_receive, args=[inbox], daemon=True).start()
        first = inbox.get()
        _serve(_Tracker(first["tracker"], Messages(errors, first["on_terminal"])), inbox)
        os.write(replies, b"done\n")
    finally:
        # With what the clients have started: the program gives this process a group of its own.
        os.killpg(0, signal.SIGKILL)
