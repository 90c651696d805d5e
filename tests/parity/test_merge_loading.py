"""transformers loads every kind of merge from its own folder, and gives the loss that Upcast reports."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from harness import compare, quantised, reference
from harness.families import DISTINCT
from harness.launch import read_jsonl
from harness.models import auto_class, edit_tensors, read_config, read_tensors, write_config
from harness.quantised import LAYOUTS, Fp8, Nf4
from harness.requirements import require_module
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

WHOLE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
EXPERTS = WHOLE | {"moe_intermediate_size": 128}
T5 = {"d_model": 128, "d_ff": 256, "d_kv": 32}
MLP = {"gate_proj", "up_proj", "down_proj"}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
PER_TENSOR = BLOCKS | {"weight_block_size": None}


def compressed(layout, **weights):
    config = json.loads(json.dumps(layout.config)) | {"quantization_status": "compressed"}
    config["config_groups"]["group_0"]["weights"] |= weights
    return replace(layout, config=config, block=weights.get("block_structure", layout.block))


def load(folder):
    """The model, and what transformers found missing or left over."""
    config = transformers.AutoConfig.from_pretrained(folder)
    method = getattr(config, "quantization_config", {}).get("quant_method", "fp8")
    if method != "fp8":
        require_module(method.replace("-", "_"))
    model, report = auto_class(config).from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", output_loading_info=True, attn_implementation="eager"
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes' shortcut computes in bf16
            module.support_avx512bf16_for_cpu = False
    return model.eval(), {name for names in report.values() for name in names}


def assert_loads(job, tolerance=compare.LOSS_TOLERANCE, unused=()):
    model, problems = load(job.merged)
    assert {name for name in problems if not name.endswith(unused)} == set()
    loss, _ = reference.evaluate(model, read_jsonl(job.settings["data.eval"]))
    reported = json.loads((job.merged / "merge_report.json").read_text())["losses"]["merged"]
    assert loss == pytest.approx(reported, rel=tolerance)


def assert_loads_as_on_a_gpu(folder, monkeypatch):
    """There transformers keeps the codes, in layers of its own. They cannot run here, but they can load."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model, problems = load(folder)
    assert problems == set()
    loaded = model.state_dict()
    for name, tensor in read_tensors(folder).items():
        if name in loaded:  # experts are joined, under other names
            assert (loaded[name].element_size() == 1) == (tensor.element_size() == 1), name
            torch.testing.assert_close(loaded[name].float(), tensor.float(), rtol=0, atol=2**-10)


def wide_projections(folder):
    """By the last part of their modules' names."""
    return {
        name.removesuffix(".weight").rpartition(".")[2]
        for name, tensor in read_tensors(folder).items()
        if quantised.is_projection(name, tensor) and tensor.element_size() > 1 and "_scale" not in name
    }


CONVERTED = {
    "t5_nf4": ("flan_t5", T5, "nf4", {"wo"}),
    "t5_fp8": ("t5", T5, "fp8_e4m3", {"wo"}),
    "fp8_128_by_192": ("llama", WHOLE | {"intermediate_size": 192}, "fp8_e4m3", MLP),
    "fp8_keys_alone": (
        "qwen2",
        WHOLE | {"num_attention_heads": 6, "num_key_value_heads": 3},
        "fp8_e4m3",
        {"q_proj", "k_proj", "v_proj"},  # vLLM needs the three alike
    ),
    "e5m2": ("llama_tied", WHOLE, "fp8_e5m2", set()),
    "nf4_rows_of_80": ("llama", WHOLE | {"intermediate_size": 80}, "nf4", {"down_proj"}),
    "nf4_opt": (
        "opt_post_norm",
        {"hidden_size": 192, "ffn_dim": 64, "word_embed_proj_dim": 64},
        "nf4",
        set(),
    ),
    "nf4_experts": ("mixtral", WHOLE, "nf4", {"w1", "w2", "w3"}),
    "nf4_fused_experts": ("minimax_m2_fused", WHOLE, "nf4", {"gate_up_proj", "down_proj"}),
    "fp8_experts": ("qwen3_moe", EXPERTS, "fp8_e4m3", set()),
    "fp8_narrow_experts": ("minimax_m2", WHOLE | {"intermediate_size": 40}, "fp8_e4m3", {"w1", "w2", "w3"}),
    "fp8_fused_experts": ("mixtral_fused", WHOLE, "fp8_e4m3", {"gate_up_proj", "down_proj"}),
}


@pytest.mark.parametrize("case", CONVERTED)
def test_what_would_be_misread_stays_wide(make_job, tiny_model, monkeypatch, case):
    family, sizes, dtype, wide = CONVERTED[case]
    job = make_job(tiny_model(family, **sizes), {"merge.dtype": dtype, "merge.rounding": "nearest"})
    result = job.run("merge", ranks=None)
    assert_loads(job)
    if dtype != "nf4":
        assert_loads_as_on_a_gpu(job.merged, monkeypatch)
    assert wide_projections(job.merged) == wide
    assert ("unquantised, because" in result.stderr) == bool(wide)


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "nf4"])
@pytest.mark.parametrize("family", DISTINCT)
def test_a_recent_family_merges_into_a_narrow_type_that_loads(make_job, tiny_model, family, dtype):
    job = make_job(tiny_model(family, hidden_size=64), {"merge.dtype": dtype, "merge.rounding": "nearest"})
    job.run("merge", ranks=None)
    assert any(tensor.element_size() == 1 for tensor in read_tensors(job.merged).values())
    assert_loads(job)


