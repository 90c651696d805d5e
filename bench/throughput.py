"""Runs Upcast and its peers in turn, on the same cores or GPU and the same tokens.

    .venv/bin/python bench/throughput.py                       every CPU row
    .venv/bin/python bench/throughput.py 'gpu-*' --json out.json
    .venv/bin/python bench/throughput.py cpu-fp32-even --skip compiled

A speed is the median over the timed updates. The ratios divide a row's first entry by each other entry. The
share of the peak counts useful work only: no padding and no recomputation. The exit status is 1 if a run of
Upcast failed; an entry that this machine cannot run is reported as not measured.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from rows import ROWS, Entry, Row
from runner import HERE, Failed, NotMeasured, Runner

COLUMNS = "{:<48} {:>10} {:>8} {:>8} {:>8} {:>8} {:>8}"


def parse_options() -> argparse.Namespace:
    epilog = "rows:\n" + "\n".join(f"  {row.name:<18} {row.title}" for row in ROWS)
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=formatter)
    program = os.environ.get("UPCAST_PROGRAM", HERE.parent / "build" / "upcast")
    parser.add_argument("rows", nargs="*", default=["cpu-*"], help="names or globs")
    parser.add_argument("--skip", metavar="REGEX", help="leave out entries with such a label, such as PEFT")
    parser.add_argument("--steps", type=int, default=5, help="timed updates, after two to warm up")
    parser.add_argument("--cores", type=int, help="how many to use; default: all that this process may")
    parser.add_argument("--json", type=Path, help="also write the figures here, after every row")
    parser.add_argument("--program", type=Path, default=program, help="fma_peak must lie beside it")
    parser.add_argument("--work-dir", type=Path, help="keeps the models, 16 GB for an 8B one, between calls")
    parser.add_argument(
        "--toy", action="store_true", help="tiny shapes: tries the benchmark, measures nothing"
    )
    options = parser.parse_args()
    for pattern in options.rows:
        if not fnmatch.filter([row.name for row in ROWS], pattern):
            parser.error(f"no row matches {pattern}: --help lists them")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not options.program.is_file():
        parser.error(f"{options.program} is missing: run launch/setup, or give --program")
    return options


def measure_peak(device: str, runner: Runner) -> dict:
    """{"bf16_gflops": ...} for each type that the device multiplies natively; empty without the device."""
    if device == "cpu":
        command = [str(runner.program.with_name("fma_peak")), str(len(runner.cores))]
    else:
        command = [sys.executable, str(HERE / "gpu_peak.py")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"{device}: {result.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
        return {}
    return json.loads(result.stdout)


def measure_entry(entry: Entry, device: str, peak: dict, runner: Runner) -> dict:
    gflops, processes = peak.get(f"{entry.compute}_gflops"), entry.ranks * entry.copies
    try:
        if not gflops:
            raise NotMeasured(f"no {device} device with native {entry.compute} products")
        if device == "cuda" and processes > peak["gpus"]:
            raise NotMeasured(f"it needs {processes} GPUs")
        measurement = runner.measure(entry, device)
    except NotMeasured as reason:
        return {"not_measured": str(reason)}
    except Failed as log:
        return {"failed": str(log)}
    reached = measurement.tokens_per_second * entry.work.useful_flops() / sum(entry.work.lengths)
    available = gflops * 1e9 * (processes if device == "cuda" else 1)
    return asdict(measurement) | {"share_of_peak": reached / available}


def format_result(result: dict) -> str:
    for key in ("not_measured", "failed"):
        if key in result:
            return f"{result['label']:<48} {key.replace('_', ' ')}: {result[key]}"
    ratios = [f"{result[key]:.2f}x" if key in result else "" for key in ("speed_ratio", "memory_ratio")]
    figures = [f"{result['tokens_per_second']:,.0f}", f"{result['peak_bytes'] / 1e9:.2f}"]
    rest = [f"{result['share_of_peak']:.0%}", f"{result['first_loss']:.4f}"]
    return COLUMNS.format(result["label"], *figures, *ratios, *rest)


def run_row(row: Row, peak: dict, runner: Runner, options: argparse.Namespace) -> dict:
    print(f"\n{row.name}: {row.title}{' (toy shapes)' if options.toy else ''}")
    print(COLUMNS.format("", "tokens/s", "peak GB", "speed", "memory", "of peak", "loss"), flush=True)
    results: list[dict] = []
    for entry in row.entries:
        if options.skip and re.search(options.skip, entry.label):
            continue
        sized = replace(entry, work=entry.work.shrunk()) if options.toy else entry
        result = {"label": entry.label, "trainer": entry.trainer} | measure_entry(
            sized, row.device, peak, runner
        )
        if results and "peak_bytes" in results[0] and "peak_bytes" in result:
            result["speed_ratio"] = results[0]["tokens_per_second"] / result["tokens_per_second"]
            result["memory_ratio"] = results[0]["peak_bytes"] / result["peak_bytes"]
        results.append(result)
        print(format_result(result), flush=True)
    return {"name": row.name, "title": row.title, "entries": results}


def main() -> int:
    options = parse_options()
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in options.rows)]
    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    with tempfile.TemporaryDirectory(prefix="upcast-bench-") as scratch:
        work_dir = (options.work_dir or Path(scratch)).resolve()
        runner = Runner(options.program.resolve(), work_dir, cores, options.steps)
        peaks = {device: measure_peak(device, runner) for device in {row.device for row in rows}}
        print(f"{len(cores)} cores; measured peaks: {json.dumps(peaks)}")
        report = {"cores": len(cores), "steps": options.steps, "toy": options.toy, "peaks": peaks, "rows": []}
        for row in rows:
            report["rows"].append(run_row(row, peaks[row.device], runner, options))
            if options.json:
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    entries = [entry for row in report["rows"] for entry in row["entries"]]
    return int(any("failed" in entry and entry["trainer"] == "upcast" for entry in entries))


if __name__ == "__main__":
    sys.exit(main())
