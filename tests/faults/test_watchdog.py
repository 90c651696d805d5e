"""How a job ends when one rank misbehaves, tried on a program that does nothing else (unit/dist/scenario)."""

import os
import re
import socket

import pytest
from harness.launch import MPIRUN, PROGRAM, Process

SCENARIO = PROGRAM.parent / "tests" / "dist_scenario"
HOST = re.escape(socket.gethostname())
# As launch/cluster sets it. Without it, Open MPI 4's mpirun adds a notice to any status but 0.
QUIET = {"OMPI_MCA_orte_execute_quiet": 1}


def play(*words, status, launcher=(*MPIRUN, "-np", 3), env=None):
    with Process([*launcher, SCENARIO, *words], env) as process:
        return process.wait(status, timeout=90)


def errors(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error: ")]


def assert_one_error(result, pattern):
    assert len(errors(result)) == 1, result.stderr
    assert re.match("error: " + pattern, errors(result)[0]), result.stderr


def assert_no_banner(result):
    assert "MPI_ABORT" not in result.stderr
    # Open MPI 5's launcher always adds one, under this name.
    assert "-----" not in result.stderr or "prterun detected" in result.stderr


@pytest.mark.parametrize("launcher", [(), (*MPIRUN, "-np", 3)], ids=["alone", "mpirun"])
def test_ranks_that_fail_alike_say_it_once_and_plainly(launcher):
    result = play("fail", "all", "tensor", status=2, launcher=launcher, env=QUIET)
    assert errors(result) == ["error: the data is bad"]
    assert_no_banner(result)


@pytest.mark.parametrize(
    ("action", "victim", "wait", "status", "message"),
    [
        ("fail", 0, "host", 2, rf"rank 0 on {HOST} \(about to fail\): the data is bad"),
        ("fail-in-thread", 2, "tensor", 3, r"rank 2 .*: the disk is full"),
        ("fail-in-own-words", "all", "tensor", 2, r"rank (\d) .*: file \1 is bad"),
        ("freeze", 0, "tensor", 1, r"rank 0 .*\(about to freeze\) has been silent for 2 s"),
        ("freeze", 2, "host", 1, r"rank 2 .*\(about to freeze\) has been silent for 2 s"),
        ("hang", 0, "lockstep", 1, r"rank 0 .*\(about to hang\) has made no progress for 2 s"),
        ("hang", 1, "tensor", 1, r"rank 1 .*\(about to hang\) has made no progress for 2 s"),
        ("hang", 2, "all-to-all", 1, r"rank 2 .*\(about to hang\) has made no progress for 2 s"),
        ("miscount", 1, "all-to-all", 1, r"rank 0 .*: all_to_all: rank 1 sends 8 bytes, .* expects 4"),
    ],
)
def test_one_rank_ends_the_job_with_one_message(action, victim, wait, status, message):
    result = play(action, victim, wait, status=status, env=QUIET)
    assert_one_error(result, message)
    assert_no_banner(result)
    assert "finished" not in result.stdout


# Of 11 ranks, 1 to 8 are the children of rank 0 in the watchdogs' tree, and 9 and 10 those of rank 1.
@pytest.mark.parametrize(
    ("ranks", "action", "victims", "status", "message"),
    [
        (11, "freeze", "1,9,10", 1, r"rank 1 .*\(about to freeze\) has been silent for 2 s .*, like 2 more"),
        (
            11,
            "freeze",
            "9",
            1,
            r"rank 9 .*\(about to freeze\) has been silent for 2 s \(parallel.timeout\)\.",
        ),
        (10, "freeze", "0,1,2,3,4,5,6,7,8", 1, r"rank 0 .*\(about to freeze\) has been silent for 2 s"),
        (11, "hang", "10", 1, r"rank 10 .*\(about to hang\) has made no progress for 2 s"),
        (11, "crash", "9", 137, r"rank 9 .*\(about to crash\) has died"),
    ],
    ids=["a branch", "a leaf", "all that rank 0 hears", "stuck", "dead"],
)
def test_ranks_that_rank_0_does_not_hear_are_watched_too(ranks, action, victims, status, message):
    env = QUIET | {"OMPI_MCA_odls_base_sigkill_timeout": 1}
    result = play(action, victims, "tensor", status=status, launcher=(*MPIRUN, "-np", ranks), env=env)
    assert_one_error(result, message)


def test_the_progress_of_a_rank_that_rank_0_does_not_hear_counts():
    result = play("compute", 10, "tensor", status=0, launcher=(*MPIRUN, "-np", 11))
    assert result.stdout.count("finished") == 11


def test_a_bare_mpirun_passes_on_the_status_and_the_one_message():
    assert_one_error(play("fail", 1, "tensor", status=2), r"rank 1 .*: the data is bad")
    assert errors(play("stop", "all", "tensor", status=75)) == []


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_named_with_its_activity(victim):
    # mpirun kills the other ranks too, after this many seconds.
    result = play("crash", victim, "tensor", status=137, env={"OMPI_MCA_odls_base_sigkill_timeout": 1})
    assert_one_error(result, rf"rank {victim} on {HOST} \(about to crash\) has died")


@pytest.mark.parametrize(
    ("action", "wait"), [("dawdle", "host"), ("download", "lockstep"), ("compute", "tensor")]
)
def test_work_that_outlasts_the_timeout_is_not_a_hang(action, wait):
    assert play(action, 0, wait, status=0).stdout.count("finished") == 3


def test_an_orderly_stop_passes_on_its_status_quietly():
    result = play("stop", "all", "tensor", status=75, env=QUIET)
    assert result.stdout.count("finished") == 3
    assert_no_banner(result)


def test_processes_that_form_no_world_are_refused():
    under_srun_without_pmi = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0}
    result = play("none", "all", "host", status=1, launcher=(), env=under_srun_without_pmi)
    assert_one_error(result, r"srun started 4 processes .* world of 1\. .*--mpi=pmix")


def test_threads_follow_the_affinity_mask():
    cpus = sorted(os.sched_getaffinity(0))[:2]
    confined = ["taskset", "-c", ",".join(map(str, cpus))]

    def threads(*launcher, asked=""):
        result = play("none", "all", "host", status=0, launcher=launcher, env={"OMP_NUM_THREADS": asked})
        return [int(count) for count in re.findall(r"with (\d+) threads", result.stdout)]

    assert threads(*confined) == [len(cpus)]
    assert threads(*confined, *MPIRUN, "-np", 2) == [1, 1]
    assert threads(*confined, *MPIRUN, "-np", 2, asked=3) == [3, 3]


def test_binding_that_leaves_cores_idle_gets_one_hint():
    bound = play("none", "all", "host", status=0, launcher=("mpirun", "--bind-to", "hwthread", "-np", 1))
    assert bound.stderr.count("--bind-to none") == (len(os.sched_getaffinity(0)) > 1)
    assert "hint" not in play("none", "all", "host", status=0).stderr
