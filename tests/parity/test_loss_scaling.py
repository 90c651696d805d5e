"""16-bit compute follows fp32, and an overflow costs a retry, never a batch."""

import shutil

import pytest
from harness import compare, reference
from harness.examples import make_examples
from harness.models import edit_tensors, read_tensors
from harness.scenarios import ONE_RECOMPUTING, THREE, TWO, train_in_legs

FP16 = {"precision.compute": "fp16"}


def test_huge_loss_scale_backs_off_and_then_follows_fp32(make_job):
    job = make_job(settings=FP16 | {"precision.loss_scale.initial": 1e12})
    train_in_legs(job, TWO)
    first = job.updates()[0]
    assert first["overflow_retries"] > 15
    assert first["loss_scale"] == pytest.approx(1e12 / 2 ** first["overflow_retries"])
    compare.assert_follows(job, reference.train(job), "fp16")


@pytest.mark.quick
def test_overflow_on_one_rank_makes_every_rank_retry(make_job, tiny_model, tmp_path):
    """A zero row that opens an example has its gradient multiplied by 1/sqrt(eps) in every layer."""
    zero_row = 100
    model = shutil.copytree(tiny_model("llama", rms_norm_eps=1e-6, num_hidden_layers=3), tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors["model.embed_tokens.weight"][zero_row].zero_())
    records = make_examples(12, ids=range(4, zero_row), shortest=8)
    records[7]["input_ids"][0] = zero_row  # one of the three examples, and so of the ranks, of step 3
    settings = FP16 | {"train.global_batch_size": 3, "train.max_steps": 4, "model.untrained_rows": "keep"}
    job = make_job(model, settings | {"precision.loss_scale.initial": 16384}, records=records)
    train_in_legs(job, THREE)

    retries = job.column("overflow_retries")
    assert retries[2] > 0
    assert retries == [0, 0, retries[2], 0]
    assert job.column("loss_scale") == [16384, 16384] + [16384 / 2 ** retries[2]] * 2
    compare.assert_follows(job, reference.train(job), "fp16")

    # The adapter folder is one rank's replica. The checkpoint is made of a slice of each rank's.
    one_replica = read_tensors(job.adapter)
    shutil.rmtree(job.adapter)
    job.run("export")
    compare.assert_identical_tensors(read_tensors(job.adapter), one_replica)


def test_loss_scale_grows_after_clean_steps(make_job):
    scaling = {"precision.loss_scale.initial": 8, "precision.loss_scale.growth_interval": 4}
    job = make_job("gpt2", FP16 | scaling)
    job.run()
    assert job.column("loss_scale") == [8] * 4 + [16] * 4 + [32] * 2
    compare.assert_follows(job, reference.train(job), "fp16")


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("llama", "tuned"),
        ("gpt2", "tuned"),
        ("gemma3", "tuned"),
        ("flan_t5", "tuned"),
        ("qwen3", "reference"),
    ],
)
def test_bf16_follows_fp32_without_scaling(make_job, tiny_model, family, kernels):
    job = make_job(tiny_model(family, "bf16"), {"precision.compute": "bf16", "parallel.kernels": kernels})
    train_in_legs(job, ONE_RECOMPUTING)
    assert set(job.column("loss_scale")) == {1}
    compare.assert_follows(job, reference.train(job), "bf16")


def test_bf16_keeps_a_lora_term_below_its_last_place(make_job, tiny_model):
    """The base's rounding errors cancel in the difference, and over many tokens so do those of the sum."""
    model = tiny_model("llama", "bf16")
    settings = {"optimizer.learning_rate": 2e-5, "train.max_steps": 1, "train.global_batch_size": 256}
    inputs = [record["input_ids"] for record in make_examples(1024)]
    job = make_job(model, settings, False, [{"input_ids": ids, "labels": [7] * len(ids)} for ids in inputs])
    job.settings["data.eval"] = job.settings["data.train"]
    job.run()

    def gain(compute):
        base = job.variant(compute, {"precision.compute": compute}).run("eval", ranks=None).json()
        adapted = job.variant(
            f"{compute}-adapted", {"precision.compute": compute, "adapter.init_from": job.adapter}
        )
        return base["eval_loss"] - adapted.run("eval", ranks=None).json()["eval_loss"]

    assert gain("bf16") == pytest.approx(gain("fp32"), rel=0.2)
