"""With experts that stay on their ranks, training and generation still follow PEFT."""

import math
import re
import shutil
from collections import Counter

import pytest
from harness import compare, reference
from harness.adapters import EXPERTS
from harness.classifiers import classification_loss, load_classifier, make_labelled
from harness.examples import make_examples
from harness.generation import answers, greedy, make_prompts, oracle_of
from harness.models import edit_tensors, read_tensors
from harness.preferences import assert_follows_trl, train_with_trl, with_objective
from harness.scenarios import check_train_resume_merge, resident, train_in_legs

RECOMPUTING = {"train.recompute": True, "train.micro_batch_tokens": 24}
ONE_BY_ONE = {"train.recompute": False, "train.micro_batch_tokens": 1}
REPLICAS = resident(2, {"parallel.shard_optimizer": True, "parallel.shard_size": 1}, ranks=4)
# Ranks have different numbers of micro-batches in each, and the last batch of an epoch has two examples.
EVERY_SIZE = [resident(2, ONE_BY_ONE), resident(3, RECOMPUTING), resident(4)]


def edited(folder, copy, edit):
    edit_tensors(shutil.copytree(folder, copy), edit)
    return copy


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("mixtral", marks=pytest.mark.quick),
        *["qwen3_next", "gemma4_moe", "gpt_oss", "deepseek_v3", "nemotron_h"],
    ],
)
def test_family_follows_peft_as_the_expert_size_changes(make_job, family):
    """Five experts or eight, so that most sizes do not divide them. All but two have a shared expert too."""
    result = check_train_resume_merge(make_job(family), REPLICAS, *EVERY_SIZE)
    assert "4 ranks divide each layer's experts" in result.stderr


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("batch", [1, 8], ids=["one rank has the only example", "all have examples"])
def test_every_token_goes_to_one_rank(make_job, tiny_model, tmp_path, size, batch):
    """It has experts 0 and 1, and the others get no token. Beyond twice its share, they come in waves."""

    def favour(tensors):
        for name in filter(lambda name: name.endswith("e_score_correction_bias"), tensors):
            tensors[name][:2] = 100

    model = edited(tiny_model("minimax_m2", num_local_experts=8), tmp_path / "model", favour)
    settings = {"train.global_batch_size": batch, "train.max_steps": 4, "optimizer.weight_decay": 0.1}
    job = make_job(model, settings | {"data.eval": None}, records=make_examples(16, shortest=10, longest=12))
    record = {"UPCAST_RECORD_COLLECTIVES": tmp_path}
    legs = [resident(size, {"train.recompute": on, "train.micro_batch_tokens": 12}) for on in (False, True)]
    train_in_legs(job, *[(ranks, overrides, env | record) for ranks, overrides, env in legs])
    compare.assert_parity(job, reference.train(job))
    assert set(job.column("experts_used")) == {2 / 8}

    calls = Counter((tmp_path / "rank-0.txt").read_text().splitlines())
    layers, rows = (
        calls[f"all_gather ranks={size} bytes={size * 8 * 4}"],
        calls[f"all_to_all ranks={size} row_bytes={48 * 4}"],
    )
    assert layers > 0
    assert (rows > 4 * layers) == (size > 2 and batch > 1)


@pytest.mark.parametrize(
    "adapter",
    [{"target_parameters": None}, {"target_parameters": None, "modules_to_save": ["experts"]}],
    ids=["frozen", "trained whole"],
)
def test_other_adapters_with_more_ranks_than_experts(make_job, tiny_model, adapter):
    job = make_job(tiny_model("qwen3_moe_fused", num_experts=3), adapter=adapter)
    check_train_resume_merge(job, resident(2, RECOMPUTING), resident(4))


def test_an_adapter_on_experts_alone(make_job):
    job = make_job("mixtral", adapter={"target_modules": [], "target_parameters": [f"layers.1.{EXPERTS[1]}"]})
    check_train_resume_merge(job, resident(3), REPLICAS)


@pytest.mark.parametrize("objective", ["dpo", "orpo", "simpo", "kto", "reward"])
def test_objective_follows_trl(make_job, tiny_model, classifier_adapter, objective):
    model = tiny_model("mixtral", tokenizer=True, router_aux_loss_coef=0.0)
    adapter = classifier_adapter(model, 1) if objective == "reward" else None
    job = with_objective(make_job(model, adapter=adapter), objective)
    train_in_legs(job, *EVERY_SIZE)
    assert_follows_trl(job, train_with_trl(job))


def test_a_classifier_follows_peft(make_job, tiny_model, classifier_adapter):
    model = tiny_model("mixtral", tokenizer=True)
    settings = {"objective.type": "classify", "data.eval": None}
    job = make_job(model, settings, classifier_adapter(model, 3), make_labelled())
    train_in_legs(job, *EVERY_SIZE)
    compare.assert_same_metrics(job, reference.train(job, load=load_classifier, loss=classification_loss))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_generation_gives_transformers_tokens(make_job, family):
    job, prompts = make_job(family), make_prompts()
    expected = greedy(oracle_of(job), prompts)
    for ranks, overrides, env in [*EVERY_SIZE, REPLICAS]:
        assert answers(job, prompts, overrides | {"generate.batch_size": 2}, ranks=ranks, env=env) == expected


