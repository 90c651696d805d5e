"""Whatever happens to a run, it ends with the cause, and the same command carries on to the same result."""

import contextlib
import os
import random
import re
import signal
import time

import psutil
import pytest
from harness import compare
from harness.examples import make_examples
from harness.launch import NO_GRACE, PROGRAM, ROOT, Process
from harness.two_hosts import TwoHosts
from harness.waiting import wait_until

# These runs would go on for ever, so that no fault can come too late. train.stop_after_steps ends them.
ENDLESS = {
    "train.max_steps": 10**9,
    "optimizer.schedule": "constant",
    "optimizer.learning_rate": 1e-4,
    "data.shuffle": True,
    "data.eval": None,
    "checkpoint.every_steps": 10**6,
}
SAVING = {"checkpoint.every_steps": 2, "checkpoint.keep": 2}
KILLS = int(os.environ.get("UPCAST_TEST_KILLS", 6))


def logged_steps(job):
    with contextlib.suppress(FileNotFoundError):
        return (job.output / "metrics.jsonl").read_text().count('"grad_norm"')
    return 0


def saved_step(job):
    return max(job.checkpoint_steps(), default=0)


def assert_carries_on(job, ranks, same=compare.assert_identical_runs):
    saved = saved_step(job)
    ending = {"train.stop_after_steps": saved + 2}
    assert f"Resuming from step {saved} " in job.run("train", ending, ranks=ranks).stderr
    unbroken = job.variant("unbroken", ending | {"checkpoint.every_steps": 10**6})
    unbroken.run(ranks=ranks)
    same(job, unbroken)


def assert_stopped_cleanly(job):
    assert job.checkpoint_steps() == [job.column("step")[-1]]
    assert job.summary()["finished"] is False
    assert not job.merged.exists()


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGUSR1, 2), (signal.SIGTERM, 1), (signal.SIGINT, 0)], ids=str
)
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(make_job, number, rank):
    job = make_job("llama", ENDLESS | {"merge.after_training": True})
    with job.start(ranks=3) as process:
        wait_until(lambda: logged_steps(job) >= 2, process)
        process.ranks()[rank].send_signal(number)
        assert "error" not in process.wait(75).stderr
    assert_stopped_cleanly(job)


@pytest.mark.quick
def test_a_stop_file_is_honoured_once(make_job):
    job = make_job("llama", ENDLESS)
    with job.start(ranks=2) as process:
        wait_until(lambda: logged_steps(job) >= 2, process)
        (job.output / "STOP").touch()
        assert "STOP" in process.wait(75).stderr
    assert_stopped_cleanly(job)
    assert not (job.output / "STOP").exists()
    assert_carries_on(job, ranks=2)


def test_a_run_advances_under_a_time_limit_that_is_always_past(make_job):
    job = make_job("llama", ENDLESS | {"train.time_limit": "0.001s"})
    assert "train.time_limit" in job.run(ranks=2, status=75).stderr
    assert_stopped_cleanly(job)
    first = saved_step(job)
    job.run(ranks=2, status=75)
    assert saved_step(job) > first


def test_a_stop_does_not_wait_for_an_evaluation_to_end(make_job):
    job = make_job("llama", {"train.max_steps": 1, "train.micro_batch_tokens": 32})
    job.settings["data.eval"].write_text(job.settings["data.eval"].read_text() * 2000)
    with job.start(ranks=2) as process:
        wait_until(lambda: logged_steps(job) == 1, process)
        process.ranks()[1].send_signal(signal.SIGUSR1)
        process.wait(75)
    assert_stopped_cleanly(job)
    assert list(job.eval_losses()) == [0]


def test_the_launcher_turns_sigterm_into_a_checkpoint(make_job):
    job = make_job("llama", ENDLESS)
    job.run("train", {"train.stop_after_steps": 1}, ranks=None)
    with Process([ROOT / "launch" / "cluster", job.config], {"UPCAST_PROGRAM": PROGRAM}) as process:
        wait_until(lambda: logged_steps(job) >= 3, process)
        os.killpg(process.popen.pid, signal.SIGTERM)
        process.wait(75)
    assert saved_step(job) == job.column("step")[-1]
    assert job.summary()["ranks"] == 2


