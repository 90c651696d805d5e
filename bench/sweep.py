"""Times a sweep of four learning rates against the same four runs, one after another.

Each time is that of the whole command, with starting, loading, the last checkpoint and the adapter.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shapes import SMOLLM2_135M
from workloads import Workload, write_model

ROOT = Path(__file__).resolve().parents[1]
RATE = "optimizer.learning_rate"
RATES = [1e-4, 2e-4, 4e-4, 8e-4]


def train(options: argparse.Namespace, settings: dict[str, object]) -> tuple[float, float, int]:
    """Seconds in all, seconds in the updates, and the bytes that a rank gathered."""
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(options.ranks)]
    root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with tempfile.TemporaryDirectory() as output:
        settings = settings | {"output": output}
        pairs = [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]
        began = time.monotonic()
        result = subprocess.run(
            [*launcher, options.program, "train", *pairs],
            env=os.environ | root,
            capture_output=True,
            text=True,
        )
        seconds = time.monotonic() - began
        if result.returncode != 0:
            sys.exit(result.stderr)
        files = sorted(Path(output).rglob("metrics.jsonl"))
        runs = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
    # A member's update lasts as long as the walk that it shares.
    in_updates = max(sum(update["tokens"] / update["tokens_per_second"] for update in run) for run in runs)
    return seconds, in_updates, sum(update["gathered_bytes"] for run in runs for update in run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=ROOT / "build" / "upcast")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 256], help="for each rank and update")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of so many")
    parser.add_argument("--compute", default="fp32")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try the script")
    options = parser.parse_args()

    shape = SMOLLM2_135M.toy() if options.toy else SMOLLM2_135M
    print("| Tokens a rank | In turn, s | Sweep, s | Ratio | In the updates alone | Gathered / one run's |")
    with tempfile.TemporaryDirectory() as folder:
        model, data = Path(folder, "model"), Path(folder, "data.jsonl")
        write_model(shape, model)
        for tokens in options.tokens:
            Workload(shape, (tokens,) * options.ranks, 0).write_examples(data, options.steps)
            settings: dict[str, object] = {
                "cache_dir": Path(folder, "cache"),
                "model.path": model,
                "precision.compute": options.compute,
                "data.train": data,
                "train.global_batch_size": options.ranks,
                "parallel.shard_size": "all",
            }
            train(options, settings | {"train.max_steps": 1})  # fills the caches
            trials = []
            for _ in range(options.repeats):
                alone = [train(options, settings | {RATE: rate}) for rate in RATES]
                in_turn, its_updates, its_bytes = map(sum, zip(*alone, strict=True))
                sweep, updates, gathered = train(options, settings | {"sweep": {RATE: RATES}})
                share = gathered * len(RATES) / its_bytes if its_bytes else 1
                trials.append((in_turn, sweep, in_turn / sweep, its_updates / updates, share))
            figures = (f"{statistics.median(column):.2f}" for column in zip(*trials, strict=True))
            print(f"| {tokens} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
