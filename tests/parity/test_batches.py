"""Batches in tokens, mixed sources, and evaluating and saving by epoch, against PEFT, TRL and Trainer."""

import itertools
import re

import pytest
import torch
import transformers
from harness import reference
from harness.compare import LOSS_TOLERANCE, assert_parity, assert_same_metrics
from harness.examples import make_examples
from harness.launch import read_jsonl, write_jsonl
from harness.requirements import require_module


def by_tokens(records, most):
    batches = []
    for record in records:
        if not batches or sum(len(each["input_ids"]) for each in [*batches[-1], record]) > most:
            batches.append([])
        batches[-1].append(record)
    return batches


def in_tokens(most):
    return {"train.global_batch_size": None, "train.global_batch_tokens": most, "train.max_steps": None}


@pytest.mark.parametrize(("most", "ranks"), [(70, 3), (25, 1)])
def test_a_batch_in_tokens_follows_peft(make_job, most, ranks):
    job = make_job(settings=in_tokens(most) | {"train.epochs": 2})
    result = job.run(ranks=ranks)
    records = read_jsonl(job.settings["data.train"])
    assert_parity(job, reference.train(job, batches=by_tokens(records, most)))
    longer = sum(len(record["input_ids"]) > most for record in records)
    assert (f"{longer} of 14 examples are longer than" in result.stderr) == (most == 25)


def test_a_batch_in_tokens_makes_as_many_updates_as_trls_packed_rows(make_job):
    datasets, trl = require_module("datasets"), require_module("trl")
    records = [{"input_ids": record["input_ids"]} for record in make_examples(2000)]
    rows = trl.pack_dataset(datasets.Dataset.from_list(records), 512, "bfd")
    job = make_job(settings=in_tokens(8 * 512) | {"data.shuffle": True}, records=records)
    shown = job.run("prepare", ranks=None).stdout
    assert int(re.search(r"The run is (\d+) update", shown)[1]) == -(-len(rows) // 8)


def test_a_mixture_and_each_sources_losses_follow_peft(make_job):
    job = make_job()
    parts = {
        name: make_examples(count, seed=count) for name, count in [("a", 7), ("b", 5), ("x", 6), ("y", 3)]
    }
    entries = {name: {"path": write_jsonl(job.folder / f"{name}.jsonl", parts[name])} for name in parts}
    job.settings["data.train"] = [entries["a"] | {"weight": 3}, entries["b"] | {"weight": 1}]
    job.settings["data.eval"] = [entries["x"], entries["y"]]
    job.run(ranks=2)

    a, b = itertools.cycle(parts["a"]), itertools.cycle(parts["b"])
    batches = [[next(a), next(a), next(a), next(b)] for _ in range(10)]
    by_source = []

    def loss(model, batch):
        by_source.append([reference.evaluate(model, own)[0] for own in (batch[:3], batch[3:])])
        return reference.loss(model, batch)

    expected = reference.train(job, batches=batches, loss=loss)
    assert_same_metrics(job, expected)
    for name, losses in zip("ab", zip(*by_source, strict=True), strict=True):
        assert job.column(f"loss/{name}") == pytest.approx(losses, rel=LOSS_TOLERANCE)

    sets = {"eval_x_loss": parts["x"], "eval_y_loss": parts["y"], "eval_loss": parts["x"] + parts["y"]}
    wanted = {name: reference.evaluate(expected.model, records)[0] for name, records in sets.items()}
    for record in (read_jsonl(job.output / "metrics.jsonl")[-1], job.run("eval", ranks=None).json()):
        assert {name: record[name] for name in sets} == pytest.approx(wanted, rel=LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"train.eval_strategy": "epoch", "checkpoint.save_strategy": "epoch"},
            {"eval_strategy": "epoch", "save_strategy": "epoch"},
        ),
        (
            {"train.eval_every": 0.25, "checkpoint.every_steps": 0.3},
            {"eval_strategy": "steps", "eval_steps": 0.25, "save_steps": 0.3},
        ),
    ],
    ids=["epochs", "fractions"],
)
def test_evaluations_and_checkpoints_fall_where_trainers_do(make_job, ours, theirs):
    job = make_job(settings=ours | {"train.max_steps": None, "train.epochs": 2.5, "checkpoint.keep": "all"})
    job.run(overrides={"train.stop_after_steps": 4}, ranks=None)
    job.run(ranks=None)

    def collate(records):
        ids = torch.tensor([record["input_ids"][:3] for record in records])
        return {"input_ids": ids, "labels": ids}

    records = read_jsonl(job.settings["data.train"])
    folder = job.folder / "trainer"
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=2.5,
        eval_on_start=True,
        use_cpu=True,
        **theirs,
    )
    trainer = transformers.Trainer(
        reference.load_model(job.settings["model.path"]), arguments, collate, records, records
    )
    trainer.train()
    evaluated = {record["step"] for record in trainer.state.log_history if "eval_loss" in record}
    assert list(job.eval_losses()) == sorted(evaluated | {trainer.state.global_step})
    saved = {int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*")}
    # Upcast also saves where it stops, and each best step.
    assert saved <= set(job.checkpoint_steps()) <= saved | evaluated | {4}
