"""Runs one command of the program, shows what it says, and raises its failure."""

from __future__ import annotations

import codecs
import contextlib
import json
import numbers
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

from . import installation
from .displays import Display, choose_display
from .errors import BY_STATUS, InputError, UpcastError
from .settings import Settings
from .transcript import Transcript

_GUARDIAN = Path(__file__).with_name("guardian.py")
_POLL_SECONDS = 0.1
_SAME_INTERRUPT_SECONDS = 1  # one can arrive twice, as when both a process and its group are signalled


def checked_ranks(ranks: object) -> int:
    if isinstance(ranks, bool) or not isinstance(ranks, numbers.Integral) or int(ranks) < 1:
        raise InputError(f"ranks must be a whole number, 1 or more; found {ranks!r}.")
    return int(ranks)


def call(verb: str, *words: str, settings: Settings | None = None, ranks: int = 1) -> str:
    """Returns the command's stdout. An interrupt is raised once the command has ended."""
    program = installation.find_program()
    launcher = installation.launcher(program, checked_ranks(ranks))
    # Files, not pipes: the command can save a checkpoint after this process has died, and never waits for it.
    with (
        tempfile.TemporaryDirectory(prefix="upcast-") as folder,
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        contextlib.closing(choose_display()) as display,
    ):
        arguments = settings.arguments(Path(folder), with_data=verb != "config") if settings else []
        guardian = [sys.executable, "-I", "-S", str(_GUARDIAN), str(os.getpid()), folder]
        transcript = Transcript(display, has_launcher=bool(launcher))
        with subprocess.Popen(
            [*guardian, *launcher, str(program), verb, *words, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            env=installation.environment() | display.environment(),
            start_new_session=True,
        ) as job:
            was_interrupted = _follow(job, _reader(stderr), transcript, display, saves=verb == "train")
        if job.returncode < 0:  # the guardian itself was killed, and has left the command running
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)
        printed = _reader(stdout)()
        if verb == "train":  # a sweep's table, which matters most when a member has failed
            transcript.show_all(printed)
        if was_interrupted or job.returncode == 0:
            transcript.release()
        if was_interrupted:
            raise KeyboardInterrupt
        if job.returncode != 0:
            message = transcript.error() or _explain(job.returncode, transcript)
            raise BY_STATUS.get(job.returncode, UpcastError)(message)
        return printed


def resolve(*words: str, settings: Settings | None = None) -> dict[str, Any]:
    """Every setting by its dotted key, as the program takes it."""
    resolved: dict[str, Any] = json.loads(call("config", *words, settings=settings))
    return resolved


@cache
def version() -> str:
    return call("--version").split()[-1]


def _reader(file: IO[bytes]) -> Callable[[], str]:
    """A function that returns what has been added to the file. It leaves the writers' offset alone."""
    decoder, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0

    def read() -> str:
        nonlocal offset
        added = os.pread(file.fileno(), os.fstat(file.fileno()).st_size - offset, offset)
        offset += len(added)
        return decoder.decode(added)

    return read


def _follow(
    job: subprocess.Popen[bytes],
    read: Callable[[], str],
    transcript: Transcript,
    display: Display,
    saves: bool,
) -> bool:
    """Shows the command's progress until it ends, and returns whether it was interrupted."""
    assert job.stdin
    interrupted_at: float | None = None
    while True:
        try:
            while job.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_POLL_SECONDS)
                transcript.add(read())
            transcript.finish(read())
            return interrupted_at is not None
        except KeyboardInterrupt:
            is_first = interrupted_at is None
            interrupted_at = interrupted_at or time.monotonic()
            if is_first or time.monotonic() - interrupted_at > _SAME_INTERRUPT_SECONDS:
                with contextlib.suppress(BrokenPipeError):
                    job.stdin.write(b".")
            if is_first and saves:
                display.line(
                    "Stopping with a checkpoint. Another interrupt ends the run at once, without one"
                )


def _explain(status: int, transcript: Transcript) -> str:
    """For a command that ended without an error of its own."""
    if status == 75:
        return transcript.last_stop or "The command was stopped. The same call goes on from there"
    if status in (128 + signal.SIGKILL, -signal.SIGKILL):
        return "The command was killed by signal 9, which usually means that memory ran out"
    cause = f"was killed by signal {status - 128}" if 128 < status < 160 else f"ended with status {status}"
    return "\n".join([f"The command {cause}", *transcript.last_words()])
