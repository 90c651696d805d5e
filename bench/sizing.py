"""Prints what `upcast plan` estimates for four large models with experts, on 8 to 256 GPUs of 80 GiB.

It needs no GPU and no weights. Nothing is measured: docs/sizing.md says what the estimates leave out.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GIB = 1 << 30
EXAMPLES, LENGTH = 2, 4096  # for each rank, in an update
SETTINGS = {
    "adapter.r": 8,
    "adapter.target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    "data.max_length": LENGTH,
    "parallel.shard_optimizer": True,
}

# The values of each config.json that decide a size.
IN_FP8 = {
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
DEEPSEEK = IN_FP8 | {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
KIMI = DEEPSEEK | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "intermediate_size": 2880,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
MINIMAX = IN_FP8 | {
    "model_type": "minimax_m2",
    "vocab_size": 200064,
    "hidden_size": 3072,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "intermediate_size": 1536,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
MODELS = {"DeepSeek-V3": DEEPSEEK, "Kimi K2": KIMI, "gpt-oss-120b": GPT_OSS, "MiniMax-M2": MINIMAX}
COLUMNS = [
    "GPUs",
    "Expert size",
    "Shard size",
    "Recomputes",
    "Two at a time",
    "GiB per rank",
    "Gathered, GiB",
    "All-to-all, GiB",
    "All-reduced, GiB",
    "Seconds",
    "Thousand tokens/s",
]


@dataclass(frozen=True)
class Plan:
    """What `upcast plan` printed."""

    text: str

    def ranks_that(self, verb: str) -> int:
        found = re.search(rf"(\d+) ranks {verb}", self.text)
        return int(found[1]) if found else 1

    def gib(self, kind: str) -> float:
        found = re.search(rf"^  {kind} +[\d.]+ \w+ +(\d+)$", self.text, re.MULTILINE)
        return int(found[1]) / GIB if found else 0

    def seconds(self) -> list[float]:
        """Of compute, of traffic, of both if they overlap, and of both if they do not."""
        return [float(figure) for figure in re.findall(r"([\d.e+-]+) s\b", self.text)]

    def cells(self, ranks: int, is_auto: bool) -> list[str]:
        total = f"{self.gib('total'):.1f}"
        if "It fits" not in self.text:
            return ["`auto`" if is_auto else "1", "", "", "", f"{total}: does not fit", "", "", "", "", ""]
        *_, least, most = self.seconds()
        rates = [float(f"{ranks * EXAMPLES * LENGTH / 1000 / seconds:.2g}") for seconds in (most, least)]
        return [
            f"`auto`: {self.ranks_that('divide')}" if is_auto else "1",
            str(self.ranks_that("share")),
            "Yes" if "with recomputation" in self.text else "No",
            "Yes" if "two at a time" in self.text else "" if self.ranks_that("divide") == 1 else "No",
            total,
            f"{self.gib('gathered'):.0f}",
            f"{self.gib('all-to-all'):.0f}",
            f"{self.gib('all-reduced'):.2f}",
            f"{least:.2f} to {most:.2f}" if most < 1 else f"{least:.1f} to {most:.1f}",
            " to ".join(f"{rate:,.0f}" for rate in rates),
        ]


def plan(program: Path, config: dict[str, object], ranks: int, *words: str) -> Plan:
    """`words` are further options and settings."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = SETTINGS | {"model.path": folder, "train.global_batch_size": EXAMPLES * ranks}
        pairs = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        command = [program.resolve(), "plan", "--gpu-memory=80", f"--ranks={ranks}", *pairs, *words]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=folder)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return Plan(result.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 16, 32, 64, 128, 256])
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "upcast")
    arguments = parser.parse_args()

    for name in arguments.models:
        print(f"### {name}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for ranks in arguments.ranks:
            for size in ("auto", 1):
                result = plan(arguments.program, MODELS[name], ranks, f"parallel.expert_size={size}")
                cells = result.cells(ranks, is_auto=size == "auto")
                print(f"| {ranks} | {' | '.join(cells)} |", flush=True)
        print()


if __name__ == "__main__":
    main()
