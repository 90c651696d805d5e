"""Checks Upcast on this machine's GPU: every kernel against its reference, NCCL on one rank and on two,
training against the CPU's losses, and the benchmark for as long as the time lasts. The checks run side by
side, and the benchmark alone after them. `launch/gpu-check profile ROW` says where an update's time goes.

It goes on after a failure, and ends in a summary. The exit status is 0 if checks ran on a GPU and none
failed, 1 if any failed, and 77 if none ran on a GPU; without one, the checks on the CPU still run.
"""

import argparse
import json
import math
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import inputs
import profile_row
from machine import NO_GPU, Failed, Machine, Skipped, TooSlow, find_gpu, usable_cores
from schedule import Check, side_by_side

PARTS = ["kernels", "collectives", "training", "benchmark"]
# How far the loss and the gradient norm of any update may be from the CPU's, as a share of the CPU's.
TOLERANCES = {"fp32": (2e-4, 2e-3), "fp16": (2e-3, 2e-2), "bf16": (1e-2, 5e-2), "fp8": (3e-2, 1.5e-1)}
# Seconds until a run counts as hung. A CPU may be shared; a hang on the GPU must leave time for the rest.
LIMITS = {"cpu": 300, "cuda": 75}
# These runs are too small to gain from more threads.
FEW_THREADS = {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
# Checks share their models and examples, which the first to need them writes.
WRITING_INPUTS = threading.Lock()


def describe_gpu(machine):
    machine.gpu = find_gpu()
    gpu = machine.require_gpu()
    return f"{gpu.count} x {gpu.name}, capability {gpu.capability / 10}, {gpu.memory_bytes / 2**30:.0f} GiB"


def kernels(machine, threads):
    environment = {"OMP_NUM_THREADS": str(threads)}
    if (
        machine.run([machine.programs / "tests/cuda_gpu_test"], 150, env=environment, statuses=(0, NO_GPU))
        == NO_GPU
    ):
        if machine.gpu is not None:
            raise Failed("the CUDA runtime cannot use this GPU: is the driver too old?")
        raise Skipped("no GPU")
    return ""


def collectives(machine, device, ranks):
    sharing = device == "cuda" and machine.require_gpu().count < ranks
    environment = FEW_THREADS | {"UPCAST_TEST_DEVICE": device}
    machine.run([machine.programs / "tests/dist_test", "--gtest_brief=1"], LIMITS[device], ranks, environment)
    return "sharing one GPU" if sharing else ""


def output_of(machine, scenario, device, ranks):
    return machine.scratch / f"{scenario.name} {device} {ranks}".replace(" ", "-")


def updates_in(output):
    """Of a sweep, one member's after another."""
    files = sorted(output.rglob("metrics.jsonl"))
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [line for line in lines if "loss" in line]


def train(machine, scenario, device, ranks):
    output, data = (
        output_of(machine, scenario, device, ranks),
        machine.scratch / f"{scenario.objective}.jsonl",
    )
    with WRITING_INPUTS:
        model = inputs.small_model(scenario.family, machine.scratch)
        if not data.exists():
            inputs.write_examples(data, scenario.objective)
    settings = {
        "output": output,
        "cache_dir": machine.scratch / "cache",
        "model.path": model,
        "precision.compute": scenario.compute,
        "data.train": data,
        "data.max_length": inputs.MAX_LENGTH,
        "train.global_batch_size": inputs.BATCH,
        "train.micro_batch_tokens": 2 * inputs.MAX_LENGTH,
        "optimizer.learning_rate": 2e-3,
        "parallel.device": device,
    }
    settings |= scenario.settings | (scenario.on_ranks if ranks > 1 else {})
    command = [machine.programs / "upcast", "train", *inputs.overrides(settings)]
    machine.run(command, LIMITS[device], ranks, FEW_THREADS)
    return updates_in(output)


def compare(found, expected, compute):
    if len(found) != len(expected):
        raise Failed(f"{len(found)} updates instead of {len(expected)}")
    remarks = []
    for key, tolerance in zip(("loss", "grad_norm"), TOLERANCES[compute], strict=True):
        errors = [abs(ours[key] / theirs[key] - 1) for ours, theirs in zip(found, expected, strict=True)]
        for step, error in enumerate(errors):
            if not error <= tolerance:
                raise Failed(
                    f"{key} {found[step][key]:.6g} instead of {expected[step][key]:.6g} "
                    f"at step {found[step]['step']}"
                )
        remarks.append(f"{key} within {max(errors):.1e}")
    return ", ".join(remarks)


def baseline(machine, scenario):
    losses = [update["loss"] for update in train(machine, scenario, "cpu", 1)]
    remark = f"loss {losses[0]:.3f} to {losses[-1]:.3f}"
    members = math.prod(map(len, scenario.settings.get("sweep", {}).values()))
    if len(losses) != members * inputs.STEPS or not losses[-1] < losses[0]:
        raise Failed(f"{remark} in {len(losses)} updates")
    return remark


def against_baseline(machine, scenario, device):
    if device == "cuda":
        machine.require_gpu(scenario.compute)
    found = train(machine, scenario, device, scenario.ranks)
    return compare(found, updates_in(output_of(machine, scenario, "cpu", 1)), scenario.compute)


def benchmark(machine, row):
    toy = row == inputs.TOY_ROW
    entries = next(known.entries for known in inputs.ROWS if known.name == row)
    if not toy:
        machine.require_room(replace(entries[0], compute="bf16"))

    report = machine.log.with_suffix(".json")
    report.unlink(missing_ok=True)
    command = [
        sys.executable,
        "-B",
        inputs.BENCH / "throughput.py",
        row,
        "--program",
        machine.programs / "upcast",
    ]
    command += ["--work-dir", machine.scratch, "--json", report, "--steps", inputs.BENCHMARK_STEPS]
    # torch.compile alone would take minutes.
    command += ["--toy", "--cores", 1] if toy else ["--skip", "compiled"]
    try:
        machine.run(command, float("inf"))
    except TooSlow:
        raise Skipped("out of time: give more --seconds") from None

    measured = [
        entry for entry in json.loads(report.read_text())["rows"][0]["entries"] if "peak_bytes" in entry
    ]
    if not any(entry["trainer"] == "upcast" for entry in measured):
        raise Failed("Upcast was not measured")
    figures = "; ".join(f"{entry['label']}: {entry['tokens_per_second']:,.0f}" for entry in measured)
    return "toy shapes, which measure nothing" if toy else f"tokens/s of {figures}"


def plan(parts, cores):
    checks = []
    if "kernels" in parts:
        threads = min(cores, max(2, cores // 2))  # for the reference, at the sizes of real models
        checks.append(
            Check("kernels against the reference", True, partial(kernels, threads=threads), threads)
        )
    if "collectives" in parts:
        checks.append(Check("MPI on 2 ranks", False, partial(collectives, device="cpu", ranks=2), 2))
        checks.append(Check("NCCL on 1 rank", True, partial(collectives, device="cuda", ranks=1)))
        checks.append(Check("NCCL on 2 ranks", True, partial(collectives, device="cuda", ranks=2), 2))
    for scenario in inputs.SCENARIOS if "training" in parts else []:
        name, compared = f"training, {scenario.name}", partial(against_baseline, scenario=scenario)
        first = Check(f"{name}, CPU baseline", False, partial(baseline, scenario=scenario))
        later = partial(Check, cores=scenario.ranks, after=first.name)
        checks.append(first)
        if scenario.ranks > 1:
            checks.append(later(f"{name}, CPU", False, partial(compared, device="cpu")))
        checks.append(later(f"{name}, GPU", True, partial(compared, device="cuda")))
    for row in [inputs.TOY_ROW, *inputs.GPU_ROWS] if "benchmark" in parts else []:
        checks.append(
            Check(f"benchmark, {row}", row != inputs.TOY_ROW, partial(benchmark, row=row), alone=True)
        )
    return checks


def perform(check, machine, output):
    machine.log = output / (re.sub(r"\W+", "-", check.name.lower()) + ".log")
    machine.log.unlink(missing_ok=True)
    began = time.monotonic()
    try:
        status, remark = "passed", check.run(machine)
    except Skipped as reason:
        status, remark = "skipped", str(reason)
    except (Failed, OSError, ValueError) as problem:
        status, remark = "FAILED", str(problem)
        if machine.log.exists():
            lines = machine.log.read_text(errors="replace").splitlines()
            sys.stderr.write("".join(f"{line}\n" for line in lines[-15:]))  # in one piece
            remark += f" ({machine.log})"
    seconds = round(time.monotonic() - began, 1)
    return {
        "name": check.name,
        "on_gpu": check.on_gpu,
        "status": status,
        "seconds": seconds,
        "remark": remark,
    }


def as_line(result):
    return "{status:<8} {seconds:>5.1f} s  {name:<40} {remark}".format(**result).rstrip()


def common_options():
    parser = argparse.ArgumentParser("launch/gpu-check", add_help=False)
    parser.add_argument("--output", type=Path, default="runs/gpu-check", help="for logs and figures")
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cache", type=Path, help=argparse.SUPPRESS)
    return parser


def parse_options():
    parser = argparse.ArgumentParser("launch/gpu-check", description=__doc__, parents=[common_options()])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--seconds", type=float, default=465, help="the time limit (default: %(default)s)")
    parser.add_argument(
        "--cores", type=int, default=usable_cores(), help="for checks side by side; default: all"
    )
    options = parser.parse_args()
    if options.cores < 1:
        parser.error("--cores must be at least 1")
    for part in set(options.parts) - set(PARTS):
        parser.error(f"{part} is not one of {', '.join(PARTS)}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {options.output}: {error.strerror}. Give another --output")
    return options


def perform_all(machine, options):
    """Reports each check as it ends, and returns the results in the order of the plan."""
    output, first = options.output.resolve(), Check("GPU", False, describe_gpu)
    checks, results = plan(options.parts or PARTS, options.cores), {}

    def note(check, result):
        results[check] = result
        print(as_line(result), file=sys.stderr, flush=True)
        ordered = [results[known] for known in [first, *checks] if known in results]
        summary = {"gpu": machine.gpu and asdict(machine.gpu), "checks": ordered}
        (output / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

    def on_a_copy(check):
        return perform(check, replace(machine), output)

    note(first, perform(first, machine, output))
    gpu_checks = machine.gpu.checks_at_once() if machine.gpu else options.cores
    with closing(side_by_side(checks, on_a_copy, options.cores, gpu_checks, machine.stopping)) as endings:
        for check, result in endings:
            note(check, result)
    return [results[check] for check in [first, *checks]]


def main():
    _, words = common_options().parse_known_args()
    if words[:1] == ["profile"]:
        words = sys.argv[1:]
        words.remove("profile")
        return profile_row.main(words, common_options())
    options, began = parse_options(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="upcast-gpu-check-") as scratch:
        machine = Machine(options.programs.resolve(), Path(scratch), began + options.seconds)
        if options.cache:
            shutil.unpack_archive(options.cache, machine.scratch / "cache")
        results = perform_all(machine, options)

    counts = Counter(result["status"] for result in results)
    on_gpu = sum(result["on_gpu"] and result["status"] == "passed" for result in results)
    print(
        f"\nAfter {time.monotonic() - began:.0f} s: {counts['passed']} passed ({on_gpu} on a GPU), ", end=""
    )
    print(f"{counts['FAILED']} failed, {counts['skipped']} skipped. The logs are in {options.output}.")
    for result in results:
        if result["status"] == "FAILED":
            print(as_line(result))
    return 1 if counts["FAILED"] else 0 if on_gpu else NO_GPU


if __name__ == "__main__":
    sys.exit(main())
