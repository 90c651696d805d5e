"""Stopped runs that a released program wrote, and the models and data that they were trained on.

tests/fixtures/release-COMMIT/NAME/ holds

    job.yaml       the file that started the run
    run/           the run's folder as that program left it, but for the two changes in `_take_out`
    recorded.json  the losses that it logged before the stop, and went on to give when it resumed

The inputs are generated, with the same contents under every version of every library. The runs hold their
fingerprints, so nothing that generates them may change. To write the fixtures of a release:

    source .venv/bin/activate && export UPCAST_PYTHON=$(command -v python)
    UPCAST_PROGRAM=OLD/upcast PYTHONPATH=tests python -m harness.released_runs COMMIT
"""

import json
import math
import re
import shutil
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy

from harness.fixed_run import _numbers
from harness.launch import ROOT, Job, run, write_jsonl

FIXTURES = ROOT / "tests/fixtures"
WRITTEN_UNDER = Path("/tmp/upcast-fixture")
STOP, END = 4, 7

VOCABULARY = 32
SPECIAL_TOKENS = ["<pad>", "</s>", "<s>", "<unk>"]
NEW_TOKENS = ["<plan>", "</plan>"]
MODELS_TEMPLATE = "{% for turn in messages %}{{ turn.content }} </s> {% endfor %}"
TRAINED_TEMPLATE = (
    "{% for turn in messages %}<s> {{ 'w4' if turn.role == 'user' else 'w5' }} {{ turn.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}<s> w5 {% endif %}"
)

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
_LAYER = "model.layers.0"
_AROUND_THE_MLP = {
    "model.embed_tokens.weight": (VOCABULARY, 16),
    "lm_head.weight": (VOCABULARY, 16),
    "model.norm.weight": (16,),
    f"{_LAYER}.input_layernorm.weight": (16,),
    f"{_LAYER}.post_attention_layernorm.weight": (16,),
    **{f"{_LAYER}.self_attn.{name}_proj.weight": (16, 16) for name in "qkvo"},
}


def _weights(shapes):
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items(), 1):
        values = numpy.array(_numbers(seed, math.prod(shape), 256), numpy.float32) / 256 - 0.5
        weights[name] = values.reshape(shape) + (len(shape) == 1)
    return weights


