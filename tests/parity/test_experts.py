"""Mixtures of experts, LoRA on parameters, and fp8 products."""

import json
import shutil

import pytest
from harness import compare, reference
from harness.adapters import ATTENTION, EXPERTS
from harness.examples import make_examples
from harness.models import edit_tensors, read_config, read_tensors, write_config
from harness.scenarios import ONE, ONE_RECOMPUTING, THREE, check_train_resume_merge, train_in_legs

LEGS = {
    "mixtral": [ONE, THREE],
    "qwen3_moe": [THREE, ONE],
    "minimax_m2": [ONE, THREE],
    "mixtral_fused": [ONE_RECOMPUTING],
    "qwen3_moe_fused": [ONE_RECOMPUTING],
    "minimax_m2_fused": [ONE_RECOMPUTING],
}
TARGETS = {
    "frozen_experts": ("qwen3_moe", {"target_parameters": None}),
    "down_alone": ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "one_layer": ("minimax_m2", {"target_parameters": [f"layers.1.{EXPERTS[0]}"], "use_rslora": True}),
    "sigmoid_router": ("minimax_m2", {"target_parameters": ["mlp.gate.weight"]}),
    "unnormalised_router": ("qwen3_moe_fused", {"target_parameters": ["mlp.gate.weight"]}),
    "saved_router": ("qwen3_moe", {"modules_to_save": ["gate"]}),
    "pefts_all_linear": ("mixtral", {"target_modules": "all-linear", "target_parameters": None}),
    "plain_matrices": ("llama", {"target_modules": ["q_proj"], "target_parameters": ["mlp.up_proj.weight"]}),
}


@pytest.mark.parametrize("family", LEGS)
@pytest.mark.quick
def test_family_matches_peft(make_job, family):
    job = make_job(family)
    check_train_resume_merge(job, *LEGS[family])
    assert read_tensors(job.merged).keys() == read_tensors(job.settings["model.path"]).keys()
    assert any("expert" in name for name in job.updates()[0])


@pytest.mark.parametrize("case", TARGETS)
def test_target_matches_peft(make_job, case):
    family, adapter = TARGETS[case]
    check_train_resume_merge(make_job(family, adapter=adapter), ONE_RECOMPUTING)


def test_ranks_route_to_different_experts_and_one_is_never_used(make_job, tiny_model, tmp_path):
    """Each rank has one token, or none, and each token one expert."""
    model = shutil.copytree(tiny_model("minimax_m2", num_experts_per_tok=1), tmp_path / "model")

    def shun_expert(tensors):
        for name in filter(lambda name: name.endswith("e_score_correction_bias"), tensors):
            tensors[name][2] = -100

    edit_tensors(model, shun_expert)
    settings = {"train.global_batch_size": 3, "optimizer.weight_decay": 0.1}
    records = make_examples(shortest=2, longest=2)
    check_train_resume_merge(make_job(model, settings, {"target_modules": []}, records), THREE)


def test_minimax_turns_only_rotary_dim_channels(make_job, tiny_model, tmp_path):
    """The published config has no partial_rotary_factor, without which transformers turns every channel."""
    model = shutil.copytree(tiny_model("minimax_m2"), tmp_path / "model")
    config = read_config(model)
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    write_config(model, config)
    job = make_job(model)
    job.run()
    compare.assert_parity(job, reference.train(job, base=tiny_model("minimax_m2")))


@pytest.mark.parametrize("version", [None, "0.19.0"])
def test_pefts_older_layout_is_read(make_job, tiny_model, tmp_path, version):
    """With 48 channels inside an expert too, down_proj is square, and only the version tells the layout."""
    job = make_job(tiny_model("mixtral", intermediate_size=48))
    expected = reference.train(job)
    old = shutil.copytree(job.settings["adapter.init_from"], tmp_path / "old")
    experts = read_config(expected.base)["num_local_experts"]

    def transpose_factors(tensors):
        for a_key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
            b_key = a_key.replace("lora_A", "lora_B")
            a, b = tensors[a_key].unflatten(0, (experts, -1)), tensors[b_key].unflatten(1, (-1, experts))
            tensors[a_key], tensors[b_key] = (
                b.permute(2, 1, 0).flatten(0, 1),
                a.permute(2, 1, 0).flatten(1, 2),
            )

    edit_tensors(old, transpose_factors)
    config = json.loads((old / "adapter_config.json").read_text())
    del config["peft_version"]
    (old / "adapter_config.json").write_text(
        json.dumps(config | ({"peft_version": version} if version else {}))
    )
    job.run("train", {"adapter.init_from": old})
    compare.assert_parity(job, expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe_fused"])
def test_all_linear_leaves_experts_and_routers_frozen(make_job, family):
    job = make_job(family, adapter=False)
    job.run()
    names = read_tensors(job.adapter)
    assert all(any(f".{target}." in name for name in names) for target in ATTENTION)
    assert not any(".experts." in name or ".gate." in name for name in names)
    compare.assert_peft_gives_the_eval_loss(job)


def test_new_adapter_on_experts_loads_in_peft(make_job):
    job = make_job("qwen3_moe", {"adapter.target_parameters": EXPERTS, "precision.compute": "fp16"}, False)
    job.run()
    assert all(tensor.any() for tensor in read_tensors(job.adapter).values())
    compare.assert_peft_gives_the_eval_loss(job, tolerance=1e-3)


def test_dropout_on_parameters_is_refused_as_in_peft(make_job):
    job = make_job("mixtral", {"adapter.target_parameters": EXPERTS, "adapter.lora_dropout": 0.1}, False)
    assert "lora_dropout" in job.run(status=2, ranks=None).stderr


def test_dora_on_a_router_is_refused_because_peft_could_not_load_it(make_job):
    job = make_job("mixtral", {"adapter.target_modules": ["gate"], "adapter.use_dora": True}, False)
    assert "use_dora on model.layers.0.mlp.gate" in job.run(status=2, ranks=None).stderr


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_compute_follows_fp32_at_any_micro_batch_size(make_job, family):
    job = make_job(family, {"precision.compute": "fp8", "train.global_batch_size": 14})
    spread = job.variant("spread")
    train_in_legs(job, ONE)
    spread.run("train", {"train.recompute": True, "train.micro_batch_tokens": 32}, ranks=3)
    compare.assert_follows(job, reference.train(job), "fp8")
    # Later steps may differ more: a change in the last bit of the adapter can flip an fp8 rounding.
    assert spread.column("loss")[0] == pytest.approx(job.column("loss")[0], rel=1e-4)
    assert spread.column("grad_norm")[0] == pytest.approx(job.column("grad_norm")[0], rel=1e-3)
