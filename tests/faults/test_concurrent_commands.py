"""Commands that overlap, and commands that are killed or stopped."""

import json
import os
import signal

import pytest
from harness.launch import write_jsonl
from harness.mounts import in_private_mounts
from harness.requirements import unavailable
from harness.small_runs import counting, make_job, step_of
from harness.waiting import wait_until

MERGES = {"merge.after_training": True}


def with_slow_scoring(job):
    write_jsonl(job.settings["data.eval"], counting(1, 3000))
    return job


def is_merging(job):
    return list(job.output.glob(".merged.partial-*"))


def test_an_early_merge_does_not_cost_the_final_one(tmp_path):
    job = make_job(tmp_path, MERGES | {"train.max_steps": 2000, "checkpoint.every_steps": 100})
    with job.start() as training:
        wait_until(job.checkpoint_steps, training)
        training.popen.send_signal(signal.SIGSTOP)
        job.in_folder("merge")
        assert step_of(job.merged) < 2000
        training.popen.send_signal(signal.SIGCONT)
        training.wait()
    assert step_of(job.merged) == 2000


def test_the_final_merge_waits_for_one_under_way(tmp_path):
    job = with_slow_scoring(make_job(tmp_path, MERGES))
    job.run("train", {"train.stop_after_steps": 4})
    with job.start("merge") as early:
        wait_until(lambda: is_merging(job), early)
        early.popen.send_signal(signal.SIGSTOP)
        with job.start() as training:
            wait_until(lambda: "Waiting for process" in training.stderr(), training)
            early.popen.send_signal(signal.SIGCONT)
            early.wait()
            training.wait()
    assert step_of(job.merged) == 8


def test_commands_finish_while_training_prunes_their_checkpoint(tmp_path):
    settings = {"train.max_steps": 10**6, "checkpoint.every_steps": 1, "checkpoint.keep": 1}
    job = make_job(tmp_path, settings)
    with job.start() as training:
        wait_until(job.checkpoint_steps, training)
        for round, verb in enumerate(["eval", "merge", "export"] * 2):
            # New data keeps Python busy for many steps, between the choice of a checkpoint and its use.
            data = write_jsonl(tmp_path / f"eval-{round}.jsonl", counting(round + 5, 3))
            job.in_folder(verb, {"data.eval": data})
        assert step_of(job.merged) < step_of(job.adapter) < job.checkpoint_steps()[-1]


@pytest.mark.parametrize("verb", ["train", "merge"])
def test_a_killed_merge_is_completed_by_the_same_command(tmp_path, verb):
    job = with_slow_scoring(make_job(tmp_path, MERGES if verb == "train" else {}))
    if verb == "merge":
        job.run()
    with job.start(verb) as process:
        wait_until(lambda: list(job.output.glob(".merged.partial-*/config.json")), process)
    assert not job.merged.exists()
    assert job.summary()["finished"] == (verb == "merge")
    for _ in range(2):
        job.run(verb)
    assert "losses" in json.loads((job.merged / "merge_report.json").read_text())
    assert job.summary()["finished"]
    assert "tokens_per_second" in job.summary()
    assert not list(job.output.glob(".merged*"))


def test_a_merge_that_is_asked_to_stop_is_requeued(tmp_path):
    job = with_slow_scoring(make_job(tmp_path, MERGES))
    with job.start(ranks=2) as process:
        wait_until(lambda: is_merging(job), process)
        process.ranks()[1].send_signal(signal.SIGUSR1)
        process.wait(75)
    assert not job.summary()["finished"]
    assert not job.merged.exists()
    job.run()
    assert step_of(job.merged) == 8


def test_a_time_limit_that_no_merge_fits_does_not_requeue_for_ever(tmp_path):
    job = make_job(tmp_path, MERGES | {"train.max_steps": 1, "data.eval": None, "train.time_limit": "0.001s"})
    assert "merge was stopped" in job.run(status=75).stderr
    job.run()
    assert step_of(job.merged) == 1


def test_each_launch_gets_past_its_first_evaluation(tmp_path):
    job = make_job(tmp_path, {"train.max_steps": 2, "train.time_limit": "0.001s"})
    for status in 75, 75, 0:
        job.run(status=status)
    assert list(job.eval_losses()) == [0, 2]


def test_a_launch_first_removes_what_a_dead_job_left(tmp_path):
    job = make_job(tmp_path)
    script = """
        mount -t tmpfs -o size=2m none "$OUT"
        "$UPCAST" train "$@" train.stop_after_steps=2
        touch "$OUT/.config.yaml.partial-0123" "$OUT/.notes.partial-mine"
        for left in checkpoints/.step-00000004.partial-0123 .merged.partial-0123; do
            mkdir "$OUT/$left"
            fallocate -l $(df -B1 --output=avail "$OUT" | tail -1) "$OUT/$left/weights"
            "$UPCAST" train "$@" train.stop_after_steps=$((stop += 3))
        done
        cd "$OUT"
        find . -name '*.partial-*'
    """
    result = in_private_mounts(script, job)
    assert (result.returncode, result.stdout) == (0, "./.notes.partial-mine\n"), result.stderr


def test_the_clock_calls_for_checkpoints_too(tmp_path):
    job = make_job(tmp_path, {"checkpoint.every_steps": 200, "checkpoint.every": "0.001s"})
    job.run(ranks=2)
    assert len(job.checkpoint_steps()) > 2


def test_a_save_reads_no_earlier_checkpoint(tmp_path):
    """So the number that are kept costs nothing. A manifest's access time shows whether it was read."""
    job = make_job(tmp_path, {"checkpoint.keep": 3, "train.eval_every": 1, "checkpoint.every_steps": 1})
    job.run("train", {"train.stop_after_steps": 4})
    manifests = [job.checkpoint(step) / "manifest.json" for step in (3, 4)]
    for manifest in manifests:
        os.utime(manifest, (1, manifest.stat().st_mtime))
    job.run("train", {"train.stop_after_steps": 5})
    older, resumed = (manifest.stat().st_atime for manifest in manifests)
    if resumed == 1:
        unavailable("this file system does not record when files are read")
    assert older == 1
