"""Each change to a stopped run does what a user would expect, or is refused with a remedy that works."""

import itertools
import json
import re
import shutil

import pytest
from harness.launch import ROOT, read_jsonl, run, write_jsonl
from harness.preferences import with_objective
from harness.small_runs import ALLOW, adapter_values, counting, make_job, remedy, step_of, unlike_counting

ONE_EPOCH = {"train.max_steps": None}


def tokens_of(file):
    return sum(len(record["input_ids"]) for record in read_jsonl(file))


@pytest.mark.parametrize(
    "change",
    [{"train.global_batch_size": size} for size in (8, 3, 100)]
    + [{"train.seed": 1}, {"data.shuffle": False}],
    ids=str,
)
def test_an_epoch_has_each_example_once_whatever_changes(tmp_path, change):
    """Each length is another power of two, so the sum of the tokens says which examples were seen."""
    job = make_job(tmp_path, ONE_EPOCH | {"data.eval": None, "data.max_length": 4096})
    write_jsonl(job.settings["data.train"], [{"input_ids": [7] * 2**power} for power in range(1, 12)])
    job.run("train", {"train.stop_after_steps": 1})
    job.allowing(change, {"train.stop_after_steps": 2})
    job.in_folder("train")
    assert job.summary()["finished"]
    assert job.summary()["tokens"] == sum(job.column("tokens")) == tokens_of(job.settings["data.train"])


def test_new_data_is_trained_from_its_beginning(tmp_path):
    job = make_job(tmp_path, ONE_EPOCH)
    job.run("train", {"train.stop_after_steps": 4})
    other = write_jsonl(tmp_path / "other.jsonl", counting(7, 10))
    job.allowing({"data.train": other})
    assert sum(job.column("tokens")[4:]) == tokens_of(other)


def test_shorter_examples_keep_their_place(tmp_path):
    job = make_job(tmp_path, ONE_EPOCH)
    whole = job.variant("whole", {"data.max_length": 6})
    whole.run()
    job.run("train", {"train.stop_after_steps": 2})
    job.allowing({"data.max_length": 6})
    assert job.column("tokens")[2:] == whole.column("tokens")[2:]


# Another value for every fixed key: those that a run can take, and those that it cannot.
TAKEN = {
    "model.storage": "bf16",
    "adapter.lora_dropout": 0.2,
    "precision.compute": "bf16",
    "precision.loss_scale.initial": 4,
    "precision.loss_scale.growth_interval": 1,
    "precision.loss_scale.minimum": 2,
    "data.columns": {"messages": "messages"},
    "data.template_kwargs": {"flag": True},
    "data.train_on": "all",
    "data.max_length": 11,
    "data.max_target_length": 9,
    "data.overlong": "drop",
    "data.shuffle": False,
    "train.global_batch_size": 5,
    "train.global_batch_tokens": 30,
    "train.epochs": 2,
    "train.max_steps": 10,
    "train.seed": 1,
    "optimizer.learning_rate": 0.001,
    "optimizer.betas": [0.8, 0.9],
    "optimizer.eps": 1e-4,
    "optimizer.weight_decay": 0.1,
    "optimizer.max_grad_norm": 0.1,
    "optimizer.schedule": "linear",
    "optimizer.warmup_steps": 5,
    "optimizer.min_lr_ratio": 0.5,
    "optimizer.rate_multipliers": {"lora_B": 4},
}
OF_WSD = {"optimizer.decay_steps": 2, "optimizer.decay_type": "linear"}
REFUSED = {
    "model.new_tokens": ["<new>"],
    "model.special_tokens": ["<new>"],
    "model.eos_token": "<s>",
    "model.pad_token": "<s>",
    "model.untrained_rows": "keep",
    "adapter.r": 4,
    "adapter.lora_alpha": 4,
    "adapter.target_modules": ["q_proj"],
    "adapter.use_dora": True,
    "adapter.type": "loha",
    "optimizer.name": "adamw_8bit",
    "data.eval": 0.25,
}
# These count as changes only through the tokens that they give.
READING = {"data.format": "text", "data.text_unit": "file", "data.ignore": ["id"]}
# These are taken, by a run of the objective that has them.
OF_OBJECTIVES = {
    "dpo": {"beta": 0.2, "loss_type": ["discopop", "ipo"], "loss_weights": [2, 1], "discopop_tau": 0.1},
    "simpo": {"label_smoothing": 0.1, "simpo_gamma": 1, "cpo_alpha": 1, "disable_dropout": False},
    "kto": {"desirable_weight": 2, "undesirable_weight": 3},
    "reward": {"center_rewards_coefficient": 0.1},
}


