"""Waits for a running command to reach some point."""

import time

import pytest

from harness.launch import TIMEOUT_SECONDS


def wait_until(condition, process):
    """Returns the condition's first true value. Fails if the process ends before there is one."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        ended = process.popen.poll() is not None
        if value := condition():
            return value
        if ended or time.monotonic() > deadline:
            pytest.fail(
                f"the command {'ended' if ended else 'hung'} before it got there:\n{process.stderr()}"
            )
        time.sleep(0.01)
