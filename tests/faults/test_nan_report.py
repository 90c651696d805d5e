"""A run that cannot go on stops with status 3, says where it went wrong, and exports nothing broken."""

import math
import shutil

import pytest
from harness.compare import assert_nan_report
from harness.examples import make_examples
from harness.launch import write_jsonl
from harness.models import edit_tensors

BAD_ROW = 100


def spoiled(folder, tmp_path, name, value, index=(0, 0)):
    copy = shutil.copytree(folder, tmp_path / "spoiled")
    edit_tensors(copy, lambda tensors: tensors[name][index].fill_(value))
    return copy


def examples_with_bad_row(line=None):
    records = make_examples(ids=range(4, BAD_ROW))
    if line:
        records[line - 1]["input_ids"][0] = BAD_ROW
    return records


@pytest.mark.parametrize(
    ("family", "module", "value", "compute"),
    [
        ("llama", "model.layers.1.mlp.down_proj", math.nan, "fp32"),
        ("flan_t5", "encoder.block.1.layer.0.SelfAttention.o", math.inf, "bf16"),
        ("llama", "model.layers.0.self_attn.o_proj", 3e38, "fp16"),  # no loss scale can help a forward pass
        ("qwen3", "model.layers.1.self_attn.k_norm", math.nan, "fp32"),
    ],
    ids=["nan", "infinite", "too_large", "gain_fused_into_rope"],
)
def test_bad_base_weight(make_job, tiny_model, tmp_path, family, module, value, compute):
    model = spoiled(tiny_model(family), tmp_path, f"{module}.weight", value, index=0)
    job = make_job(model, {"precision.compute": compute, "data.eval": None}, adapter=False)
    assert_nan_report(job.run(status=3, ranks=2), "forward", "train.jsonl", None, module, "largest")
    assert not job.adapter.exists()


@pytest.mark.quick
def test_report_names_the_one_example_at_fault(make_job, tiny_model, tmp_path):
    model = spoiled(tiny_model("llama"), tmp_path, "model.embed_tokens.weight", math.nan, (BAD_ROW, 3))
    job = make_job(model, {"checkpoint.every_steps": 1}, False, examples_with_bad_row(line=11))
    assert_nan_report(job.run(status=3, ranks=3), "forward", "train.jsonl", 11, "embed_tokens", "step 3")
    assert job.column("step") == job.checkpoint_steps() == [1, 2]
    assert not job.adapter.exists()


def test_nan_in_a_loaded_adapter(make_job, tiny_model, start_adapter, tmp_path):
    module = "model.layers.1.self_attn.o_proj"
    key = f"base_model.model.{module}.lora_A.weight"
    job = make_job(adapter=spoiled(start_adapter(tiny_model("llama")), tmp_path, key, math.nan))
    job.settings["data.eval"] = None  # whose pass at step 0 would meet it first
    assert_nan_report(job.run(status=3), "forward", "train.jsonl", None, module, "adapter.init_from")
    for verb in ("export", "merge"):
        assert module in job.run(verb, status=3, ranks=None).stderr
    assert not job.adapter.exists()
    assert not job.merged.exists()


def test_nan_in_a_trained_row_is_not_blamed_on_the_base(make_job, tiny_model, start_adapter, tmp_path):
    start = start_adapter(tiny_model("llama"), trainable_token_indices=[BAD_ROW])
    key = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
    job = make_job(adapter=spoiled(start, tmp_path, key, math.nan), records=examples_with_bad_row(line=2))
    assert_nan_report(job.run(status=3), "forward", "train.jsonl", 2, "trained rows", "adapter.init_from")


def test_nan_in_a_loaded_adapter_that_no_example_meets(make_job, tiny_model, start_adapter, tmp_path):
    start = start_adapter(tiny_model("llama"), target_modules=["embed_tokens"])
    name = "model.embed_tokens.lora_embedding_A"
    job = make_job(adapter=spoiled(start, tmp_path, f"base_model.model.{name}", math.nan, (0, 1)))
    for verb in ("train", "eval"):
        assert name in job.run(verb, status=3, ranks=None).stderr
    assert not job.adapter.exists()


@pytest.mark.parametrize("verb", ["train", "eval"])
def test_nan_in_evaluation(make_job, tiny_model, tmp_path, verb):
    model = spoiled(tiny_model("llama"), tmp_path, "model.embed_tokens.weight", math.nan, (BAD_ROW, 3))
    job = make_job(model, {"train.eval_every": 2}, False, examples_with_bad_row())
    write_jsonl(job.settings["data.eval"], examples_with_bad_row(line=6))
    result = job.run(verb, status=3, ranks=2)
    assert_nan_report(result, "forward", "eval.jsonl", 6, "embed_tokens")
    assert result.stdout == ""


def test_learning_rate_that_is_far_too_high(make_job):
    job = make_job(settings={"optimizer.learning_rate": 1e20, "checkpoint.every_steps": 1})
    assert_nan_report(
        job.run(status=3, ranks=2), "forward", "train.jsonl", None, "optimizer.learning_rate", "largest"
    )
    assert len(job.updates()) <= 3
    assert (job.output / "report.html").is_file()
    assert not job.adapter.exists()


def test_last_update_that_breaks_the_adapter_is_not_exported(make_job):
    job = make_job(settings={"optimizer.learning_rate": 1e39, "train.max_steps": 1, "data.eval": None})
    assert "optimizer.learning_rate" in job.run(status=3).stderr
    assert not job.adapter.exists()


def test_loss_scale_that_cannot_go_low_enough(make_job):
    scaling = {"precision.loss_scale.initial": 2**42, "precision.loss_scale.minimum": 2**40}
    job = make_job(settings=scaling | {"precision.compute": "fp16"})
    result = job.run(status=3, ranks=2)
    assert_nan_report(result, "backward", "train.jsonl", None, "precision.loss_scale.minimum", "largest")
    assert not job.adapter.exists()
