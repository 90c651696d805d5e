"""Measures how much of an adapter's gain in held-out loss survives a merge back into 8 or 4 bits.

The quickstart's model is quantised while loading, fine-tuned briefly on the quickstart's data, and merged
into the format it was trained in, once for each rounding. Every figure comes from merge_report.json.
An fp8 merge needs sides that are multiples of 128, and so another model: --set model.path=...
For mxfp4, int4 and nvfp4 the model is first written in that format, which takes the test dependencies.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = ("mxfp4", "int4", "nvfp4")


def upcast(program: Path, *words: object) -> None:
    result = subprocess.run(
        [program, *map(str, words)], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode != 0:
        sys.exit(result.stderr)


def published(storage: str, folder: Path) -> dict[str, object]:
    """Writes the quickstart's model in a format that cannot be a model.storage, and returns its settings."""
    sys.path.append(str(ROOT / "tests"))
    import huggingface_hub
    import torch
    from harness import four_bit, models, quantised

    original = source = Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    )
    settings: dict[str, object] = {
        "model.path": folder / "model",
        "model.tokenizer": original,
        "model.storage": "auto",
    }
    if storage == "mxfp4":
        # It holds only experts. So each MLP becomes a Mixtral's one expert, and nothing else is adapted.
        tensors, config = models.read_tensors(original), models.read_config(original)
        for mlp in (f"model.layers.{layer}.mlp" for layer in range(config["num_hidden_layers"])):
            gate, up, down = (tensors.pop(f"{mlp}.{name}_proj.weight") for name in ("gate", "up", "down"))
            tensors[f"{mlp}.experts.gate_up_proj"] = torch.cat([gate, up]).T[None]
            tensors[f"{mlp}.experts.down_proj"] = down.T[None]
            tensors[f"{mlp}.gate.weight"] = torch.zeros_like(gate[:1])
        config |= {"model_type": "mixtral", "num_local_experts": 1, "num_experts_per_tok": 1}
        source = quantised.save_model(folder / "experts", tensors, config)
        settings |= {"adapter.target_modules": "[]", "adapter.target_parameters": "[gate_up_proj, down_proj]"}
    four_bit.write(source, folder / "model", four_bit.FORMATS[storage])
    return settings


def measure(arguments: argparse.Namespace, storage: str, learning_rate: float, seed: int) -> dict[str, dict]:
    """The merge's report, by rounding."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        settings = {
            "output": run,
            "model.storage": storage,
            "precision.compute": "fp32",  # so that the merge's is the only rounding measured
            "train.seed": seed,
            "train.max_steps": arguments.steps,
            "train.global_batch_size": 4,
            "train.eval_every": "null",
            "optimizer.learning_rate": learning_rate,
            "optimizer.schedule": "constant",
            "optimizer.warmup_steps": 0,
            "checkpoint.save_base": "false",
            "merge.after_training": "false",
        }
        if storage in PUBLISHED:
            settings |= published(storage, Path(scratch))
        settings |= dict(pair.split("=", 1) for pair in arguments.set)
        pairs = [f"{key}={value}" for key, value in settings.items()]
        upcast(arguments.program, "train", ROOT / "configs" / "quickstart.yaml", *pairs)
        reports = {}
        for rounding in arguments.roundings:
            options = [
                f"merge.dtype={'source' if storage in PUBLISHED else storage}",
                f"merge.rounding={rounding}",
                "merge.overwrite=true",
            ]
            upcast(arguments.program, "merge", run, *options)
            reports[rounding] = json.loads((run / "merged" / "merge_report.json").read_text())
        return reports


def describe(reports: list[dict]) -> list[str]:
    def mean(section: str, key: str) -> float:
        return statistics.mean(report[section][key] for report in reports)

    gains = ", ".join(f"{100 * report['losses']['gain_kept']:.1f}" for report in reports)
    return [
        f"{mean('overall', 'delta_size'):.2%}",
        f"{mean('overall', 'delta_kept'):.1%}",
        f"{mean('overall', 'noise'):.2%}",
        *(f"{mean('losses', key):.3f}" for key in ("base", "adapted", "merged")),
        f"{mean('losses', 'gain_kept'):.1%} ({gains})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storages", nargs="+", default=["nf4"])
    parser.add_argument("--learning-rates", nargs="+", type=float, default=[1e-4, 5e-3])
    parser.add_argument("--roundings", nargs="+", default=["nearest", "auto"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="other settings for the runs"
    )
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "upcast")
    arguments = parser.parse_args()

    columns = ["Format", "Learning rate", "Rounding", "Delta", "Delta kept", "Noise"]
    columns += ["Base loss", "With adapter", "Merged", "Gain kept (each seed)"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for storage, rate in itertools.product(arguments.storages, arguments.learning_rates):
        runs = [measure(arguments, storage, rate, seed) for seed in arguments.seeds]
        for rounding in arguments.roundings:
            cells = [storage, f"{rate:g}", rounding, *describe([run[rounding] for run in runs])]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
