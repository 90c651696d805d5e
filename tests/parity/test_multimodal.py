"""A model with a vision tower, or with layers for multi-token prediction, trains on its text alone."""

import json
import shutil

import pytest
import torch
from harness import compare, quantised, reference
from harness.adapters import card_loss, run_card
from harness.launch import read_jsonl
from harness.models import edit_tensors, read_config, read_tensors, write_config
from harness.quantised import Fp8

SHORT = {"train.max_steps": 2}
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}


def copy_of(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def is_text(name):
    return "language_model" in name or name.startswith("lm_head")


def assert_card_gives_the_loss(job, tolerance=compare.LOSS_TOLERANCE):
    loss, _ = reference.evaluate(run_card(job.adapter)["model"].eval(), read_jsonl(job.settings["data.eval"]))
    assert loss == pytest.approx(card_loss(job.adapter), rel=tolerance)


@pytest.mark.parametrize("family", ["gemma3_multimodal", "mistral3", "gemma4", "qwen3_5", "kimi_k25"])
def test_short_names_leave_the_towers_alone(make_job, tiny_model, tmp_path, family):
    model = copy_of(tiny_model(family), tmp_path)
    (model / "preprocessor_config.json").write_text('{"size": 8}')
    names = {
        "adapter.target_modules": ["o_proj", "down_proj"],
        "adapter.modules_to_save": ["input_layernorm"],
    }
    job = make_job(model, SHORT | names | {"merge.after_training": True}, adapter=False)
    job.run(ranks=None)
    assert all(key.startswith("base_model.model.model.language_model.") for key in read_tensors(job.adapter))
    compare.assert_peft_gives_the_eval_loss(job)
    compare.assert_merged(job)
    base, merged = (read_tensors(folder) for folder in (model, job.merged))
    towers = {name: tensor for name, tensor in base.items() if not is_text(name)}
    assert len(towers) > 5
    compare.assert_identical_tensors({name: merged[name] for name in towers}, towers)
    assert json.loads((job.merged / "preprocessor_config.json").read_text()) == {"size": 8}
    # The same settings continue from the adapter, although its own config has full names.
    job.variant("further", {"adapter.init_from": job.adapter, "merge.after_training": False}).run(ranks=None)


def test_pefts_all_linear_is_read_unless_it_has_trained_a_tower(
    make_job, tiny_model, start_adapter, tmp_path
):
    model = tiny_model("gemma3_multimodal")
    adapter = shutil.copytree(start_adapter(model, target_modules="all-linear"), tmp_path / "adapter")
    job = make_job(model, SHORT, adapter)
    assert "a module for images or sound" in job.run(ranks=None, status=2).stderr
    edit_tensors(
        adapter, lambda all: [all[key].zero_() for key in all if "lora_B" in key and not is_text(key)]
    )
    job.run(ranks=None)
    assert job.column("loss") == pytest.approx(reference.train(job).losses, rel=compare.LOSS_TOLERANCE)
    compare.assert_peft_gives_the_eval_loss(job)


@pytest.mark.parametrize("family", ["gemma3_multimodal", "ministral3_multimodal", "qwen3_5"])
def test_new_tokens_grow_the_text_model(make_job, tiny_model, family):
    settings = {"model.new_tokens": ["<a>", "<b>"], "model.eos_token": "<a>", "merge.after_training": True}
    job = make_job(tiny_model(family, tokenizer=True), SHORT | settings, adapter=False)
    job.run(ranks=None)
    text = read_config(job.merged)["text_config"]
    assert text["vocab_size"] > 101 and text["eos_token_id"] == 101
    compare.assert_merged(job, rows=text["vocab_size"])
    assert_card_gives_the_loss(job)


def test_an_untied_head_is_untied_in_the_wrapper(make_job):
    job = make_job(
        "qwen3_5", SHORT | {"adapter.modules_to_save": ["lm_head"], "merge.after_training": True}, False
    )
    job.run(ranks=None)
    assert read_config(job.merged)["tie_word_embeddings"] is False
    compare.assert_merged(job)


def test_the_table_of_per_layer_inputs_neither_grows_nor_trains(make_job, tiny_model):
    model = tiny_model("gemma4", tokenizer=True)
    for settings in ({"model.new_tokens": ["<a>"]}, {"adapter.modules_to_save": ["embed_tokens_per_layer"]}):
        assert "embed_tokens_per_layer" in make_job(model, settings, False).run(ranks=None, status=2).stderr


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "nf4"])
def test_a_quantised_merge_lists_the_towers_as_left_out(make_job, tiny_model, dtype):
    job = make_job(tiny_model("gemma3_multimodal", **WHOLE_BLOCKS), {"merge.dtype": dtype})
    job.run("merge", ranks=None)
    assert "model.vision_tower" in json.dumps(read_config(job.merged)["quantization_config"])
    records = read_jsonl(job.settings["data.eval"])
    merged = reference.evaluate(reference.load_model(job.merged), records)[0]
    adapted = reference.load_model(job.settings["model.path"], job.settings["adapter.init_from"])
    assert merged == pytest.approx(reference.evaluate(adapted, records)[0], rel=0.05)


@pytest.mark.parametrize(
    ("family", "prefix"), [("glm4_moe", "model.layers.2."), ("qwen3_next", "mtp.layers.0.")]
)
def test_layers_for_multi_token_prediction_are_copied(
    make_job, tiny_model, start_adapter, tmp_path, family, prefix
):
    source = copy_of(tiny_model(family), tmp_path)
    name = prefix + "self_attn.q_proj.weight"
    edit_tensors(source, lambda tensors: tensors.update({name: torch.randn(64, 48)}))
    layout = Fp8({"quant_method": "fp8", "weight_block_size": [8, 8]}, (8, 8))
    model = quantised.write_quantised(source, tmp_path / "fp8", layout)
    job = make_job(model, adapter=start_adapter(tiny_model(family)))
    wide = job.variant("wide", {"merge.dtype": "fp32"})
    for run in (job, wide):
        run.run("merge", ranks=None)
    theirs, ours = (
        {key: tensor for key, tensor in read_tensors(folder).items() if key.startswith(prefix)}
        for folder in (model, job.merged)
    )
    assert ours.keys() == {name, name + "_scale_inv"}
    assert all(torch.equal(ours[key].float(), theirs[key].float()) for key in ours)
    # Without a quantization_config, codes and scales would be misread.
    widened = read_tensors(wide.merged)
    assert name + "_scale_inv" not in widened
    assert torch.equal(widened[name], quantised.decode(model)[name].float())


def test_keys_that_a_sharing_layer_stores_are_ignored(make_job, tiny_model, tmp_path):
    model = copy_of(tiny_model("gemma4"), tmp_path)
    name = "model.language_model.layers.2.self_attn.k_proj.weight"
    edit_tensors(model, lambda tensors: tensors.update({name: torch.ones(32, 48)}))
    job = make_job(model, SHORT | {"merge.after_training": True}, adapter=False)
    job.run(ranks=None)
    compare.assert_peft_gives_the_eval_loss(job)
    assert read_tensors(job.merged)[name].eq(1).all()


def test_kimi_k2_is_deepseek_v3(make_job, tiny_model, tmp_path):
    model = copy_of(tiny_model("deepseek_v3"), tmp_path)
    write_config(
        model, read_config(model) | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Config"}}
    )
    job = make_job(model, SHORT | {"merge.after_training": True}, adapter=False)
    job.run(ranks=None)
    compare.assert_merged(job, tiny_model("deepseek_v3"))
    assert_card_gives_the_loss(job)
