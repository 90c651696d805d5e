"""Where the rows of `like` tokens start, and the repair of rows that cannot be told from their twins."""

import re
import shutil

import pytest
import torch
from harness import adapters, compare, reference
from harness.examples import IGNORED, VOCABULARY, make_examples
from harness.launch import read_jsonl
from harness.models import edit_tensors, write_tokenizer
from harness.requirements import require_hub_model
from harness.text import CHAT_MODEL

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SPARE = list(range(VOCABULARY - 6, VOCABULARY))
END = SPARE[2]
SMOL_WORDS = [
    token for token in range(17, 34000) if token != 190
]  # that is the null byte, which it never saw
# The only step has a rate of 0, so the merge shows where the rows started.
STANDING = {
    "train.max_steps": 1,
    "optimizer.warmup_steps": 1,
    "merge.after_training": True,
    "data.eval": None,
}


def tables(folder):
    model = reference.load_model(folder)
    return [layer.weight.detach() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


def ending_in(token):
    return [
        {"input_ids": [word, word + 1, 7, token], "labels": [IGNORED] * 3 + [token]} for word in range(8, 24)
    ]


def edited(model, tmp_path, edit):
    model = shutil.copytree(model, tmp_path / "model")
    edit_tensors(model, edit)
    return model


def make_twins(name, rows=SPARE):
    def edit(tensors):
        noise = torch.randn(len(rows), tensors[name].shape[1], generator=torch.Generator().manual_seed(0))
        tensors[name][rows] = tensors[name][rows[0]] * (1 + noise / 256).to(tensors[name].dtype)

    return edit


def found_ids(result):
    return [int(word) for ids in re.findall(r"\(ids ([\d, ]+)", result.stderr) for word in ids.split(",")]


def predictions(job):
    inputs = torch.tensor([record["input_ids"] for record in read_jsonl(job.settings["data.train"])])
    return set(reference.load_model(job.merged)(inputs).logits[:, -2].argmax(1).tolist())


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("qwen3", {}), ("flan_t5", {}), ("llama", {"adapter.modules_to_save": ["lm_head"]})],
    ids=["untied", "tied", "t5", "saved_head"],
)
def test_rows_start_like_those_of_other_tokens(make_job, tiny_model, family, settings):
    model = tiny_model(family, tokenizer=True)
    tokens = {
        "model.new_tokens": [{"token": "<pair>", "like": "w5 w6"}, {"token": "w9", "like": "w10"}],
        "model.special_tokens": [{"token": "<end>", "like": "</s>"}],
    }
    job = make_job(model, STANDING | tokens | settings, adapter=False)
    job.run(ranks=2)
    for before, after in zip(tables(model), tables(job.merged), strict=True):
        expected = torch.cat([before, before[5:7].mean(0, keepdim=True), before[1:2]])
        expected[9] = before[10]
        torch.testing.assert_close(after, expected)


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
@pytest.mark.parametrize("token", ["<end>", f"w{END}"])
def test_an_exact_copy_wins_over_its_frozen_original(make_job, tiny_model, family, token):
    index = VOCABULARY if token == "<end>" else END
    settings = {"model.special_tokens": [{"token": token, "like": "</s>"}], "model.eos_token": token}
    settings |= {"optimizer.learning_rate": 2e-2, "train.max_steps": 20, "merge.after_training": True}
    job = make_job(tiny_model(family, tokenizer=True), settings, False, ending_in(index))
    job.settings["data.eval"] = job.settings["data.train"]
    job.run(ranks=None)
    assert predictions(job) == {index}
    assert job.summary()["eval_end_token_accuracy"] == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"trainable_token_indices": {"embed_tokens": [5, 9], "lm_head": [5, 9]}},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["rows", "whole_tables"],
)
def test_like_keeps_and_copies_the_rows_that_a_starting_adapter_trained(
    make_job, tiny_model, tmp_path, fields
):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "padded")
    write_tokenizer(model, SPARE[0])
    adapter = adapters.make_adapter(tmp_path / "adapter", model, **fields)
    write_tokenizer(adapter, SPARE[0])
    records = make_examples(ids=range(4, SPARE[1]))
    start = make_job(model, {"data.eval": None}, adapter, records)
    start.run("merge", ranks=None)
    tokens = [{"token": "w9", "like": "w10"}, {"token": "<new>", "like": "w5"}]
    job = start.variant("like", STANDING | {"model.new_tokens": tokens})
    job.run(ranks=None)
    for base, before, after in zip(tables(model), tables(start.merged), tables(job.merged), strict=True):
        assert not torch.equal(before[5], base[5])
        torch.testing.assert_close(after[[9, SPARE[0]]], before[[9, 5]])