@pytest.mark.parametrize(
    ("family", "sizes", "cause"),
    [("llama", {"hidden_size": 192, "intermediate_size": 320}, "whole blocks"), ("gpt2", {}, "Conv1D")],
)
def test_a_dtype_that_holds_no_layer_is_refused(make_job, tiny_model, family, sizes, cause):
    job = make_job(tiny_model(family, **sizes), {"merge.dtype": "fp8_e4m3"})
    message = job.run("merge", status=2, ranks=None).stderr
    assert cause in message and "merge.dtype=bf16" in message
    assert not job.merged.exists()


OWN_LAYOUT = {
    "unscaled_e4m3": ("llama", LAYOUTS["unscaled_e4m3"]),
    "unscaled_e5m2": ("llama", LAYOUTS["unscaled_e5m2"]),
    "fp8_blocks": ("minimax_m2", Fp8(BLOCKS, (16, 16))),
    "fp8_tensor": ("llama", Fp8(PER_TENSOR, scale_shape=())),
    "fp8_with_vllm_names": ("llama", Fp8(PER_TENSOR, suffix="_scale", scale_shape=())),
    "fp8_unannounced": ("llama", Fp8(None, (128, 128))),
    "compressed_tensor": ("llama", compressed(LAYOUTS["compressed_tensor"])),
    "compressed_channel": ("llama", compressed(LAYOUTS["compressed_channel"])),
    "compressed_block": ("llama", compressed(LAYOUTS["compressed_block"], block_structure=(16, 16))),
    "nf4": ("llama", Nf4()),
    "nf4_fused_experts": ("mixtral_fused", Nf4()),
}


@pytest.mark.parametrize("case", OWN_LAYOUT)
def test_a_quantised_base_merges_into_a_folder_that_loads(
    make_job, tiny_model, start_adapter, tmp_path, case
):
    family, layout = OWN_LAYOUT[case]
    source = tiny_model(family, **WHOLE)
    if isinstance(layout, Fp8):  # narrower scales would have transformers multiply in their type
        layout = replace(layout, scale_dtype=torch.float32)
    job = make_job(
        quantised.write_quantised(source, tmp_path / "model", layout), adapter=start_adapter(source)
    )
    job.run("merge", ranks=None)
    assert_loads(job)


@pytest.mark.parametrize("layout", [Fp8(BLOCKS, (16, 16)), Nf4()], ids=["fp8", "nf4"])
def test_quantised_tables_that_grow_are_written_wide(make_job, tiny_model, tmp_path, monkeypatch, layout):
    source = tiny_model("llama", tokenizer=True, vocab_size=112, **WHOLE)
    model = quantised.write_quantised(source, tmp_path / "model", layout)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        edit_tensors(model, lambda tensors, name=name: tensors.update(layout.encode(name, tensors[name])))
    for file in source.glob("tokenizer*"):
        shutil.copy(file, model)
    job = make_job(model, {"model.new_tokens": ["<a>"], "train.max_steps": 1}, adapter=False)
    assert "written in slices" not in job.run("train", {"merge.after_training": True}, ranks=None).stderr
    assert_loads(job)
    if isinstance(layout, Fp8):
        assert_loads_as_on_a_gpu(job.merged, monkeypatch)


def test_modelopt_fp8_is_announced_to_every_reader(make_job, tiny_model, start_adapter, tmp_path):
    source = tiny_model("llama")
    layout = Fp8({"activation_scheme": "static"}, suffix="_scale", scale_shape=())
    model = quantised.write_quantised(source, tmp_path / "model", layout)
    write_config(model, read_config(source))
    cache_scale = "model.layers.0.self_attn.k_proj.k_scale"
    edit_tensors(model, lambda tensors: tensors.update({cache_scale: torch.tensor(1.0)}))
    description = json.dumps({"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}})
    (model / "hf_quant_config.json").write_text(description)

    job = make_job(model, adapter=start_adapter(source))
    wide = job.variant("wide", {"merge.dtype": "fp32"})
    for run in (job, wide):
        run.run("merge", ranks=None)
    assert (job.merged / "hf_quant_config.json").read_text() == description
    assert read_tensors(job.merged).keys() == read_tensors(model).keys()
    assert not (wide.merged / "hf_quant_config.json").exists()
    assert_loads(wide)
    # With these scales, transformers rounds the activations to fp8 too.
    assert_loads(job, compare.NARROW_TOLERANCES["fp8"][0], unused=cache_scale)


def test_a_config_without_a_dtype_takes_that_of_the_tables(make_job, tiny_model, start_adapter, tmp_path):
    source = tiny_model("minimax_m2", "bf16", **WHOLE)
    model = quantised.write_quantised(source, tmp_path / "model", Fp8(BLOCKS, (16, 16)))
    config = read_config(model)
    job = make_job(model, {"data.eval": None}, start_adapter(source))
    with_dtype = job.run("plan", ranks=None).stdout
    del config["dtype"]
    write_config(model, config)
    assert job.run("plan", ranks=None).stdout == with_dtype
    for dtype in ("source", "fp8_e4m3", "nf4"):
        run = job.variant(dtype, {"merge.dtype": dtype})
        run.run("merge", ranks=None)
        assert read_config(run.merged)["dtype"] == "bfloat16"