@pytest.mark.parametrize(
    ("number", "rank", "status", "symptom"),
    [
        (signal.SIGKILL, 1, 137, "has died"),
        (signal.SIGSTOP, 0, 1, "has been silent for 4 s"),
    ],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_ends_the_job_and_is_named(make_job, number, rank, status, symptom):
    job = make_job("llama", ENDLESS | SAVING)
    with job.start("train", {"parallel.timeout": "4s"}, ranks=3) as process:
        wait_until(lambda: saved_step(job) >= 2, process)
        ranks = process.ranks()
        ranks[rank].send_signal(number)
        stderr = process.wait(status, timeout=60).stderr
    assert re.search(rf"^error: rank {rank} on \S+ \(.+\) {symptom}", stderr, re.MULTILINE), stderr
    assert stderr.count("error: ") == 1
    assert psutil.wait_procs(ranks.values(), timeout=30)[1] == []
    assert_carries_on(job, ranks=3)


def kill_at_random(job, rng):
    """Kills a rank while the job starts, or a few steps on. A save is under way at most such moments."""
    saved, count = saved_step(job), rng.randint(1, 4)
    with job.start(ranks=count, env=NO_GRACE) as process:
        ranks = wait_until(lambda: len(found := process.ranks()) == count and found, process)
        if rng.random() < 0.25:
            time.sleep(rng.uniform(0, 1.5))
        else:
            goal = saved + rng.randint(1, 3)
            wait_until(lambda: saved_step(job) >= goal, process)
            time.sleep(rng.uniform(0, 0.03))
        committed = saved_step(job)
        ranks[rng.randrange(count)].kill()
        result = process.wait(None, timeout=60)
    assert result.status != 0
    assert psutil.wait_procs(ranks.values(), timeout=30)[1] == []
    assert saved_step(job) >= committed >= saved
    assert set(re.findall(r"Resuming from step (\d+)", result.stderr)) <= {str(saved)}
    assert saved == 0 or not re.search(r"^step 1/", result.stderr, re.MULTILINE)


def test_random_kills_lose_no_committed_step(make_job):
    job = make_job("llama", ENDLESS | {"checkpoint.every_steps": 1, "checkpoint.keep": 1})
    rng = random.Random(int(os.environ.get("UPCAST_TEST_SEED", 0)))
    for _ in range(KILLS):
        kill_at_random(job, rng)
    assert_carries_on(job, 2, compare.assert_same_to_rounding)


def test_sixteen_ranks_give_the_result_of_one(make_job):
    settings = {"train.global_batch_size": 20, "train.max_steps": 4}
    job = make_job("llama", settings, records=make_examples(50))
    alone = job.variant("alone")
    job.run(ranks=16)
    alone.run(ranks=None)
    compare.assert_same_to_rounding(job, alone)
    assert job.eval_losses() == pytest.approx(alone.eval_losses(), rel=compare.LOSS_TOLERANCE)


def test_all_ranks_issue_the_same_collectives_in_the_same_order(make_job, tmp_path):
    # Fewer examples than ranks, an overflow to retry, and two shard groups.
    settings = {"train.global_batch_size": 3, "train.max_steps": 3, "parallel.shard_size": 2}
    settings |= {"precision.compute": "fp16", "precision.loss_scale.initial": 1e9}
    job = make_job("llama", settings | {"train.micro_batch_tokens": 32, "train.recompute": True})
    job.run(ranks=4, env={"UPCAST_RECORD_COLLECTIVES": tmp_path})
    records = [(tmp_path / f"rank-{rank}.txt").read_text() for rank in range(4)]
    assert "all_gather ranks=2" in records[0]
    assert "all_reduce ranks=4" in records[0]
    assert records == [records[0]] * 4


def test_a_job_on_two_hosts_ends_when_the_link_is_cut_and_resumes(make_job, tmp_path):
    job = make_job("llama", ENDLESS | SAVING)
    job.run("prepare", ranks=None)
    with TwoHosts(tmp_path) as hosts:
        with hosts.launch(job.config, "parallel.timeout=4s") as process:
            wait_until(lambda: saved_step(job) >= 2, process)
            hosts.set_link("down")
            stderr = process.wait(1, timeout=60).stderr
        assert re.search(r"^error: rank 2 on beta \(.+\) has been silent for 4 s", stderr, re.MULTILINE), (
            stderr
        )

        hosts.set_link("up")
        saved = saved_step(job)
        with hosts.launch(job.config, f"train.stop_after_steps={saved + 2}") as process:
            assert f"Resuming from step {saved} " in process.wait().stderr
    assert (job.summary()["ranks"], job.summary()["steps"]) == (4, saved + 2)
    alone = job.variant("alone", {"train.stop_after_steps": saved + 2})
    alone.run(ranks=None)
    compare.assert_same_to_rounding(job, alone)
