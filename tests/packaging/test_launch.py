"""The launch scripts, with shell scripts in place of the program and of nvidia-smi."""

import os
import re
import signal
import subprocess

import pytest
from harness.launch import MPIRUN, NO_GRACE, PROGRAM, ROOT, Process, run
from harness.requirements import require_program
from harness.waiting import wait_until

LAUNCH = ROOT / "launch"
HOSTS = "# rack 1\none slots=8 max_slots=8\n\n  two\tifhn=two-ib slots=4  # slots=9\nthree:2\nfour\n"


def script(path, body):
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return path


def cluster(tmp_path, body, *words, gpus=0, env=None):
    script(tmp_path / "nvidia-smi", "".join(f"echo GPU {index}: Fake\n" for index in range(gpus)))
    settings = {
        "UPCAST_PROGRAM": script(tmp_path / "program", body),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    return Process([LAUNCH / "cluster", *words], settings | (env or {}))


@pytest.mark.parametrize(
    ("words", "gpus", "visible", "ranks"),
    [([], 0, "", 2), ([], 3, "0,1,2", 3), ([], 3, "2", 1), ([], 3, "-1", 2), (["-np", "5"], 3, "0", 5)],
)
def test_ranks_default_to_one_per_visible_gpu_or_two(tmp_path, words, gpus, visible, ranks):
    with cluster(tmp_path, "echo rank", *words, gpus=gpus, env={"CUDA_VISIBLE_DEVICES": visible}) as process:
        assert process.wait().stdout.split() == ["rank"] * ranks


def test_arguments_and_variables_arrive_unchanged(tmp_path):
    words = ["my job.yaml", "a=[x, '*']", "-np", "1", "-x", "EXTRA=1 2", "b=$HOME"]
    with cluster(tmp_path, 'printf "%s|" "$@" "$EXTRA"', *words) as process:
        assert process.wait().stdout == "train|my job.yaml|a=[x, '*']|b=$HOME|1 2|"


@pytest.mark.parametrize(("body", "status"), [("exit 2", 2), ("exit 3", 3), ("kill -KILL $$", 1)])
def test_the_status_is_one_of_the_programs_own(tmp_path, body, status):
    with cluster(tmp_path, body, "-np", "1") as process:
        process.wait(status)


def test_open_mpi_4_is_quiet_on_one_machine_and_a_failure_says_how_to_hear_it(tmp_path):
    if " 4." not in subprocess.check_output(["mpirun", "--version"], text=True):
        pytest.skip("only Open MPI 4 can be told to be quiet")

    def stderr(status, *words, env=None):
        with cluster(tmp_path, f"exit {status}", "-np", "1", *words, env=NO_GRACE | (env or {})) as process:
            return process.wait(status).stderr

    assert stderr(75) == stderr(2) == ""
    assert "OMPI_MCA_orte_execute_quiet=0" in stderr(1)
    for loud in stderr(1, env={"OMPI_MCA_orte_execute_quiet": 0}), stderr(1, "--", "--tag-output"):
        assert "non-zero" in loud and "hint" not in loud


@pytest.mark.parametrize(
    ("number", "handler"),
    [
        (signal.SIGTERM, "trap 'sleep 3; echo saved; exit 75' USR1"),
        (signal.SIGINT, "trap 'echo saved; exit 75' USR1"),
        (signal.SIGHUP, "trap 'echo saved; exit 75' USR1"),
        (signal.SIGUSR1, "echo saved"),  # too early for a handler, and with nothing to save
    ],
)
def test_a_signal_to_the_whole_group_leaves_time_to_save(tmp_path, number, handler):
    body = f"{handler}\necho ready >&2\nwhile :; do sleep 0.1; done"
    with cluster(tmp_path, body, "-np", "1") as process:
        wait_until(lambda: "ready" in process.stderr(), process)
        os.killpg(process.popen.pid, number)
        assert process.wait(75).stdout == "saved\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "absent.yaml"], "no config file absent.yaml"),
        (["cluster", "-np", "two"], "-np takes a positive number, not 'two'"),
        (["cluster", "-np"], "-np needs a value"),
        (["cluster", "--hostfile", "absent"], "hostfile absent cannot be read"),
        (["cluster", "--output=x"], "key=value"),
        (["test", "--quick", "tests/data"], "--quick takes no other argument"),
        (["setup", "--cuda", "11"], "--cuda takes 12, 13, none or auto, not '11'"),
        (["setup", "--mpi", "/absent"], "no /absent/bin/mpicc"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, words, message):
    with Process([LAUNCH / words[0], *words[1:]], cwd=tmp_path) as process:
        assert message in process.wait(2).stderr


@pytest.mark.parametrize(
    ("version", "option", "expected"),
    [
        ("HYDRA build details:", "-machinefile", "one:8\ntwo:4\tifhn=two-ib\nthree:2\nfour\n"),
        ("Intel(R) MPI Library for Linux* OS", "-machinefile", "one:8\ntwo:4\tifhn=two-ib\nthree:2\nfour\n"),
        ("mpirun (Open MPI) 4.1.4", "-hostfile", HOSTS),
    ],
)
def test_each_mpirun_gets_the_hostfile_in_its_own_form(tmp_path, version, option, expected):
    (tmp_path / "hosts").write_text(HOSTS)
    script(tmp_path / "mpirun", f'[[ $1 != --version ]] || exec echo "{version}"\necho "$1"; cat "$2"')
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with cluster(tmp_path, "", "--hostfile", tmp_path / "hosts", env={"TMPDIR": scratch}) as process:
        assert process.wait().stdout == f"{option}\n{expected}"
    assert list(scratch.iterdir()) == []


def slurm(tmp_path, srun, program="", env=None):
    script(tmp_path / "srun", srun)
    settings = {
        "UPCAST_HOME": ROOT,
        "UPCAST_PROGRAM": script(tmp_path / "program", program),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    return Process(["bash", LAUNCH / "slurm.sbatch", "job.yaml"], settings | (env or {}))


@pytest.mark.parametrize("gpus", ["", "4"])
def test_slurm_shows_every_rank_all_gpus_of_a_job_that_has_any(tmp_path, gpus):
    """This srun, like older ones, has no --ignore-signals."""
    with slurm(tmp_path, 'printf "%s\\n" "$@"', env={"SLURM_GPUS_ON_NODE": gpus}) as process:
        words = process.wait().stdout.splitlines()
    assert words[words.index("--wait=60") + 1 :] == ["--gpu-bind=none"] * bool(gpus) + [
        str(tmp_path / "program"),
        "train",
        "job.yaml",
    ]


def test_slurm_ranks_save_where_srun_gets_sigterm_too(tmp_path):
    srun = """
[[ $1 != --help ]] || exec echo '      --ignore-signals=signals...'
on_term='kill -KILL $rank'
while [[ $1 == --* ]]; do
  [[ $1 != --ignore-signals=TERM ]] || on_term=:
  shift
done
trap "$on_term" TERM
"$@" &
rank=$!
wait $rank || wait $rank
"""
    rank = "trap 'sleep 1; echo saved; exit 75' TERM\necho ready >&2\nwhile :; do sleep 0.1; done"
    script(tmp_path / "squeue", "echo COMPLETING")
    with slurm(tmp_path, srun, rank, {"SLURM_JOB_ID": 1}) as process:
        wait_until(lambda: "ready" in process.stderr(), process)
        os.killpg(process.popen.pid, signal.SIGTERM)
        assert process.wait(75).stdout == "saved\n"


@pytest.mark.parametrize(("cpus", "asked", "hinted"), [(8, "", True), (96, "", False), (8, 1, False)])
def test_slurm_hints_at_a_single_cpu_that_nobody_asked_for(tmp_path, cpus, asked, hinted):
    env = {"SLURM_NTASKS_PER_NODE": 8, "SLURM_CPUS_ON_NODE": cpus, "SLURM_CPUS_PER_TASK": asked}
    with slurm(tmp_path, "", env=env) as process:
        assert ("--cpus-per-task" in process.wait().stderr) == hinted


def test_every_sbatch_command_that_we_show_asks_for_cpus():
    files = [
        ROOT / "README.md",
        LAUNCH / "slurm.sbatch",
        *ROOT.glob("docs/**/*.md"),
        *ROOT.glob("configs/*.yaml"),
    ]
    texts = [file.read_text().replace("\\\n", " ") for file in files]
    commands = [command for text in texts for command in re.findall(r"(?<!\.)sbatch .*slurm\.sbatch", text)]
    assert commands
    assert [command for command in commands if "--cpus-per-task" not in command] == []


@pytest.fixture(scope="module")
def thread_levels(tmp_path_factory):
    """A library to preload. It reports what MPI is asked for, and grants no more than $GRANTED."""
    folder = tmp_path_factory.mktemp("thread-levels")
    (folder / "levels.c").write_text("""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int MPI_Init_thread(int* count, char*** words, int asked, int* provided) {
  const int levels[] = {MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED, MPI_THREAD_MULTIPLE};
  const int granted = levels[atoi(getenv("GRANTED"))];
  if (asked == MPI_THREAD_MULTIPLE) fputs("asked for multiple\\n", stderr);
  return PMPI_Init_thread(count, words, asked < granted ? asked : granted, provided);
}
""")
    command = [require_program("mpicc"), "-shared", "-fPIC", "levels.c", "-o", "levels.so"]
    subprocess.run(command, cwd=folder, check=True, timeout=120)
    return folder / "levels.so"


@pytest.mark.parametrize("granted", range(3), ids=["funneled", "serialized", "multiple"])
def test_mpi_is_asked_for_concurrent_threads_and_serialised_ones_will_do(thread_levels, granted):
    preload = ["-x", f"LD_PRELOAD={os.environ.get('LD_PRELOAD', '')} {thread_levels}"]
    command = [*MPIRUN, "-np", 2, *preload, PROGRAM, "doctor", "parallel.device=cpu"]
    env = NO_GRACE | {
        "GRANTED": granted,
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
    }
    with Process(command, env) as process:
        result = process.wait(0 if granted else 1)
    assert "asked for multiple" in result.stderr
    if granted:
        assert result.stdout.count("over 2 rank(s): correct") == 2
    else:
        assert "lacks MPI_THREAD_SERIALIZED" in result.stderr


def test_doctor_reports_every_rank_and_tries_both_collectives():
    report = run("doctor", overrides={"parallel.device": "cpu"}, ranks=3).stdout
    assert [f"rank {rank} on " in report for rank in range(3)] == [True] * 3
    assert report.count("LibTorch 2.") == 3
    assert report.count("over 3 rank(s): correct") == report.count("GB/s") == 2


def test_doctor_tries_all_to_all_over_the_job_and_over_a_strided_group():
    report = run("doctor", overrides={"parallel.device": "cpu"}, ranks=4).stdout
    assert re.findall(r"^all-to-all .* among (.*): correct$", report, re.MULTILINE) == [
        "4 rank(s)",
        "2 rank(s), 2 apart",
    ]


def test_a_gpu_that_is_asked_for_and_missing_is_an_error():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    result = run("doctor", overrides={"parallel.device": "cuda"}, ranks=2, env=hidden, status=2)
    assert result.stderr.count("parallel.device is cuda, but no GPU can be used") == 1
