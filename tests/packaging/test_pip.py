"""pip installs Upcast from a wheel and from a git URL, and the example notebook runs without the checkout.

pip, scikit-build, CMake and the linker do their whole work. Only compiling, which takes a quarter of an hour,
is spared: each object is taken from build/, and its command is checked against the one that made it there.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import notebooks
from harness.launch import PROGRAM, ROOT, TIMEOUT_SECONDS, Process
from harness.mounts import private_mounts
from harness.requirements import require_hub_model, require_module, require_program, unavailable
from harness.small_runs import step_of
from harness.text import CHAT_MODEL

BUILD = PROGRAM.parent
# cmake/compile.sh calls this in the place of the real ccache.
COMPILER_CACHE = """#!/bin/sh -e
printf '%s\\n' "$*" >>"$COMPILED"
for word; do
  case ${previous-} in -o) output=$word ;; -MF) dependencies=$word ;; esac
  previous=$word
done
echo "$output:" >"$dependencies"
case $output in *.gch) : >"$output" ;; *) cp "$BUILT/$output" "$output" ;; esac
"""
# The tools that launch/setup chose. LibTorch is left for the installation to find.
TOOLS = "UPCAST_CUDA|CMAKE_CXX_COMPILER|CMAKE_CUDA_COMPILER|CMAKE_PREFIX_PATH|MPI_C_COMPILER|MPI_HOME"
AFTERWARDS = """
import os, subprocess, sys
assert os.listdir({root!r} + "/src") == os.listdir({build!r}) == []
assert upcast.__file__.startswith(sys.prefix)
again = upcast.train(run, ranks=2, train__max_steps=22, checkpoint__allow_changes=["train.max_steps"])
assert (again.summary["ranks"], again.summary["steps"]) == (2, 22)
subprocess.run([sys.prefix + "/bin/upcast", "eval", run.folder, "cache_dir=other"], check=True)
print(upcast.__version__)
"""


def run(*command, **options):
    with Process(command, **options) as process:
        return process.wait(timeout=2 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the tracked files as they are now."""
    git, folder = require_program("git"), tmp_path_factory.mktemp("repository")
    listing = subprocess.run([git, "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode != 0:
        unavailable("this is not a git checkout")
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file() and not name.startswith("tests/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "--message", "Upcast"]):
        run(git, *words, cwd=folder)
    return folder


def new_environment(folder):
    """A virtual environment with links to the packages of this one, but for Upcast. Returns its Python."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python3*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("upcast", "__pycache__")):
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin/python"
    assert subprocess.run([python, "-c", "import upcast"], capture_output=True).returncode == 1
    return python


def code_flags(command):
    """The object of a compiler's command, and the flags that shape its code."""
    words = shlex.split(command)
    flags = {word.replace('"', "") for word in words if re.match("-(D|O|f|m|std|-generate-code)", word)}
    return words[words.index("-o") + 1], flags


def pip_build(python, folder, *words):
    require_module("scikit_build_core")
    (folder / "tools").mkdir()
    (folder / "tools/ccache").write_text(COMPILER_CACHE)
    (folder / "tools/ccache").chmod(0o755)
    tools = re.findall(rf"^({TOOLS}):\w+=(.+)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    environment = {
        "PATH": f"{folder / 'tools'}:{os.environ['PATH']}",
        "SKBUILD_CMAKE_DEFINE": ";".join(f"{name}={value}" for name, value in tools),
        "BUILT": BUILD,
        "COMPILED": folder / "compiled",
    }
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
    run(python, "-m", "pip", *words, *options, env=environment, cwd=folder)

    built = dict(
        code_flags(entry["command"]) for entry in json.loads((BUILD / "compile_commands.json").read_text())
    )
    asked = dict(map(code_flags, (folder / "compiled").read_text().splitlines()))
    assert any("main.cpp" in name for name in asked)
    assert asked == {name: built[name] for name in asked}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_notebook_runs_in_a_new_environment(source, repository, tiny_model, tmp_path):
    prefix = tmp_path / "environment"
    python = new_environment(prefix)
    if source == "git":
        pip_build(python, tmp_path, "install", f"git+{repository.as_uri()}")
    else:
        pip_build(new_environment(tmp_path / "builder"), tmp_path, "wheel", repository)
        shutil.rmtree(tmp_path / "builder")
        run(python, "-m", "pip", "install", "--no-deps", "--no-index", *tmp_path.glob("upcast-*.whl"))
    (marker,) = (Path(folder, "py.typed") for folder, _, files in os.walk(prefix) if "guardian.py" in files)
    assert marker.is_file() and marker.parent.parent.name == "site-packages"

    # A folder that has a Hub model's name takes its place, so the notebook trains a tiny one unedited.
    work = tmp_path / "work"
    shutil.copytree(tiny_model("llama_tied", vocab_size=49152), work / CHAT_MODEL)
    for file in require_hub_model(CHAT_MODEL, weights=False).glob("tokenizer*"):
        shutil.copy(file, work / CHAT_MODEL)
    hiding = 'mount -t tmpfs none "$0" && mount -t tmpfs none "$1" && shift && exec "$@"'
    without_checkout = [*private_mounts(), "sh", "-c", hiding, ROOT / "src", BUILD, python]
    afterwards = AFTERWARDS.format(root=str(ROOT), build=str(BUILD))
    _, _, answer, _, _, last = notebooks.run_example(work, without_checkout, afterwards)

    assert len(answer[-1].data["text/plain"]) > len("''")
    assert step_of(work / "runs/orders/merged") == 20
    version = "".join(output.get("text", "") for output in last if output.get("name") == "stdout").split()[-1]
    assert list(prefix.glob(f"lib/python3*/site-packages/upcast-{version}.dist-info"))
