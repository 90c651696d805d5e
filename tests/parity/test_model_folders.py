"""A model folder that contradicts itself is read as transformers reads it, with no stated value lost, or is
refused by the key's name. Its merge states the model that was trained, and nothing private."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from harness import compare, launch, reference
from harness.launch import read_jsonl
from harness.models import edit_tensors, read_config, read_tensors, write_config
from safetensors.torch import save_file

GONE = object()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
SLIDING = {"rope_type": "default", "rope_theta": 100.0}
MIXED = ["full_attention", "sliding_attention"]
AS_IT_IS = None

# (family, changes to its config, the changes that say the same to transformers, what the merge must state)
READ = {
    "yarn_keeps_theta": (
        "qwen3",
        {"rope_scaling": YARN},
        {"rope_parameters": PLAIN | YARN},
        {"rope_parameters": PLAIN | YARN, "rope_scaling": PLAIN | YARN, "rope_theta": 500.0},
    ),
    "scaling_keeps_its_kind": (
        "llama_yarn_rope",
        {"rope_scaling": {"factor": 2.0}},
        {"rope_parameters": PLAIN | YARN | {"factor": 2.0}},
        {"rope_parameters": PLAIN | YARN | {"factor": 2.0}},
    ),
    "two_thetas": ("llama", {"rope_theta": 20.0}, AS_IT_IS, {"rope_theta": 500.0}),
    "gemma3_old_spelling": (
        "gemma3",
        {"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 32}},
        {"rope_parameters": {"full_attention": YARN | {"rope_theta": 2000.0}, "sliding_attention": SLIDING}},
        {},
    ),
    "gemma3_pattern": (
        "gemma3",
        {"layer_types": GONE, "sliding_window_pattern": GONE, "_sliding_window_pattern": 3},
        {},
        {"sliding_window_pattern": 3},
    ),
    "minimax_as_published": (
        "minimax_m2",
        {
            "rope_parameters": GONE,
            "rope_theta": 500.0,
            "auto_map": {"AutoConfig": "configuration_minimax_m2.MiniMaxM2Config"},
        },
        {},
        {"partial_rotary_factor": 0.5, "rotary_dim": 8, "auto_map": GONE},
    ),
    "minimax_two_shares": ("minimax_m2", {"rotary_dim": 4}, AS_IT_IS, {"rotary_dim": 8}),
    "t5_gated": (
        "flan_t5",
        {"feed_forward_proj": "gelu"},
        AS_IT_IS,
        {"feed_forward_proj": "gated-gelu", "is_gated_act": True},
    ),
    "t5_not_gated": ("t5", {"feed_forward_proj": "gated-gelu"}, AS_IT_IS, {"feed_forward_proj": "relu"}),
    "t5_head_apart": ("flan_t5_v5", {}, AS_IT_IS, {"tie_word_embeddings": False}),
    "head_apart": ("llama", {"tie_word_embeddings": True}, {}, {"tie_word_embeddings": False}),
    "gpt2_heads": ("gpt2", {"num_attention_heads": 6}, AS_IT_IS, {"n_head": 6}),
    "expert_count": (
        "mixtral",
        {"num_experts": 5, "num_local_experts": 8},
        AS_IT_IS,
        {"num_local_experts": 5},
    ),
    "two_activations": ("gemma2", {"hidden_act": "relu"}, AS_IT_IS, {"hidden_act": "gelu_pytorch_tanh"}),
    "activation_overlooked": (
        "gemma",
        {"hidden_act": GONE, "hidden_activation": "relu"},
        {"hidden_act": "relu"},
        {"hidden_act": "relu"},
    ),
    "dtypes": (
        "llama",
        {"dtype": "float16", "torch_dtype": "bfloat16"},
        AS_IT_IS,
        {"dtype": "float32", "torch_dtype": "float32"},
    ),
    "architecture": (
        "mistral",
        {"architectures": ["LlamaForCausalLM"], "layer_types": MIXED},
        AS_IT_IS,
        {"architectures": ["MistralForCausalLM"]},
    ),
    "ministral": ("mistral", {"model_type": "ministral", "layer_types": MIXED}, AS_IT_IS, {}),
    "stale_quantisation": (
        "llama",
        {"quantization_config": {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}},
        {},
        {"quantization_config": GONE},
    ),
}
REFUSED = {
    "fewer_layers": ("llama", {"num_hidden_layers": 1}, "num_hidden_layers"),
    "more_layers": ("gpt2_bare", {"n_layer": 3}, "n_layer"),
    "fewer_bare_layers": ("gpt2_bare", {"n_layer": 1}, "n_layer"),
    "stored_biases": ("llama_linear_rope", {"mlp_bias": False}, "mlp_bias"),
    "absent_biases": ("llama", {"attention_bias": True}, "attention_bias"),
    "absent_head": ("llama_tied", {"tie_word_embeddings": False}, "tie_word_embeddings"),
    "absent_gate": ("t5", {"is_gated_act": True}, "is_gated_act"),
    "stored_norms": ("qwen3", {"model_type": "llama"}, "model_type"),
    "head_size": ("llama", {"head_dim": GONE}, "head_dim"),
    "table_size": ("llama", {"vocab_size": 120}, "vocab_size"),
    "no_window": ("qwen3", {"layer_types": MIXED}, "layer_types"),
    "one_window": ("mixtral", {"sliding_window": 5, "layer_types": MIXED}, "layer_types"),
    "foreign_window": ("llama", {"sliding_window": 5}, "sliding_window"),
    "foreign_cap": ("gemma3", {"attn_logit_softcapping": 2.0}, "attn_logit_softcapping"),
    "foreign_rotary_dim": ("llama", {"rotary_dim": 8}, "rotary_dim"),
    "factor_of_nothing": ("qwen2", {"rope_scaling": {"factor": 4.0}}, "rope_scaling"),
    "one_rope_for_two": ("gemma3", {"rope_parameters": PLAIN}, "rope_parameters"),
    "other_weights": ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
}


def edited(model, folder, changes):
    shutil.copytree(model, folder)
    config = read_config(folder) | changes
    write_config(folder, {key: value for key, value in config.items() if value is not GONE})
    return folder


@pytest.mark.parametrize("case", READ)
def test_a_contradiction_is_settled_and_not_inherited(make_job, tiny_model, start_adapter, tmp_path, case):
    family, changes, meaning, stated = READ[case]
    model = edited(tiny_model(family), tmp_path / "model", changes)
    meant = model if meaning is AS_IT_IS else edited(tiny_model(family), tmp_path / "meant", meaning)
    adapter = start_adapter(tiny_model(family))
    job = make_job(model, adapter=adapter)
    job.run("merge", ranks=None)

    records = read_jsonl(job.settings["data.eval"])
    expected, _ = reference.evaluate(reference.load_model(meant, adapter), records)
    ours = json.loads((job.merged / "merge_report.json").read_text())["losses"]["adapted"]
    merged, _ = reference.evaluate(reference.load_model(job.merged), records)
    assert [ours, merged] == pytest.approx([expected] * 2, rel=compare.LOSS_TOLERANCE)
    assert {key: read_config(job.merged).get(key, GONE) for key in stated} == stated
    transformers.AutoConfig.from_pretrained(job.merged, trust_remote_code=True)


@pytest.mark.parametrize("case", REFUSED)
def test_a_contradiction_is_refused_by_its_key(make_job, tiny_model, tmp_path, case):
    family, changes, key = REFUSED[case]
    job = make_job(edited(tiny_model(family), tmp_path / "model", changes), adapter=False)
    assert f"`{key}`" in job.run("eval", status=2, ranks=None).stderr


def test_a_model_with_an_adapter_in_its_folder_is_refused(make_job, tiny_model, start_adapter, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    shutil.copytree(start_adapter(tiny_model("llama")), model, dirs_exist_ok=True)
    assert "adapter_config.json" in make_job(model, adapter=False).run(status=2, ranks=None).stderr


def test_no_private_path_reaches_a_merge(make_job, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama", tokenizer=True), tmp_path / "model")
    private = {
        "_name_or_path": "jdoe-runs/base",
        "trained_from": "/scratch/jdoe/base",
        "notes": {"files": ["C:\\Users\\jdoe\\a.txt", "kept"], "command": "train --data /home/jdoe/a"},
    }
    kept = {
        "config.json": {},
        "generation_config.json": {"stop_strings": ["/end/here"]},
        "tokenizer_config.json": {"mask_token": "/mask/"},
    }
    for name, settings in kept.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | private | settings))
    job = make_job(model, {"data.eval": None})
    job.run("merge", ranks=None)
    assert [file.name for file in job.merged.iterdir() if b"jdoe" in file.read_bytes()] == []
    for name, settings in kept.items():
        written = json.loads((job.merged / name).read_text())
        assert written.items() >= (settings | {"notes": {"files": ["kept"]}}).items()


def test_more_shards_than_open_files(make_job, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    edit_tensors(
        model, lambda tensors: tensors.update({f"extra.{i}": torch.full([2], i) for i in range(1200)})
    )
    tensors = read_tensors(model)
    (model / "model.safetensors").unlink()
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(tensors)}
    for name, file in files.items():
        save_file({name: tensors[name]}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    whole = make_job("llama", {"data.eval": None})
    whole.run("merge", ranks=None)
    limited = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)); "
    limited += "os.execv(sys.argv[1], sys.argv[1:])"
    words = [launch.PROGRAM, "merge", whole.config, f"model.path={model}", f"output={tmp_path / 'run'}"]
    with launch.Process([sys.executable, "-c", limited, *words]) as process:
        process.wait()
    compare.assert_identical_tensors(
        read_tensors(tmp_path / "run/merged"), tensors | read_tensors(whole.merged)
    )
