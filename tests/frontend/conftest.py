import pytest
from harness import small_runs
from harness.launch import ENVIRONMENT, NO_GRACE


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (ENVIRONMENT | NO_GRACE | {"UPCAST_CACHE": str(cache)}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """A Llama of 32 tokens, which are the words w4 to w31 after the special ones."""
    return small_runs.make_job(tmp_path_factory.mktemp("small"), chat=True).settings["model.path"]


@pytest.fixture
def config(small_model):
    return {
        "model": {"path": small_model},
        "adapter": {"r": 2},
        "data": {"train": small_runs.counting(0, 24), "eval": small_runs.counting(1, 6)},
        "train": {"global_batch_size": 4, "max_steps": 6},
        "optimizer": {"learning_rate": 0.005},
        "precision.compute": "fp32",
        "parallel.device": "cpu",
    }
