"""How launch/gpu-check schedules its checks, and what its profile makes of a timeline."""

import math
import sys
import threading
import time
from dataclasses import replace

import pytest
from harness.launch import PROGRAM, ROOT, Process
from harness.requirements import unavailable

sys.path.append(str(ROOT / "tests/gpu/check"))

import check
import inputs
import profile_row
import timeline
from machine import NO_GPU, Failed, Gpu, Machine, Skipped, find_gpu
from schedule import Check, side_by_side

NORM = "upcast::kernels::cuda::(anonymous namespace)::norm(upcast::kernels::cuda::NormArgs)"
FILL = "void at::native::fill<4, F(int)::{lambda()#1}>(int, std::array<char*, (unsigned long)1>)"


def company(checks, cores, gpu_checks):
    """For each check in the order of starting, those that ran when it started, itself included."""
    running, seen, lock = set(), {}, threading.Lock()

    def perform(one):
        with lock:
            running.add(one)
            seen[one] = set(running)
        time.sleep(0.02)
        with lock:
            running.remove(one)

    assert len(list(side_by_side(checks, perform, cores, gpu_checks, threading.Event()))) == len(checks)
    return seen


@pytest.mark.parametrize(("cores", "gpu_checks"), [(1, 6), (4, 1), (16, 3)])
def test_checks_keep_within_the_cores_and_the_gpu_and_in_order(cores, gpu_checks):
    checks = check.plan(check.PARTS, cores)
    seen = company(checks, cores, gpu_checks)
    started = [one.name for one in seen]
    for one, group in seen.items():
        assert len(group) == 1 or sum(other.cores for other in group) <= cores
        assert len(group) == 1 or not any(other.alone for other in group)
        assert sum(other.on_gpu for other in group) <= gpu_checks
        if one.after:
            assert one.after in started[: started.index(one.name)]
            assert one.after not in {other.name for other in group}
    benchmarks = [one.name for one in checks if one.name.startswith("benchmark")]
    assert started[-len(benchmarks) :] == benchmarks


def test_independent_checks_run_at_the_same_time():
    meeting = threading.Barrier(3, timeout=30)
    checks = [Check(name, False, str) for name in "abc"]
    results = side_by_side(checks, lambda _: meeting.wait(), 3, 1, threading.Event())
    assert sorted(place for _, place in results) == [0, 1, 2]


def test_an_interruption_ends_the_commands_that_are_running(tmp_path):
    machine, reasons = Machine(tmp_path, tmp_path, math.inf), []

    def perform(one):
        if one.name == "interrupted":
            raise KeyboardInterrupt
        try:
            machine.run(["sleep", 60], 60)
        except Skipped as reason:
            reasons.append(str(reason))

    checks = [Check("slow", False, str), Check("interrupted", False, str)]
    with pytest.raises(KeyboardInterrupt):
        list(side_by_side(checks, perform, 2, 1, machine.stopping))
    assert reasons == ["interrupted"]


def test_a_small_or_exclusive_gpu_takes_one_check_at_a_time():
    large = Gpu("H100", 1, 90, 80 << 30)
    gpus = [large, replace(large, exclusive=True), replace(large, memory_bytes=8 << 30)]
    assert [gpu.checks_at_once() for gpu in gpus] == [6, 1, 1]


def write_timeline(path, updates=5):
    """Updates of 1000 us, out of order as CUPTI may deliver them. The first two also have a slow kernel."""
    lines = [("update", 1000 * n, 1000 * n, "") for n in range(1, updates + 1)]
    lines += [("kernel", 1000 * n + 900, 1000 * n + 990, "warming up") for n in (1, 2)]
    for at in range(1000 * updates, 0, -1000):
        lines += [
            ("kernel", at + 100, at + 500, "nvjet_hsh_256x128"),
            ("copy", at + 400, at + 600, "copy to the host"),  # on another stream
            ("kernel", at + 610, at + 660, NORM),
            ("kernel", at + 660, at + 760, NORM),
            ("kernel", at + 760, at + 800, FILL),
        ]
    path.write_text(
        "".join(f"{kind}\t{1000 * start}\t{1000 * end}\t{name}\n" for kind, start, end, name in lines)
    )
    return path


