"""New and untrained embedding rows train, and reach PEFT and transformers."""

import math
import shutil

import pytest
import torch
import transformers
from harness import adapters, compare, reference
from harness.examples import VOCABULARY, make_examples
from harness.launch import read_jsonl, write_jsonl
from harness.models import edit_tensors, read_config, read_tensors, write_tokenizer
from harness.quantised import write_as_loaded
from harness.scenarios import ONE, ONE_RECOMPUTING, THREE, train_in_legs

EMBEDDING = "model.embed_tokens.weight"
NEW_TOKENS = ["<think>", "<answer>", "<done>"]
GROWN = VOCABULARY + len(NEW_TOKENS)
TARGETS = ["q_proj", "v_proj", "embed_tokens", "lm_head"]
ZEROED = [97, 98, 99, 100]


def growing_job(make_job, tiny_model, family, settings):
    ids = [*range(4, GROWN), *list(range(VOCABULARY, GROWN)) * 10]
    records, held_out = (make_examples(14, seed, "t5" in family, ids=ids) for seed in (0, 1))
    defaults = {"model.new_tokens": NEW_TOKENS, "merge.after_training": True}
    job = make_job(tiny_model(family, tokenizer=True), defaults | settings, adapter=False, records=records)
    write_jsonl(job.settings["data.eval"], held_out)
    return job


def tables(folder):
    model = reference.load_model(folder)
    return [layer.weight.detach() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


@pytest.mark.parametrize(
    ("family", "settings", "legs"),
    [
        ("gemma2", {}, [THREE, ONE]),
        ("llama", {}, [ONE_RECOMPUTING]),
        ("flan_t5", {}, [ONE_RECOMPUTING]),
        ("qwen3", {"adapter.type": "loha"}, [ONE]),
        ("gemma", {"adapter.target_modules": TARGETS}, [ONE, THREE]),
        ("llama", {"adapter.target_modules": TARGETS[2:]}, [ONE]),
        ("llama_tied", {"adapter.modules_to_save": ["embed_tokens", "lm_head"]}, [ONE]),
    ],
    ids=["tied", "untied", "t5", "loha", "lora_on_tables", "lora_on_tables_only", "saved_tables"],
)
def test_new_tokens_train_and_are_exported(make_job, tiny_model, family, settings, legs):
    job = growing_job(make_job, tiny_model, family, settings)
    train_in_legs(job, *legs)
    compare.assert_peft_gives_the_eval_loss(job, rows=GROWN)
    compare.assert_merged(job, rows=GROWN)
    assert read_config(job.merged)["vocab_size"] == GROWN
    for folder in (job.adapter, job.merged):
        ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(NEW_TOKENS)
        assert ids == list(range(VOCABULARY, GROWN))

    whole_tables_train = "adapter.target_modules" in settings or "adapter.modules_to_save" in settings
    for before, after in zip(tables(job.settings["model.path"]), tables(job.merged), strict=True):
        assert torch.equal(after[:VOCABULARY], before) != whole_tables_train
        assert torch.pdist(after[VOCABULARY:]).min() > 0.01  # they started together, and have learnt apart


@pytest.mark.parametrize("targets", [TARGETS[:2], TARGETS], ids=["rows", "whole_tables"])
def test_adapter_with_new_tokens_can_start_another_run(make_job, tiny_model, targets):
    settings = {"adapter.target_modules": targets, "train.global_batch_size": 14, "train.max_steps": 2}
    job = growing_job(make_job, tiny_model, "gemma", settings)
    job.run()
    onward = {"adapter.init_from": job.adapter, "adapter.target_modules": None, "model.new_tokens": None}
    second = job.variant("second", onward | {"data.train": job.settings["data.eval"]})
    second.run()
    assert second.column("loss")[0] == pytest.approx(job.eval_losses()[2], rel=compare.LOSS_TOLERANCE)
    compare.assert_merged(second, rows=GROWN)


def test_new_rows_start_near_the_mean_and_have_pefts_gradient(make_job, tiny_model, tmp_path):
    write_tokenizer(tmp_path, GROWN)
    settings = {"model.new_tokens": None, "model.tokenizer": tmp_path}
    settings |= {"train.max_steps": 1, "optimizer.warmup_steps": 1}  # the only step has a rate of 0
    job = growing_job(make_job, tiny_model, "llama", settings)
    job.run(ranks=2)
    for before, after in zip(tables(job.settings["model.path"]), tables(job.merged), strict=True):
        distances = (after[VOCABULARY:] - before.mean(0)).norm(dim=1)
        assert distances.max() < 0.2 * before.norm(dim=1).median()

    model = compare.load_adapter(job.settings["model.path"], job.adapter, rows=GROWN)
    reference.loss(model, read_jsonl(job.settings["data.train"])[:4]).backward()
    parameters = reference.trainable(model)
    assert sum("trainable_tokens_delta" in name for name in parameters) == 2
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters.values()])
    assert job.column("grad_norm") == pytest.approx([norm.item()], rel=compare.GRAD_NORM_TOLERANCE)