def test_the_lists_above_have_every_fixed_key():
    fixed = set(re.findall(r"^\| `([\w.]+)` \|.*\| fixed \|", (ROOT / "docs/config.md").read_text(), re.M))
    fixed -= {f"objective.{key}" for keys in OF_OBJECTIVES.values() for key in keys}
    fixed -= {"objective.type", "objective.labels"}  # refused: below, and in test_classifiers.py
    assert {
        key for key in fixed - (TAKEN | OF_WSD | REFUSED | READING).keys() if not key.startswith("adapter.")
    } == set()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    job = make_job(
        tmp_path_factory.mktemp("stopped"), ONE_EPOCH | {"optimizer.schedule": "constant"}, chat=True
    )
    job.run("train", {"train.stop_after_steps": 3})
    return job


def copy_of(job, name):
    copy = job.variant(name)
    shutil.copytree(job.output, copy.output)
    return copy


@pytest.mark.parametrize("key", TAKEN)
def test_the_suggested_remedy_takes_the_change(stopped, key):
    job = copy_of(stopped, key)
    setting = f"{key}={json.dumps(TAKEN[key])}"
    message = run("train", job.output, setting, status=2, ranks=None).stderr
    assert f"Allowed change: {key}" in run("train", job.output, setting, *remedy(message), ranks=None).stderr
    assert job.summary()["finished"]
    recorded = json.loads((job.checkpoint(job.summary()["steps"]) / "manifest.json").read_text())
    assert recorded["settings"][key] == TAKEN[key]


def test_a_run_can_change_to_wsd(stopped):
    job = copy_of(stopped, "wsd")
    job.allowing(OF_WSD | {"optimizer.schedule": "wsd"})
    assert job.column("learning_rate") == pytest.approx([0.005] * 5 + [0.0025])


@pytest.mark.parametrize("objective", OF_OBJECTIVES)
def test_an_objectives_keys_can_change_but_not_its_type(tmp_path, tiny_model, objective):
    job = with_objective(make_job(tmp_path), objective)
    job.settings["model.path"] = tiny_model("llama")  # which has the records' vocabulary
    job.run("train", {"train.stop_after_steps": 3})
    for overrides in {}, {ALLOW: ["objective.type"]}:
        message = job.run("train", {"objective.type": "orpo"} | overrides, status=2).stderr
        assert "objective.type" in message and ALLOW not in message

    changes = {f"objective.{key}": value for key, value in OF_OBJECTIVES[objective].items()}
    settings = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    message = run("train", job.output, *settings, status=2, ranks=None).stderr
    run("train", job.output, *settings, *remedy(message), ranks=None)
    recorded = json.loads((job.checkpoint(job.summary()["steps"]) / "manifest.json").read_text())
    assert job.summary()["finished"] and recorded["settings"].items() >= changes.items()


@pytest.mark.parametrize("key", REFUSED)
def test_what_no_run_can_take_is_refused_outright(stopped, key):
    for overrides in {}, {ALLOW: [key]}:
        message = stopped.run("train", {key: REFUSED[key]} | overrides, status=2).stderr
        assert key in message
        assert ALLOW not in message


def test_a_way_of_reading_that_gives_the_same_tokens_is_no_change(stopped):
    job = copy_of(stopped, "reading")
    assert "Allowed change" not in job.in_folder("train", READING).stderr
    assert job.summary()["finished"]


def test_one_remedy_covers_settings_and_contents(stopped, tmp_path):
    job = copy_of(stopped, "both")
    other = write_jsonl(tmp_path / "other.jsonl", counting(7, 10))
    changes = [f"data.train={other}", "data.max_length=9", "train.seed=2"]
    message = run("train", job.output, *changes, status=2, ranks=None).stderr
    run("train", job.output, *changes, *remedy(message), ranks=None)


def test_a_change_that_would_do_nothing_is_refused(tmp_path):
    job = make_job(tmp_path)
    job.run()
    assert "checkpoint.from" in job.allowing({"train.max_steps": 4}, status=2).stderr
    assert "train.max_steps" in job.allowing({"train.epochs": 5}, status=2).stderr
    message = job.allowing({"optimizer.learning_rate": 0.001}, status=2).stderr
    run("train", job.config, "optimizer.learning_rate=0.001", *remedy(message), ranks=None)
    assert job.summary()["steps"] > 8


def test_epochs_take_over_from_max_steps_that_were_only_recorded(tmp_path):
    job = make_job(tmp_path)
    job.run()
    job.in_folder("train", {"train.epochs": 2, ALLOW: ["train.epochs"]})
    assert job.summary()["tokens"] == 2 * tokens_of(job.settings["data.train"])


def test_an_extended_run_warms_up_again(tmp_path):
    job = make_job(tmp_path, {"train.max_steps": 20})
    job.run()
    longer = job.variant("longer", {"train.max_steps": 60})
    longer.run()
    in_two_launches = copy_of(job, "in-two")
    assert "warms up again" in job.allowing({"train.max_steps": 60}).stderr
    rates, curve = job.column("learning_rate"), longer.column("learning_rate")
    assert curve[20] > 100 * rates[19]
    assert max(after / before for before, after in itertools.pairwise(rates)) < 2.01
    assert rates[30:] == curve[30:]

    in_two_launches.allowing({"train.max_steps": 60}, {"train.stop_after_steps": 23})
    in_two_launches.in_folder("train")
    assert in_two_launches.column("loss") == job.column("loss")


