"""Small, full and read-only disks, in a mount namespace of the test's own."""

import json
import os
import subprocess

from harness.launch import ENVIRONMENT, PROGRAM
from harness.requirements import require_program, unavailable


def private_mounts():
    """The words that let the command after them mount file systems."""
    command = [require_program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        unavailable("user namespaces are not allowed here")
    return command


def in_private_mounts(script, job):
    """Runs a script that may mount file systems. "$@" are the settings of `job`, and $OUT is its output."""
    command = private_mounts()
    job.output.mkdir(exist_ok=True)
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in job.settings.items()]
    environment = os.environ | ENVIRONMENT | {"OUT": str(job.output), "UPCAST": str(PROGRAM)}
    return subprocess.run(
        [*command, "bash", "-ec", script, "-", *overrides],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