def test_a_profile_has_the_means_of_the_timed_updates(tmp_path):
    profile = timeline.analyse(write_timeline(tmp_path / "1.tsv"), warm_up=2)
    assert (profile.updates, profile.milliseconds, profile.launches, profile.transfers) == (2, 1, 4, 1)
    assert (profile.idle_share, profile.long_gap_share) == (0.31, 0.3)
    assert [(cost.name, cost.milliseconds, cost.count) for cost in profile.costs] == [
        ("nvjet_hsh_256x128", 0.4, 1),
        ("copy to the host", 0.2, 1),
        ("norm", 0.15, 2),
        ("fill<4, F(int)::{lambda()#1}>", 0.04, 1),
    ]
    lines = timeline.report(profile, most=2).splitlines()
    assert "4 launches" in lines[0] and "idle for 31.0%" in lines[1]
    assert lines[-1].split() == ["0.19", "19.0%", "3", "63.3", "2", "others"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("error\t0\t0\tCUPTI dropped 7 records\n", "could not be recorded: CUPTI dropped 7"),
        ("update\t1\t1\t\nkernel\t2", "line 2 of .* is damaged"),
        ("update\t1\t1\t\n" * 3, "has 3 updates, and a profile needs 4"),
        ("".join(f"update\t{n}\t{n}\t\n" for n in range(5)), "has no kernel"),
    ],
)
def test_a_timeline_that_would_mislead_is_refused(tmp_path, text, message):
    (tmp_path / "1.tsv").write_text(text)
    with pytest.raises(Failed, match=message):
        timeline.analyse(tmp_path / "1.tsv", warm_up=2)


def test_every_entry_that_fits_the_gpu_is_reported(tmp_path, monkeypatch, capsys):
    row = next(row for row in inputs.ROWS if row.name == "gpu-fp8")
    row = replace(row, entries=[replace(entry, work=entry.work.shrunk()) for entry in row.entries])
    monkeypatch.setattr(profile_row, "record", lambda *_: [write_timeline(tmp_path / "1.tsv")])
    machine = Machine(tmp_path, tmp_path, math.inf, Gpu("A100", 1, 80, 80 << 30))
    assert profile_row.profile_entries(machine, row, tmp_path) == 0
    printed = capsys.readouterr().out
    assert "skipped: fp8 needs compute capability 8.9" in printed and printed.count("idle for 31.0%") == 1
    assert '"launches": 4' in (tmp_path / "1.json").read_text()


def test_the_recorder_marks_each_update_on_each_rank(tmp_path):
    if not (PROGRAM.parent / profile_row.RECORDER).exists():
        unavailable("this build has no CUDA")
    entry = next(row for row in inputs.ROWS if row.name == "cpu-fp32-ranks").entries[0]
    machine = Machine(PROGRAM.parent, tmp_path, math.inf)
    paths = profile_row.record(
        machine, replace(entry, work=entry.work.shrunk()), "cpu", tmp_path / "timelines"
    )
    assert [path.read_text().count("update\t") for path in paths] == [2 + inputs.BENCHMARK_STEPS] * 2
    with pytest.raises(Failed, match=r"could not be recorded: cupti|has no kernel"):
        timeline.analyse(paths[0], warm_up=2)


def profile(*words, status):
    command = [
        sys.executable,
        ROOT / "tests/gpu/check/check.py",
        "--programs",
        PROGRAM.parent,
        "profile",
        *words,
    ]
    with Process(command) as process:
        return process.wait(status)


@pytest.mark.parametrize("words", [[], ["gpu-lama"], ["cpu-fp32-even"]])
def test_a_wrong_row_lists_the_rows(words):
    listed = profile(*words, status=2).stderr
    assert all(f"\n  {row} " in listed for row in inputs.GPU_ROWS)


def test_without_a_gpu_there_is_no_profile():
    if find_gpu() is None:
        assert "has no GPU" in profile("gpu-small", status=NO_GPU).stdout
    else:
        pytest.skip("this machine has a GPU")
