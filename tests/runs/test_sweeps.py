"""The members of a sweep share one base, and each is the run that it would have been alone."""

import functools
import itertools
import re
import shutil
import signal

import numpy
import psutil
import pytest
import safetensors.numpy
import yaml
from harness import launch, small_runs
from harness.compare import GRAD_NORM_TOLERANCE, LOSS_TOLERANCE
from harness.launch import write_jsonl
from harness.small_runs import SmallJob, counting, snapshot
from harness.waiting import wait_until

RATE = "optimizer.learning_rate"
SHARDED = {"parallel.shard_size": "all"}


def make_sweep(folder, sweep, settings=None):
    return small_runs.make_job(folder, {"sweep": sweep} | (settings or {}))


def member(job, name):
    return SmallJob(job.folder, job.settings | {"output": job.output / name})


def values_of(run):
    settings = yaml.safe_load((run.output / "config.yaml").read_text())
    return lambda key: functools.reduce(dict.get, key.split("."), settings)


def members_with_solos(job):
    """Each member, and the job that trains it alone."""
    members = [member(job, folder.name) for folder in sorted(job.output.iterdir()) if folder.is_dir()]
    assert len(members) == len(list(itertools.product(*job.settings["sweep"].values())))
    for each in members:
        own = {key: values_of(each)(key) for key in job.settings["sweep"]}
        yield each, job.variant("solo-" + each.output.name, own | {"sweep": None})


def assert_same(run, solo):
    for name in ("step", "tokens", "learning_rate", "loss_scale", "overflow_retries"):
        assert run.column(name) == solo.column(name), name
    assert run.column("loss") == pytest.approx(solo.column("loss"), rel=LOSS_TOLERANCE)
    assert run.column("grad_norm") == pytest.approx(solo.column("grad_norm"), rel=GRAD_NORM_TOLERANCE)
    assert run.eval_losses() == pytest.approx(solo.eval_losses(), rel=LOSS_TOLERANCE)
    ours, theirs = (
        safetensors.numpy.load_file(each.adapter / "adapter_model.safetensors") for each in (run, solo)
    )
    assert ours.keys() == theirs.keys()
    for name in ours:
        numpy.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-5, err_msg=name)


def assert_members_are_their_solos(job, **options):
    """Returns the bytes that the sweep gathered, and the most that a solo run did."""
    gathered, most = 0, 0
    for run, solo in members_with_solos(job):
        solo.run(**options)
        assert_same(run, solo)
        gathered, most = (
            gathered + sum(run.column("gathered_bytes")),
            max(most, sum(solo.column("gathered_bytes"))),
        )
    return gathered, most


@pytest.mark.quick
def test_four_members_equal_their_solo_runs_and_gather_as_one(tmp_path):
    settings = SHARDED | {"adapter.lora_dropout": 0.2, "train.eval_every": 3}
    job = make_sweep(tmp_path, {RATE: [0.001, 0.01], "adapter.r": [2, 5]}, settings)
    result = job.run(ranks=2)
    assert (job.output / "r-5_learning_rate-0.001").is_dir()
    assert "[r-2_learning_rate-0.01] step 8/8" in result.stderr
    gathered, alone = assert_members_are_their_solos(job, ranks=2)
    assert 0 < alone == gathered

    best = min((run for run, _ in members_with_solos(job)), key=lambda run: run.eval_losses()[8])
    assert best.output.name in result.stdout.splitlines()[-1]
    assert (job.output / "compare.html").read_text().count("<svg") >= 2


@pytest.mark.parametrize(
    ("sweep", "settings"),
    [
        ({"train.seed": [1, 2], "adapter.target_modules": [["q_proj"], ["down_proj", "lm_head"]]}, {}),
        (
            {"adapter.type": ["lora", "loha", "lokr"]},
            {"train.recompute": True, "train.micro_batch_tokens": 20},
        ),
        ({"adapter.use_dora": [False, True], "adapter.modules_to_save": [[], ["lm_head", "norm"]]}, {}),
        ({"train.global_batch_size": [1, 7], "train.max_steps": [3, 6]}, {"train.eval_every": 2}),
        ({"optimizer.name": ["adamw", "adamw_8bit"]}, {"parallel.shard_optimizer": True}),
        ({RATE: [0.001, 0.01]}, {"precision.compute": "bf16", "adapter.lora_dropout": 0.1}),
    ],
    ids=["seed and targets", "type", "copies", "batch and length", "optimizer", "bf16"],
)
def test_members_may_differ_in(tmp_path, sweep, settings):
    job = make_sweep(tmp_path, sweep, settings | {"train.max_steps": 4})
    assert "groups" not in job.run(ranks=2).stderr
    assert_members_are_their_solos(job, ranks=2)


