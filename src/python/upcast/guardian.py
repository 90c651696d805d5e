"""Runs a command for the front end, and ends it when asked to or when the front end has died.

usage: python guardian.py PARENT_PID FOLDER COMMAND...

It runs in a session of its own, so neither a terminal's Ctrl-C nor a kernel's interrupt reaches the command:
mpirun would answer those by killing the ranks. A byte on stdin asks for an orderly stop, and a second one
ends the command at once. FOLDER holds the command's temporary files, and is removed at the end.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time

_POLL_SECONDS = 0.05
_MPIRUN_SECONDS = 8  # to end its ranks, which it must outlive
_ORPHAN_SECONDS = 120  # for the update under way and the checkpoint, when nobody is left to ask again


def _end(job: "subprocess.Popen[bytes]", has_launcher: bool) -> None:
    if has_launcher:
        job.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(_MPIRUN_SECONDS)
    job.kill()


def _watch(job: "subprocess.Popen[bytes]", parent: int, has_launcher: bool) -> None:
    requests = 0
    ask_at, pause, end_at = 0.0, 1.0, float("inf")
    listened = [0]
    while job.poll() is None:
        if select.select(listened, [], [], _POLL_SECONDS)[0]:
            received = os.read(0, 16)
            requests += len(received)
            listened = listened if received else []
        now = time.monotonic()
        if not listened or os.getppid() != parent:  # a fork of the parent may hold stdin open
            requests, end_at = max(requests, 1), min(end_at, now + _ORPHAN_SECONDS)
        if requests > 1 or now > end_at:
            _end(job, has_launcher)
        elif requests and now >= ask_at:
            # mpirun forwards this signal, but loses one that comes before the ranks have started. A command
            # that has nothing to save dies of it.
            job.send_signal(signal.SIGUSR1)
            ask_at, pause = now + pause, 2 * pause


def main() -> int:
    parent, folder, *command = sys.argv[1:]
    # A scheduler signals every process of a job. The command decides what that means.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    try:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        _watch(job, int(parent), has_launcher=command[1] == "-np")
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 1
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return job.returncode if job.returncode >= 0 else 128 - job.returncode


if __name__ == "__main__":
    sys.exit(main())
