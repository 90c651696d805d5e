"""A starting adapter keeps the token rows that it was trained with, and a tokenizer may not move them."""

import json
import shutil

import pytest
import torch
import transformers
from harness import adapters, compare, reference
from harness.examples import VOCABULARY, make_examples
from harness.launch import read_jsonl, write_jsonl
from harness.models import edit_tensors, read_config, read_tensors, write_tokenizer

SAVED = {"modules_to_save": ["embed_tokens", "lm_head"]}
SPARE = list(range(VOCABULARY - 4, VOCABULARY))


def job_from(make_job, model, adapter, ids, settings=None):
    """The first batch is the evaluation's data, so the first loss is the starting adapter's."""
    records = make_examples(4, seq2seq=read_config(model).get("is_encoder_decoder", False), ids=ids)
    job = make_job(model, {"train.max_steps": 2} | (settings or {}), adapter, records)
    write_jsonl(job.settings["data.eval"], records)
    return job


def pefts_loss(job, rows=None):
    model = reference.load_model(job.settings["model.path"], job.settings["adapter.init_from"], rows=rows)
    return pytest.approx(
        reference.evaluate(model, read_jsonl(job.settings["data.eval"]))[0], rel=compare.LOSS_TOLERANCE
    )


def assert_merge_has(job, loss, rows):
    job.run("merge", ranks=None)
    assert read_config(job.merged)["vocab_size"] == rows
    assert (
        reference.evaluate(reference.load_model(job.merged), read_jsonl(job.settings["data.eval"]))[0] == loss
    )


@pytest.fixture
def padded(tiny_model, tmp_path):
    """Its tokenizer leaves the last rows spare, and one of them is zero."""
    model = shutil.copytree(tiny_model("llama"), tmp_path / "padded")
    write_tokenizer(model, SPARE[0])
    edit_tensors(model, lambda tensors: tensors["model.embed_tokens.weight"][SPARE[-1]].zero_())
    return model


@pytest.mark.parametrize(
    "fields", [{}, {"trainable_token_indices": SPARE}, {"modules_to_save": ["embed_tokens"]}], ids=str
)
def test_tokens_in_spare_rows_train_on_as_in_peft(make_job, padded, tmp_path, fields):
    adapter = adapters.make_adapter(tmp_path / "adapter", padded, **fields)
    write_tokenizer(adapter)
    job = job_from(make_job, padded, adapter, range(SPARE[0] - 4, VOCABULARY))
    job.run(ranks=None)
    compare.assert_parity(job, reference.train(job))


def test_spare_rows_keep_their_values_when_the_tokenizer_comes_apart(make_job, padded, tmp_path):
    adapter = adapters.make_adapter(tmp_path / "adapter", padded)
    write_tokenizer(tmp_path / "words")
    job = job_from(make_job, padded, adapter, SPARE, {"model.tokenizer": tmp_path / "words"})
    job.run(ranks=None)
    assert job.column("loss")[0] == pefts_loss(job)


def test_tokens_that_the_adapter_never_had_are_still_new(make_job, padded, tmp_path):
    adapter = adapters.make_adapter(tmp_path / "adapter", padded)
    write_tokenizer(adapter, SPARE[2])
    job = job_from(make_job, padded, adapter, SPARE, {"model.new_tokens": ["<a>", "<b>", "<c>"]})
    job.run(ranks=None)
    indices = json.loads((job.adapter / "adapter_config.json").read_text())["trainable_token_indices"]
    assert indices == {name: [*SPARE[2:], VOCABULARY] for name in ("embed_tokens", "lm_head")}


@pytest.mark.parametrize(
    ("family", "rows", "fields"),
    [
        ("llama", VOCABULARY + 3, SAVED),
        ("llama", VOCABULARY - 5, SAVED),
        ("llama_tied", VOCABULARY - 5, SAVED | {"ensure_weight_tying": True}),
        ("llama_tied", VOCABULARY + 3, {"modules_to_save": ["embed_tokens"]}),
        ("llama", VOCABULARY + 3, {"trainable_token_indices": [VOCABULARY + 1]}),
        ("llama_tied", VOCABULARY + 3, {"trainable_token_indices": [VOCABULARY + 1]}),
        ("llama", VOCABULARY + 3, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        ("llama", VOCABULARY - 5, {}),
        ("t5", VOCABULARY + 3, {}),
    ],
    ids=str,
)
def test_adapter_saved_after_a_resize_gives_pefts_loss(make_job, tiny_model, tmp_path, family, rows, fields):
    model = tiny_model(family, tokenizer=True)
    adapter = adapters.make_adapter(tmp_path / "adapter", model, rows=rows, **fields)
    write_tokenizer(adapter, rows)
    job = job_from(make_job, model, adapter, range(rows - 8, rows))
    loss = pefts_loss(job, rows)
    assert_merge_has(job.variant("merge"), loss, rows)
    job.run(ranks=None)
    assert job.column("loss")[0] == loss
    trained, _ = reference.evaluate(
        adapters.run_card(job.adapter)["model"], read_jsonl(job.settings["data.eval"])
    )
    assert trained == pytest.approx(job.eval_losses()[2], rel=compare.LOSS_TOLERANCE)


def test_a_resized_copy_of_another_models_table_is_refused(make_job, tiny_model, tmp_path):
    adapter = adapters.make_adapter(tmp_path / "adapter", tiny_model("llama", seed=1), rows=VOCABULARY + 3)
    assert "differs from this model's" in make_job(adapter=adapter).run("eval", status=2, ranks=None).stderr


def test_an_unused_pad_token_gets_no_row(make_job, tiny_model, tmp_path):
    model = tiny_model("llama", tokenizer=True)
    adapter = adapters.make_adapter(tmp_path / "adapter", model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(adapter)
    job = job_from(make_job, model, adapter, range(4, VOCABULARY))
    assert job.run("eval", ranks=None).json()["eval_loss"] == pefts_loss(job)
    assert_merge_has(job.variant("merge"), pefts_loss(job), VOCABULARY)
    job.run("train", {"train.stop_after_steps": 1}, ranks=None)
    job.run(ranks=None)
    compare.assert_parity(job, reference.train(job))

    using = job_from(make_job, model, adapter, [5, VOCABULARY])
    assert f"token id {VOCABULARY}" in using.run("eval", status=2, ranks=None).stderr
    using.run(ranks=None)
    compare.assert_peft_gives_the_eval_loss(using, rows=VOCABULARY + 1)


def test_renumbered_tokens_are_refused_unless_their_rows_train(make_job, tiny_model, tmp_path):
    write_tokenizer(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"w7": 9, "w9": 7}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    model = tiny_model("llama", tokenizer=True)
    job = make_job(model, {"model.tokenizer": tmp_path, "train.max_steps": 1}, False, [{"text": "w5 w7 w9"}])
    for frozen in ({}, {"adapter.trainable_token_indices": [7, 9]}):  # the second leaves out the head
        message = job.run("train", frozen, status=2, ranks=None).stderr
        assert "model.tokenizer renumbers" in message
        assert "ids 7, 9" in message

    remedies = {
        "modules_to_save": SAVED["modules_to_save"],
        "trainable_token_indices": {"embed_tokens": [7, 9], "lm_head": [7, 9]},
    }
    for key, value in remedies.items():
        remedied = job.variant(key, {f"adapter.{key}": value, "merge.after_training": True})
        remedied.run(ranks=None)
        before, after = (read_tensors(folder)["lm_head.weight"][7] for folder in (model, remedied.merged))
        assert not torch.equal(before, after)
