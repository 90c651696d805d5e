"""Watching a run: TensorBoard reads its events, a browser its page, and a terminal gets a bar."""

import contextlib
import html
import json
import os
import pty
import re
import shutil
import subprocess

import pytest
from harness.launch import ENVIRONMENT, MPIRUN, PROGRAM, ROOT, TIMEOUT_SECONDS, run
from harness.requirements import require_module, require_program

MARKUP = "<img src=x>&amp;"


@pytest.fixture(scope="module")
def resumed(make_job):
    """Six steps, of which 3 and 4 ran twice: the first run died after its checkpoint at step 2."""
    settings = {"train.max_steps": 6, "train.eval_every": 2, "checkpoint.every_steps": 2}
    job = make_job("llama", settings | {"merge.after_training": True}, adapter=False).variant(MARKUP)
    job.output = job.settings["output"] = job.folder / MARKUP
    job.run(overrides={"train.stop_after_steps": 4, "merge.after_training": False}, ranks=None)
    shutil.rmtree(job.checkpoint(4))
    job.log = job.run(ranks=2).stderr
    return job


def test_tensorboard_shows_each_step_once_across_a_resume(resumed):
    accumulator = require_module("tensorboard.backend.event_processing.plugin_event_accumulator")
    events = accumulator.EventAccumulator(
        str(resumed.output / "tensorboard"), tensor_size_guidance={"scalars": 0}
    )
    events.Reload()

    def curve(tag):
        return [(event.step, pytest.approx(event.tensor_proto.float_val[0])) for event in events.Tensors(tag)]

    assert resumed.column("step") == [1, 2, 3, 4, 5, 6]
    for name in ("loss", "grad_norm", "learning_rate", "loss_scale", "tokens_per_second"):
        assert curve(f"train/{name}") == list(enumerate(resumed.column(name), 1))
    assert curve("eval/loss") == list(resumed.eval_losses().items())


# The pages allow no script, so another page holds one in a frame, and measures it.
MEASURE = """<iframe src="{url}" width="375" height="700"></iframe><output></output><script>
onload = () => {{
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  const labels = all("svg text").map(text => text.getBoundingClientRect());
  document.querySelector("output").textContent = JSON.stringify({{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    smallest_label: Math.min(...labels.map(box => box.height)),
    leftmost_label: Math.min(...labels.map(box => box.left)),
    foreign: all("img, script, link, iframe").length,
    headings: all("h2").map(heading => heading.textContent),
    loss_chart: all(".loss g > title").map(title => title.textContent),
    opening: page.body.innerText.slice(0, 500)}});
}};
</script>"""


def on_a_phone(page, folder):
    frame = folder / "frame.html"
    frame.write_text(MEASURE.format(url=page.as_uri()))
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--disable-component-update"]
    options += ["--allow-file-access-from-files", f"--user-data-dir={folder}", "--dump-dom"]
    command = [require_program("chromium"), *options, frame.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS).stdout
    seen = json.loads(html.unescape(re.search("<output>(.*?)</output>", dom)[1]))
    assert (seen["overflow"], seen["foreign"]) == (0, 0)
    assert seen["smallest_label"] >= 12
    assert seen["leftmost_label"] >= 0
    return seen


def test_the_report_fits_a_phone_and_makes_no_element_of_the_users_text(resumed, tmp_path):
    seen = on_a_phone(resumed.output / "report.html", tmp_path)
    assert seen["opening"].startswith("/".join(resumed.settings["model.path"].parts[-2:]) + "\n")
    assert f"on train.jsonl, with LoRA of rank 16. Run: {MARKUP}" in seen["opening"]
    assert seen["headings"] == ["Loss", "Outputs", "Other figures"]
    assert {"the base", "resumed at step 2", "training", "evaluation"} <= set(seen["loss_chart"])


def test_a_comparison_fits_a_phone(resumed, tmp_path):
    run("compare", resumed.output, "--output", tmp_path / "compare.html", ranks=None)
    assert MARKUP in on_a_phone(tmp_path / "compare.html", tmp_path)["opening"]


def test_a_log_gets_one_plain_line_a_step(resumed):
    assert re.findall(r"^step (\d)/6  loss", resumed.log, re.MULTILINE) == ["3", "4", "5", "6"]
    assert "\x1b" not in resumed.log


def on_a_terminal(launcher, job, output):
    """What the terminal is sent while the job trains."""
    screen, terminal = pty.openpty()
    command = [*launcher, "train", job.config, f"output={output}", "merge.after_training=false"]
    environment = os.environ | ENVIRONMENT | {"TERM": "xterm", "UPCAST_PROGRAM": str(PROGRAM)}
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(["timeout", str(TIMEOUT_SECONDS), *command], env=environment, **streams) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that its last user has gone
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
    assert process.returncode == 0, shown
    return shown


@pytest.mark.parametrize(
    "launcher",
    [
        [PROGRAM],
        [ROOT / "launch/cluster"],
        [*MPIRUN, "-np", "2", "-x", "UPCAST_TERMINAL_COLUMNS=80", PROGRAM],
    ],
    ids=["alone", "cluster", "mpirun"],
)
def test_a_terminal_gets_a_bar(resumed, tmp_path, launcher):
    shown = on_a_terminal(launcher, resumed, tmp_path)
    assert re.search(rb"\[#{10}-{10}\] 3/6 .*?\r", shown)
    assert b"step 3/6  loss" not in shown
    assert b"\x1b[Kstep 4/6  eval_loss" in shown


def test_ranks_that_are_told_of_no_terminal_print_a_line_a_step(resumed, tmp_path):
    shown = on_a_terminal([*MPIRUN, "-np", "2", PROGRAM], resumed, tmp_path)
    assert re.findall(rb"step (\d)/6  loss .* left", shown) == [b"%d" % step for step in range(1, 7)]
    assert b"\x1b" not in shown
