"""Evaluation, the choice of a checkpoint, and adapters on their way to and from PEFT."""

import json
import shutil

import pytest
import torch
import yaml
from harness import compare, launch, reference
from harness.examples import make_examples
from harness.launch import read_jsonl
from harness.models import edit_tensors, read_tensors


def oracle_evaluation(job, adapter):
    model = reference.load_model(job.settings["model.path"], adapter)
    loss, tokens = reference.evaluate(model, read_jsonl(job.settings["data.eval"]))
    return pytest.approx(loss, rel=compare.LOSS_TOLERANCE), tokens


def evaluation(result):
    return result.json()["eval_loss"], result.json()["eval_tokens"]


@pytest.fixture(scope="module")
def trained(make_job, tiny_model):
    """Upcast's own new adapter, with dropout, on a bf16 base."""
    settings = {"adapter.lora_dropout": 0.1, "train.eval_every": 4, "checkpoint.every_steps": 4}
    job = make_job(tiny_model("llama_tied", "bf16", tokenizer=True), settings, adapter=False)
    job.result = job.run(ranks=2)
    return job


def test_run_folder_holds_what_is_documented(trained):
    assert list(trained.eval_losses()) == [0, *trained.checkpoint_steps()] == [0, 4, 8, 10]
    shards = {file.name for file in trained.checkpoint(10).iterdir()}
    assert shards == {"manifest.json", "rank-00000.h5", "rank-00001.h5"}
    for name in ("tokens", "tokens_per_second", "peak_memory_bytes", "gathered_bytes", "loss_scale"):
        assert min(trained.column(name)) > 0, name
    resolved = yaml.safe_load((trained.output / "config.yaml").read_text())
    assert (resolved["adapter"]["r"], resolved["optimizer"]["schedule"]) == (16, "cosine")
    assert trained.result.stdout == ""


def test_precision_table_is_printed_once(trained):
    for row in ("base", "adapter", "gradients", "moments", "compute"):
        lines = [line for line in trained.result.stderr.splitlines() if line.split()[:1] == [row]]
        assert len(lines) == 1, row
        assert ("bf16" if row == "base" else "fp32") in lines[0]


def test_new_adapter_starts_as_the_base_and_loads_in_peft(trained):
    base = trained.settings["model.path"]
    first_loss, _ = reference.evaluate(reference.load_model(base), make_examples()[:4])
    assert trained.column("loss")[0] == pytest.approx(first_loss, rel=compare.LOSS_TOLERANCE)
    assert len(reference.trainable(compare.load_adapter(base, trained.adapter))) == 2 * 7 * 2
    assert trained.eval_losses()[10] == oracle_evaluation(trained, trained.adapter)[0]


def test_eval_of_a_run_folder_scores_its_last_checkpoint(trained):
    result = launch.run("eval", trained.output, ranks=3)
    assert evaluation(result) == oracle_evaluation(trained, trained.adapter)
    assert "step 10" in result.stderr


def test_eval_and_export_take_an_earlier_step(trained):
    job = trained.variant("earlier", {"checkpoint.from": 4})
    shutil.copytree(trained.output, job.output)
    assert "step 4" in job.run("export").stderr
    assert trained.eval_losses()[4] == oracle_evaluation(job, job.adapter)[0]
    assert evaluation(job.run("eval")) == oracle_evaluation(job, job.adapter)


@pytest.mark.parametrize("verb", ["eval", "export", "merge"])
def test_setting_that_conflicts_with_the_checkpoint_is_refused(trained, verb):
    assert "adapter.lora_alpha" in trained.run(verb, {"adapter.lora_alpha": 5}, status=2, ranks=None).stderr


def test_bf16_base_merges_to_bf16_with_its_tokenizer(trained):
    trained.run("merge", ranks=3)
    assert {tensor.dtype for tensor in read_tensors(trained.merged).values()} == {torch.bfloat16}
    assert (trained.merged / "tokenizer.json").is_file()
    compare.assert_merged(trained, tolerance=0.02)  # the weights have 8 bits


def test_merge_says_how_to_go_without_evaluation_data_that_is_gone(make_job):
    job = make_job(settings={"train.eval_every": 1, "train.max_steps": 1})
    job.run()
    job.settings["data.eval"].unlink()
    remedy = launch.run("merge", job.output, status=2, ranks=None).stderr.split("add ")[-1].split()
    launch.run("merge", job.output, *remedy, ranks=None)
    compare.assert_merged(job)


def test_without_a_checkpoint_eval_and_merge_take_pefts_adapter(make_job):
    job = make_job("gpt2")
    adapter = job.settings["adapter.init_from"]
    assert evaluation(job.run("eval", ranks=2)) == oracle_evaluation(job, adapter)
    job.run("merge", ranks=None)
    adapted = reference.load_model(job.settings["model.path"], adapter)
    compare.assert_same_logits(reference.load_model(job.merged), adapted, make_examples())


def test_without_an_adapter_eval_scores_the_base_and_export_is_refused(make_job):
    job = make_job("t5", {"data.train": None}, adapter=False)
    assert evaluation(job.run("eval")) == oracle_evaluation(job, None)
    assert "adapter.init_from" in job.run("export", status=2, ranks=None).stderr


def test_setting_that_conflicts_with_the_starting_adapter_is_refused(make_job):
    assert "adapter.r" in make_job(settings={"adapter.r": 8}).run(status=2, ranks=None).stderr


@pytest.mark.parametrize("fault", ["missing", "misshapen", "stray", "layer_replication"])
def test_adapter_that_does_not_fit_is_refused(make_job, tiny_model, start_adapter, tmp_path, fault):
    adapter = shutil.copytree(start_adapter(tiny_model("llama")), tmp_path / "adapter")
    key = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    stray = key.replace("layers.1", "layers.9")
    edits = {
        "missing": lambda tensors: tensors.pop(key),
        "misshapen": lambda tensors: tensors.update({key: tensors[key][:-1]}),
        "stray": lambda tensors: tensors.update({stray: tensors[key].clone()}),
    }
    if fault in edits:
        edit_tensors(adapter, edits[fault])
    else:
        config = adapter / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {fault: [[0, 2], [1, 2]]}))
    message = make_job(adapter=adapter).run(status=2, ranks=None).stderr
    assert ("mlp.up_proj" if fault in edits else fault) in message


def test_target_that_matches_nothing_is_refused(make_job):
    job = make_job(settings={"adapter.target_modules": ["query"]}, adapter=False)
    assert "query" in job.run(status=2, ranks=None).stderr


def test_early_stopping_keeps_the_best_checkpoint_across_a_resume(make_job):
    """Learning eight random examples by heart soon makes others less likely."""
    settings = {"train.max_steps": 60, "optimizer.learning_rate": 0.02, "train.eval_every": 2}
    settings |= {"train.early_stopping": 3, "checkpoint.keep": 1}
    job = make_job(settings=settings, records=make_examples(8))
    job.run(ranks=2)
    losses = {step: loss for step, loss in job.eval_losses().items() if step > 0}
    best = min(losses, key=losses.get)
    assert job.summary()["steps"] == best + 3 * 2 < 60
    assert job.summary()["finished"]
    assert job.checkpoint_steps() == [best, best + 6]
    result = job.run("eval", {"checkpoint.from": "best"})
    assert result.json()["eval_loss"] == pytest.approx(losses[best], rel=compare.LOSS_TOLERANCE)

    resumed = job.variant("resumed")
    resumed.run("train", {"train.stop_after_steps": best + 3})
    resumed.run()
    assert resumed.summary()["steps"] == best + 6
