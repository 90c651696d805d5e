"""launch/setup builds no file twice. A copy of the checkout is configured, and nothing is compiled."""

import shutil
import subprocess

import pytest
from harness.launch import ROOT, Process
from harness.requirements import unavailable

SHARED = ["CMakeLists.txt", "cmake", "dist", "kernels", "launch", "src", "tests"]
SHARED += [
    ".conda",
    ".venv/lib",
    ".venv/bin/cmake",
    ".venv/bin/ninja",
    ".venv/bin/python3",
    "build/googletest",
]
# With these in place, setup finds nothing to ask apt for, and its pip does nothing.
INERT = ["python", "pip", "chromium", "patchelf", "ip", "pgrep"]


def add_inert_program(checkout, name):
    (checkout / ".venv/bin" / name).write_text("#!/bin/sh\n")
    (checkout / ".venv/bin" / name).chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    if not (ROOT / ".setup-options").exists():
        unavailable("launch/setup has not run in this checkout")
    shutil.copy(ROOT / ".setup-options", tmp_path)
    for name in SHARED:
        if (ROOT / name).exists():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).symlink_to(ROOT / name)
    for name in INERT:
        add_inert_program(tmp_path, name)
    return tmp_path


def set_up(checkout, *options, ci):
    """What Ninja judges the program by: its commands, and the age of the sources that CMake generates."""
    env = {"CI": ci, "UPCAST_WERROR": "", "UPCAST_BUILD_TARGET": "help"}
    with Process([checkout / "launch/setup", *options], env) as process:
        process.wait()
    build = checkout / "build"
    ninja = [checkout / ".venv/bin/ninja", "-C", build, "-t", "commands", "upcast"]
    generated = [build / "pch.cpp", *build.glob("CMakeFiles/upcast_pch.dir/cmake_pch.*")]
    ages = {path: path.stat().st_mtime_ns for path in generated}
    return set(subprocess.check_output(ninja, text=True).splitlines()), ages


def test_setting_up_for_tests_changes_nothing_that_launch_run_has_built(checkout):
    commands, ages = for_a_run = set_up(checkout, "--minimal", ci="")
    assert any("main.cpp" in command for command in commands) and len(ages) > 1
    assert not any(word.endswith("ccache") for command in commands for word in command.split())
    assert not (checkout / "build/CTestTestfile.cmake").exists()

    add_inert_program(checkout, "ccache")
    assert set_up(checkout, ci="true") == for_a_run
    assert (checkout / "build/CTestTestfile.cmake").exists()
    assert set_up(checkout, "--minimal", ci="true") == set_up(checkout, ci="") == for_a_run
