"""The front end in a real Jupyter kernel and on a terminal: progress, interrupts, and a kernel's death."""

import contextlib
import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
from harness import notebooks, small_runs
from harness.launch import TIMEOUT_SECONDS
from harness.requirements import require_hub_model
from harness.text import CHAT_MODEL
from tqdm import tqdm

import upcast
from upcast.displays import Notebook
from upcast.transcript import Transcript


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture
def job(tmp_path):
    """It would train for hours, and saves only when it is stopped."""
    job = small_runs.make_job(tmp_path, {"train.max_steps": 10**7, "checkpoint.every_steps": 10**7})
    job.config.write_text(json.dumps(job.settings, default=str))
    return job


def wait_for_updates(job):
    metrics = job.output / "metrics.jsonl"
    size = metrics.stat().st_size if metrics.exists() else 0
    wait_for(lambda: metrics.exists() and metrics.stat().st_size > size + 2000)


def assert_stopped_with_a_checkpoint(job):
    assert job.checkpoint_steps()[-1] == job.summary()["steps"] == job.updates()[-1]["step"]


class Kernel:
    def __init__(self, folder):
        self.manager = notebooks.kernel_manager(folder)
        self.manager.start_kernel(cwd=str(folder), env=notebooks.kernel_environment(folder))
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT_SECONDS)

    def train(self, job, ranks):
        self.cell = self.client.execute(f"import upcast; upcast.train({str(job.config)!r}, {ranks})")

    def started(self):
        return self.process.children(recursive=True)

    def outputs(self):
        """Of the cell, once it has ended."""
        contents = []
        while not contents or contents[-1].get("execution_state") != "idle":
            message = self.client.get_iopub_msg(TIMEOUT_SECONDS)
            if message["parent_header"].get("msg_id") == self.cell:
                contents.append(message["content"])
        return contents

    def interrupt(self):
        """Returns the name of the exception that the cell ends with, and all its outputs."""
        self.manager.interrupt_kernel()
        outputs = self.outputs()
        return [output["ename"] for output in outputs if "ename" in output], outputs


@pytest.fixture
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_the_example_learns_its_task(tmp_path):
    require_hub_model(CHAT_MODEL)
    assert not any(cell.get("outputs") for cell in json.loads(notebooks.EXAMPLE.read_text())["cells"])
    _, training, answer, merge, report, _ = notebooks.run_example(tmp_path)

    (bar,) = (output.data["text/html"] for output in training if output.output_type == "display_data")
    assert '<progress value="20" max="20">' in bar
    assert "Finished 20 steps" in "".join(output.get("text", "") for output in training)
    assert json.loads(answer[-1].data["text/plain"].strip("'")) == {
        "item": "chairs",
        "count": 2,
        "city": "Oslo",
    }
    assert str(tmp_path / "runs/orders/merged") in merge[-1].data["text/plain"]
    assert small_runs.step_of(tmp_path / "runs/orders/merged") == 20
    assert report[-1].data["text/html"].startswith("<iframe")


def test_an_interrupt_stops_with_a_checkpoint_and_the_cell_resumes(kernel, job):
    for ranks in (1, 2):
        kernel.train(job, ranks)
        wait_for_updates(job)
        started = kernel.started()
        raised, outputs = kernel.interrupt()
        assert raised == ["KeyboardInterrupt"]
        assert_stopped_with_a_checkpoint(job)
        assert not any(map(is_alive, started))
        text = "".join(output.get("text", "") for output in outputs)
        assert f"Stopped at step {job.summary()['steps']} " in text
        assert not re.search("---|mpi|signal|[\r\x1b]|  loss ", text.replace(str(job.folder), ""))
        assert any("<progress" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert "Resuming from step" in text
    assert job.column("step") == list(range(1, job.summary()["steps"] + 1))


def test_an_interrupt_before_the_ranks_have_started_is_not_lost(kernel, job):
    def has_launcher():
        with contextlib.suppress(psutil.Error):
            return any(process.cmdline()[1:2] == ["-np"] for process in kernel.started())

    kernel.train(job, 2)
    wait_for(has_launcher)
    assert kernel.interrupt()[0] == ["KeyboardInterrupt"]
    assert not kernel.started()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_kernel_that_dies_leaves_a_checkpoint_and_no_process(kernel, job, ranks):
    kernel.train(job, ranks)
    wait_for_updates(job)
    started = kernel.started()
    scratch = [word for word in started[0].cmdline() if "/upcast-" in word and os.path.isdir(word)]
    os.killpg(kernel.process.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, started)))
    assert_stopped_with_a_checkpoint(job)
    assert scratch and not any(map(os.path.exists, scratch))


