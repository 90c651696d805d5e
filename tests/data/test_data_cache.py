"""The cache heals itself, and tokenising obeys a request to stop."""

import os
import re
import signal
import sys
import time

import psutil
import pytest
from harness.launch import write_jsonl
from harness.small_runs import make_job
from harness.text import read_examples
from harness.waiting import wait_until

# Stands in for Python, and takes one step of its own before it hands over.
WRAPPER = '#!/bin/sh\n{}\nexec "' + sys.executable + '" "$@"\n'


def python_that(job, first):
    path = job.folder / "python"
    path.write_text(WRAPPER.format(first))
    path.chmod(0o755)
    return {"UPCAST_PYTHON": path}


def half_built(job):
    return list((job.folder / "cache").glob("*/*.partial-*"))


def test_an_entry_that_has_lost_or_changed_any_file_is_built_again(tmp_path):
    job = make_job(tmp_path, {"data.eval": 0.25}, chat=True)
    shown = job.run("prepare").stdout
    (store,), (tokenizer,) = (
        list((tmp_path / "cache" / kind).iterdir()) for kind in ("stores", "tokenizers")
    )
    files = [store / "held_out.h5", store / "facts.json", tokenizer / "files" / "tokenizer_config.json"]
    contents = [path.read_bytes() for path in files]

    files[0].unlink()
    files[2].write_bytes(contents[2].replace(b"</s>", b"<s>"))
    assert job.run("prepare").stdout == shown
    files[1].write_bytes(contents[1].replace(b"24", b"25"))
    (tokenizer / "hashes.json").unlink()
    assert job.run("prepare").stdout == shown
    assert [path.read_bytes() for path in files[1:]] == contents[1:]
    assert not half_built(job)


def test_what_a_killed_job_left_is_swept_and_a_live_jobs_work_is_not(tmp_path):
    job = make_job(tmp_path)
    with job.start("prepare", env=python_that(job, "exec cat 3>&1 >/dev/null")) as slow:
        wait_until(
            lambda: any(
                (folder / "builder").is_file() and (folder / "builder").read_text()
                for folder in half_built(job)
            ),
            slow,
        )
        job.run("prepare")
        assert len(half_built(job)) == 1
        slow.popen.kill()
        slow.wait(status=None)

    elsewhere = [tmp_path / "cache" / "stores" / f"{name}.partial-0" for name in ("old", "recent")]
    for folder in elsewhere:
        folder.mkdir()
        (folder / "builder").write_text("another-host")
    for path in (elsewhere[0] / "builder", elsewhere[0]):
        os.utime(path, (time.time() - 7200,) * 2)
    job.run("prepare")
    assert half_built(job) == elsewhere[1:]


@pytest.mark.parametrize("verb", ["train", "prepare"])
def test_a_signal_to_the_program_alone_stops_the_tokenising(tmp_path, verb):
    job = make_job(tmp_path)
    with job.start(verb, env=python_that(job, "exec sleep 600")) as process:
        wait_until(lambda: half_built(job), process)
        process.popen.send_signal(signal.SIGTERM)
        assert "SIGTERM stopped the job" in process.wait(status=75).stderr
    assert not half_built(job)


def test_a_signal_stops_the_hashing_of_a_large_file(tmp_path):
    job = make_job(tmp_path)
    data = job.settings["data.train"]
    os.truncate(data, 1 << 42)  # sparse, and many minutes' reading
    with job.start("prepare") as process:
        program = psutil.Process(process.popen.pid)
        wait_until(lambda: str(data) in [file.path for file in program.open_files()], process)
        process.popen.send_signal(signal.SIGTERM)
        assert "SIGTERM stopped the job" in process.wait(status=75).stderr
    data.unlink()


def test_the_time_limit_stops_the_tokenising(tmp_path):
    job = make_job(tmp_path, {"train.time_limit": "1s"})
    assert "upcast prepare" in job.run(env=python_that(job, "exec sleep 600"), status=75).stderr


def test_a_file_that_is_rewritten_while_it_is_read_is_not_cached_under_its_old_hash(tmp_path):
    job = make_job(tmp_path, {"data.eval": None})
    data = write_jsonl(job.settings["data.train"], [{"input_ids": [5, 6]}])
    other = write_jsonl(tmp_path / "other.jsonl", [{"input_ids": [7, 8]}])
    rewriting = python_that(job, f'cp "{other}" "{data}"')
    assert "changed while it was read" in job.run("prepare", env=rewriting, status=2).stderr
    write_jsonl(data, [{"input_ids": [5, 6]}])
    (example,) = read_examples(re.search("store: (.*)", job.run("prepare").stdout)[1])
    assert example.ids == [5, 6]


@pytest.mark.parametrize("has_text", [False, True])
def test_transformers_is_imported_once_and_only_for_text_and_torch_never(tmp_path, has_text):
    job = make_job(tmp_path, chat=True)
    if not has_text:
        job.settings |= {
            "data.train": write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [5, 6]}]),
            "data.eval": None,
        }
    imported = re.findall(r"\| +([\w.]+)\n", job.run("prepare", env={"PYTHONPROFILEIMPORTTIME": 1}).stderr)
    assert imported.count("transformers") == has_text
    assert not [name for name in imported if name.startswith(("torch.", "pyarrow"))]
