"""A very small run whose model and data are the same bytes under every version of every library.

tests/fixtures/checkpoint-version-1 is its step 4, from two ranks, so nothing here may change.
"""

import json
import math

import numpy
import safetensors.numpy

from harness.launch import ROOT, Job, write_jsonl

VERSION_1 = ROOT / "tests/fixtures/checkpoint-version-1"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "tie_word_embeddings": True,
}
LAYER = "model.layers.0"
SHAPES = {
    "model.embed_tokens.weight": (32, 16),
    "model.norm.weight": (16,),
    f"{LAYER}.input_layernorm.weight": (16,),
    f"{LAYER}.post_attention_layernorm.weight": (16,),
    **{f"{LAYER}.self_attn.{name}_proj.weight": (16, 16) for name in "qkvo"},
    **{f"{LAYER}.mlp.{name}_proj.weight": (24, 16) for name in ("gate", "up")},
    f"{LAYER}.mlp.down_proj.weight": (16, 24),
}


def _numbers(seed, count, below):
    """Lehmer's generator."""
    return [(seed := seed * 48271 % (2**31 - 1)) % below for _ in range(count)]


def make_weights():
    weights = {}
    for seed, (name, shape) in enumerate(SHAPES.items(), 1):
        values = numpy.array(_numbers(seed, math.prod(shape), 256), numpy.float32) / 256 - 0.5
        weights[name] = values.reshape(shape) + (len(shape) == 1)
    return weights


def make_job(folder):
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    safetensors.numpy.save_file(make_weights(), model / "model.safetensors")
    records = [{"input_ids": _numbers(100 + index, 4 + index % 7, 32)} for index in range(14)]
    settings = {
        "model.path": model,
        "adapter.r": 2,
        "adapter.lora_alpha": 4,
        "adapter.lora_dropout": 0.1,
        "precision.compute": "fp32",
        "data.train": write_jsonl(folder / "train.jsonl", records[:10]),
        "data.eval": write_jsonl(folder / "eval.jsonl", records[10:]),
        "train.global_batch_size": 4,
        "train.max_steps": 6,
        "optimizer.learning_rate": 0.02,
        "parallel.device": "cpu",
        "checkpoint.every_steps": 2,
    }
    return Job(folder, settings)
