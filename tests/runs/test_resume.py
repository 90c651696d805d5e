"""The same command carries on where a run stopped, as if it never had, or says why it cannot."""

import shutil

import pytest
from harness import compare
from harness.examples import make_examples
from harness.launch import write_jsonl
from harness.scenarios import ONE, THREE, TWO, train_in_legs


@pytest.fixture(scope="module")
def unbroken(make_job):
    settings = {"data.shuffle": True, "optimizer.warmup_steps": 4, "optimizer.weight_decay": 0.1}
    job = make_job(settings=settings, adapter={"lora_dropout": 0.2})
    train_in_legs(job, THREE)
    return job


@pytest.fixture(scope="module")
def stopped_once(unbroken):
    """In the middle of the second epoch."""
    job = unbroken.variant("stopped")
    ranks, overrides, env = THREE
    for stop in (3, 6):  # the first is during warm-up
        job.run("train", overrides | {"train.stop_after_steps": stop}, ranks=ranks, env=env)
    return job


@pytest.fixture
def stopped(stopped_once, request):
    job = stopped_once.variant(request.node.name.replace("[", "-").rstrip("]"))
    shutil.copytree(stopped_once.output, job.output)
    return job


def test_stopping_leaves_an_unfinished_run(stopped_once):
    assert stopped_once.checkpoint_steps() == [3, 6]
    assert (stopped_once.summary()["finished"], stopped_once.summary()["steps"]) == (False, 6)


@pytest.mark.quick
def test_resume_on_the_same_ranks_is_bit_identical(stopped, unbroken):
    train_in_legs(stopped, THREE)
    compare.assert_identical_runs(stopped, unbroken)
    assert (stopped.summary()["finished"], stopped.summary()["steps"]) == (True, 10)


@pytest.mark.parametrize("leg", [ONE, TWO], ids=["1", "2"])
def test_resume_on_fewer_ranks_matches_to_rounding(stopped, unbroken, leg):
    train_in_legs(stopped, leg)
    compare.assert_same_to_rounding(stopped, unbroken)


def test_steps_after_the_last_checkpoint_are_logged_once(stopped, unbroken):
    shutil.rmtree(stopped.checkpoint(6))
    train_in_legs(stopped, ONE)
    compare.assert_same_to_rounding(stopped, unbroken)


def test_finished_run_is_left_as_it_is(unbroken):
    job = unbroken.variant("finished")
    shutil.copytree(unbroken.output, job.output)
    job.run()
    compare.assert_identical_runs(job, unbroken)
    assert job.summary()["finished"]
    assert job.eval_losses() == pytest.approx(unbroken.eval_losses(), rel=compare.LOSS_TOLERANCE)


def test_changed_settings_are_refused_with_the_difference(stopped):
    before = {name: (stopped.output / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")}
    changes = {"optimizer.learning_rate": 0.125, "train.seed": 7, "train.global_batch_size": 5}
    message = stopped.run("train", changes, status=2, ranks=2).stderr
    for word in [*changes, "0.125", "0.002", "checkpoint.allow_changes"]:
        assert word in message
    assert before == {name: (stopped.output / name).read_bytes() for name in before}
    assert stopped.checkpoint_steps() == [3, 6]


def test_changed_data_is_refused(stopped):
    stopped.settings["data.train"] = write_jsonl(stopped.folder / "train.jsonl", make_examples(seed=5))
    assert "data.train" in stopped.run(status=2).stderr


def test_changed_weights_are_refused(stopped, tiny_model):
    assert "model.path" in stopped.run("train", {"model.path": tiny_model("llama", seed=1)}, status=2).stderr


def test_allowed_change_extends_the_run(stopped):
    stopped.run("train", {"train.max_steps": 12, "checkpoint.allow_changes": ["train.max_steps"]})
    assert stopped.column("step") == list(range(1, 13))


def test_loss_scale_and_its_counter_come_back(make_job):
    """The stop comes after back-offs, part of the way to the next growth."""
    scaling = {"precision.loss_scale.initial": 2**26, "precision.loss_scale.growth_interval": 3}
    job = make_job(settings=scaling | {"precision.compute": "fp16", "train.max_steps": 14})
    job.run()
    scales, retries = job.column("loss_scale"), job.column("overflow_retries")
    assert retries[0] >= 2
    first_tried = [scale * 2**count for scale, count in zip(scales, retries, strict=True)]
    growth = next(step for step in range(2, 15) if first_tried[step - 1] > scales[step - 2])

    resumed = job.variant("resumed")
    resumed.run("train", {"train.stop_after_steps": growth - 2})
    resumed.run()
    compare.assert_identical_runs(resumed, job)
