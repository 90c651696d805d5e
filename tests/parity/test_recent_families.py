"""Recurrent, latent-attention, multimodal and other recent families follow transformers and PEFT."""

import math
import re
import shutil

import pytest
import torch
from harness import compare, quantised, reference
from harness.adapters import card_loss, every_target, run_card
from harness.families import DISTINCT, FAMILIES, RECENT, without_choices
from harness.launch import read_jsonl, run
from harness.models import edit_tensors, read_tensors
from harness.scenarios import ONE, ONE_RECOMPUTING, THREE, check_train_resume_merge

# Some gradient may fall within rounding error of the default eps, and Adam then turns that error into a step.
STEADY = {"optimizer.eps": 1e-6}
SHORT = STEADY | {"train.max_steps": 3}


def eval_loss(model, job):
    return reference.evaluate(model, read_jsonl(job.settings["data.eval"]))[0]


@pytest.mark.parametrize("family", RECENT)
def test_family_matches_peft(make_job, family):
    job = make_job(family, STEADY)
    check_train_resume_merge(job, THREE)
    assert read_tensors(job.merged).keys() == read_tensors(job.settings["model.path"]).keys()
    ours = list(job.eval_losses().values())[-1]
    assert eval_loss(reference.load_model(job.merged), job) == pytest.approx(ours, rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("family", RECENT)
def test_all_linear_is_pefts_and_the_card_gives_its_loss(make_job, family):
    job = make_job(family, SHORT, adapter=False)
    job.run(ranks=None)
    modules, _ = every_target(reference.load_model(job.settings["model.path"]))
    adapted = {re.sub(r"^base_model\.model\.|\.lora_.*", "", key) for key in read_tensors(job.adapter)}
    assert adapted == set(modules)
    loss = eval_loss(run_card(job.adapter)["model"].eval(), job)
    assert loss == pytest.approx(card_loss(job.adapter), rel=compare.LOSS_TOLERANCE)
    assert (
        "It fits"
        in run(
            "plan", "--gpu-memory", "80", overrides={"model.path": job.settings["model.path"]}, ranks=None
        ).stdout
    )


@pytest.mark.parametrize("family", DISTINCT)
def test_whole_layers_train_as_in_peft(make_job, family):
    """Every parameter then has a gradient: taps, decays, sinks, routers' scales and experts' biases too."""
    root = "model.language_model" if FAMILIES[family].wrapper else "model"
    saved = [f"{root}.layers.{index}" for index in range(1, 5 if family == "nemotron_h" else 3)]
    saved = saved[:1] if family in ("gpt_oss", "deepseek_v3") else saved
    targets = (
        "in_proj"
        if family in ("lfm2", "nemotron_h")
        else "out_proj"
        if "qwen" in family
        else "layers.0.self_attn.o_proj"
    )
    adapter = {
        "target_modules": [f"{root}.{targets}" if "." in targets else targets],
        "target_parameters": None,
        "modules_to_save": saved,
    }
    check_train_resume_merge(
        make_job(family, SHORT | {"optimizer.weight_decay": 0.1}, adapter), ONE_RECOMPUTING
    )


@pytest.mark.parametrize(
    ("family", "router"), [("gpt_oss", "mlp.router"), ("glm4_moe", "mlp.gate"), ("nemotron_h", "mixer.gate")]
)
def test_a_router_takes_lora(make_job, family, router):
    job = make_job(family, SHORT | {"adapter.target_modules": ["q_proj", router]}, adapter=False)
    job.run(ranks=None)
    assert any(router in key for key in read_tensors(job.adapter))
    compare.assert_peft_gives_the_eval_loss(job)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4", "deepseek_v3"])
def test_dora_on_all_linear_loads_in_peft(make_job, family):
    job = make_job(family, SHORT | {"adapter.use_dora": True}, adapter=False)
    job.run(ranks=None)
    compare.assert_peft_gives_the_eval_loss(job)


@pytest.mark.parametrize("family", DISTINCT)
def test_every_compute_type_follows_fp32(make_job, tiny_model, family):
    model = tiny_model(family, **without_choices(family))
    job = make_job(model, SHORT | {"data.eval": None, "train.global_batch_size": 14})
    expected = reference.train(job)
    for compute in compare.NARROW_TOLERANCES:
        narrow = job.variant(compute, {"precision.compute": compute})
        narrow.run(ranks=None)
        compare.assert_follows(narrow, expected, compute)
    plain = job.variant("reference", {"parallel.kernels": "reference"})
    plain.run(ranks=None)
    compare.assert_same_metrics(plain, expected)


@pytest.mark.parametrize("storage", ["nf4", "fp8_e4m3"])
@pytest.mark.parametrize("family", DISTINCT)
def test_quantising_at_load(make_job, tmp_path, family, storage):
    job = make_job(family, SHORT | {"model.storage": storage})
    base = quantised.write_as_loaded(job.settings["model.path"], tmp_path / "loaded", storage)
    check_train_resume_merge(job, THREE if storage == "nf4" else ONE, base=base)
    loss = eval_loss(run_card(job.adapter)["model"].eval(), job)
    assert loss == pytest.approx(card_loss(job.adapter), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [
        ("qwen3_5", "layers.2.linear_attn.A_log"),
        ("qwen3_next", "layers.0.linear_attn.conv1d.weight"),
        ("qwen3_5_moe", "layers.1.mlp.shared_expert_gate.weight"),
        ("gemma4", "layers.2.layer_scalar"),
        ("gemma4", "per_layer_model_projection.weight"),
        ("gemma4_moe", "layers.1.router.per_expert_scale"),
        ("gpt_oss", "layers.1.self_attn.sinks"),
        ("gpt_oss", "layers.0.mlp.experts.down_proj_bias"),
        ("deepseek_v3", "layers.1.self_attn.kv_a_layernorm.weight"),
        ("lfm2", "layers.2.conv.conv.bias"),
        ("nemotron_h", "layers.3.mixer.D"),
    ],
)
def test_the_nan_report_names_the_weight(make_job, tiny_model, tmp_path, family, tensor):
    model = shutil.copytree(tiny_model(family), tmp_path / "model")
    edit_tensors(model, lambda all: next(all[key] for key in all if key.endswith(tensor)).fill_(math.nan))
    result = make_job(model, {"data.eval": None}, adapter=False).run(status=3, ranks=None)
    compare.assert_nan_report(result, "forward", "train.jsonl", None, re.sub(r"\.(weight|bias)$", "", tensor))


def test_bf16_storage_holds_a_bf16_model_exactly(make_job, tiny_model):
    model = tiny_model("qwen3_5", "bf16")
    assert {tensor.dtype for tensor in read_tensors(model).values()} == {torch.bfloat16}
    check_train_resume_merge(make_job(model, SHORT | {"merge.dtype": "fp32"}), ONE)
