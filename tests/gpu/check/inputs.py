"""What the GPU check trains and measures, made with the standard library alone.

inputs.py UPCAST CACHE    packs into CACHE.tar.gz every token store that the check reads
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

BENCH = Path(__file__).resolve().parents[3] / "bench"
sys.path.append(str(BENCH))

from rows import ROWS  # noqa: E402
from runner import WARM_UP_STEPS  # noqa: E402
from shapes import GEMMA4_E2B, GPT_OSS_20B, QWEN35_800M, Shape  # noqa: E402
from workloads import write_model  # noqa: E402

STEPS = 6
BATCH = 4
MAX_LENGTH = 96
EXPERTS = 4

BENCHMARK_STEPS = 3
# By priority.
GPU_ROWS = ["gpu-small", "gpu-llama", "gpu-fp8", "gpu-storage", "gpu-chat", "gpu-uneven", "gpu-ranks"]
GPU_ROWS += ["gpu-qwen3.5", "gpu-gemma4", "gpu-gpt-oss", "gpu-dpo"]
TOY_ROW = "cpu-fp32-storage"


class SmallShape(Shape):
    def tensors(self):
        tensors = super().tensors()
        for layer in (f"model.layers.{n}" for n in range(self.layers)):
            if self.family == "gemma2":
                for side in ("pre", "post"):
                    tensors[f"{layer}.{side}_feedforward_layernorm.weight"] = (self.hidden,)
            if self.family == "mixtral":
                tensors[f"{layer}.block_sparse_moe.gate.weight"] = (EXPERTS, self.hidden)
                for dense, name in (("gate", "w1"), ("down", "w2"), ("up", "w3")):
                    size = tensors.pop(f"{layer}.mlp.{dense}_proj.weight")
                    for expert in range(EXPERTS):
                        tensors[f"{layer}.block_sparse_moe.experts.{expert}.{name}.weight"] = size
        return tensors


SMALL = SmallShape("small", "llama", 2, 128, 256, 4, 2, 64, 509, False)
# Toys of the benchmark's models, with the real sizes of heads where those decide the kernel.
TOYS = {
    "qwen3.5": replace(QWEN35_800M.toy(), head_dim=256),
    "gemma4": replace(GEMMA4_E2B.toy(), head_dim=256, layers=5, sharing=0),
    "gpt-oss": replace(GPT_OSS_20B.toy(), experts=4, mxfp4=True),
}
FAMILY_SETTINGS = {
    "gemma4": {"sliding_window": 24},
    "gpt-oss": {"sliding_window": 24},
    "mistral": {"sliding_window": 24},
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 64},
}


@dataclass(frozen=True)
class Scenario:
    name: str
    family: str
    compute: str
    settings: dict = field(default_factory=dict)
    ranks: int = 1  # of the run that is compared with one rank on the CPU
    on_ranks: dict = field(default_factory=dict)  # settings of that run alone

    @property
    def objective(self):
        return self.settings.get("objective.type", "sft")


EXPERT_ADAPTERS = {"adapter.target_parameters": ["gate_up_proj", "down_proj"]}
SWEEP = {"sweep": {"adapter.r": [8, 16]}}
SCENARIOS = [
    Scenario("fp32", "mistral", "fp32", {"adapter.lora_dropout": 0.1, "merge.after_training": True}),
    Scenario("bf16", "qwen3", "bf16"),
    Scenario("fp16", "llama", "fp16", {"adapter.modules_to_save": ["lm_head"]}),
    Scenario("fp8", "qwen3", "fp8", {"model.storage": "fp8_e4m3"}),
    Scenario("NF4 storage", "gemma2", "fp32", {"model.storage": "nf4", "optimizer.name": "adamw_8bit"}),
    Scenario("fp8 storage", "llama", "fp32", {"model.storage": "fp8_e4m3", "train.recompute": True}),
    Scenario("experts in fp32", "mixtral", "fp32", {"adapter.target_parameters": ["gate_up_proj"]}),
    Scenario("experts in bf16", "mixtral", "bf16", {"model.storage": "fp8_e4m3"}),
    Scenario("bf16 with dropout", "llama", "bf16", {"adapter.lora_dropout": 0.1, "model.storage": "nf4"}),
    Scenario("soft-capped bf16", "gemma2", "bf16"),
    Scenario(
        "expert adapters in bf16",
        "mixtral",
        "bf16",
        EXPERT_ADAPTERS,
    ),
    Scenario("delta net in fp32", "qwen3.5", "fp32"),
    Scenario("delta net in bf16", "qwen3.5", "bf16"),
    Scenario("wide heads and per-layer inputs", "gemma4", "fp32"),
    Scenario("sinks and MXFP4 experts", "gpt-oss", "bf16", {"adapter.target_parameters": ["down_proj"]}),
    Scenario("DPO in fp32", "mistral", "fp32", {"objective.type": "dpo"}),
    Scenario("DPO in bf16", "mistral", "bf16", {"objective.type": "dpo", "objective.beta": 0.01}),
    Scenario("KTO", "llama", "fp32", {"objective.type": "kto", "train.recompute": True}),
    Scenario("a reward model", "qwen3", "fp32", {"objective.type": "reward", "merge.after_training": True}),
    Scenario(
        "two ranks",
        "llama",
        "fp32",
        {"parallel.shard_size": "all", "parallel.shard_optimizer": True, "train.offload_activations": True},
        ranks=2,
    ),
    Scenario(
        "experts on two ranks",
        "mixtral",
        "fp32",
        EXPERT_ADAPTERS | {"train.recompute": True, "merge.after_training": True},
        ranks=2,
        on_ranks={"parallel.expert_size": 2, "train.micro_batch_tokens": 1},
    ),
    Scenario(
        "MXFP4 experts on two ranks",
        "gpt-oss",
        "bf16",
        {"adapter.target_parameters": ["down_proj"]},
        ranks=2,
        on_ranks={"parallel.expert_size": 2},
    ),
    # These members are small enough to share their frozen products.
    Scenario(
        "a sweep",
        "mixtral",
        "fp32",
        EXPERT_ADAPTERS | SWEEP | {"train.micro_batch_tokens": 2048, "train.recompute": True},
    ),
    Scenario(
        "a sweep in bf16", "llama", "bf16", SWEEP | {"train.micro_batch_tokens": 2048, "model.storage": "nf4"}
    ),
]


def small_model(family, parent):
    folder = parent / family
    if not folder.exists():
        write_model(TOYS.get(family) or replace(SMALL, family=family, tied=family == "gemma2"), folder)
        config = json.loads((folder / "config.json").read_text()) | FAMILY_SETTINGS.get(family, {})
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def write_examples(path, objective):
    """Uneven runs of counting through 32 tokens, which are quick to learn. Bad answers use other tokens."""
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(STEPS * BATCH):
            first, length = int(32 * rng.random()), 8 + int((MAX_LENGTH - 8) * rng.random())
            ids = [3 + (first + position) % 32 for position in range(length)]
            prompt, good, bad = ids[:-6], ids[-6:], [40 + position for position in range(3 + number % 4)]
            record = {"prompt_ids": prompt, "chosen_ids": good, "rejected_ids": bad}
            if objective == "sft":
                record = {"input_ids": ids, "labels": [-100] * 3 + ids[3:]}
            elif objective == "kto":
                record = {
                    "prompt_ids": prompt,
                    "completion_ids": [bad, good][number % 2],
                    "label": number % 2,
                }
            print(json.dumps(record), file=file)
    return path


def overrides(settings):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


def fill_cache(upcast, cache):
    """A store is found by its data's contents and length limit, so any model with the vocabulary will do."""
    works = {entry.work for row in ROWS if row.device == "cuda" for entry in row.entries}
    works |= {entry.work.shrunk() for row in ROWS if row.name == TOY_ROW for entry in row.entries}
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "examples.jsonl")
        write_model(replace(SMALL, hidden=8, vocabulary=max(work.shape.vocabulary for work in works)), model)

        def prepare(settings):
            settings |= {"model.path": model, "cache_dir": cache, "data.train": data}
            result = subprocess.run([upcast, "prepare", *overrides(settings)], capture_output=True, text=True)
            if result.returncode != 0:
                sys.exit(result.stderr)

        for objective in {scenario.objective for scenario in SCENARIOS}:
            write_examples(data, objective)
            prepare({"data.max_length": MAX_LENGTH, "objective.type": objective})
        for work in works:
            work.write_examples(data, WARM_UP_STEPS + BENCHMARK_STEPS)
            prepare(work.data_settings())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill_cache(sys.argv[1], folder)
        shutil.make_archive(sys.argv[2], "gztar", folder)
