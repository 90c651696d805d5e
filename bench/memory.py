"""Measures the peak resident memory of a rank on a generated bf16 model, in training and in merging.

Each figure is the kernel's high-water mark of the largest process, so it covers loading too. The same command
on a toy model gives what the libraries take, and "extra" is the difference.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from shapes import Shape
from workloads import Workload, write_model

ROOT = Path(__file__).resolve().parents[1]
LARGE = Shape("2b", "llama", 32, 2048, 8192, 16, 4, 128, 16384, False)
SMALL = Shape("small", "llama", 48, 512, 1536, 4, 2, 128, 512, False)
TOY = Shape("toy", "llama", 2, 128, 256, 2, 1, 64, 512, False)
BITS = {"auto": 16, "fp8_e4m3": 8, "nf4": 4.127}
MIB = 1 << 20


class Model:
    """A generated model, and a one-step run on it."""

    def __init__(self, shape: Shape, work_dir: Path, program: Path) -> None:
        self.folder = work_dir / shape.name
        self.program = program
        write_model(shape, self.folder / "model")
        Workload(shape, (4,) * 4, 0).write_examples(self.folder / "data.jsonl", 1)
        self.settings = {
            "output": self.folder / "run",
            "cache_dir": work_dir / "cache",
            "model.path": self.folder / "model",
            "adapter.r": 1,
            "data.train": self.folder / "data.jsonl",
            "train.max_steps": 1,
            "train.recompute": True,
            "parallel.device": "cpu",
            "checkpoint.save_base": False,
        }
        self.peak("prepare", 1, {})  # so that no Python process is among those measured

    def peak(self, verb: str, ranks: int, settings: dict[str, object]) -> int:
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)] if ranks > 1 else []
        pairs = [
            f"{key}={json.dumps(value, default=str)}" for key, value in (self.settings | settings).items()
        ]
        root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*launcher, self.program, verb, *pairs],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | root,
            )
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit((self.folder / "log").read_text())
        return 1024 * usage.ru_maxrss

    def train(self, storage: str, ranks: int) -> int:
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        self.settings["model.storage"] = storage
        return self.peak("train", ranks, {"parallel.shard_size": "all"})

    def merge(self, dtype: str, ranks: int) -> int:
        storage = "auto" if dtype == "source" else dtype
        if self.settings.get("model.storage") != storage:
            self.train(storage, 1)
        peak = self.peak("merge", ranks, {"merge.dtype": dtype})
        shutil.rmtree(self.folder / "run" / "merged")
        return peak


def sizes(shape: Shape, storage: str) -> tuple[float, float]:
    """The bytes of the base, and of one block, which is the largest stage."""
    block = sum(map(math.prod, shape.projections(0).values()))
    others = sum(map(math.prod, shape.tensors().values())) - shape.layers * block
    return shape.layers * block * BITS[storage] / 8 + 2 * others, block * BITS[storage] / 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--train", nargs="*", default=["auto:1", "auto:2", "auto:4", "nf4:4"], metavar="STORAGE:RANKS"
    )
    parser.add_argument(
        "--merge", nargs="*", default=["nf4:1", "source:1", "source:4"], metavar="DTYPE:RANKS"
    )
    parser.add_argument("--small", action="store_true", help="a model of 0.3 GB, instead of 4 GB")
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "upcast")
    parser.add_argument("--work-dir", type=Path, help="needs room for the model twice; it is left as it was")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()

    shape, rows = SMALL if arguments.small else LARGE, []
    print("| Command | Format | Ranks | Base, MiB | Block | Peak | Toy's peak | Extra | Share + 2 buffers |")
    print("|---|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.work_dir) as scratch:
        models = [Model(each, Path(scratch), arguments.program) for each in (shape, TOY)]
        for verb in ("train", "merge"):
            for case in getattr(arguments, verb):
                name, ranks = case.split(":")[0], int(case.split(":")[1])
                peak, idle = (getattr(model, verb)(name, ranks) for model in models)
                base, block = sizes(shape, "auto" if name == "source" else name)
                expected = base / ranks + (2 * block if ranks > 1 else 0) if verb == "train" else None
                figures = {
                    "model": base,
                    "block": block,
                    "peak": peak,
                    "toy": idle,
                    "extra": peak - idle,
                    "expected": expected,
                }
                cells = ["" if size is None else f"{size / MIB:.0f}" for size in figures.values()]
                print(f"| {' | '.join([verb, name, str(ranks), *cells])} |", flush=True)
                rows.append(
                    {"command": verb, "format": name, "ranks": ranks}
                    | {f"{key}_bytes": size for key, size in figures.items()}
                )
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