def test_members_may_differ_in_data_which_is_found_beside_the_config(tmp_path):
    write_jsonl(tmp_path / "by twos.jsonl", counting(3, 9, step=2))
    job = make_sweep(tmp_path, {"data.train": ["train.jsonl", "by twos.jsonl"]})
    assert job.run("prepare", cwd="/").stdout.count("data.train:") == 2
    job.run(cwd="/")
    assert {folder.name for folder in job.output.iterdir()} == {
        "train-train",
        "train-by-twos",
        "compare.html",
    }
    assert_members_are_their_solos(job)


def test_members_may_differ_in_objective(tmp_path):
    pairs = [
        {"prompt_ids": ids[:3], "chosen_ids": ids[3:], "rejected_ids": [1, 2, ids[0]]}
        for ids in (record["input_ids"] for record in counting(0, 12))
    ]
    data = dict.fromkeys(["data.train", "data.eval"], write_jsonl(tmp_path / "pairs.jsonl", pairs))
    job = make_sweep(tmp_path, {"objective.type": ["reward", "dpo", "simpo", "orpo"]}, data | SHARDED)
    job.settings[RATE] = 0.001
    assert "4 of the sweep's 4 members on one base" in job.run(ranks=2).stderr
    gathered, alone = assert_members_are_their_solos(job, ranks=2)
    assert gathered <= 1.1 * alone


def test_members_share_experts_that_stay_on_their_ranks(make_job):
    settings = {"adapter.target_parameters": ["mlp.experts.down_proj"], "train.max_steps": 3}
    job = make_job("deepseek_v3", settings | {"sweep": {"adapter.r": [2, 4]}}, adapter=False)
    job.run("train", {"parallel.expert_size": 3, "train.recompute": True}, ranks=3)
    assert_members_are_their_solos(job, ranks=None)


def test_other_compute_types_train_in_turn(tmp_path):
    job = make_sweep(tmp_path, {"precision.compute": ["fp32", "fp16"]})
    assert "The members train in 2 groups" in job.run().stderr
    assert_members_are_their_solos(job)


def test_an_overflow_is_one_members_alone(tmp_path):
    job = make_sweep(tmp_path, {"precision.loss_scale.initial": [16, 2**30]}, {"precision.compute": "fp16"})
    job.run(ranks=2)
    assert [sum(run.column("overflow_retries")) > 3 for run, _ in members_with_solos(job)] == [True, False]
    assert_members_are_their_solos(job, ranks=2)


def test_members_that_diverge_or_meet_a_nan_leave_the_others_untouched(tmp_path):
    settings = {"merge.after_training": True, "optimizer.max_grad_norm": 0, "checkpoint.every_steps": 200}
    job = make_sweep(tmp_path, {RATE: [1e30, 0.005, 3]}, settings | {"adapter.modules_to_save": ["lm_head"]})
    healthy, solo = member(job, "learning_rate-0.005"), job.variant("solo", {"sweep": None})
    solo.run(ranks=2)
    for _ in range(2):  # the same command again says the same
        result = job.run(status=3, ranks=2)
        assert "2 of the sweep's 3 members diverged or met a value that is not finite" in result.stderr
        assert re.search(r"error: \[learning_rate-1e\+30\] .* not finite", result.stderr)
        assert "error: [learning_rate-3] the run diverged" in result.stderr
        assert healthy.output.name in result.stdout.splitlines()[-1]
        assert_same(healthy, solo)
        assert [path.parent for path in job.output.glob("*/merged")] == [healthy.output]


def test_a_member_is_an_ordinary_run(tmp_path):
    job = make_sweep(tmp_path, {RATE: [0.001, 0.01]}, {"adapter.lora_dropout": 0.1, "model.storage": "nf4"})
    job.run("train", {"train.stop_after_steps": 3}, ranks=2)
    (first, _), (second, solo) = members_with_solos(job)
    assert (first.output / "base/rank-00001.h5").samefile(second.output / "base/rank-00001.h5")

    assert "Resuming from step 3" in second.in_folder("train").stderr
    second.in_folder("merge")
    finished = snapshot(second.output)
    assert f"[{second.output.name}] There is nothing to train" in job.run(ranks=3).stderr
    assert snapshot(second.output) == finished
    assert_members_are_their_solos(job)
    solo.run("merge")
    assert solo.merged_loss(second.merged) == pytest.approx(solo.merged_loss(), rel=LOSS_TOLERANCE)

    shutil.rmtree(first.output)
    shutil.rmtree(tmp_path / "model")
    assert second.in_folder("eval").json()["eval_loss"] == pytest.approx(solo.eval_losses()[8], rel=1e-5)


def test_a_longer_list_trains_only_the_new_member(tmp_path):
    job = make_sweep(tmp_path, {RATE: [0.001]})
    job.run()
    result = job.run("train", {f"sweep.{RATE}": [0.01, "1e-3"]})
    assert "Training 1 of the sweep's 2 members" in result.stderr
    assert all(f"learning_rate-{rate}" in result.stdout for rate in (0.01, 0.001))


