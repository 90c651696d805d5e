"""Checks Upcast on this machine's GPU: every kernel against its reference, NCCL on one rank and on two,
training against the CPU's losses, and the benchmark for as long as the time lasts.

It goes on after a failure, and ends in a summary. The exit status is 0 if checks ran on a GPU and none
failed, 1 if any failed, and 77 if none ran on a GPU; without one, the checks on the CPU still run.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import inputs
from machine import Failed, Machine, Skipped, TooSlow, find_gpu

PARTS = ["kernels", "collectives", "training", "benchmark"]
NO_GPU = 77
# How far the loss and the gradient norm of any update may be from the CPU's, as a share of the CPU's.
TOLERANCES = {"fp32": (2e-4, 2e-3), "fp16": (2e-3, 2e-2), "bf16": (1e-2, 5e-2), "fp8": (3e-2, 1.5e-1)}
# Seconds until a run counts as hung. A CPU may be shared; a hang on the GPU must leave time for the rest.
LIMITS = {"cpu": 300, "cuda": 75}
# These runs are too small to gain from more threads.
FEW_THREADS = {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}


@dataclass(frozen=True)
class Check:
    name: str
    on_gpu: bool
    run: Callable[[Machine], str]  # returns a remark, or raises Failed or Skipped


def describe_gpu(machine):
    machine.gpu = find_gpu()
    gpu = machine.require_gpu()
    return f"{gpu.count} x {gpu.name}, capability {gpu.capability / 10}, {gpu.memory_bytes / 2**30:.0f} GiB"


def kernels(machine):
    if machine.run([machine.programs / "tests/cuda_gpu_test"], 150, statuses=(0, NO_GPU)) == NO_GPU:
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
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


def train(machine, scenario, device, ranks):
    output = output_of(machine, scenario, device, ranks)
    settings = {
        "output": output,
        "cache_dir": machine.scratch / "cache",
        "model.path": inputs.small_model(scenario.family, machine.scratch),
        "precision.compute": scenario.compute,
        "data.train": inputs.write_examples(machine.scratch / "counting.jsonl"),
        "data.max_length": inputs.MAX_LENGTH,
        "train.global_batch_size": inputs.BATCH,
        "train.micro_batch_tokens": 2 * inputs.MAX_LENGTH,
        "optimizer.learning_rate": 2e-3,
        "parallel.device": device,
    }
    command = [machine.programs / "upcast", "train", *inputs.overrides(settings | scenario.settings)]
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
                    f"{key} {found[step][key]:.6g} instead of {expected[step][key]:.6g} at step {step + 1}"
                )
        remarks.append(f"{key} within {max(errors):.1e}")
    return ", ".join(remarks)


def baseline(machine, scenario):
    losses = [update["loss"] for update in train(machine, scenario, "cpu", 1)]
    remark = f"loss {losses[0]:.3f} to {losses[-1]:.3f}"
    if len(losses) != inputs.STEPS or not losses[-1] < losses[0]:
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
        gpu, shape = machine.require_gpu("bf16"), entries[0].work.shape
        weights = 2 * sum(size[0] * size[-1] for size in shape.tensors().values() if len(size) == 2)
        if gpu.count < entries[0].ranks:
            raise Skipped(f"it needs {entries[0].ranks} GPUs")
        if gpu.memory_bytes < 1.4 * weights:
            raise Skipped(f"{shape.name} does not fit this GPU")
        if (
            not (machine.scratch / shape.name).exists()
            and shutil.disk_usage(machine.scratch).free < 1.2 * weights
        ):
            raise Skipped(f"it needs {1.2 * weights / 1e9:.0f} GB of disk: set TMPDIR")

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


def plan(parts):
    checks = [Check("GPU", False, describe_gpu)]
    if "kernels" in parts:
        checks.append(Check("kernels against the reference", True, kernels))
    if "collectives" in parts:
        checks.append(Check("MPI on 2 ranks", False, partial(collectives, device="cpu", ranks=2)))
        checks.append(Check("NCCL on 1 rank", True, partial(collectives, device="cuda", ranks=1)))
        checks.append(Check("NCCL on 2 ranks", True, partial(collectives, device="cuda", ranks=2)))
    for scenario in inputs.SCENARIOS if "training" in parts else []:
        name, compared = f"training, {scenario.name}", partial(against_baseline, scenario=scenario)
        checks.append(Check(f"{name}, CPU baseline", False, partial(baseline, scenario=scenario)))
        if scenario.ranks > 1:
            checks.append(Check(f"{name}, CPU", False, partial(compared, device="cpu")))
        checks.append(Check(f"{name}, GPU", True, partial(compared, device="cuda")))
    for row in [inputs.TOY_ROW, *inputs.GPU_ROWS] if "benchmark" in parts else []:
        checks.append(Check(f"benchmark, {row}", row != inputs.TOY_ROW, partial(benchmark, row=row)))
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
            print(*lines[-15:], sep="\n", file=sys.stderr)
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


def parse_options():
    parser = argparse.ArgumentParser("launch/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--output", type=Path, default="runs/gpu-check", help="for logs and summary.json")
    parser.add_argument("--seconds", type=float, default=465, help="the time limit (default: %(default)s)")
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cache", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for part in set(options.parts) - set(PARTS):
        parser.error(f"{part} is not one of {', '.join(PARTS)}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {options.output}: {error.strerror}. Give another --output")
    return options


def main():
    options = parse_options()
    began, results = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="upcast-gpu-check-") as scratch:
        machine = Machine(options.programs.resolve(), Path(scratch), began + options.seconds)
        if options.cache:
            shutil.copytree(options.cache, machine.scratch / "cache")
        for check in plan(options.parts or PARTS):
            results.append(perform(check, machine, options.output.resolve()))
            print(as_line(results[-1]), file=sys.stderr, flush=True)
            summary = {"gpu": machine.gpu and asdict(machine.gpu), "checks": results}
            (options.output / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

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
