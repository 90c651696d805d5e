"""Whole runs on a device that is not the CPU, which refuses mixed devices and counts the host's waits."""

import re

import pytest
import torch
from harness import compare, reference
from harness.classifiers import make_labelled
from harness.families import DISTINCT
from harness.launch import PROGRAM, write_jsonl
from harness.models import read_tensors
from harness.preferences import with_objective


@pytest.fixture(autouse=True)
def on_the_other_device(monkeypatch):
    monkeypatch.setattr("harness.launch.PROGRAM", PROGRAM.parent / "tests/other_device/upcast")


def host_waits(result):
    return int(re.search(r"host waits: (\d+)", result.stderr)[1])


@pytest.mark.parametrize(
    ("family", "adapter", "ranks"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, 2),
        ("gemma2", {"use_dora": True, "trainable_token_indices": [5, 9]}, None),
        ("opt", {"type": "oft", "modules_to_save": ["embed_tokens"]}, None),
        ("t5", {"type": "loha"}, None),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}, None),
    ],
)
def test_training_resuming_and_merging_match_peft(make_job, family, adapter, ranks):
    job = make_job(family, {"train.recompute": True, "train.offload_activations": True}, adapter=adapter)
    assert host_waits(job.run("train", {"train.stop_after_steps": 4}, ranks=ranks)) > 0
    job.run("train", ranks=ranks)
    compare.assert_parity(job, reference.train(job))
    job.run("merge", ranks=ranks)
    compare.assert_merged(job)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"precision.compute": "bf16", "model.storage": "nf4", "optimizer.name": "adamw_8bit"}),
        ("t5", {"precision.compute": "fp16", "precision.loss_scale.initial": 16, "train.recompute": True}),
        ("llama", {"train.offload_activations": True}),
    ],
)
def test_a_dense_update_waits_for_the_device_once(make_job, family, settings):
    job = make_job(family, settings | {"train.micro_batch_tokens": 16}, adapter={"lora_dropout": 0.1})
    short, long = (job.variant(f"{steps}-steps", {"train.max_steps": steps}) for steps in (2, 7))
    assert host_waits(long.run(ranks=None)) - host_waits(short.run(ranks=None)) == 7 - 2


@pytest.mark.parametrize(
    ("objective", "keys", "waits"),
    [
        ("dpo", {"loss_type": ["ipo", "discopop", "hinge", "sft"]}, 1),
        ("dpo", {"loss_type": "aot"}, 2),
        ("kto", {}, 2),
        ("orpo", {}, 1),
        ("reward", {}, 1),
        ("classify", {}, 1),
    ],
)
def test_other_objectives_wait_once_for_each_walk(make_job, monkeypatch, objective, keys, waits):
    settings = {
        "train.offload_activations": True,
        "train.micro_batch_tokens": 32,
        "merge.after_training": True,
    }
    make = make_labelled if objective == "classify" else None
    job = with_objective(make_job("llama", settings), objective, make, **keys)
    short, long = (job.variant(f"{steps}-steps", {"train.max_steps": steps}) for steps in (2, 7))
    assert host_waits(long.run(ranks=None)) - host_waits(short.run(ranks=None)) == waits * (7 - 2)
    monkeypatch.undo()
    on_cpu = long.variant("cpu")
    on_cpu.run(ranks=None)
    assert long.column("grad_norm") == pytest.approx(
        on_cpu.column("grad_norm"), rel=compare.GRAD_NORM_TOLERANCE
    )


@pytest.mark.parametrize("family", [*DISTINCT, "phi3", "ministral3"])
def test_recent_layers_keep_their_tensors_on_the_device(make_job, family):
    settings = {"train.max_steps": 2, "train.recompute": True, "train.offload_activations": True}
    job = make_job(family, settings | {"data.eval": None})
    assert host_waits(job.run(ranks=None)) > 0
    compare.assert_same_metrics(job, reference.train(job))


def test_a_sweeps_members_wait_on_the_host_for_their_merges(make_job):
    job = make_job("llama", {"merge.after_training": True, "train.max_steps": 3})
    sweep = job.variant("sweep", {"sweep": {"train.max_steps": [2, 3]}})
    for each in (job, sweep):
        each.run(ranks=2)
    merged = read_tensors(sweep.output / "max_steps-3/merged")
    for name, expected in read_tensors(job.merged).items():
        torch.testing.assert_close(merged[name], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "start",
    [{"init_lora_weights": "pissa_niter_2"}, {"init_lora_weights": "loftq", "loftq_config.loftq_iter": 2}],
)
def test_a_decomposed_start_with_its_own_rates_is_that_of_the_cpu(make_job, monkeypatch, start):
    settings = {
        "model.storage": "nf4",
        "optimizer.rate_multipliers": {"lora_B": 4},
        "train.max_steps": 3,
        "merge.after_training": True,
    }
    job = make_job(
        "gpt2", settings | {f"adapter.{key}": value for key, value in start.items()}, adapter=False
    )
    job.run(ranks=None)
    monkeypatch.setattr("harness.launch.PROGRAM", PROGRAM)
    on_cpu = job.variant("cpu")
    on_cpu.run(ranks=None)
    assert job.column("loss") == pytest.approx(on_cpu.column("loss"), rel=compare.LOSS_TOLERANCE)
    assert (
        compare.relative_error(read_tensors(job.merged), read_tensors(on_cpu.merged))
        < compare.LOGITS_TOLERANCE
    )


def test_each_sources_loss_costs_no_wait_for_the_device(make_job):
    job = make_job(settings={"train.max_steps": 3, "data.eval": None})
    masked = write_jsonl(
        job.folder / "masked.jsonl", [{"input_ids": [5, 6], "labels": [-100, -100]}, {"input_ids": [7, 8]}]
    )
    files = [masked, job.settings["data.train"]]
    plain, mixed = (
        job.variant(name, {"data.train": data})
        for name, data in [("plain", files), ("mixed", [{"path": file} for file in files])]
    )
    assert host_waits(mixed.run(ranks=None)) == host_waits(plain.run(ranks=None))
    assert mixed.column("loss") == plain.column("loss")
    assert mixed.column("loss/train")[1:] == pytest.approx(
        plain.column("loss")[1:], rel=compare.LOSS_TOLERANCE
    )