def test_other_evaluation_data_scores_the_best_again_and_restarts_patience(tmp_path):
    settings = {"train.max_steps": 40, "train.eval_every": 2, "train.early_stopping": 3, "checkpoint.keep": 1}
    job = make_job(tmp_path, settings | {"optimizer.schedule": "constant"})
    job.run("train", {"train.stop_after_steps": 12})
    other = write_jsonl(tmp_path / "other.jsonl", counting(2, 3) + counting(3, 1, step=5))
    before = job.summary()
    best_on_other = job.loss({"data.eval": other, "checkpoint.from": "best"})
    assert best_on_other > before["best_eval_loss"]
    job.run("train", {"data.eval": other})
    losses = {step: loss for step, loss in job.eval_losses().items() if step >= 12}
    losses[before["best_step"]] = best_on_other
    best = min(losses, key=losses.get)
    assert (job.summary()["best_step"], job.summary()["best_eval_loss"]) == (
        best,
        pytest.approx(losses[best]),
    )
    assert job.summary()["steps"] >= min(40, max(best, 12) + 6)
    assert step_of(job.adapter) == best


def test_an_earlier_best_stays_best_on_its_new_loss(tmp_path):
    job = make_job(tmp_path, {"train.max_steps": 30, "train.eval_every": 2, "checkpoint.keep": 1})
    write_jsonl(job.settings["data.eval"], unlike_counting(1, 6))
    job.run()
    best = job.summary()["best_step"]
    assert best < 30
    other = write_jsonl(tmp_path / "other.jsonl", unlike_counting(2, 6))
    last = adapter_values(job.adapter)
    job.run("train", {"data.eval": other})
    wanted = job.loss({"data.eval": other, "checkpoint.from": best})
    assert (job.summary()["best_step"], job.summary()["best_eval_loss"]) == (best, pytest.approx(wanted))
    shutil.rmtree(job.adapter)
    job.run("export")
    assert adapter_values(job.adapter) == last


@pytest.mark.parametrize("where", ["step", "path"])
def test_a_relaunch_continues_its_branch(tmp_path, where):
    first = make_job(tmp_path, {"train.max_steps": 12, "checkpoint.keep": 20})
    first.run()
    job = copy_of(first, "branch")
    job.settings |= {"checkpoint.from": 4 if where == "step" else first.checkpoint(4), "checkpoint.keep": 1}
    job.settings |= {"optimizer.learning_rate": 0.001, ALLOW: ["optimizer"]}
    for start, stop in (4, 7), (7, 10), (10, 12), (12, 12):
        assert f"Resuming from step {start} " in job.run("train", {"train.stop_after_steps": stop}).stderr
    assert job.column("step") == list(range(1, 13))
    assert job.column("loss")[:5] == first.column("loss")[:5]
    job.in_folder("train", {"train.max_steps": 13, ALLOW: ["train"]})
    assert job.run("eval").json()["step"] == 13
    assert adapter_values(job.output / "adapter-step-00000012") == adapter_values(first.adapter)


def test_the_command_line_goes_back_anew_for_another_try(tmp_path):
    job = make_job(tmp_path, {ALLOW: ["train", "data"]})
    job.run()
    other = write_jsonl(tmp_path / "other.jsonl", counting(7, 10))
    tries = [
        {},
        {"train.stop_after_steps": 4},
        {"train.max_steps": 9},
        {"train.max_steps": 9, "data.train": other},
    ]
    for overrides in tries:
        assert "Resuming from step 2 " in job.run("train", {"checkpoint.from": 2} | overrides).stderr
    assert "Resuming from step 9 " in job.run("train", {"checkpoint.from": 2} | tries[-1]).stderr


def test_going_back_keeps_metrics_and_checkpoints_in_step(tmp_path):
    job = make_job(tmp_path)
    job.run("train", {"train.stop_after_steps": 6})
    history = job.column("loss")
    job.run("train", {"checkpoint.from": 2, "train.stop_after_steps": 2})
    assert (job.checkpoint_steps(), job.column("step"), job.summary()["steps"]) == ([2], [1, 2], 2)
    (abandoned,) = (job.output / "checkpoints/set-aside").glob("step-00000006-*")

    assert "Resuming from step 2 " in job.run().stderr
    assert job.column("step") == list(range(1, 9))
    job.run("train", {"checkpoint.from": abandoned, "train.stop_after_steps": 6})
    assert (job.checkpoint_steps(), job.column("loss")) == ([6], history)


def test_a_branch_without_its_best_checkpoint_ends_cleanly(tmp_path):
    first = make_job(tmp_path, {"train.max_steps": 30, "train.eval_every": 2})
    write_jsonl(first.settings["data.eval"], unlike_counting(1, 6))
    first.run()
    assert first.summary()["best_step"] < 30
    branch = first.variant("branch", {"checkpoint.from": first.checkpoint(30)})
    assert "The result is step 30" in branch.run().stderr
