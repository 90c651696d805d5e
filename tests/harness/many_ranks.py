"""A run that is small enough for 64 ranks on one machine, and has something for each of them to do."""

import json
import random
import shutil

import numpy
import safetensors.numpy

from harness.launch import PROGRAM, Job, write_jsonl
from harness.rank_counts import count_calls

LAYERS, HIDDEN, WIDE, VOCABULARY = 4, 32, 64, 1024
BATCH, STOP, END = 64, 2, 4


def write_model(folder):
    """A Llama with a file for each block and one for the rest, and a tokenizer."""
    block = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"},
        **{f"mlp.{name}_proj": (WIDE, HIDDEN) for name in ("gate", "up")},
        "mlp.down_proj": (HIDDEN, WIDE),
    }
    files = [{f"model.layers.{i}.{name}": shape for name, shape in block.items()} for i in range(LAYERS)]
    table = (VOCABULARY, HIDDEN)
    files.append({"model.embed_tokens": table, "lm_head": table, "model.norm": (HIDDEN,)})

    folder.mkdir(parents=True)
    rng, homes = numpy.random.default_rng(0), {}
    for number, shapes in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        weights = {
            f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype(numpy.float32)
            for name, shape in shapes.items()
        }
        safetensors.numpy.save_file(weights, folder / file)
        homes |= dict.fromkeys(weights, file)
    words = {f"w{index}": index for index in range(VOCABULARY)}
    texts = {
        "model.safetensors.index.json": {"weight_map": homes},
        "config.json": {
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": HIDDEN,
            "intermediate_size": WIDE,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 2,
            "tie_word_embeddings": False,
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"},
    }
    for name, value in texts.items():
        (folder / name).write_text(json.dumps(value))


def make_job(folder):
    """Its data is prepared, so that no launch starts Python."""
    write_model(folder / "model")
    rng = random.Random(0)
    records = [
        {"input_ids": rng.choices(range(VOCABULARY), k=rng.randint(4, 12))} for _ in range(BATCH * END)
    ]
    settings = {
        "model.path": folder / "model",
        "adapter.r": 8,
        "precision.compute": "fp32",
        "data.train": write_jsonl(folder / "train.jsonl", records),
        "train.global_batch_size": BATCH,
        "train.max_steps": END,
        "optimizer.learning_rate": 0.002,
        "parallel.device": "cpu",
        "parallel.shard_size": "all",
        "checkpoint.save_base": True,
    }
    job = Job(folder, settings)
    job.run("prepare", ranks=None)
    return job


def count_training(job, ranks, overrides=()):
    return count_calls([PROGRAM, "train", job.config, *overrides], ranks, job.folder)


def train_and_resume(job, ranks):
    """Starts the run afresh, stops it, and finishes it from its saved base. Returns both launches' counts."""
    shutil.rmtree(job.output, ignore_errors=True)
    first = count_training(job, ranks, [f"train.stop_after_steps={STOP}"])
    hidden = (job.folder / "model").rename(job.folder / "hidden")
    try:
        return first, count_training(job, ranks)
    finally:
        hidden.rename(job.folder / "model")
