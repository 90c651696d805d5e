"""Upcast replaces only what it wrote and nobody has changed, and says which step each output holds."""

import json
import os
import shutil
import stat

import pytest
from harness.launch import run
from harness.small_runs import adapter_values, make_job, snapshot, step_of

EXTEND = {"train.max_steps": 12}


@pytest.fixture
def job(tmp_path):
    job = make_job(tmp_path, {"merge.after_training": True})
    job.run()
    return job


def texts_in(folder):
    return [contents for contents, _ in snapshot(folder).values()]


def test_without_checkpoints_the_adapter_is_the_result(job):
    trained, before = job.eval_losses()[8], snapshot(job.adapter)
    job.delete_checkpoints()
    shutil.rmtree(job.merged)
    assert job.loss() == pytest.approx(trained, rel=1e-6)
    assert job.in_folder("eval").json()["step"] == 8
    job.run("merge")
    assert (step_of(job.merged), job.merged_loss()) == (8, pytest.approx(trained, rel=1e-5))
    job.run("export")
    assert f"adapter.init_from={job.adapter}" in job.run(status=2).stderr
    assert snapshot(job.adapter) == before

    again = job.variant("again", {"adapter.init_from": job.adapter})
    again.run()
    assert again.eval_losses()[0] == pytest.approx(trained, rel=1e-6)


def test_a_starting_adapter_does_not_stand_in_for_deleted_checkpoints(job):
    second = job.variant("second", {"adapter.init_from": job.adapter})
    second.run()
    second.delete_checkpoints()
    second.settings["adapter.init_from"] = shutil.move(job.adapter, job.folder / "moved")
    assert second.loss() == pytest.approx(second.eval_losses()[8], rel=1e-6)


def test_an_adapter_that_was_edited_does_not_pass_for_the_result(job):
    job.delete_checkpoints()
    config = job.adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    assert "adapter.init_from" in job.run("eval", status=2).stderr
    assert "step" not in job.run("eval", {"adapter.init_from": job.adapter}).json()


def test_a_starting_adapter_may_lie_in_the_output(job):
    second = job.variant("second")
    second.run("train", {"adapter.init_from": shutil.copytree(job.adapter, second.output / "start")})


def test_the_adapter_is_the_result_when_only_older_checkpoints_are_left(job):
    shutil.rmtree(job.checkpoint(8))
    assert job.run("eval").json()["step"] == 8


def test_a_merge_that_is_the_only_trained_copy_stops_a_new_run(job):
    job.delete_checkpoints()
    shutil.rmtree(job.adapter)
    assert str(job.merged) in job.run(status=2).stderr


def add_own_files(job):
    (job.adapter / "README.md").write_text("my card")
    (job.adapter / ".git").mkdir()
    (job.adapter / ".git/HEAD").write_text("my history")
    (job.merged / "model.gguf").write_text("my conversion")
    (job.checkpoint(2) / "notes.txt").write_text("my notes")
    with (job.output / "config.yaml").open("a") as config:
        config.write("# my comment\n")
    return [
        b"my card",
        b"my history",
        b"my conversion",
        b"my notes",
        (job.output / "config.yaml").read_bytes(),
    ]


def test_a_run_with_nothing_to_train_rewrites_nothing(job):
    add_own_files(job)
    before = snapshot(job.output)
    job.run()
    job.in_folder("train")
    assert snapshot(job.output) == before
    job.run("export")
    assert (job.adapter / "README.md").read_text() == "my card"


def test_extending_a_run_keeps_the_users_files(job):
    own = add_own_files(job)
    (job.output / "report.html").write_text("my report")
    job.allowing(EXTEND, {"checkpoint.keep": 1, "merge.overwrite": True})
    assert (step_of(job.adapter), step_of(job.merged)) == (12, 12)
    assert set(own) | {b"my report"} <= set(texts_in(job.output))
    assert (job.output / "merged-step-00000008/model.gguf").exists()


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "report.html"])
def test_a_first_run_refuses_a_file_of_the_users(tmp_path, name):
    job = make_job(tmp_path, {"output": tmp_path})
    if name == "config.yaml":
        job.config = tmp_path / name
    else:
        (tmp_path / name).write_text("mine")
    assert name in job.run(status=2).stderr
    assert "mine" in (tmp_path / name).read_text() or "cache_dir" in (tmp_path / name).read_text()
    assert not job.checkpoint_steps()


def test_a_replaced_adapter_is_kept_under_its_steps_name(job):
    final = adapter_values(job.adapter)
    job.in_folder("export", {"checkpoint.from": 4})
    job.run()  # with nothing to train
    assert step_of(job.adapter) == 4
    assert adapter_values(job.output / "adapter-step-00000008") == final
    for overrides in {}, {"checkpoint.from": 4}, {}:
        job.in_folder("export", overrides)
    assert adapter_values(job.adapter) == final
    assert sorted(path.name for path in job.output.glob("adapter-*")) == [
        f"adapter-step-0000000{n}" for n in (4, 8)
    ]


def test_a_stale_merge_is_reported_until_it_is_replaced(job, tmp_path):
    job.run("merge", {"merge.output": tmp_path / "elsewhere", "checkpoint.from": 2})
    ending = job.allowing(EXTEND, {"merge.after_training": False}).stderr
    for text in ending, job.in_folder("inspect").stdout, (job.output / "report.html").read_text():
        assert "the merge of step 8, which is stale" in text
        assert "the merge of step 2, which is stale" in text
        assert str(tmp_path / "elsewhere") in text
    job.in_folder("merge")
    assert step_of(job.merged) == 12
    assert not list(job.output.glob("merged-*"))
    assert "the merge of step 12, the run's result" in job.in_folder("inspect").stdout


def test_a_merge_that_is_up_to_date_or_of_another_run_needs_overwrite(job):
    other = job.variant("other", {"merge.output": job.merged, "train.seed": 1})
    assert "merge.overwrite=true" in other.run(status=2).stderr
    assert not other.checkpoint_steps()
    for overrides in {"merge.dtype": "bf16"}, {"checkpoint.from": 2}:
        assert "merge.overwrite=true" in job.run("merge", overrides, status=2).stderr
        job.run("merge", overrides | {"merge.overwrite": True})
    assert step_of(job.merged) == 2


@pytest.mark.parametrize("was_open", [False, True])
def test_the_default_cache_is_the_users_alone(tmp_path, was_open):
    job = make_job(tmp_path, {"cache_dir": None})
    cache = tmp_path / "home/.cache/upcast"
    if was_open:
        (cache / "stores").mkdir(parents=True, mode=0o755)
    job.run("prepare", env={"HOME": tmp_path / "home", "XDG_CACHE_HOME": "", "UPCAST_CACHE": ""})
    assert list(cache.glob("stores/*/examples.h5"))
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in (cache, cache / "stores")] == [0o700] * 2


def test_no_output_says_where_the_run_lay(tmp_path):
    home = tmp_path / "home/someone"
    job = make_job(home, {"merge.after_training": True, "data.template_kwargs": {"who": "Secret"}}, chat=True)
    config = job.settings["model.path"] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"run_name": "outputs/someone/sft"}))
    job.run(env={"HOME": home, "USER": "someone"})
    for text in texts_in(job.adapter) + texts_in(job.merged):
        assert b"someone" not in text
        assert b"Secret" not in text
    assert json.loads((job.merged / "merge_report.json").read_text())["step"] == 8
    run("inspect", job.merged, ranks=None)
