"""`cmake --install` gives a program that trains from any folder, with its own copy of the Python package."""

import subprocess
import sys

from harness import fixed_run
from harness.launch import PROGRAM
from harness.requirements import require_program


def install(prefix):
    command = [require_program("cmake"), "--install", PROGRAM.parent, "--prefix", prefix]
    subprocess.run(command, check=True, timeout=120)


def test_an_installed_program_trains_under_mpirun(make_job, tmp_path, monkeypatch):
    install(tmp_path)
    assert (tmp_path / "share/upcast/python/upcast/data/__main__.py").is_file()

    monkeypatch.setattr("harness.launch.PROGRAM", tmp_path / "bin/upcast")
    job = make_job(settings={"cache_dir": tmp_path / "cache"}, adapter=False)
    job.run(ranks=2, env={"UPCAST_PYTHON": sys.executable})
    assert job.summary()["finished"]


def test_the_installation_decides_on_one_python(tmp_path, monkeypatch):
    prefix, job = tmp_path / "prefix", fixed_run.make_job(tmp_path)
    monkeypatch.setattr("harness.launch.PROGRAM", prefix / "bin/upcast")
    monkeypatch.delenv("UPCAST_PYTHON", raising=False)

    def prepare(cache, **options):
        return job.run("prepare", {"cache_dir": tmp_path / cache}, ranks=None, **options)

    install(prefix)  # it has no Python, so the build's serves
    prepare("first")

    python = prefix / "bin/python3"
    python.write_text("#!/bin/sh\nexit 17\n")
    python.chmod(0o755)
    install(prefix)
    assert f"{python} stopped with status 17" in prepare("second", status=1).stderr

    python.unlink()
    message = prepare("second", status=1).stderr
    assert f"Cannot start {python}" in message and "UPCAST_PYTHON" in message
    prepare("second", env={"UPCAST_PYTHON": sys.executable})
