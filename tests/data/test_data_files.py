"""Which files train: a glob brings neither the evaluation's data nor a folder's notes."""

import gzip
import re
import shutil

import pytest
from harness.launch import write_jsonl
from harness.small_runs import counting, make_job


@pytest.fixture
def job(tmp_path):
    folder = tmp_path / "[v1] {a,b}"
    folder.mkdir()
    write_jsonl(folder / "train.jsonl", [{"input_ids": [5, 6 + number]} for number in range(8)])
    write_jsonl(folder / "test.jsonl", counting(1, 3))
    return make_job(tmp_path, {"data.train": folder / "*", "data.eval": folder / "test.jsonl"})


def test_a_glob_leaves_out_the_evaluations_files_and_copies_of_them(job):
    evaluation = job.settings["data.eval"]
    shutil.copy(evaluation, evaluation.with_name("test (copy).jsonl"))
    result = job.run("prepare")
    assert "data.train: 8 examples" in result.stdout and "overlap" not in result.stdout
    assert result.stderr.count("which is evaluation data") == 2
    assert "every file" in job.run("prepare", {"data.eval": job.settings["data.train"]}, status=2).stderr


def test_a_glob_leaves_out_the_evaluations_records_in_any_form(job):
    evaluation = job.settings["data.eval"]
    evaluation.with_name("all.jsonl.gz").write_bytes(
        gzip.compress(evaluation.read_bytes() + b'{"input_ids": [5, 5]}')
    )
    shown = job.run("prepare").stdout
    assert "data.train: 9 examples" in shown and "3 of 12 records dropped for being evaluation data" in shown


@pytest.mark.parametrize("name", ["README.md", "LICENSE.txt"])
def test_a_note_beside_the_records_is_refused(job, name):
    job.settings["data.eval"].with_name(name).write_text("About the data\n")
    assert re.search(rf"also matches .*{name}", job.run("prepare", status=2).stderr)


def test_the_overlap_of_files_named_one_by_one_is_counted(job):
    evaluation = job.settings["data.eval"]
    mixed = write_jsonl(job.folder / "mixed.jsonl", [{"input_ids": [5, 5]}, *counting(1, 3)[1:]])
    remark = (
        f"2 of 3 examples overlap with data.train, where they are also trained on (first at {evaluation}:2)"
    )
    assert remark in job.run("prepare", {"data.train": mixed}).stdout
    assert remark in job.run("train", {"data.train": mixed}).stderr
