"""Settings that change the result do so as in PEFT and torch. The free ones change nothing."""

import h5py
import pytest
from harness import compare, reference
from harness.examples import IGNORED, make_examples
from harness.models import read_tensors
from harness.scenarios import (
    ONE,
    ONE_RECOMPUTING,
    POISON,
    THREE,
    TWO,
    check_train_resume_merge,
    train_in_legs,
)

OPTIMIZERS = {
    "linear_without_clipping": {"schedule": "linear", "warmup_steps": 3, "max_grad_norm": 1e9},
    "constant_with_decay": {"schedule": "constant", "warmup_steps": 0.25, "weight_decay": 0.5},
    "cosine_with_other_betas": {"warmup_steps": 2, "betas": [0.7, 0.9], "eps": 1e-3, "max_grad_norm": 0.1},
}
LORAS = {
    "rslora_with_patterns": {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 1, r"layers\.1\.mlp\..*": 7},
        "alpha_pattern": {"v_proj": 20, "model.layers.0.mlp.up_proj": 1},
    },
    "some_of_each_fused_product": {"target_modules": ["k_proj", "up_proj"]},
    "one_layer": {"target_modules": ["q_proj", "v_proj", "down_proj"], "layers_to_transform": [1]},
    "regex_with_exclusion": {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["o_proj"]},
}
EXECUTIONS = {
    "two_shard_groups": (4, {"parallel.shard_size": 2}),
    "unsharded": (2, {"parallel.shard_size": 1, "train.recompute": True}),
    "sharded_optimizer": (3, {"parallel.shard_optimizer": True, "parallel.shard_size": "all"}),
    "offloaded": (2, {"train.offload_activations": True, "train.micro_batch_tokens": 8}),
    "without_mpirun": (None, {"train.micro_batch_tokens": 1, "train.recompute": False}),
}


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_optimizer_matches_torch(make_job, case):
    job = make_job(settings={f"optimizer.{key}": value for key, value in OPTIMIZERS[case].items()})
    job.run()
    compare.assert_parity(job, reference.train(job))


@pytest.mark.parametrize("case", LORAS)
def test_lora_option_matches_peft(make_job, case):
    check_train_resume_merge(make_job("qwen2", adapter=LORAS[case]), ONE_RECOMPUTING)


@pytest.mark.parametrize("case", EXECUTIONS)
def test_free_setting_changes_nothing(make_job, case):
    ranks, overrides = EXECUTIONS[case]
    check_train_resume_merge(make_job(), (ranks, overrides, POISON))


@pytest.mark.parametrize("bias", ["none", "lora_only"])
def test_lora_bias_matches_peft_and_merges_into_the_bases(make_job, bias):
    adapter = {"target_modules": ["q_proj", "v_proj"], "lora_bias": True, "bias": bias}
    check_train_resume_merge(make_job("qwen2", adapter=adapter), ONE)


def test_lora_bias_trains_but_cannot_merge_where_the_base_has_no_bias(make_job):
    job = make_job("qwen2", adapter={"target_modules": ["k_proj", "up_proj"], "lora_bias": True})
    assert (
        "up_proj.lora_B.bias" in job.run("train", {"merge.after_training": True}, status=2, ranks=None).stderr
    )
    job.run()
    compare.assert_parity(job, reference.train(job))


def test_epochs_set_the_length_of_the_run(make_job):
    job = make_job(settings={"train.max_steps": None, "train.epochs": 2, "train.global_batch_size": 5})
    job.run()
    assert job.column("step")[-1] == 6
    compare.assert_parity(job, reference.train(job))


def test_more_ranks_than_examples_warns_and_uses_each_once(make_job):
    job = make_job(settings={"train.global_batch_size": 2}, records=make_examples(2))
    result = job.run(ranks=4, env=POISON)
    assert result.stderr.count("warning") == 1
    compare.assert_parity(job, reference.train(job))


def test_rank_whose_examples_have_no_labels_contributes_zeros(make_job):
    records = make_examples(6)
    for record in (records[0], records[4]):
        record["labels"] = [IGNORED] * len(record["input_ids"])
    job = make_job(settings={"train.global_batch_size": 3}, records=records)
    job.run(ranks=3)
    compare.assert_parity(job, reference.train(job))


def test_dropout_and_shuffling_do_not_depend_on_the_ranks(make_job):
    job = make_job(settings={"data.shuffle": True}, adapter={"lora_dropout": 0.3})
    spread, reseeded = job.variant("spread"), job.variant("reseeded", {"train.seed": 1})
    train_in_legs(job, ONE)
    train_in_legs(spread, THREE)
    train_in_legs(reseeded, ONE)
    compare.assert_same_to_rounding(spread, job)
    assert reseeded.column("tokens") != job.column("tokens")
    assert sum(reseeded.column("tokens")[:4]) == sum(job.column("tokens")[:4])


def test_gradient_under_dropout_is_the_slope_of_the_loss(make_job):
    """Masks depend on the seed and the step, so a second run's first step sees the same ones."""
    distance, eps = 2e-3, 1e4  # with so large an eps, Adam's first step is plain gradient descent
    descent = {
        "optimizer.eps": eps,
        "optimizer.learning_rate": distance * eps,
        "optimizer.max_grad_norm": 1e9,
    }
    job = make_job(settings=descent | {"train.max_steps": 1}, adapter={"lora_dropout": 0.5})
    again = job.variant("again", {"adapter.init_from": job.adapter})
    for run in (job, again):
        train_in_legs(run, ONE_RECOMPUTING)
    (before,), (after,) = job.updates(), again.updates()
    slope = before["grad_norm"] * (before["grad_norm"] + after["grad_norm"]) / 2
    assert before["loss"] - after["loss"] == pytest.approx(distance * slope, rel=0.01)
    assert before["loss"] != pytest.approx(reference.train(job).losses[0], rel=1e-4)


def stored_bytes(checkpoint):
    sizes = []

    def note(_, item):
        sizes.append(item.nbytes if isinstance(item, h5py.Dataset) else 0)

    for shard in checkpoint.glob("rank-*.h5"):
        with h5py.File(shard, locking=False) as file:
            file.visititems(note)
    return sum(sizes)


def test_8_bit_adam_follows_adamw_in_half_the_space_and_resumes_exactly(make_job):
    job = make_job(settings={"optimizer.name": "adamw_8bit"}, adapter={"r": 16})
    resumed, moved = job.variant("resumed"), job.variant("moved")
    train_in_legs(job, TWO)
    train_in_legs(resumed, TWO, TWO)
    train_in_legs(moved, (3, {"parallel.shard_optimizer": True}, {}), ONE)
    compare.assert_identical_runs(resumed, job)

    expected = reference.train(job)
    theirs = compare.change(reference.trainable(expected.model), expected.start)
    for run in (job, moved):
        assert run.column("loss") == pytest.approx(expected.losses, rel=2e-3)
        ours = compare.change(
            reference.trainable(compare.load_adapter(expected.base, run.adapter)), expected.start
        )
        assert 1e-4 < compare.relative_error(ours, theirs) < 0.05
    values = sum(tensor.numel() for tensor in read_tensors(job.adapter).values())
    assert stored_bytes(job.checkpoint(10)) < 6.5 * values  # 4 bytes for a value, and 1 for each moment
