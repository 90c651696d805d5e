"""Runs the upcast program, and reads what it writes."""

import contextlib
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("UPCAST_PROGRAM", ROOT / "build" / "upcast")).resolve()
SLICED_PROGRAM = PROGRAM.parent / "tests/sliced/upcast"  # the one that reads UPCAST_TABLE_SLICE_ROWS
TIMEOUT_SECONDS = float(os.environ.get("UPCAST_TEST_TIMEOUT", 300))

MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none"]
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",  # ranks outnumber cores, so a waiting one must not spin
    "OMPI_MCA_pml": "ob1",  # skips the search for network hardware
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # containers forbid reading another process
    "OMP_NUM_THREADS": "1",
}
# mpirun otherwise lingers for seconds after a failure. Tests that signal a started job need that pause.
NO_GRACE = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


class Process:
    """A running command. As a context manager, it ends whatever is left of it on the way out."""

    def __init__(self, command, env=None, cwd=None):
        self.command = [str(word) for word in command]
        # Files, not pipes: nobody has to drain them, and a test can look at them while the job runs.
        self._folder = tempfile.TemporaryDirectory(prefix="upcast-output-")
        self._stdout, self._stderr = Path(self._folder.name, "stdout"), Path(self._folder.name, "stderr")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=os.environ | ENVIRONMENT | {name: str(value) for name, value in (env or {}).items()},
                start_new_session=True,
            )
        self._handle = psutil.Process(self.popen.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def ranks(self):
        """The ranks that mpirun has started so far, as {rank: psutil.Process}."""
        found = {}
        for child in self._handle.children():
            with contextlib.suppress(psutil.Error, KeyError):
                found[int(child.environ()["OMPI_COMM_WORLD_RANK"])] = child
        return found

    def kill(self):
        if self.popen.poll() is None:
            for process in [*self._handle.children(recursive=True), self._handle]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()

    def wait(self, status=0, timeout=TIMEOUT_SECONDS):
        """Fails the test on a hang or on another exit status than `status`. None accepts any."""
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            pytest.fail(f"still running after {timeout} s: {' '.join(self.command)}\n{self.stderr()}")
        result = Result(self.popen.returncode, self._stdout.read_text(errors="replace"), self.stderr())
        if status is not None and result.status != status:
            pytest.fail(f"status {result.status}, not {status}: {' '.join(self.command)}\n{result.stderr}")
        return result


def start(*words, overrides=None, ranks=1, env=None, cwd=None):
    """Starts `upcast WORDS key=value...` under mpirun, or on its own when `ranks` is None."""
    program = SLICED_PROGRAM if "UPCAST_TABLE_SLICE_ROWS" in (env or {}) else PROGRAM
    assert program.is_file(), f"{program} is missing: launch/test builds it"
    launcher = [] if ranks is None else [*MPIRUN, "-np", ranks]
    pairs = [f"{key}={json.dumps(value, default=str)}" for key, value in (overrides or {}).items()]
    return Process([*launcher, program, *words, *pairs], env, cwd)


def run(*words, status=0, timeout=TIMEOUT_SECONDS, env=None, **options):
    with start(*words, env=NO_GRACE | (env or {}), **options) as process:
        return process.wait(status, timeout)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


class Job:
    """A config file in a folder of its own, and the run that it describes. Settings have dotted keys."""

    def __init__(self, folder, settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config = self.folder / "job.yaml"
        self.settings = {"output": self.folder / "run", "cache_dir": self.folder / "cache"} | settings
        self.output = Path(self.settings["output"])

    def variant(self, name, settings=None):
        """The same job with some settings changed, and with an output of its own."""
        folder = self.folder / name
        return Job(folder, self.settings | {"output": folder / "run"} | (settings or {}))

    def start(self, verb="train", overrides=None, **options):
        """Writes the config, leaving out settings that are None. `overrides` go on the command line."""
        nested = {}
        for key, value in json.loads(json.dumps(self.settings, default=str)).items():
            if value is not None:
                *sections, leaf = key.split(".")
                section = nested
                for name in sections:
                    section = section.setdefault(name, {})
                section[leaf] = value
        self.config.write_text(yaml.safe_dump(nested, sort_keys=False))
        return start(verb, self.config, overrides=overrides, **({"cwd": self.folder} | options))

    def run(self, verb="train", overrides=None, status=0, timeout=TIMEOUT_SECONDS, env=None, **options):
        with self.start(verb, overrides, env=NO_GRACE | (env or {}), **options) as process:
            return process.wait(status, timeout)

    def updates(self):
        return [line for line in read_jsonl(self.output / "metrics.jsonl") if "loss" in line]

    def column(self, name):
        return [line[name] for line in self.updates()]

    def eval_losses(self):
        """{step: eval_loss}"""
        lines = read_jsonl(self.output / "metrics.jsonl")
        return {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}

    def summary(self):
        return json.loads((self.output / "summary.json").read_text())

    def checkpoint(self, step):
        return self.output / "checkpoints" / f"step-{step:08d}"

    def checkpoint_steps(self):
        folders = (self.output / "checkpoints").glob("step-" + "[0-9]" * 8)
        return sorted(int(folder.name.removeprefix("step-")) for folder in folders)

    @property
    def adapter(self):
        return self.output / "adapter"

    @property
    def merged(self):
        return self.output / "merged"