def _write_model(folder, config, weights):
    """Arrays of bytes are e4m3fn codes, which numpy has no type for."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in sorted(weights.items(), key=lambda item: -item[1].itemsize):
        dtype = {"float32": "F32", "uint8": "F8_E4M3"}[array.dtype.name]
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))


def write_llama(folder):
    mlp = {"gate": (24, 16), "up": (24, 16), "down": (16, 24)}
    shapes = _AROUND_THE_MLP | {f"{_LAYER}.mlp.{name}_proj.weight": shape for name, shape in mlp.items()}
    _write_model(folder, {"model_type": "llama"} | _DECODER, _weights(shapes))


def write_tokenizer(folder):
    """Id N is the word "wN", after the special tokens."""
    words = SPECIAL_TOKENS + [f"w{index}" for index in range(len(SPECIAL_TOKENS), VOCABULARY)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": word} | flags for index, word in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(words)}, "unk_token": "<unk>"},
    }
    config = dict(zip(["pad_token", "eos_token", "bos_token", "unk_token"], SPECIAL_TOKENS, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": MODELS_TEMPLATE}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _ids(seed, count):
    return [6 + number for number in _numbers(seed, count, VOCABULARY - 6)]


def _write_tokenised(folder, seq2seq=False):
    records = [{"input_ids": _ids(100 + index, 4 + index % 7)} for index in range(14)]
    if seq2seq:
        records = [each | {"labels": _ids(200 + index, 3 + index % 4)} for index, each in enumerate(records)]
    return {
        "data.train": write_jsonl(folder / "train.jsonl", records[:10]),
        "data.eval": write_jsonl(folder / "eval.jsonl", records[10:]),
    }


def _nf4(folder):
    write_llama(folder / "model")
    return _write_tokenised(folder) | {
        "model.storage": "nf4",
        "adapter.target_modules": ["q_proj", "v_proj", "down_proj"],
        "adapter.lora_dropout": 0.1,
        "optimizer.name": "adamw_8bit",
    }


def _chat(folder):
    write_llama(folder / "model")
    write_tokenizer(folder / "model")
    (folder / "template.jinja").write_text(TRAINED_TEMPLATE)

    def words(seed, count):
        return " ".join(f"w{index}" for index in _ids(seed, count))

    dialogues = [
        [
            {"role": "user", "content": words(100 + index, 2 + index % 5)},
            {
                "role": "assistant",
                "content": f"<plan> {words(200 + index, 2)} </plan> {words(300 + index, 1)}",
            },
        ]
        for index in range(16)
    ]
    return {
        "model.new_tokens": NEW_TOKENS,
        "adapter.target_modules": ["q_proj", "down_proj"],
        "adapter.use_dora": True,
        "data.train": write_jsonl(folder / "train.jsonl", [{"messages": turns} for turns in dialogues]),
        "data.eval": 0.25,
        "data.chat_template": folder / "template.jinja",
    }


def _experts(folder):
    moe = f"{_LAYER}.block_sparse_moe"
    weights = _weights(_AROUND_THE_MLP | {f"{moe}.gate.weight": (3, 16)})
    for index in range(9):
        name = f"{moe}.experts.{index // 3}.w{index % 3 + 1}.weight"
        rows, columns = (16, 24) if index % 3 == 1 else (24, 16)
        codes = numpy.array(_numbers(50 + index, rows * columns, 128), numpy.uint8).reshape(rows, columns)
        weights[name] = (codes & 64) * 2 + (codes & 63) + 56  # either sign, and from 1 to 240
        scales = numpy.array(_numbers(70 + index, rows * columns // 64, 8), numpy.float32)
        weights[name + "_scale_inv"] = (scales.reshape(rows // 8, columns // 8) + 8) / 4096
    config = {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2} | _DECODER
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [8, 8],
        "modules_to_not_convert": ["self_attn", "gate", "lm_head"],
    }
    _write_model(folder / "model", config, weights)
    return _write_tokenised(folder) | {
        "adapter.target_modules": ["q_proj"],
        "adapter.target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        "parallel.shard_optimizer": True,
    }


def _t5(folder):
    shapes = {"shared.weight": (VOCABULARY, 16)}
    for stack, attentions in (
        ("encoder", ["SelfAttention"]),
        ("decoder", ["SelfAttention", "EncDecAttention"]),
    ):
        layer = f"{stack}.block.0.layer"
        for index, attention in enumerate(attentions):
            shapes |= {f"{layer}.{index}.{attention}.{name}.weight": (16, 16) for name in "qkvo"}
        shapes |= {f"{layer}.{index}.layer_norm.weight": (16,) for index in range(len(attentions) + 1)}
        shapes[f"{layer}.0.SelfAttention.relative_attention_bias.weight"] = (8, 2)
        shapes[f"{layer}.{len(attentions)}.DenseReluDense.wi.weight"] = (24, 16)
        shapes[f"{layer}.{len(attentions)}.DenseReluDense.wo.weight"] = (16, 24)
        shapes[f"{stack}.final_layer_norm.weight"] = (16,)
    config = {
        "model_type": "t5",
        "is_encoder_decoder": True,
        "vocab_size": VOCABULARY,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_heads": 2,
        "num_layers": 1,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 20,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    _write_model(folder / "model", config, _weights(shapes))
    return _write_tokenised(folder, seq2seq=True) | {
        "adapter.target_modules": ["v"],
        "precision.compute": "fp16",
        "precision.loss_scale.initial": 256,
        "precision.loss_scale.growth_interval": 3,  # so that the stop falls within an interval
    }


@dataclass(frozen=True)
class Recipe:
    write_inputs: Callable[[Path], dict]  # gives the settings that go with them
    ranks: int
    first_end: int = END  # a run that first ended earlier was merged there, and then extended


RECIPES = {
    "nf4-adam8": Recipe(_nf4, ranks=2),
    "chat-dora": Recipe(_chat, ranks=1),
    "fp8-experts": Recipe(_experts, ranks=2, first_end=2),
    "t5-fp16": Recipe(_t5, ranks=1),
}


def _make_job(name, folder):
    shared = {
        "model.path": folder / "model",
        "adapter.r": 2,
        "adapter.lora_alpha": 4,
        "precision.compute": "fp32",  # auto would follow the CPU
        "train.global_batch_size": 4,
        "train.max_steps": RECIPES[name].first_end,
        "train.eval_every": 2,
        "optimizer.learning_rate": 0.02,
        "parallel.device": "cpu",
        "checkpoint.every_steps": 2,
        "checkpoint.keep": 2,
    }
    return Job(folder, shared | RECIPES[name].write_inputs(folder))


def restore(release, name, folder):
    """Puts a fixture and its inputs into `folder`. Gives the job, for reading its output, and the record."""
    job = _make_job(name, folder)
    shutil.copytree(FIXTURES / f"release-{release}" / name, folder, dirs_exist_ok=True)
    for config in job.config, job.output / "config.yaml":
        config.write_text(config.read_text().replace(str(WRITTEN_UNDER / name), str(folder)))
    if job.merged.exists():
        # The base's file stands in for the merged weights. It has the same names, types and shapes.
        shutil.copy(folder / "model/model.safetensors", job.merged)
    return job, json.loads((folder / "recorded.json").read_text())


def _take_out(output):
    """A merged model's weights, and the host's name."""
    for weights in output.glob("merged/*.safetensors"):
        weights.unlink()
    for events in list(output.glob("tensorboard/*")):
        events.rename(events.with_name(re.sub(r"(tfevents\.\d+)\..*?((\.\d+)*)$", r"\1.host\2", events.name)))


def _write_fixture(name, fixture):
    recipe, job = RECIPES[name], _make_job(name, WRITTEN_UNDER / name)
    extension = {}
    if recipe.first_end != END:
        job.run(ranks=recipe.ranks)
        job.run("merge", ranks=recipe.ranks)
        extension = {"train.max_steps": END, "checkpoint.allow_changes": ["train.max_steps"]}
    job.run(overrides=extension | {"train.stop_after_steps": STOP}, ranks=recipe.ranks)

    shutil.rmtree(fixture, ignore_errors=True)
    shutil.copytree(job.output, fixture / "run")
    shutil.copy(job.config, fixture)
    _take_out(fixture / "run")

    run("train", job.output, ranks=recipe.ranks)
    recorded = {key: job.column(key) for key in ("loss", "grad_norm", "learning_rate", "tokens")}
    recorded["loss_scale"] = [update.get("loss_scale") for update in job.updates()]
    recorded["eval_loss"] = job.eval_losses()
    (fixture / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


def write_fixtures(release):
    WRITTEN_UNDER.mkdir()
    try:
        for name in RECIPES:
            _write_fixture(name, FIXTURES / f"release-{release}" / name)
    finally:
        shutil.rmtree(WRITTEN_UNDER)


if __name__ == "__main__":
    write_fixtures(*sys.argv[1:])
