"""A run on 64 ranks gives what one rank gives, and each rank's counts grow more slowly than their number."""

from pathlib import Path

import numpy
import psutil
import pytest
import safetensors.numpy
from harness import many_ranks
from harness.compare import CHANGE_TOLERANCE, GRAD_NORM_TOLERANCE, LOSS_TOLERANCE
from harness.requirements import unavailable

FEW, MANY = 4, 64
START, RESUME = 0, 1


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return many_ranks.make_job(tmp_path_factory.mktemp("many"))


@pytest.fixture(scope="module")
def counts(job):
    """counts[ranks][launch][rank]. The job's output is that of the larger run."""
    if psutil.virtual_memory().total < 20 << 30:
        unavailable(f"{MANY} ranks need 16 GiB of memory to themselves")
    return {ranks: many_ranks.train_and_resume(job, ranks) for ranks in (FEW, MANY)}


def growth(counts, launch, figure, first_rank=0):
    """Of the largest figure of any rank."""
    few, many = (max(map(figure, counts[ranks][launch][first_rank:])) for ranks in (FEW, MANY))
    return many / few


def test_64_ranks_train_save_and_resume_as_one_rank_trains(job, counts):
    assert job.checkpoint_steps() == [many_ranks.STOP, many_ranks.END]
    assert len(list(job.checkpoint(many_ranks.STOP).glob("rank-*.h5"))) == MANY
    assert all(rank.bytes("read", "checkpoint") > 0 for rank in counts[MANY][RESUME])
    assert (job.summary()["finished"], job.summary()["ranks"]) == (True, MANY)

    alone = job.variant("alone")
    alone.run(ranks=None)
    assert job.column("step") == alone.column("step") == list(range(1, many_ranks.END + 1))
    assert job.column("loss") == pytest.approx(alone.column("loss"), rel=LOSS_TOLERANCE)
    assert job.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=GRAD_NORM_TOLERANCE)
    # B starts at zero, so it is its own change.
    files = [safetensors.numpy.load_file(run.adapter / "adapter_model.safetensors") for run in (job, alone)]
    names = [name for name in files[1] if "lora_B" in name]
    ours, expected = (numpy.concatenate([file[name].ravel() for name in names]) for file in files)
    assert numpy.linalg.norm(ours - expected) < CHANGE_TOLERANCE * numpy.linalg.norm(expected)


@pytest.mark.parametrize("launch", [START, RESUME], ids=["start", "resume"])
def test_messages_grow_with_the_logarithm(counts, launch):
    # A parent, eight children, and the next rank of the host.
    assert 0 < max(rank.objects("send", "watchdog") for rank in counts[MANY][launch]) <= 10
    # Three rounds in place of one. A message to every other rank would be 21 times as many.
    assert growth(counts, launch, lambda rank: rank.count("send", "host")) <= 3
    # An all-reduce is the worst: 63 messages, and then nine hops of up to two, in place of three and three.
    assert growth(counts, launch, lambda rank: rank.count("send", "tensor")) <= (63 + 18) / 6


@pytest.mark.parametrize("launch", [START, RESUME], ids=["start", "resume"])
def test_no_rank_reads_or_writes_more(counts, launch):
    assert growth(counts, launch, lambda rank: rank.bytes("read", "file"), first_rank=1) <= 1
    assert growth(counts, launch, lambda rank: rank.bytes("write", "file"), first_rank=1) <= 1


def test_a_save_makes_each_rank_open_only_its_own_file(counts):
    for number, rank in enumerate(counts[MANY][START]):
        names = {Path(call.object).name for call in rank.calls("open", "checkpoint")}
        assert names - {"manifest.json"} == {f"rank-{number:05}.h5"}


def test_a_resuming_rank_opens_few_of_the_checkpoints_files(counts):
    # One to verify and one to save. Its parameter, and its range of each moment, may lie in two.
    assert max(rank.objects("open", "checkpoint") for rank in counts[MANY][RESUME][1:]) <= 2 + 3 * 2


def test_a_rank_opens_only_the_files_of_the_saved_base_that_it_reads_from(counts):
    # Its 64th of a unit lies in a few tensors. It also reads base.json and config.json.
    units = many_ranks.LAYERS + 3
    assert 2 < max(rank.objects("open", "saved base") for rank in counts[MANY][RESUME][1:]) <= 3 * units + 2
