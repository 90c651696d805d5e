"""Runs whose experts stay on their ranks, when a rank is killed or hangs."""

import fcntl
import os
import random
import re
import time

import pytest
from harness import compare
from harness.launch import NO_GRACE
from harness.waiting import wait_until

KILLS = 20
STEPS = 150
PLACEMENTS = [(ranks, size) for ranks in range(1, 5) for size in range(1, ranks + 1) if ranks % size == 0]


def newest_step(job):
    return max(job.checkpoint_steps(), default=0)


def test_twenty_kills_end_at_the_unbroken_runs_loss(make_job):
    settings = {"train.max_steps": STEPS, "data.shuffle": True, "optimizer.learning_rate": 2e-4}
    unbroken = make_job("qwen3_moe_fused", settings)
    unbroken.run(ranks=None)
    job = unbroken.variant("killed", {"checkpoint.every_steps": 1})

    rng, placement, kills = random.Random(0), (0, 0), 0
    while kills < KILLS:
        placement = rng.choice([other for other in PLACEMENTS if all(map(int.__ne__, other, placement))])
        before = newest_step(job)
        overrides = {
            "parallel.expert_size": placement[1],
            "parallel.shard_optimizer": rng.random() < 0.5,
            "train.recompute": rng.random() < 0.5,
            # However late a kill comes, steps are left for the others.
            "train.stop_after_steps": min(before + 12, STEPS - 1),
        }
        with job.start("train", overrides, ranks=placement[0], env=NO_GRACE) as process:
            wait_until(lambda before=before: newest_step(job) > before, process)
            time.sleep(rng.uniform(0, 0.03))
            # One rank, whose death the others must notice, or the whole job at once.
            victims = list(process.ranks().values())
            rng.choice(victims).kill() if victims and rng.random() < 0.5 else process.kill()
            kills += process.wait(status=None).status != 0
    assert newest_step(job) < STEPS
    job.run("train", {"parallel.expert_size": 3}, ranks=3)

    assert job.column("step") == list(range(1, STEPS + 1))
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), rel=compare.LOSS_TOLERANCE)
    assert job.eval_losses() == pytest.approx(unbroken.eval_losses(), rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("victim", [0, 3])
def test_a_rank_that_hangs_among_the_all_to_alls_is_named(make_job, tmp_path, victim):
    """It lists its collectives in a pipe that nobody reads, and so stops for good before one of them."""
    pipe = tmp_path / f"rank-{victim}.txt"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as unread:
        fcntl.fcntl(unread, fcntl.F_SETPIPE_SZ, 4096)
        settings = {"parallel.expert_size": 2, "parallel.timeout": "3s", "train.micro_batch_tokens": 1}
        job = make_job("mixtral", settings | {"data.eval": None, "train.global_batch_size": 14})
        message = job.run(status=1, ranks=4, env={"UPCAST_RECORD_COLLECTIVES": tmp_path}).stderr
        assert unread.read().count("all_to_all") > 20
    assert message.count("error: ") == 1
    assert re.search(rf"error: rank {victim} on \S+ \(step \d, .*\) has made no progress for 3 s", message)