def test_eval_export_and_merge_take_any_size(make_job):
    job = make_job(
        "gpt_oss", {"parallel.expert_size": 3, "generate.samples": 2, "generate.max_new_tokens": 3}
    )
    job.run(ranks=3)
    assert job.run("eval", ranks=2).json()["eval_loss"] == pytest.approx(job.eval_losses()[10], rel=1e-5)
    again = job.folder / "again"
    assert "stale" not in job.run("export", {"export.output": again}, ranks=None).stderr
    compare.assert_identical_tensors(read_tensors(again), read_tensors(job.adapter))
    assert "stale" not in job.run("merge", ranks=3).stderr
    job.run("merge", {"merge.output": job.folder / "alone"}, ranks=None)
    compare.assert_identical_tensors(read_tensors(job.merged), read_tensors(job.folder / "alone"))
    compare.assert_merged(job)


@pytest.mark.parametrize("rank", [3, 16], ids=["blocks would span experts", "blocks lie within experts"])
def test_8_bit_moments_resume_under_any_size(make_job, tiny_model, rank):
    settings = {"optimizer.name": "adamw_8bit", "train.max_steps": 4}
    alone = make_job(tiny_model("mixtral", intermediate_size=48), settings, {"r": rank})
    divided = alone.variant("divided")
    alone.run(ranks=None)
    train_in_legs(divided, resident(3), REPLICAS, resident(1), resident(2))
    assert divided.column("loss") == pytest.approx(alone.column("loss"), rel=compare.LOSS_TOLERANCE)


def test_an_overflow_is_repeated_on_every_rank(make_job):
    settings = {"precision.compute": "fp16", "precision.loss_scale.initial": 2**26, "train.max_steps": 3}
    alone = make_job("mixtral", settings, {"target_modules": [], "target_parameters": EXPERTS})
    divided = alone.variant("divided")
    alone.run(ranks=None)
    train_in_legs(divided, resident(3))
    assert divided.column("overflow_retries") == alone.column("overflow_retries")
    assert divided.column("overflow_retries")[0] > 1
    compare.assert_follows(divided, reference.train(divided), "fp16")


def test_the_nan_report_names_the_expert_its_rank_and_an_example(make_job, tiny_model, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.4.w2.weight"
    model = edited(
        tiny_model("mixtral"), tmp_path / "model", lambda tensors: tensors[name][0].fill_(math.nan)
    )
    job = make_job(model, {"data.eval": None, "parallel.expert_size": 3}, adapter=False)
    words = ["layers.1.mlp.experts.down_proj, expert 4", "met by: rank 2"]
    compare.assert_nan_report(job.run(status=3, ranks=3), "forward", "train.jsonl", None, *words)


def test_the_nan_report_is_made_when_a_rank_has_no_parameters(make_job, tiny_model, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.2.w2.weight"
    three = tiny_model("mixtral", num_local_experts=3)
    model = edited(three, tmp_path / "model", lambda tensors: tensors[name][0].fill_(math.nan))
    adapter = {"adapter.target_modules": [], "adapter.target_parameters": EXPERTS}
    job = make_job(model, adapter | {"data.eval": None, "parallel.expert_size": 4}, adapter=False)
    assert "expert 2" in job.run(status=3, ranks=4).stderr


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_shard_size_for_other_ranks_stops_no_command_that_loads_no_base(make_job, family):
    job = make_job(family, {"parallel.shard_size": 2, "data.eval": None, "train.max_steps": 2})
    job.run(ranks=2)
    assert "nothing to train" in job.run(ranks=None).stderr
    job.run("merge", ranks=None)
    assert (job.merged / "config.json").exists()


def test_four_ranks_gather_and_hold_a_quarter(make_job, tiny_model):
    model = tiny_model("mixtral", num_local_experts=16)
    adapter = {"target_modules": [], "target_parameters": EXPERTS}
    job = make_job(model, {"train.max_steps": 2, "data.eval": None}, adapter)
    gathered, held, saved = {}, {}, {}
    for size in (1, 4):
        run = job.variant(str(size), {"parallel.expert_size": size})
        run.run(ranks=4)
        gathered[size] = sum(run.column("gathered_bytes"))
        held[size] = {row["part"]: row["bytes_per_rank"] for row in run.summary()["precision"]}
        saved[size] = [file.stat().st_size for file in sorted(run.checkpoint(2).glob("*.h5"))]
    print(f"gathered {gathered}, held {held}")
    assert 0 < gathered[4] < gathered[1] / 4
    for part in ("adapter", "gradients", "moments"):
        assert held[4][part] == pytest.approx(held[1][part] / 4, rel=0.05)
    assert max(saved[4]) < 1.1 * min(saved[4])


def test_a_size_that_does_not_divide_the_ranks_is_refused(make_job):
    message = make_job("mixtral", {"parallel.expert_size": 2}).run(status=2, ranks=3).stderr
    assert re.search(r"parallel.expert_size is 2, which does not divide the job's 3 rank", message)
