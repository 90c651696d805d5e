"""What an update costs a GPU, as the simulated program counts it. No time is measured."""

import sys
from dataclasses import replace

import pytest
from harness.examples import make_examples
from harness.families import DISTINCT
from harness.launch import PROGRAM, ROOT, read_jsonl
from harness.preferences import with_objective
from harness.requirements import unavailable

sys.path.append(str(ROOT / "bench"))

import ledger
from rows import Entry
from shapes import LLAMA3_8B, QWEN3_600M
from workloads import Workload

SIMULATED = PROGRAM.parent / "tests/simulated/upcast"


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    if not SIMULATED.exists():
        unavailable("this build has no CUDA")
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED)


def real_blocks(shape, lengths, **options):
    """The blocks of a real model, between tables that are quick to load."""
    return Entry("upcast", Workload(replace(shape, vocabulary=512), lengths, 0), "bf16", **options)


def count(job, count_only=True):
    """The line of the job's second update."""
    path = job.folder / "ledger.jsonl"
    settings = {"train.max_steps": 2, "data.eval": None, "checkpoint.save_base": False}
    job.run("train", settings, ranks=None, env={"UPCAST_LEDGER": path, "UPCAST_COUNT_ONLY": int(count_only)})
    _, second = read_jsonl(path)
    return second


def test_counting_alone_gives_the_counts_of_a_real_update(make_job):
    job = make_job("qwen3_moe", {"precision.compute": "bf16"})
    line = count(job, count_only=False)
    assert line == count(job.variant("counted"))
    for key in ("launches", "bytes", "flops"):
        assert line[key] == sum(operation[key] for operation in line["operations"].values()) > 0


@pytest.mark.parametrize("storage", ["bf16", "nf4"])
def test_a_qwen3_block_takes_at_most_50_launches(storage):
    result = ledger.count_entry(SIMULATED, real_blocks(QWEN3_600M, (2048,) * 2, storage=storage))
    assert result["launches_per_block"] <= 50
    assert result["host_waits"] == 1


def test_lora_adds_under_8_percent_to_llamas_frozen_products():
    assert 0.05 < ledger.share_of_lora(SIMULATED, real_blocks(LLAMA3_8B, (4096,) * 2)) < 0.08


@pytest.mark.parametrize(
    ("family", "compute"),
    [
        ("gemma2", "bf16"),
        ("t5", "fp16"),
        ("gpt2", "fp32"),
        ("minimax_m2", "fp8"),
        *((family, "bf16") for family in DISTINCT),
    ],
)
def test_launches_do_not_grow_with_the_examples(make_job, family, compute):
    records = make_examples(24, seq2seq=family == "t5")
    job = make_job(family, {"precision.compute": compute, "train.global_batch_size": 3}, records=records)
    few, many = count(job), count(job.variant("many", {"train.global_batch_size": 12}))
    assert many["flops"] > 2 * few["flops"]
    assert many["launches"] == few["launches"]
    assert many["host_waits"] == few["host_waits"] == 1


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_the_reference_runs_in_the_first_epoch_alone_even_after_resuming(make_job, objective):
    job = with_objective(make_job("llama", {"precision.compute": "bf16"}), objective)
    environment = {"UPCAST_LEDGER": job.folder / "ledger.jsonl"}
    for stop in (6, None):
        settings = {"train.stop_after_steps": stop, "train.max_steps": 12, "data.eval": None}
        job.run("train", settings, ranks=None, env=environment)
    lines = read_jsonl(environment["UPCAST_LEDGER"])
    first, second, third = (line["flops"] for line in lines[1::4])  # of one batch
    assert third == second < 0.8 * first
    assert {line["host_waits"] for line in lines[1::4]} == {2 if objective == "kto" else 1}


def test_a_shared_prompt_is_computed_once(make_job):
    def flops(objective, record):
        settings = {"precision.compute": "bf16", "objective.type": objective}
        return count(make_job("llama", settings, records=[record] * 8))["flops"]

    prompt, answer = [7] * 90, [8] * 5
    pair = flops("simpo", {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": [9] * 5})
    assert pair < 1.1 * flops("sft", {"input_ids": prompt + answer, "labels": [-100] * 90 + answer})


@pytest.mark.parametrize(("compute", "storage"), [("bf16", "bf16"), ("bf16", "nf4"), ("fp32", "fp8_e4m3")])
def test_launches_do_not_grow_with_the_experts(make_job, tiny_model, compute, storage):
    settings = {"precision.compute": compute, "model.storage": storage}
    few, many = (count(make_job(tiny_model("qwen3_moe", num_experts=n), settings)) for n in (5, 70))
    assert many["launches"] == few["launches"]
    assert many["host_waits"] == few["host_waits"] == 1


@pytest.mark.parametrize(
    ("family", "key"), [("gpt_oss", "num_local_experts"), ("nemotron_h", "n_routed_experts")]
)
def test_nor_do_they_with_biases_or_groups(make_job, tiny_model, family, key):
    settings = {"precision.compute": "bf16"}
    few, many = (count(make_job(tiny_model(family, **{key: n}), settings)) for n in (8, 72))
    assert many["launches"] == few["launches"]


def test_a_weight_is_widened_once_a_visit_however_many_micro_batches_pass(make_job):
    settings = {"precision.compute": "bf16", "model.storage": "nf4", "train.recompute": True}
    job = make_job("llama", settings | {"train.micro_batch_tokens": 4096})
    one, several = count(job), count(job.variant("several", {"train.micro_batch_tokens": 8}))
    assert several["launches"] > 2 * one["launches"]
    assert several["operations"]["widen"] == one["operations"]["widen"]


def test_rate_multipliers_add_six_launches_at_most_however_many_tensors_train(make_job):
    job = make_job(settings={"optimizer.weight_decay": 0.1})
    grouped = job.variant("grouped", {"optimizer.rate_multipliers": {"lora_B": 16}})
    plain, line = count(job), count(grouped)
    assert line["launches"] <= plain["launches"] + 6
    assert line["host_waits"] == 1
