"""Bases that are published in MXFP4, int4 or NVFP4: decoding, training, and merging back."""

import json

import pytest
import torch
import transformers
from harness import compare, four_bit, reference
from harness.adapters import card_loss, run_card
from harness.four_bit import FORMATS
from harness.launch import read_jsonl
from harness.models import edit_tensors, read_config, read_tensors, write_config
from harness.scenarios import ONE, THREE, check_train_resume_merge

WHOLE_GROUPS = {"hidden_size": 64, "intermediate_size": 96}
FAMILIES = {
    "mxfp4": "gpt_oss",
    "int4": "qwen3",
    "int4_experts": "kimi_k25",
    "int4_by_row": "llama",
    "nvfp4": "deepseek_v3",
    "nvfp4_modelopt": "nemotron_h",
}
SHORT = {"train.max_steps": 4, "optimizer.eps": 1e-6}


@pytest.fixture
def quantised_job(make_job, tiny_model, start_adapter, tmp_path):
    def make(name, settings=None, adapter=None, family=None):
        source = tiny_model(family or FAMILIES[name], "bf16", **WHOLE_GROUPS)
        model = four_bit.write(source, tmp_path / "model", FORMATS[name])
        return make_job(model, settings, start_adapter(source) if adapter is None else adapter)

    return make


def layout_of(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read_tensors(folder).items()}


@pytest.mark.parametrize("name", FORMATS)
def test_it_decodes_as_its_own_library_does(quantised_job, name):
    job = quantised_job(name, {"adapter.target_modules": ["lm_head"], "train.max_steps": 1}, False)
    expected, _ = four_bit.decode(job.settings["model.path"], FORMATS[name])
    (dtype,) = {tensor.dtype for tensor in expected.values()}
    job.run("train", {"merge.after_training": True, "merge.dtype": "fp32"}, ranks=None)
    merged = read_tensors(job.merged)
    compare.assert_identical_tensors({key: merged[key].to(dtype) for key in expected}, expected)
    assert "quantization_config" not in json.dumps(read_config(job.merged))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.quick
def test_training_follows_peft_on_the_decoded_weights(quantised_job, tmp_path, name):
    job = quantised_job(name, SHORT | {"merge.dtype": "fp32"})
    base = four_bit.write_decoded(job.settings["model.path"], tmp_path / "decoded", FORMATS[name])
    check_train_resume_merge(job, THREE, ONE, base=base)
    loss, _ = reference.evaluate(run_card(job.adapter)["model"], read_jsonl(job.settings["data.eval"]))
    assert loss == pytest.approx(card_loss(job.adapter), rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("rounding", ["auto", "nearest", "stochastic"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_merge_has_the_sources_layout_and_the_adapters_change(quantised_job, name, rounding):
    job = quantised_job(name, {"merge.rounding": rounding})
    model = job.settings["model.path"]
    exact = job.variant("exact", {"merge.dtype": "fp32"})
    for run in (job, exact):
        run.run("merge", ranks=None)
    assert layout_of(job.merged) == layout_of(model)
    base, merged = (four_bit.decode(folder, FORMATS[name])[0] for folder in (model, job.merged))
    wanted = read_tensors(exact.merged)
    delta, change = (
        torch.cat([(side[key].double() - base[key].double()).flatten() for key in base])
        for side in (wanted, merged)
    )
    kept = change.dot(delta) / delta.dot(delta)
    assert kept == pytest.approx(1, abs=0.02) if rounding == "auto" else 0.3 < kept < 1.1
    assert compare.relative_error(merged, {key: wanted[key] for key in merged}) < 0.15


@pytest.mark.parametrize(
    ("name", "family"),
    [("mxfp4", "gpt_oss"), ("int4", "qwen3"), ("int4_experts", "deepseek_v3"), ("nvfp4", "llama")],
)
def test_transformers_loads_the_merge(quantised_job, tmp_path, name, family):
    """It has no reader for ModelOpt's layout, and ignores the global scales of NVFP4 experts."""
    job = quantised_job(name, family=family)
    job.run("merge", ranks=None)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(job.merged, output_loading_info=True)
    assert not any(report.values()), report
    decoded = reference.load_model(four_bit.write_decoded(job.merged, tmp_path / "decoded", FORMATS[name]))
    records = read_jsonl(job.settings["data.eval"])
    losses = [reference.evaluate(side, records)[0] for side in (model.eval(), decoded)]
    assert losses[0] == pytest.approx(losses[1], rel=compare.NARROW_TOLERANCES["bf16"][0])


@pytest.mark.parametrize("name", FORMATS)
def test_it_stays_narrow_and_plan_knows_that_from_the_config(quantised_job, name):
    job = quantised_job(name, {"train.max_steps": 1, "data.eval": None}, False)
    model = job.settings["model.path"]
    wide = job.variant("wide", {"model.storage": "bf16", "checkpoint.save_base": False})
    for run in (job, wide):
        run.run(ranks=2)
    assert job.column("gathered_bytes")[0] < 0.85 * wide.column("gathered_bytes")[0]
    with_files = job.run("plan", ranks=None).stdout
    (model / "model.safetensors").unlink()
    assert job.run("plan", ranks=None).stdout == with_files


def test_modelopts_own_file_stays_its_only_description(quantised_job):
    job = quantised_job("nvfp4_modelopt")
    model = job.settings["model.path"]
    ignored = read_config(model)["quantization_config"]["ignore"]
    announced = job.run("plan", ranks=None).stdout
    write_config(
        model, {key: value for key, value in read_config(model).items() if key != "quantization_config"}
    )
    description = json.dumps({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ignored}})
    (model / "hf_quant_config.json").write_text(description)
    job.run("merge", ranks=None)
    assert (job.merged / "hf_quant_config.json").read_text() == description
    assert "quantization_config" not in read_config(job.merged)
    assert job.run("plan", ranks=None).stdout == announced
    assert layout_of(job.merged) == layout_of(model)


@pytest.mark.parametrize(
    ("name", "ending", "damage", "words"),
    [
        ("mxfp4", "down_proj_scales", lambda tensor: tensor[:, :-1], "MXFP4 needs"),
        ("mxfp4", "down_proj_scales", None, "the files lack"),
        ("int4", "up_proj.weight_shape", lambda tensor: tensor - 1, "int4 needs"),
        ("int4", "up_proj.weight_packed", lambda tensor: tensor.short(), "must be I32"),
        ("nvfp4", "up_proj.weight_global_scale", lambda tensor: tensor * 0, "must be positive"),
        ("nvfp4_modelopt", "up_proj.weight_scale", lambda tensor: tensor[:, :1], "NVFP4 needs"),
    ],
)
def test_damaged_tensors_are_refused(quantised_job, name, ending, damage, words):
    job = quantised_job(name, adapter=False)

    def edit(tensors):
        key = next(key for key in tensors if key.endswith(ending))
        tensor = tensors.pop(key)
        tensors.update({key: damage(tensor)} if damage else {})

    edit_tensors(job.settings["model.path"], edit)
    assert words in job.run(ranks=None, status=2).stderr


@pytest.mark.parametrize(
    "setting", [{"symmetric": False}, {"actorder": "group"}, {"num_bits": 8}, {"group_size": 12}]
)
def test_other_kinds_of_int4_are_refused_by_name(quantised_job, setting):
    job = quantised_job("int4", adapter=False)
    config = read_config(job.settings["model.path"])
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= setting
    write_config(job.settings["model.path"], config)
    assert f"weights.{next(iter(setting))} is" in job.run(ranks=None, status=2).stderr
