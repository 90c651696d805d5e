"""Says where an update's time goes on this machine's GPU, for each of Upcast's entries in a row of the
benchmark: time and count by kernel, launches, and the share for which the GPU is idle.

Recording slows each launch a little, so take speeds from the benchmark. The exit status is 0 if an entry was
profiled and none failed, 1 if any failed, and 77 if none could run.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import inputs
import runner
import timeline
from machine import NO_GPU, Failed, Machine, Skipped, find_gpu

RECORDER = "tests/gpu_recorder.so"


def record(machine, entry, device, folder):
    """Trains `entry` as the benchmark does, and returns each rank's timeline."""
    recorder = machine.programs / RECORDER
    if not recorder.exists():
        raise Failed(f"{recorder} is missing: it is built with the tests, by launch/setup --cuda 13")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    cores = sorted(os.sched_getaffinity(0))
    trainer = runner.Runner(machine.programs / "upcast", machine.scratch, cores, inputs.BENCHMARK_STEPS)
    with mock.patch.dict(os.environ, NVTX_INJECTION64_PATH=str(recorder), UPCAST_TIMELINES=str(folder)):
        try:
            trainer.measure(entry, device)
        except runner.NotMeasured as reason:
            raise Skipped(str(reason)) from None
        except runner.Failed as log:
            raise Failed(f"training ended with:\n{log}") from None
    timelines = sorted(folder.glob("*.tsv"))
    if len(timelines) != entry.ranks:
        raise Failed(
            f"{len(timelines)} of {entry.ranks} ranks wrote a timeline: is another profiler attached?"
        )
    return timelines


def profile_entry(machine, entry, output):
    machine.require_room(entry)
    folder = output / re.sub(r"\W+", "-", entry.label.lower())
    for path in record(machine, entry, "cuda", folder):
        profile = timeline.analyse(path, runner.WARM_UP_STEPS)
        path.with_suffix(".json").write_text(json.dumps(asdict(profile), indent=2) + "\n")
        print(
            timeline.report(profile), f"Every kernel is in {path.with_suffix('.json')}.", sep="\n", flush=True
        )


def profile_entries(machine, row, output):
    statuses = set()
    for entry in row.entries:
        if entry.trainer != "upcast" or entry.copies > 1:
            continue
        print(f"\n{row.title}: {entry.label}, on {machine.gpu.name}", flush=True)
        try:
            profile_entry(machine, entry, output / f"profile-{row.name}")
            statuses.add(0)
        except Skipped as reason:
            print(f"skipped: {reason}")
        except (Failed, OSError) as problem:
            print(f"FAILED: {problem}")
            statuses.add(1)
    return max(statuses, default=NO_GPU)


def main(words, common_options):
    rows = {row.name: row for row in inputs.ROWS if row.device == "cuda"}
    listing = "rows:\n" + "\n".join(f"  {row.name:<14} {row.title}" for row in rows.values())
    parser = argparse.ArgumentParser(
        "launch/gpu-check profile",
        description=__doc__,
        epilog=listing,
        parents=[common_options],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("row", nargs="?", metavar="ROW")
    options = parser.parse_args(words)
    if options.row not in rows:
        parser.error(
            f"{options.row} is not one of the {listing}" if options.row else f"name one of the {listing}"
        )
    try:
        gpu = find_gpu()
    except Failed as problem:
        sys.exit(f"error: {problem}")
    if gpu is None:
        print("This machine has no GPU, so there is nothing to profile.")
        return NO_GPU
    with tempfile.TemporaryDirectory(prefix="upcast-gpu-check-") as scratch:
        machine = Machine(options.programs.resolve(), Path(scratch), float("inf"), gpu)
        if options.cache:
            shutil.unpack_archive(options.cache, machine.scratch / "cache")
        return profile_entries(machine, rows[options.row], options.output.resolve())
