"""launch/bundle and launch/gpu-check, on an imitation of a bare compute node."""

import importlib
import json
import subprocess
import sys

import pytest
from harness.launch import PROGRAM, ROOT, Process
from harness.requirements import require_program, unavailable

UNSHARE = ["unshare", "--map-root-user", "--mount", "--net"]
NO_GPU = 77


def run(command, status=0, **options):
    with Process(command, **options) as process:
        return process.wait(status, timeout=900)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A folder with a bundle that was packed somewhere else."""
    if not (PROGRAM.parent / "tests/cuda_gpu_test").exists():
        unavailable("this build has no CUDA")
    if " 4." not in subprocess.check_output(["mpirun", "--version"], text=True):
        unavailable("a bundle needs Open MPI 4")
    packed, folder = tmp_path_factory.mktemp("packed"), tmp_path_factory.mktemp("job")
    run([ROOT / "launch/bundle", "--no-setup", packed / "bundle"])
    (packed / "bundle").rename(folder / "moved")
    return folder


@pytest.fixture
def on_bare_node(job, tmp_path):
    require_program("unshare")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        unavailable("this user may not make namespaces")
    enter = [*UNSHARE, sys.executable, "-I", ROOT / "tests/harness/bare_root.py", tmp_path, job]
    return lambda *command, status=0: run([*enter, *command], status)


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/gpu/check")
    return importlib.import_module("check")


def test_the_bundle_is_under_50_mb(job):
    assert sum(path.stat().st_size for path in (job / "moved").rglob("*")) < 50e6


def test_the_bare_node_has_no_mpi_hdf5_or_yaml(on_bare_node):
    probe = """
import ctypes, importlib.util, pathlib, shutil
assert not shutil.which("mpirun") and not importlib.util.find_spec("h5py")
print(*(path.name for top in ("/lib", "/usr") for path in pathlib.Path(top).rglob("lib*.so*")))
"""
    libraries = on_bare_node("bash", "-c", '"$UPCAST_PYTHON" -c "$0"', probe).stdout
    assert "libc.so" in libraries
    assert not any(name in libraries for name in ("libmpi", "libhdf5", "libyaml", "libstdc++"))


def test_the_check_trains_on_two_ranks_on_a_bare_node(job, on_bare_node):
    result = on_bare_node("moved/launch/gpu-check", "--output", "report", "--seconds", 850, status=NO_GPU)
    assert "(0 on a GPU), 0 failed" in result.stdout
    checks = {
        check["name"]: check for check in json.loads((job / "report/summary.json").read_text())["checks"]
    }
    assert checks.pop("GPU")["status"] == "skipped"
    assert {"kernels against the reference", "NCCL on 2 ranks", "training, two ranks, CPU"} <= checks.keys()
    for check in checks.values():
        assert check["status"] == ("skipped" if check["on_gpu"] else "passed"), check


def test_the_profiler_finds_its_libraries_on_a_bare_node(on_bare_node):
    assert "no GPU" in on_bare_node("moved/launch/gpu-check", "profile", "gpu-small", status=NO_GPU).stdout
    script = 'source moved/libexec/environment.sh; exec "$UPCAST_PYTHON" -c "$0"'
    probe = (
        "import ctypes; print(ctypes.CDLL('moved/libexec/tests/gpu_recorder.so').InitializeInjectionNvtx2)"
    )
    assert "FuncPtr" in on_bare_node("bash", "-c", script, probe).stdout


def test_a_node_without_the_wheel_is_told_so(on_bare_node):
    result = on_bare_node("env", "PYTHONPATH=", "moved/bin/upcast", "--version", status=1)
    assert "needs the PyTorch 2." in result.stderr and "Set UPCAST_PYTHON" in result.stderr


def test_a_folder_of_other_files_is_not_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "is not a bundle" in run([ROOT / "launch/bundle", "--no-setup", tmp_path], status=2).stderr
    assert (tmp_path / "thesis.tex").read_text() == "mine"


def test_the_check_goes_on_after_a_failure_and_a_hang(tmp_path):
    (tmp_path / "tests").mkdir()
    for name, body in (("cuda_gpu_test", "echo a wrong value; exit 1"), ("dist_test", "exec sleep 600")):
        (tmp_path / "tests" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "tests" / name).chmod(0o755)
    command = [sys.executable, ROOT / "tests/gpu/check/check.py", "kernels", "collectives", "training"]
    result = run(
        [*command, "--programs", tmp_path, "--output", tmp_path, "--seconds", 9, "--cores", 1], status=1
    )
    assert "a wrong value" in result.stderr and "out of time" in result.stderr
    assert "2 failed" in result.stdout and "still running after" in result.stdout


@pytest.mark.parametrize("wrong", [{"loss": 2.01}, {"grad_norm": 3.0}, {"loss": float("nan")}])
def test_a_run_that_leaves_the_cpus_figures_fails(check, wrong):
    updates = [{"step": step, "loss": 2.0, "grad_norm": 1.0} for step in (1, 2)]
    assert "loss within 0" in check.compare(updates, updates, "fp32")
    with pytest.raises(check.Failed, match="at step 2"):
        check.compare([updates[0], updates[1] | wrong], updates, "fp32")
