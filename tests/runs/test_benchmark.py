"""The benchmark runs, and gives Upcast and its peers the same work. Its timings are not judged here."""

import json
import sys

import pytest
from harness.launch import PROGRAM, ROOT, Process


def test_the_sweeps_benchmark_runs():
    options = ["--toy", "--steps=2", "--repeats=1", "--tokens", 8, f"--program={PROGRAM}"]
    with Process([sys.executable, ROOT / "bench" / "sweep.py", *options]) as process:
        assert process.wait().stdout.endswith("| 1.00 |\n")


@pytest.mark.parametrize(
    ("row", "skipped"), [("cpu-fp32-uneven", "PEFT fp32$"), ("cpu-fp32-dpo", "compiled|one pair")]
)
def test_every_trainer_starts_from_the_same_loss(tmp_path, row, skipped):
    report = tmp_path / "report.json"
    options = ["--toy", "--steps=1", f"--skip={skipped}", f"--json={report}", f"--program={PROGRAM}"]
    with Process([sys.executable, ROOT / "bench" / "throughput.py", row, *options]) as process:
        assert "tokens/s" in process.wait().stdout
    ((ours, peer),) = (row["entries"] for row in json.loads(report.read_text())["rows"])
    assert ours["first_loss"] == pytest.approx(peer["first_loss"], rel=1e-5)
    assert peer["speed_ratio"] == pytest.approx(ours["tokens_per_second"] / peer["tokens_per_second"])
