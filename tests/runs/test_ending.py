"""A run says how its result compares with its start, and one that diverged is no success."""

import json
import shutil

import pytest
from harness import small_runs
from harness.launch import read_jsonl, write_jsonl
from harness.small_runs import counting, step_of, unlike_counting


@pytest.mark.parametrize("saved", [None, ["lm_head"]], ids=["frozen head", "trained head"])
def test_evaluations_at_the_start_and_the_end_are_transformers(make_job, saved):
    from harness import reference

    records = counting(0, 16)
    job = make_job("llama", {"optimizer.learning_rate": 0.02}, {"modules_to_save": saved}, records)
    write_jsonl(job.settings["data.eval"], records[:9])
    job.run(ranks=2, env={"UPCAST_TABLE_SLICE_ROWS": 16})
    start, end = (line for line in read_jsonl(job.output / "metrics.jsonl") if "eval_loss" in line)
    assert (start["step"], end["step"]) == (0, 10)
    for line, adapter in (start, job.settings["adapter.init_from"]), (end, job.adapter):
        model = reference.load_model(job.settings["model.path"], adapter).eval()
        loss, tokens = reference.evaluate(model, records[:9])
        hits = 0
        for record in records[:9]:
            predicted = reference.forward(model, [record])[0].flatten(0, -2).argmax(-1).tolist()
            hits += sum(a == b for a, b in zip(predicted, record["input_ids"][1:], strict=False))
        assert (line["eval_loss"], line["eval_token_accuracy"]) == (
            pytest.approx(loss, rel=1e-5),
            hits / tokens,
        )
    assert end["eval_token_accuracy"] > 0.2
    assert job.run("eval").json()["eval_token_accuracy"] == job.summary()["eval_token_accuracy"]
    assert job.summary()["start_eval_loss"] == start["eval_loss"]


def test_a_worse_evaluation_is_said_in_the_last_lines(tmp_path):
    job = small_runs.make_job(tmp_path, {"train.max_steps": 30})
    write_jsonl(job.settings["data.eval"], unlike_counting(1, 6))
    last_lines = "".join(job.run().stderr.splitlines()[-2:])
    assert f"worse than the {job.eval_losses()[0]:.4f} at the start" in last_lines
    assert job.summary()["finished"]


@pytest.fixture(scope="module")
def diverging(tmp_path_factory):
    """It starts from an adapter that has learned the data."""
    first = small_runs.make_job(tmp_path_factory.mktemp("learned"), {"adapter.r": 8, "train.max_steps": 80})
    first.settings["data.eval"] = first.settings["data.train"]
    first.run()
    settings = {"adapter.init_from": first.adapter, "train.max_steps": 8, "merge.after_training": True}
    return first.variant("base", settings | {"optimizer.learning_rate": 1.0, "optimizer.warmup_steps": 3})


@pytest.mark.parametrize("evaluates", [True, False])
def test_a_diverged_run_writes_nothing_from_its_last_step(diverging, evaluates):
    job = diverging.variant(f"evaluates-{evaluates}", {} if evaluates else {"data.eval": None})
    for _ in range(2):
        assert "diverged" in job.run(status=3, ranks=2).stderr
    assert (job.summary()["finished"], job.summary()["diverged"]) == (False, True)
    assert job.checkpoint_steps() == [2, 4, 6, 8]
    for verb in "export", "merge":
        assert "checkpoint.from" in job.run(verb, status=3).stderr
    assert not job.adapter.exists()
    assert not job.merged.exists()
    assert "<strong>Diverged" in (job.output / "report.html").read_text()
    assert "<pre>the run diverged: " in (job.output / "report.html").read_text()
    job.run("export", {"checkpoint.from": 2})


def test_a_diverged_run_still_gives_a_sound_best_step(diverging):
    job = diverging.variant("best", {"train.eval_every": 1, "checkpoint.result": "best"})
    job.run(status=3)
    assert step_of(job.adapter) == step_of(job.merged) == 1


def test_one_hard_batch_at_the_end_is_no_divergence(diverging):
    settings = {"data.eval": None, "data.shuffle": False, "optimizer.learning_rate": 1e-5}
    job = diverging.variant("hard", settings)
    job.settings["data.train"] = write_jsonl(job.folder / "train.jsonl", counting(0, 28) + counting(1, 4, 7))
    job.run()
    assert job.column("loss")[-1] > 2 * job.column("loss")[0] + 0.1


@pytest.fixture
def coarse_job(make_job, tiny_model, tmp_path):
    """Each block of some projections has an outlier that no input reaches, so NF4's steps there are huge."""
    from harness.models import edit_tensors

    def add_outliers(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[0] = 0
            elif name.endswith(("v_proj.weight", "up_proj.weight")):
                tensor[:, 0] = 100

    model = shutil.copytree(tiny_model("llama", hidden_size=64, intermediate_size=128), tmp_path / "model")
    edit_tensors(model, add_outliers)
    settings = {"adapter.target_modules": ["v_proj", "up_proj"], "optimizer.learning_rate": 5e-3}
    job = make_job(model, settings, adapter=False, records=counting(0, 16))
    job.settings["data.eval"] = job.settings["data.train"]
    return job


def test_a_merge_takes_the_rounding_that_keeps_the_gain(coarse_job):
    """The head has the gain, and unbiased rounding of the projections' useless deltas would drown it."""
    import torch
    from harness.models import edit_tensors

    def make_deltas_random(tensors):
        torch.manual_seed(0)
        for name, tensor in tensors.items():
            if "lora_B" in name:
                tensor.normal_(0, 60)

    coarse_job.settings |= {
        "model.storage": "nf4",
        "adapter.modules_to_save": ["lm_head"],
        "adapter.lora_alpha": 0.01,
    }
    coarse_job.run(ranks=None)
    edit_tensors(coarse_job.adapter, make_deltas_random)
    job = coarse_job.variant("random", {"adapter.init_from": coarse_job.adapter})
    assert "Trying merge.rounding=nearest" in job.run("merge", {"merge.dtype": "nf4"}, ranks=2).stderr
    report = json.loads((job.merged / "merge_report.json").read_text())
    assert report["rounding"] == "nearest"
    assert report["losses"]["gain_kept"] >= 0.9


def test_a_merge_that_loses_the_gain_is_not_committed(coarse_job):
    job = coarse_job
    job.run(ranks=None)
    job.run("merge", {"merge.dtype": "bf16"}, ranks=None)
    before = (job.merged / "model.safetensors").read_bytes()
    narrow = {"merge.dtype": "nf4", "merge.overwrite": True}
    assert "merge.dtype=bf16" in job.run("merge", narrow, status=2, ranks=2).stderr
    assert (job.merged / "model.safetensors").read_bytes() == before
    assert not list(job.output.glob(".merged*"))

    shutil.rmtree(job.merged)
    job.run("merge", narrow | {"merge.rounding": "nearest"}, ranks=None)
    assert json.loads((job.merged / "merge_report.json").read_text())["losses"]["gain_kept"] < 0.9
