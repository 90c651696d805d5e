"""DoRA, LoHa, LoKr and OFT, and the dtype of trainable state."""

import shutil

import pytest
import torch
from harness import compare, reference
from harness.examples import make_examples
from harness.models import edit_tensors, read_tensors
from harness.scenarios import ONE, ONE_RECOMPUTING, THREE, check_train_resume_merge, train_in_legs

TYPES = {
    "lora": {},
    "dora": {"use_dora": True},
    "loha": {"type": "loha"},
    "lokr": {"type": "lokr"},
    "oft": {"type": "oft"},
}
OPTIONS = {
    "dora_on_conv1d": ("gpt2", {"use_dora": True, "use_rslora": True}),
    "dora_on_tables": ("gemma", {"use_dora": True, "target_modules": ["v_proj", "embed_tokens", "lm_head"]}),
    "loha_with_patterns": ("t5", {"type": "loha", "rank_pattern": {"v": 2}, "alpha_pattern": {"wo": 3}}),
    "lokr_both_decomposed": ("opt", {"type": "lokr", "decompose_both": True, "modules_to_save": ["lm_head"]}),
    "lokr_whole_factors": ("llama", {"type": "lokr", "r": 8, "decompose_factor": 16}),
    "oft_exact_and_shared": ("llama", {"type": "oft", "use_cayley_neumann": False, "block_share": True}),
    "oft_uneven_blocks": ("flan_t5", {"type": "oft", "oft_block_size": 14, "num_cayley_neumann_terms": 3}),
    "oft_by_block_count": ("llama", {"type": "oft", "oft_block_size": 0, "r": 6}),
}


def dtypes(adapter):
    return {tensor.dtype for tensor in read_tensors(adapter).values()}


@pytest.mark.parametrize("name", list(TYPES)[1:])
@pytest.mark.quick
def test_type_matches_peft(make_job, name):
    check_train_resume_merge(make_job("llama_linear_rope", adapter=TYPES[name]), THREE, ONE)


@pytest.mark.parametrize("case", OPTIONS)
def test_option_matches_peft(make_job, case):
    family, adapter = OPTIONS[case]
    check_train_resume_merge(make_job(family, adapter=adapter), ONE_RECOMPUTING)


@pytest.mark.parametrize("name", TYPES)
def test_new_and_resumed_adapters_are_fp32_on_an_fp16_base(make_job, tiny_model, name):
    model = tiny_model("llama", "fp16")
    settings = {f"adapter.{key}": value for key, value in TYPES[name].items()}
    job = make_job(model, settings | {"precision.compute": "fp16", "train.max_steps": 12}, adapter=False)
    train_in_legs(job, ONE, ONE_RECOMPUTING)
    losses = job.column("loss")
    assert losses[0] == pytest.approx(
        reference.evaluate(reference.load_model(model), make_examples()[:4])[0], 1e-3
    )
    assert sum(losses[-4:]) < sum(losses[:4])
    assert dtypes(job.adapter) == {torch.float32}
    compare.assert_peft_gives_the_eval_loss(job, tolerance=1e-3)


@pytest.mark.parametrize("name", TYPES)
def test_adapter_from_a_16_bit_file_keeps_steps_that_16_bits_lose(
    make_job, tiny_model, start_adapter, tmp_path, name
):
    model = tiny_model("llama", "bf16")
    adapter = shutil.copytree(start_adapter(model, **TYPES[name]), tmp_path / "adapter")
    edit_tensors(adapter, lambda tensors: tensors.update({k: v.bfloat16() for k, v in tensors.items()}))
    job = make_job(model, {"optimizer.learning_rate": 3e-5}, adapter)
    job.run()
    assert dtypes(job.adapter) == {torch.float32}
    compare.assert_parity(job, reference.train(job))

    values = torch.cat([tensor.flatten() for tensor in read_tensors(adapter).values()])
    assert (values + 3e-5 == values).float().mean() > 0.5  # in bf16, most updates would change nothing


def test_dora_with_dropout_does_not_depend_on_the_ranks(make_job):
    job = make_job("qwen2", adapter={"use_dora": True, "lora_dropout": 0.2})
    spread = job.variant("spread")
    train_in_legs(job, ONE)
    train_in_legs(spread, THREE)
    compare.assert_same_to_rounding(spread, job)
    compare.assert_peft_gives_the_eval_loss(job)


def test_an_adapter_in_the_bases_dtype_trains_under_loss_scaling(
    make_job, tiny_model, start_adapter, tmp_path
):
    """torch's GradScaler answers such an adapter with "Attempting to unscale FP16 gradients"."""
    model = tiny_model("llama", "fp16")
    adapter = shutil.copytree(start_adapter(model), tmp_path / "adapter")
    edit_tensors(adapter, lambda tensors: tensors.update({k: v.half() for k, v in tensors.items()}))
    job = make_job(model, {"precision.compute": "fp16"}, adapter)
    job.run()
    assert min(job.column("loss_scale")) > 1
    assert dtypes(job.adapter) == {torch.float32}
    compare.assert_follows(job, reference.train(job), "fp16")


def test_16_bit_adapter_with_loss_scaling_is_refused_with_the_remedy(make_job, tiny_model):
    settings = {"adapter.autocast_adapter_dtype": False, "precision.compute": "fp16"}
    job = make_job(tiny_model("llama", "fp16"), settings, adapter=False)
    message = job.run(status=2, ranks=None).stderr
    assert "autocast_adapter_dtype" in message
    assert "bf16" in message


def test_16_bit_adapter_stays_16_bit_and_resumes_exactly(make_job, tiny_model):
    settings = {"adapter.autocast_adapter_dtype": False, "precision.compute": "bf16"}
    job = make_job(tiny_model("llama", "bf16"), settings)
    resumed = job.variant("resumed")
    train_in_legs(job, ONE)
    train_in_legs(resumed, ONE, ONE)
    assert dtypes(job.adapter) == {torch.bfloat16}
    compare.assert_identical_runs(resumed, job)
    compare.assert_follows(job, reference.train(job), "bf16")
