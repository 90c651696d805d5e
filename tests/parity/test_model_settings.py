"""A setting in config.json that changes the maths is either honoured or refused by name."""

import shutil

import pytest
from harness import compare, reference
from harness.examples import make_examples
from harness.launch import read_jsonl
from harness.models import read_config, write_config

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
HONOURED = {
    "yarn_options": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 4, "mscale": 2.0, "mscale_all_dim": 1.0}},
    ),
    "exact_gelu": ("llama", {"hidden_act": "gelu"}),
    "layer_types": ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}),
    "window_switched_off": ("qwen2", {"use_sliding_window": False}),
    "layer_scaled_scores": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}),
    "mixtral_window": ("mixtral", {"sliding_window": 5}),
}
REFUSED = {
    "model_type": ("llama", {"model_type": "falcon"}),
    "hidden_act": ("llama", {"hidden_act": "mish"}),
    "short_factor": ("llama3_rope", {"rope_scaling": {"rope_type": "longrope", "factor": 2.0}}),
    "add_cross_attention": ("gpt2", {"add_cross_attention": True}),
    "use_bidirectional_attention": ("gemma3", {"use_bidirectional_attention": True}),
    "layer_types": ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}),
    "gptq": ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}),
}


def edited(model, folder, changes):
    shutil.copytree(model, folder)
    write_config(folder, read_config(folder) | changes)
    return folder


@pytest.mark.parametrize("case", HONOURED)
def test_setting_is_honoured(make_job, tiny_model, tmp_path, case):
    family, changes = HONOURED[case]
    model = edited(tiny_model(family), tmp_path / "model", changes)
    job = make_job(model, adapter=False)
    records = read_jsonl(job.settings["data.eval"])
    expected, _ = reference.evaluate(reference.load_model(model), records)
    ignored, _ = reference.evaluate(reference.load_model(tiny_model(family)), records)
    assert ignored != pytest.approx(expected, rel=3 * compare.LOSS_TOLERANCE)
    assert job.run("eval").json()["eval_loss"] == pytest.approx(expected, rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("name", REFUSED)
def test_unsupported_setting_is_refused_by_name(make_job, tiny_model, tmp_path, name):
    family, changes = REFUSED[name]
    job = make_job(edited(tiny_model(family), tmp_path / "model", changes), adapter=False)
    assert name in job.run(status=2, ranks=None).stderr


def test_example_beyond_the_learned_positions_is_refused(make_job):
    records = make_examples(4, shortest=140, longest=140)
    job = make_job("gpt2", {"data.overlong": "error"}, records=records)
    assert "128" in job.run(status=2, ranks=None).stderr