@pytest.mark.parametrize("how", ["signal", "STOP file", "kill"])
def test_a_stopped_sweep_goes_on(tmp_path, how):
    steps = 400
    settings = {"train.max_steps": steps, "checkpoint.every_steps": 10, "checkpoint.keep": 2}
    job = make_sweep(tmp_path, {RATE: [1e-4, 2e-4]}, settings)
    last = member(job, "learning_rate-0.0002")
    with job.start() as process:
        wait_until(last.checkpoint_steps, process)
        if how == "STOP file":
            (job.output / "STOP").touch()
        else:
            process.popen.send_signal(signal.SIGUSR1 if how == "signal" else signal.SIGKILL)
        process.wait(status=-signal.SIGKILL if how == "kill" else 75)
    assert max(last.checkpoint_steps()) < steps
    assert not list(job.output.rglob("STOP"))
    job.run()
    assert_members_are_their_solos(job)


def test_a_stop_file_also_stops_the_merge_of_a_member_that_has_finished(tmp_path):
    job = make_sweep(tmp_path, {"train.max_steps": [2, 3000]}, {"merge.after_training": True})
    short = member(job, "max_steps-2")
    with job.start(ranks=2) as process:
        wait_until((short.output / "summary.json").exists, process)
        (job.output / "STOP").touch()
        assert "[max_steps-2] the merge was stopped" in process.wait(status=75).stderr
    assert not list(job.output.rglob("STOP"))
    assert (job.output / "compare.html").exists() and not short.merged.exists()
    job.run("train", {"sweep.train.max_steps": [2]})
    assert short.merged.exists()


def test_a_resumed_sweep_keeps_no_checkpoint_open(tmp_path):
    job = make_sweep(
        tmp_path, {RATE: [1e-4, 2e-4]}, {"train.max_steps": 3000, "checkpoint.every_steps": 3000}
    )
    job.run("train", {"train.stop_after_steps": 2})
    last = member(job, "learning_rate-0.0002")
    with job.start() as process:
        wait_until(lambda: (last.output / "metrics.jsonl").read_text().count("\n") > 10, process)
        held = [file.path for file in psutil.Process(process.popen.pid).open_files()]
        process.kill()
    assert any("metrics.jsonl" in path for path in held)
    assert not [path for path in held if "/checkpoints/" in path]


def test_samples_and_traces_are_each_members_own(tmp_path):
    settings = {"generate.samples": 2, "generate.max_new_tokens": 4}
    job = make_sweep(tmp_path, {RATE: [0.001, 0.02], "train.trace": [False, True]}, settings)
    job.run(ranks=2)
    for run, solo in members_with_solos(job):
        solo.run()
        assert (run.output / "samples.jsonl").read_text() == (solo.output / "samples.jsonl").read_text()
        assert (run.output / "trace.json").exists() == solo.settings["train.trace"]


@pytest.mark.parametrize(
    ("sweep", "overrides", "words"),
    [
        (
            {"model.storage": ["auto", "nf4"]},
            {},
            "model.storage cannot be swept, because the members share one base",
        ),
        ({RATE: [0.1, 0.2]}, {RATE: 0.3}, "the command line sets it"),
        ({"adapter.r": [2, 0]}, {}, "adapter.r must be 1 or more"),
        ({"adapter.target_modules": [["q_proj"], ["nothing"]]}, {}, "[target_modules-nothing] "),
    ],
)
def test_a_bad_member_is_refused_before_any_trains(tmp_path, sweep, overrides, words):
    job = make_sweep(tmp_path, sweep)
    assert words in job.run("train", overrides, status=2).stderr
    assert not list(job.output.glob("*/metrics.jsonl"))


def test_other_commands_point_to_the_members(tmp_path):
    job = make_sweep(tmp_path, {"adapter.r": [2, 4]})
    assert "2 of the sweep's 2 members train together" in job.run("plan").stdout
    for verb in ("eval", "merge", "export", "generate", "inspect"):
        assert str(job.output / "r-2") in job.run(verb, status=2).stderr
    job.run("train", {"sweep": None})
    assert "holds a run" in job.run(status=2).stderr


def test_a_plan_splits_members_that_do_not_fit_together(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "dtype": "bfloat16"}
    config = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32} | shape
    write_jsonl(tmp_path / "config.json", [config])
    overrides = {"model.path": tmp_path, "adapter.r": 128, "sweep.train.seed": list(range(16))}
    text = launch.run("plan", "--gpu-memory", "80", overrides=overrides, ranks=None, cwd=tmp_path).stdout
    sizes = [int(size) for size in re.findall(r"(\d+) of the sweep's 16", text)]
    assert sum(sizes) == 16 and 1 < min(sizes) <= max(sizes) < 16
    assert text.count("It fits") == len(sizes)
