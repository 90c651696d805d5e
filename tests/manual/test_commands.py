"""Every command of the README and the task pages runs as it is written, or is marked "not tried".

A page runs in a folder that looks like a checkout. There, a tiny model lies under each Hub id, and so takes
its place. A YAML block that opens with a file's name is saved under it.
"""

import re
import shutil
import sys

import pytest
from harness.launch import ROOT, Process
from harness.requirements import require_hub_model
from harness.text import CHAT_MODEL

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/tasks/*.md"))]
HUB_IDS = [CHAT_MODEL, "meta-llama/Llama-3.3-70B-Instruct"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in") / "model"
    sizes = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    shutil.copytree(tiny_model("llama_tied", "bf16", **sizes), folder)
    for file in require_hub_model(CHAT_MODEL, weights=False).glob("*token*.json"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture
def checkout(model, tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (tmp_path / ".venv").symlink_to(ROOT / ".venv")
    (tmp_path / "launch").mkdir()
    for name in ("run", "cluster"):  # they find the real checkout by their own path
        (tmp_path / "launch" / name).write_text(f'#!/bin/sh\nexec "{ROOT}/launch/{name}" "$@"\n')
        (tmp_path / "launch" / name).chmod(0o755)
    for link in (folder / name for folder in (tmp_path, tmp_path / "configs") for name in HUB_IDS):
        link.parent.mkdir()
        link.symlink_to(model)
    return tmp_path


def commands_of(block):
    """launch/test is what runs this file."""
    lines = block.replace("\\\n", " ").splitlines()
    return [line for line in lines if "# not tried" not in line and not line.startswith("launch/test")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_pages_commands_run(checkout, page):
    text = page.read_text()
    script = ["set -e", "source .venv/bin/activate"]
    for index, (language, block) in enumerate(BLOCK.findall(text)):
        assert language in ("sh", "python", "yaml", "json")
        if language == "sh":
            script += commands_of(block)
        elif language == "python":
            (checkout / f"block{index}.py").write_text(block)
            script.append(f"{sys.executable} block{index}.py")
        elif name := re.match(r"# (\S+\.yaml)\n", block):
            (checkout / name[1]).write_text(block)
    environment = {"UPCAST_CACHE": checkout / "cache", "HF_HUB_OFFLINE": 1}
    with Process(["bash", "-c", "\n".join(script)], environment, checkout) as process:
        process.wait(timeout=600)

    prose = BLOCK.sub("", text)
    for path in re.findall(r"`((?:runs|configs)/[^`]*)`", prose):
        assert (checkout / path).exists(), path
    assert re.findall(r"`(?:upcast \w+|launch/\S+|mpirun|pip) [^`]+`", prose) == []  # or none would run it
