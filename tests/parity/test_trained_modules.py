"""What trains besides the low-rank factors: whole modules, biases, embeddings and single rows."""

import pytest
import torch
from harness import compare, reference
from harness.examples import make_examples
from harness.models import read_config, read_tensors
from harness.scenarios import ONE, ONE_RECOMPUTING, THREE, check_train_resume_merge

TABLES = ["embed_tokens", "lm_head"]
QV = ["q_proj", "v_proj"]
ROWS = [0, 7, 39, 40, 100]  # the padding row, and both sides of a table slice's edge

# A key bias shifts all of a query's scores alike, so its gradient is pure rounding noise, which Adam would
# blow up to full steps if eps were as small as usual.
SETTINGS = {"optimizer.weight_decay": 0.3, "optimizer.eps": 1e-5}

CASES = {
    "tables_untied_model": ("llama", {"modules_to_save": TABLES}),
    "tables_trained_apart": ("opt", {"modules_to_save": TABLES}),
    "tables_kept_tied": ("gemma", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "head_of_a_tied_model": ("qwen3", {"modules_to_save": ["lm_head", "model.norm", "input_layernorm"]}),
    "whole_block": ("gemma3", {"target_modules": QV, "modules_to_save": ["layers.1"]}),
    "gpt2_modules": (
        "gpt2",
        {"target_modules": ["c_attn"], "modules_to_save": ["wte", "wpe", "ln_1", "mlp"]},
    ),
    "opt_projections": (
        "opt_post_norm",
        {"target_modules": QV, "modules_to_save": ["project_in", "project_out", "embed_positions", "fc1"]},
    ),
    "t5_tables": ("t5", {"modules_to_save": [*TABLES, "final_layer_norm", "relative_attention_bias"]}),
    "all_biases": ("opt_post_norm", {"target_modules": QV, "bias": "all"}),
    "all_biases_and_a_norm": ("opt", {"bias": "all", "modules_to_save": ["final_layer_norm"]}),
    "adapted_biases": ("qwen2", {"target_modules": QV, "bias": "lora_only"}),
    "lora_on_tables_apart": ("gemma2", {"target_modules": QV + TABLES}),
    "lora_on_tables_tied": ("llama_tied", {"target_modules": QV + TABLES, "ensure_weight_tying": True}),
    "lora_on_t5_tables": ("flan_t5", {"target_modules": ["q", *TABLES]}),
    "rows_of_a_tied_table": ("gemma", {"trainable_token_indices": ROWS}),
    "rows_of_each_table": ("llama", {"trainable_token_indices": {"embed_tokens": ROWS, "lm_head": [8, 41]}}),
    "rows_of_t5": ("t5", {"trainable_token_indices": ROWS}),
}
ON_THREE_RANKS = {"tables_trained_apart", "tables_kept_tied", "lora_on_tables_apart", "rows_of_a_tied_table"}


@pytest.mark.parametrize("case", CASES)
def test_matches_peft(make_job, case):
    family, adapter = CASES[case]
    records = make_examples(seq2seq="t5" in family, ids=[*range(101), *ROWS * 5, 1, 1, 1])
    legs = [THREE, ONE] if case in ON_THREE_RANKS else [ONE_RECOMPUTING]
    job = make_job(family, SETTINGS, adapter, records)
    check_train_resume_merge(job, *legs)
    if case.endswith(("_apart", "_tied")):
        assert read_config(job.merged)["tie_word_embeddings"] == case.endswith("_tied")


def test_new_copies_of_fp16_tables_train_under_loss_scaling(make_job, tiny_model):
    """Copies that stayed in fp16 would give "Attempting to unscale FP16 gradients" in torch."""
    settings = {"adapter.modules_to_save": TABLES, "precision.compute": "fp16"}
    job = make_job(tiny_model("opt", "fp16"), settings, adapter=False)
    job.run()
    assert min(job.column("loss_scale")) > 1
    tables = [tensor for name, tensor in read_tensors(job.adapter).items() if "lora_" not in name]
    assert {table.dtype for table in tables} == {torch.float32}
    assert not any(torch.equal(table, table.half().float()) for table in tables)
    compare.assert_peft_gives_the_eval_loss(job, tolerance=1e-3)


@pytest.mark.parametrize(
    ("family", "storage", "compute"),
    [
        ("opt", "fp16", "fp16"),
        ("opt_post_norm", "fp16", "bf16"),
        ("opt", "bf16", "fp16"),
        ("opt", "fp32", "bf16"),
    ],
)
def test_saved_tables_train_in_fp32_whatever_the_base(make_job, tiny_model, family, storage, compute):
    job = make_job(tiny_model(family, storage), {"precision.compute": compute}, {"modules_to_save": TABLES})
    job.run()
    compare.assert_follows(job, reference.train(job), compute)
    assert {tensor.dtype for tensor in read_tensors(job.adapter).values()} == {torch.float32}


@pytest.mark.parametrize(("storage", "compute"), [("nf4", "fp16"), ("fp8_e4m3", "bf16"), ("fp8_e5m2", "fp8")])
def test_saved_modules_train_on_a_quantised_base(make_job, tiny_model, storage, compute):
    settings = {"model.storage": storage, "precision.compute": compute, "train.max_steps": 12}
    settings |= {"adapter.modules_to_save": [*TABLES, "layers.0.fc1"]}
    job = make_job(tiny_model("opt", "fp16"), settings, adapter=False)
    job.run()
    assert sum(job.column("loss")[-4:]) < 0.85 * sum(job.column("loss")[:4])
    assert {tensor.dtype for tensor in read_tensors(job.adapter).values()} == {torch.float32}
    compare.load_adapter(job.settings["model.path"], job.adapter)


def test_new_copy_of_a_module_starts_as_the_base(make_job):
    settings = {"adapter.modules_to_save": ["wte", "lm_head", "c_fc"], "adapter.ensure_weight_tying": True}
    job = make_job("gpt2", settings | {"adapter.bias": "all", "merge.after_training": True}, adapter=False)
    job.run()
    expected, _ = reference.evaluate(reference.load_model(job.settings["model.path"]), make_examples()[:4])
    assert job.column("loss")[0] == pytest.approx(expected, rel=compare.LOSS_TOLERANCE)
    compare.assert_peft_gives_the_eval_loss(job)
    compare.assert_merged(job)


@pytest.mark.parametrize("adapter", [{}, {"modules_to_save": ["lm_head"]}], ids=["frozen", "trained"])
def test_head_takes_a_large_micro_batch_in_chunks(make_job, tiny_model, adapter):
    """A slice of 4096 rows has room for the logits of 2048 tokens, and a whole head here for fewer."""
    records = make_examples(200, shortest=25, ids=range(4, 5000))
    assert sum(label >= 0 for record in records for label in record.get("labels", [])[1:]) > 2048
    settings = {"train.global_batch_size": 200, "train.micro_batch_tokens": 8192, "train.max_steps": 2}
    job = make_job(tiny_model("llama", vocab_size=5000), SETTINGS | settings, adapter, records)
    job.settings["data.eval"] = job.settings["data.train"]
    job.run()
    compare.assert_parity(job, reference.train(job))
    compare.assert_peft_gives_the_eval_loss(job)