def test_a_row_does_not_start_like_a_zero_row(make_job, tiny_model, tmp_path):
    model = edited(tiny_model("llama", tokenizer=True), tmp_path, lambda t: t[EMBEDDING][END].zero_())
    settings = {"model.new_tokens": [{"token": "<new>", "like": f"w{END}"}]}
    job = make_job(model, STANDING | settings, False, ending_in(VOCABULARY))
    assert "never trained" in job.run(ranks=None).stderr
    embedding, head = tables(job.merged)
    assert embedding[VOCABULARY].norm() > 0.05
    assert torch.equal(head[VOCABULARY], head[END])


def test_a_new_end_token_starts_like_the_models_own(make_job, tiny_model):
    settings = {"model.special_tokens": ["<end>"], "model.eos_token": "<end>"}
    job = make_job(tiny_model("llama", tokenizer=True), STANDING | settings, False, ending_in(VOCABULARY))
    job.run(ranks=None)
    _, head = tables(job.merged)
    assert torch.equal(head[VOCABULARY], head[1])


@pytest.mark.parametrize(
    ("family", "dtype", "edit", "settings"),
    [
        ("llama", "fp32", make_twins(HEAD), {}),
        ("llama_tied", "bf16", make_twins(EMBEDDING), {"model.storage": "nf4"}),
        ("llama", "fp32", make_twins(HEAD, [SPARE[0], END]), {}),
        ("llama", "fp32", lambda tensors: tensors[HEAD][END].zero_(), {}),
    ],
    ids=["head", "tied", "pair", "zero_in_the_head"],
)
def test_a_supervised_twin_is_repaired_and_wins(
    make_job, tiny_model, tmp_path, family, dtype, edit, settings
):
    model = edited(tiny_model(family, dtype), tmp_path, edit)
    settings = settings | {
        "optimizer.learning_rate": 2e-2,
        "train.max_steps": 20,
        "merge.after_training": True,
    }
    job = make_job(model, settings, False, ending_in(END))
    job.settings["data.eval"] = job.settings["data.train"]
    first = job.run("train", {"train.stop_after_steps": 2}, ranks=2)
    assert found_ids(first) == [END]
    assert found_ids(job.run(ranks=None)) == []
    assert predictions(job) == {END}
    if not settings.get("model.storage"):
        compare.assert_peft_gives_the_eval_loss(job)


@pytest.mark.parametrize("faulty", [0, 1], ids=["embedding", "head"])
def test_only_the_table_with_the_twins_starts_afresh(make_job, tiny_model, tmp_path, faulty):
    model = edited(tiny_model("llama"), tmp_path, make_twins([EMBEDDING, HEAD][faulty]))
    job = make_job(model, STANDING, False, ending_in(END))
    job.run(ranks=None)
    before, after = tables(model), tables(job.merged)
    assert torch.equal(after[1 - faulty], before[1 - faulty])
    assert (after[faulty][END] - before[faulty].mean(0)).norm() < 0.2 * before[faulty].norm(dim=1).median()


def test_a_row_that_was_copied_once_keeps_its_values(make_job, tiny_model, tmp_path):
    model = edited(tiny_model("llama_tied"), tmp_path, make_twins(EMBEDDING, [7, END]))
    job = make_job(model, STANDING, False, ending_in(END))
    assert found_ids(job.run(ranks=None)) == [7, END]
    assert torch.equal(tables(job.merged)[0], tables(model)[0])


