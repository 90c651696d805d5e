"""OUTPUT/base stands in for the run's own model once that is gone, and never for a failed download."""

import json
import shutil

import pytest
from harness import fixed_run
from harness.hub import SHARDS, TOKEN

USES_COPY = "Using the copy of the base"


@pytest.fixture
def stop(hub, tmp_path):
    """stop(settings) is a run that has saved its base and stopped halfway."""

    def make(settings=None, **options):
        job = fixed_run.make_job(tmp_path)
        job.settings |= {"checkpoint.save_base": True} | (settings or {})
        job.run(overrides={"train.stop_after_steps": 2}, ranks=None, **options)
        hub.requests.clear()
        hub.downloads.clear()
        return job

    return make


def resume(job, overrides=None, **options):
    return job.run(overrides=overrides, ranks=None, **options).stderr


def empty_the_hubs_cache(job):
    shutil.rmtree(job.folder / "home")


@pytest.mark.parametrize("spelling", ["./model", "model"], ids=["folder", "like a Hub id"])
def test_a_folder_that_is_gone(hub, stop, spelling):
    job = stop({"model.path": spelling})
    assert USES_COPY not in resume(job, {"train.stop_after_steps": 4})
    shutil.rmtree(job.folder / "model")
    assert f"because {job.folder / 'model'} no longer exists" in resume(job)
    assert job.summary()["finished"]
    assert USES_COPY in job.run("merge", ranks=None).stderr
    assert hub.requests == []


def test_a_mistyped_name_is_reported(stop):
    job = stop()
    shutil.rmtree(job.folder / "model")
    message = resume(job, {"model.path": job.folder / "modle"}, status=2)
    assert "modle does not exist" in message and f"model.path={job.folder / 'model'}" in message
    assert "the Hub does not show it" in resume(job, {"model.path": "acme/absent"}, status=2)


def test_a_commit_that_has_left_the_cache(hub, stop):
    job = stop({"model.path": "acme/tiny"})
    assert USES_COPY not in resume(job, {"train.stop_after_steps": 4})
    empty_the_hubs_cache(job)
    assert "because acme/tiny is not in the Hub's cache" in resume(job)
    assert job.summary()["finished"]
    assert hub.requests == []


def test_a_cache_that_has_moved_still_serves(stop):
    job = stop({"model.path": "acme/tiny"})
    moved = (job.folder / "home").rename(job.folder / "moved")
    assert USES_COPY not in resume(job, env={"HF_HOME": moved, "HF_HUB_OFFLINE": 1})


def test_a_network_error_is_reported(hub, stop):
    job = stop({"model.path": "acme/tiny"})
    hub.down = True
    message = resume(job, {"model.revision": "v2"}, status=2)
    assert "503" in message and USES_COPY not in message


def test_a_refused_token_is_reported_where_the_original_is_needed(hub, stop):
    token = {"HF_TOKEN": TOKEN}
    job = stop({"model.path": "acme/gated", "model.storage": "fp16"}, env=token)
    empty_the_hubs_cache(job)
    original = {"merge.base": "original"}
    assert "is gated" in job.run("merge", original, ranks=None, status=2).stderr
    assert USES_COPY not in job.run("merge", original, ranks=None, env=token).stderr
    assert set(SHARDS) <= set(hub.downloads)


@pytest.mark.parametrize("other", [{"fingerprint": "0" * 32}, {"storage": "nf4"}], ids=["model", "storage"])
def test_a_copy_of_something_else_is_passed_over(hub, stop, other):
    job = stop({"model.path": "acme/tiny"})
    manifest = job.output / "base/base.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | other))
    empty_the_hubs_cache(job)
    assert USES_COPY not in resume(job)
    assert set(SHARDS) <= set(hub.downloads)
