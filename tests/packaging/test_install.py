"""`cmake --install` gives a program that trains from any folder, with its own copy of the Python package."""

import subprocess
import sys

from harness.launch import PROGRAM
from harness.requirements import require_program


def test_an_installed_program_trains_under_mpirun(make_job, tmp_path, monkeypatch):
    require_program("cmake")
    subprocess.run(["cmake", "--install", PROGRAM.parent, "--prefix", tmp_path], check=True, timeout=120)
    assert (tmp_path / "share/upcast/upcast_data/__main__.py").is_file()

    monkeypatch.setattr("harness.launch.PROGRAM", tmp_path / "bin/upcast")
    job = make_job(settings={"cache_dir": tmp_path / "cache"}, adapter=False)
    job.run(ranks=2, env={"UPCAST_PYTHON": sys.executable})
    assert job.summary()["finished"]