@contextlib.contextmanager
def script_on_a_terminal(job, ranks):
    """Gives the script's process, the terminal's keyboard, and a function that returns what it shows."""
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    code = f"import upcast; upcast.train({str(job.config)!r}, {ranks})"
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    shown = bytearray()

    def read():
        with contextlib.suppress(BlockingIOError):
            while True:
                shown.extend(os.read(screen, 4096))
        return shown.decode()

    command = ["setsid", "--ctty", sys.executable, "-c", code]
    script = subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams)
    try:
        yield script, screen, read
    finally:
        script.kill()
        script.wait()
        os.close(screen)
        os.close(terminal)


def test_ctrl_c_on_a_terminal(job):
    with script_on_a_terminal(job, ranks=1) as (script, keyboard, shown):
        wait_for(lambda: re.search(r"\[-{20}\] \d+/10000000 .*?\r", shown()))
        os.write(keyboard, b"\x03")
        wait_for(lambda: shown() and script.poll() is not None)
        assert script.returncode == -signal.SIGINT and "Stopped at step" in shown()
    assert_stopped_with_a_checkpoint(job)


def test_a_second_ctrl_c_ends_ranks_that_are_stuck(job):
    with script_on_a_terminal(job, ranks=2) as (script, keyboard, shown):
        wait_for_updates(job)
        started = psutil.Process(script.pid).children(recursive=True)
        next(process for process in started if process.name() == "upcast").suspend()
        os.write(keyboard, b"\x03")
        wait_for(lambda: "Another interrupt" in shown())
        time.sleep(1.2)
        assert script.poll() is None
        os.write(keyboard, b"\x03")
        wait_for(lambda: shown() and script.poll() is not None)
    wait_for(lambda: not any(map(is_alive, started)))


def test_downloads_and_tokenizing_are_progress_and_mpirun_is_not_heard():
    bars = io.StringIO()
    with tqdm(desc="<b>model", total=8, unit="B", file=bars, mininterval=0) as bar:
        bar.update(2)
    rule = "-" * 74
    text = f"{bars.getvalue()}warning: one\nerror: two\n{rule}\nmpirun detected\n{rule}\n  three\n"
    display = mock.Mock()
    transcript = Transcript(display, has_launcher=True)
    for character in text:
        transcript.add(character)
    assert display.line.call_args_list == [mock.call("warning: one")]
    assert transcript.error() == "two\n  three"

    with mock.patch("IPython.display.display") as shown:
        Notebook().status(display.status.call_args.args[0])
    markup = shown.call_args.args[0]["text/html"]
    assert '<progress value="25" max="100">' in markup and "&lt;b&gt;model" in markup


@pytest.mark.parametrize(
    ("body", "message"),
    [("kill -KILL $$", "memory ran out"), ("echo no libtorch >&2; exit 127", "status 127\nno libtorch")],
)
def test_a_program_that_dies_without_an_error_is_explained(tmp_path, monkeypatch, body, message):
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\n{body}\n")
    program.chmod(0o755)
    monkeypatch.setenv("UPCAST_PROGRAM", str(program))
    with pytest.raises(upcast.UpcastError, match=message):
        upcast.train({})
