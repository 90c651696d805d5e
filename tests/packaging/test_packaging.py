"""An image, an sdist and an installation hold all the sources, and nothing else of a used checkout."""

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from harness.launch import ROOT
from harness.requirements import require_module, require_program, unavailable

USERS_FILES = [
    ".cache/huggingface/token",
    ".cache/upcast/stores/0/examples.h5",
    ".env",
    "configs/data/patients.jsonl",
    "configs/mine.yaml",
    "data/train.jsonl",
    "dist/upcast-0.0.1.tar.gz",
    "hosts",
    "job.yaml",
    "launch/hosts",
    "launch/slurm-17.out",
    "models/mine/model.safetensors",
    "scrape.py",
    "src/.cache/huggingface/token",
    "src/data/train.jsonl",
    "src/python/upcast/data/.ipynb_checkpoints/scrape.py",
    "src/python/upcast/data/sample.parquet",
]


@pytest.fixture(scope="module")
def tracked():
    listing = subprocess.run([require_program("git"), "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode != 0:
        unavailable("this is not a git checkout")
    return {name for name in listing.stdout.splitlines() if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def sources(tracked):
    return {name for name in tracked if re.match(r"CMakeLists\.txt|(cmake|dist|kernels|src)/", name)}


@pytest.fixture
def checkout(tracked, tmp_path):
    folder = tmp_path / "checkout"
    for name in [*tracked, *USERS_FILES]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in tracked:
            shutil.copy(ROOT / name, folder / name)
        else:
            (folder / name).write_text("private")
    return folder


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def is_sent_to_docker(name, rules):
    """Docker's reading of an ignore file: the last rule that matches the file, or a folder above it, wins."""
    sent = True
    for rule in rules:
        pieces = re.split(r"(\*\*/|\*)", rule.removeprefix("!"))
        pattern = "".join({"**/": "(.*/)?", "*": "[^/]*"}.get(piece, re.escape(piece)) for piece in pieces)
        if re.fullmatch(f"{pattern}(/.*)?", name):
            sent = rule.startswith("!")
    return sent


@pytest.mark.parametrize(
    "ignore_files",
    [["launch/Dockerfile.dockerignore", ".dockerignore"], [".dockerignore"]],
    ids=["BuildKit", "classic"],
)
def test_the_image_gets_only_the_sources(checkout, tracked, sources, ignore_files):
    texts = [(checkout / name).read_text() for name in ignore_files if (checkout / name).exists()]
    rules = [line for text in texts[:1] for line in text.splitlines() if line and not line.startswith("#")]
    context = {name for name in files_in(checkout) if is_sent_to_docker(name, rules)}
    assert context - tracked == set()

    image = set()
    for line in re.findall(r"^(?:COPY|ADD) (.*)", (checkout / "launch/Dockerfile").read_text(), re.M):
        *origins, target = line.split()
        for origin in origins:
            for path in (Path(name) for name in context if Path(name).is_relative_to(origin)):
                image.add(Path(target, path.name if path == Path(origin) else path.relative_to(origin)))
    scripts = {"launch/setup", "launch/cluster", "launch/common.sh", "environment.yml"}
    scripts |= {name for name in tracked if name.startswith("launch/requirements/")}
    assert image == {Path("/opt/upcast", name) for name in sources | scripts}


def test_an_sdist_holds_only_the_sources(checkout, tracked, sources, tmp_path):
    require_module("scikit_build_core")
    build = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=checkout, check=True, timeout=120)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert packed - tracked == {"PKG-INFO"}
    assert (sources | {"pyproject.toml", "README.md"}) - packed == set()


def test_an_installation_holds_only_the_packages_modules(checkout, sources, tmp_path):
    """A wheel is made by the same rules. An empty program stands in for Upcast."""
    cmake = require_program("cmake")
    (checkout / "main.c").write_text("int main(void) { return 0; }\n")
    (checkout / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.26)\nproject(upcast C)\nadd_executable(upcast main.c)\n"
        "include(cmake/Install.cmake)\n"
    )
    build, prefix = tmp_path / "build", tmp_path / "prefix"
    for words in (
        ["-GNinja", checkout, "-B", build],
        ["--build", build],
        ["--install", build, "--prefix", prefix],
    ):
        subprocess.run([cmake, *words], check=True, timeout=120)
    package = {name.removeprefix("src/") for name in sources if name.startswith("src/python/")}
    shared = {"interpreter", "mpirun", *package}
    assert files_in(prefix) == {"bin/upcast"} | {f"share/upcast/{name}" for name in shared}


def test_git_ignores_the_cache_that_the_container_leaves(checkout):
    subprocess.run(["git", "init", "--quiet"], cwd=checkout, check=True)
    assert subprocess.run(["git", "check-ignore", ".cache/huggingface/token"], cwd=checkout).returncode == 0