def test_twins_can_be_an_error_or_be_kept(make_job, tiny_model, tmp_path):
    model = edited(tiny_model("llama"), tmp_path, make_twins(HEAD))
    job = make_job(model, STANDING, False, ending_in(END))
    assert found_ids(job.run("train", {"model.untrained_rows": "error"}, status=2, ranks=2)) == [END]
    assert found_ids(job.run("train", {"model.untrained_rows": "keep"}, ranks=None)) == [END]
    assert torch.equal(tables(job.merged)[1], tables(model)[1])


def test_a_token_that_is_never_predicted_needs_no_row_in_the_head(make_job, tiny_model, tmp_path):
    model = edited(tiny_model("llama"), tmp_path, make_twins(HEAD))
    records = [{"input_ids": [END, 5, 6]}, {"input_ids": [5, END, 6], "labels": [IGNORED, IGNORED, 6]}]
    settings = STANDING | {"model.untrained_rows": "error"}
    make_job(model, settings, False, records).run(ranks=None)
    records.append({"input_ids": [5, 6, 7], "labels": [IGNORED, 6, SPARE[0]]})
    assert found_ids(make_job(model, settings, False, records).run(status=2, ranks=None)) == [SPARE[0]]


def test_a_starting_adapter_keeps_its_repaired_rows(make_job, tiny_model, tmp_path):
    model = edited(tiny_model("llama"), tmp_path, make_twins(HEAD))
    job = make_job(model, {"train.max_steps": 2, "merge.after_training": True}, False, ending_in(END))
    job.run(ranks=None)
    second = job.variant(
        "second", STANDING | {"adapter.init_from": job.adapter, "model.untrained_rows": "error"}
    )
    second.run(ranks=None)
    assert torch.equal(tables(second.merged)[1], tables(job.merged)[1])


def test_twins_that_a_starting_adapter_learnt_with_keep_their_values(make_job, tiny_model, tmp_path):
    model = edited(tiny_model("llama"), tmp_path, make_twins(EMBEDDING))
    job = make_job(model, STANDING, adapters.make_adapter(tmp_path / "adapter", model), ending_in(END))
    assert found_ids(job.run(ranks=None)) == [END]
    assert torch.equal(tables(job.merged)[0], tables(model)[0])


def test_twins_beside_dora_on_the_other_table_are_refused_or_kept(make_job, tiny_model, tmp_path):
    model = edited(tiny_model("llama"), tmp_path, make_twins(EMBEDDING))
    dora = {"adapter.use_dora": True, "adapter.target_modules": ["q_proj", "lm_head"]}
    job = make_job(model, STANDING | dora, False, ending_in(END))
    assert "model.untrained_rows=keep" in job.run(status=2, ranks=None).stderr
    job.run("train", {"model.untrained_rows": "keep"}, ranks=None)


@pytest.mark.parametrize(
    ("name", "words", "spare"),
    [
        ("HuggingFaceTB/SmolLM2-135M", [0, *SMOL_WORDS], [2, 14]),
        (CHAT_MODEL, [0, 1, 2, *SMOL_WORDS], [14]),
        ("distilbert/distilgpt2", range(50257), []),
        ("openai-community/gpt2", range(50257), []),
        ("google-t5/t5-small", range(32000), []),
        ("google/flan-t5-small", range(32000), []),
    ],
    ids=["smollm2", "smollm2_instruct", "distilgpt2", "gpt2", "t5", "flan_t5"],
)
def test_real_models_have_twins_only_among_their_spare_tokens(make_job, name, words, spare):
    ids = [*words, *spare]
    parts = [ids[first : first + 16] for first in range(0, len(ids), 16)]
    records = [{"input_ids": part, "labels": part} for part in parts]
    settings = {"model.untrained_rows": "error", "train.max_steps": 1, "train.global_batch_size": 1}
    job = make_job(require_hub_model(name), settings | {"data.eval": None}, False, records)
    assert found_ids(job.run(status=2 if spare else 0, ranks=None)) == spare