@pytest.fixture(scope="module")
def deep_gemma(tiny_model, tmp_path_factory):
    """As a resize that fills with zeros leaves it. The padding row is zero too, as in published models."""
    shape = {"num_hidden_layers": 18, "hidden_size": 64, "intermediate_size": 128, "rms_norm_eps": 1e-6}
    model = tiny_model("gemma", "bf16", tokenizer=True, **shape)
    model = shutil.copytree(model, tmp_path_factory.mktemp("gemma") / "model")
    edit_tensors(model, lambda tensors: tensors[EMBEDDING].index_fill_(0, torch.tensor([0, *ZEROED]), 0))
    return model


@pytest.fixture
def opening_with_zero_rows():
    records = make_examples(8, ids=[*range(4, VOCABULARY), *ZEROED * 3])
    records[2]["input_ids"][0] = ZEROED[0]
    return records


def test_zero_row_gives_peft_nan_even_in_fp32(deep_gemma, opening_with_zero_rows):
    model = adapters.attach(reference.load_model(deep_gemma), target_modules=TARGETS)
    reference.loss(model, opening_with_zero_rows[:4]).backward()
    assert any(parameter.grad.isnan().any() for parameter in reference.trainable(model).values())


def test_deep_nf4_gemma_with_zero_rows_learns(make_job, deep_gemma, opening_with_zero_rows, tmp_path):
    settings = {"model.storage": "nf4", "precision.compute": "bf16", "adapter.target_modules": TARGETS}
    settings |= {"optimizer.name": "adamw_8bit", "train.eval_every": 5, "merge.after_training": True}
    job = make_job(deep_gemma, settings, adapter=False, records=opening_with_zero_rows)
    job.settings["data.eval"] = job.settings["data.train"]
    result = job.run("train", {"train.stop_after_steps": 5}, ranks=3)
    job.run()
    assert "Repairing them" in result.stderr

    losses, evaluations = job.column("loss"), job.eval_losses()
    assert all(map(math.isfinite, losses + job.column("grad_norm")))
    assert sum(losses[-2:]) < 0.85 * sum(losses[:2])
    assert evaluations[10] < evaluations[5]

    dequantised = write_as_loaded(deep_gemma, tmp_path / "dequantised", "nf4")
    compare.assert_peft_gives_the_eval_loss(job, dequantised, tolerance=0.01)
    merged_loss, _ = reference.evaluate(reference.load_model(job.merged), opening_with_zero_rows)
    assert merged_loss == pytest.approx(evaluations[10], rel=0.01)
    assert read_tensors(job.merged)[EMBEDDING][ZEROED].float().norm(dim=1).min() > 0.05
    assert (job.adapter / "tokenizer.json").is_file()


def test_untrained_rows_can_be_an_error(make_job, deep_gemma, opening_with_zero_rows):
    job = make_job(deep_gemma, {"model.untrained_rows": "error"}, False, opening_with_zero_rows)
    message = job.run(status=2, ranks=2).stderr
    assert "model.untrained_rows" in message
    assert str(ZEROED[0]) in message


def test_untrained_rows_that_are_kept_end_in_a_report(make_job, deep_gemma, opening_with_zero_rows):
    job = make_job(deep_gemma, {"model.untrained_rows": "keep"}, False, opening_with_zero_rows)
    compare.assert_nan_report(job.run(status=3), "backward", "train.jsonl", 3, "model.untrained_rows")


def test_padding_row_and_unused_rows_are_not_untrained(make_job, deep_gemma):
    records = make_examples(4, ids=range(4, ZEROED[0]))
    records[0]["input_ids"][-1] = 0
    settings = {"model.untrained_rows": "error", "train.max_steps": 1, "data.eval": None}
    job = make_job(deep_gemma, settings, False, records)
    job.run()
    assert all(".lora_" in name for name in read_tensors(job.adapter))
