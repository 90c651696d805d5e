"""Counts one update of each GPU row on the simulator, and estimates its time on an H100. It needs no GPU.

    .venv/bin/python bench/ledger.py                 every GPU row
    .venv/bin/python bench/ledger.py gpu-llama --json out.json

The counts are exact for the calls that Upcast makes: runs of one and of two layers at the row's full widths
and tokens, without their arithmetic, are extended to all the layers. THE TIMES ARE ESTIMATES, not
measurements: each operation takes the longer of its bytes and its FLOPs at the rates below.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rows import ROWS, Entry
from runner import HERE, upcast_settings
from workloads import write_model

BYTES_PER_SECOND = 3e12
# What large products reach on an H100 SXM, by the unit that multiplies. Attention reaches less.
FLOPS_PER_SECOND = {"fp32": 45e12, "16-bit": 650e12, "fp8": 1100e12}
ATTENTION_FLOPS_PER_SECOND = {"cudnn": 450e12, "flash": 300e12}
OTHER_ATTENTION_FLOPS_PER_SECOND = 120e12
HOST_SECONDS_PER_LAUNCH = 8e-6
THIN = 256  # a product with a side up to this long is one of LoRA's
COLUMNS = "  {:<28} {:>9} {:>10} {:>10} {:>13} {:>6}"


@dataclass(frozen=True)
class Item:
    launches: int = 0
    bytes: int = 0
    flops: int = 0
    estimated_seconds: float = 0

    def plus(self, other: "Item", times: int = 1) -> "Item":
        return Item(
            *(a + times * b for a, b in zip(asdict(self).values(), asdict(other).values(), strict=True))
        )


def estimate_seconds(name: str, operation: dict) -> float:
    rate = FLOPS_PER_SECOND[operation["unit"]]
    if "attention" in name:
        known = (speed for word, speed in ATTENTION_FLOPS_PER_SECOND.items() if word in name)
        rate = min(rate, next(known, OTHER_ATTENTION_FLOPS_PER_SECOND))
    return max(operation["bytes"] / BYTES_PER_SECOND, operation["flops"] / rate)


def kind_of(name: str, operation: dict) -> str:
    """Products are listed by shape, and are summed up by kind."""
    shape = re.search(r"(\d+) x (\d+) x (\d+)$", name)
    if not shape:
        return name
    return f"{'thin' if min(map(int, shape.groups())) <= THIN else 'large'} products, {operation['unit']}"


def items_of(line: dict) -> dict[str, Item]:
    items: dict[str, Item] = {}
    for name, found in line["operations"].items():
        item = Item(found["launches"], found["bytes"], found["flops"], estimate_seconds(name, found))
        items[kind_of(name, found)] = item.plus(items.get(kind_of(name, found), Item()))
    return items


def count_update(program: Path, entry: Entry, layers: int, changes: dict | None = None) -> dict:
    """The ledger's line for an update in the middle of a run, with `layers` of the entry's model."""
    with tempfile.TemporaryDirectory(prefix="upcast-ledger-") as scratch:
        folder = Path(scratch)
        write_model(replace(entry.work.shape, layers=layers), folder / "model", zeros=True)
        entry.work.write_examples(folder / "examples.jsonl", 3)
        settings = upcast_settings(entry, "cpu", folder / "model", folder / "examples.jsonl", folder, folder)
        settings["model.untrained_rows"] = "keep"  # every row is zeros
        pairs = [
            f"{key}={json.dumps(value, default=str)}" for key, value in (settings | (changes or {})).items()
        ]
        environment = os.environ | {"UPCAST_LEDGER": str(folder / "ledger"), "UPCAST_COUNT_ONLY": "1"}
        ledger, log = folder / "ledger", folder / "log"
        ledger.touch()
        with log.open("w") as output:
            run = subprocess.Popen([program, "train", *pairs], env=environment, stdout=output, stderr=output)
        try:
            # What follows the updates is not counted, and would take longer than they do.
            while ledger.read_text().count("\n") < 2:
                if run.poll() is not None and ledger.read_text().count("\n") < 2:
                    sys.exit(f"{entry.label} failed on the simulator:\n{log.read_text()}")
                time.sleep(0.05)
        finally:
            run.kill()
            run.wait()
        return json.loads(ledger.read_text().splitlines()[1])


def count_entry(program: Path, entry: Entry) -> dict:
    """Counts one and two periods of the blocks, and extends that to them all; or all, if none repeats."""
    shape = entry.work.shape
    depths = (shape.period, 2 * shape.period) if shape.layers > shape.period else (shape.layers,)
    lines = [count_update(program, entry, layers) for layers in depths]
    one, two = items_of(lines[0]), items_of(lines[-1])
    items = {}
    for kind, found in two.items():
        per_period = found.plus(one.get(kind, Item()), -1)
        items[kind] = found.plus(per_period, (shape.layers - depths[-1]) // shape.period)
    launches = lines[-1]["launches"] - (lines[0]["launches"] if len(lines) > 1 else 0)
    total = Item()
    for item in items.values():
        total = total.plus(item)
    host_seconds = total.launches * HOST_SECONDS_PER_LAUNCH
    by_time = sorted(items.items(), key=lambda pair: -pair[1].estimated_seconds)
    return {
        "label": entry.label,
        "operations": {kind: asdict(item) for kind, item in by_time},
        "total": asdict(total),
        "launches_per_block": round(launches / shape.period),
        "host_waits": lines[-1]["host_waits"],
        "estimated_host_seconds": host_seconds,
        "estimated_tokens_per_second": sum(entry.work.lengths) / max(total.estimated_seconds, host_seconds),
    }


def share_of_lora(program: Path, entry: Entry) -> float:
    """All that LoRA adds to a block's estimated time, over the time of the block's frozen products."""
    changes = [{}, {"adapter.layers_to_transform": [0]}]
    both, first = (items_of(count_update(program, entry, 2, change)).values() for change in changes)
    added = sum(item.estimated_seconds for item in both) - sum(item.estimated_seconds for item in first)
    weights = sum(out * in_ for out, in_ in entry.work.shape.projections(0).values())
    return added / (4 * weights * sum(entry.work.lengths) / FLOPS_PER_SECOND["16-bit"])


def print_entry(result: dict) -> None:
    print(f"\n  {result['label']}")
    print(COLUMNS.format("", "launches", "GB", "TFLOP", "ms, estimate", "share"))
    for kind, item in [*result["operations"].items(), ("total", result["total"])]:
        share = item["estimated_seconds"] / result["total"]["estimated_seconds"]
        figures = [item["bytes"] / 1e9, item["flops"] / 1e12, item["estimated_seconds"] * 1e3]
        print(COLUMNS.format(kind, item["launches"], *(f"{x:.2f}" for x in figures), f"{share:.0%}"))
    print(
        f"  {result['launches_per_block']} launches a block, {result['host_waits']} wait(s) for the device. "
        f"Estimates for an H100: {result['estimated_host_seconds'] * 1e3:.0f} ms for the host to queue it, "
        f"{result['estimated_tokens_per_second']:,.0f} tokens/s",
        flush=True,
    )


def main() -> None:
    rows = [row for row in ROWS if row.device == "cuda"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], help=f"of {', '.join(row.name for row in rows)}")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/tests/simulated/upcast")
    options = parser.parse_args()
    for pattern in options.rows:
        if not fnmatch.filter([row.name for row in rows], pattern):
            parser.error(f"no GPU row matches {pattern}: --help lists them")
    if not options.program.is_file():
        parser.error(f"{options.program} is missing: launch/test builds it, where there is CUDA")

    report: dict[str, list[dict]] = {}
    for row in rows:
        if not any(fnmatch.fnmatch(row.name, pattern) for pattern in options.rows):
            continue
        print(f"\n{row.name}: {row.title}")
        # Collectives are not simulated, so a row of several GPUs shows one GPU's share of the work.
        for entry in row.entries:
            if entry.trainer == "upcast" and entry.ranks == 1:
                result = count_entry(options.program.resolve(), replace(entry, copies=1))
                report.setdefault(row.name, []).append(result)
                print_entry(result)
                if row.name == "gpu-llama":
                    result["share_of_lora"] = share_of_lora(options.program.resolve(), entry)
                    print(f"  LoRA adds an estimated {result['share_of_lora']:.1%} to the frozen products")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
