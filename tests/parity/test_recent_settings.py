"""The recent families' settings: each spelling gives transformers' loss, and what is not built is refused."""

import json
import math
import shutil

import pytest
from harness import compare, reference
from harness.launch import read_jsonl
from harness.models import read_config, write_config

ABSENT = object()


@pytest.fixture
def job_with(make_job, tiny_model, tmp_path):
    """A job of one step on a tiny model whose text config has these changes."""

    def make(family, changes):
        model = shutil.copytree(tiny_model(family), tmp_path / "model")
        config = read_config(model)
        text = config.get("text_config", config)
        text |= changes
        for key in [key for key, value in changes.items() if value is ABSENT]:
            del text[key]
        write_config(model, config)
        return make_job(model, {"train.max_steps": 1, "merge.after_training": True}, adapter=False)

    return make


def v4_rope(theta, scaling=None, **others):
    return {"rope_parameters": ABSENT, "rope_theta": theta, "rope_scaling": scaling, **others}


_YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
_LONGROPE = {"short_factor": [1, 1.5, 2, 3], "long_factor": [2, 4, 6, 9]}
# As the published configs have them.
SPELLINGS = {
    "gemma4_global_keys": (
        "gemma4_unified",
        {"per_layer_config": ABSENT, "global_head_dim": 32, "num_global_key_value_heads": 1},
    ),
    "gemma4_default_ropes": ("gemma4", {"rope_parameters": ABSENT, "use_bidirectional_attention": "vision"}),
    "qwen3_next_interval": (
        "qwen3_next",
        v4_rope(300.0, layer_types=ABSENT, full_attention_interval=2, partial_rotary_factor=ABSENT),
    ),
    "qwen3_5_mrope": (
        "qwen3_5",
        {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 300.0,
                "partial_rotary_factor": 0.5,
                "mrope_interleaved": True,
                "mrope_section": [2, 1, 1],
            },
            "attn_output_gate": True,
        },
    ),
    "gpt_oss_v4": (
        "gpt_oss",
        v4_rope(150000, {"rope_type": "yarn", "truncate": False, **_YARN}, experts_per_token=2),
    ),
    "gpt_oss_default_rope": ("gpt_oss", {"rope_parameters": ABSENT, "layer_types": ABSENT}),
    "deepseek_v4": (
        "deepseek_v3",
        v4_rope(
            10000,
            {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **_YARN},
            scoring_func="sigmoid",
            topk_method="noaux_tc",
            head_dim=ABSENT,
            rope_interleave=ABSENT,
        ),
    ),
    "glm_lite_first_dense": ("glm4_moe_lite", {"mlp_layer_types": ABSENT, "partial_rotary_factor": 1.0}),
    "phi3_su": ("phi3", v4_rope(10000.0, {"type": "su", **_LONGROPE}, partial_rotary_factor=0.5)),
    "olmo3_v4": ("olmo3", v4_rope(500000, {"rope_type": "yarn", "attention_factor": 1.2, **_YARN})),
    "smollm3_interval": (
        "smollm3",
        {"no_rope_layers": ABSENT, "layer_types": ABSENT, "no_rope_layer_interval": 2},
    ),
    "lfm2_v4": (
        "lfm2",
        {
            "layer_types": ABSENT,
            "full_attn_idxs": [1],
            "intermediate_size": ABSENT,
            "block_ff_dim": 80,
            "tie_embedding": True,
        },
    ),
    "nemotron_pattern": (
        "nemotron_h",
        {
            "layers_block_type": ABSENT,
            "hybrid_override_pattern": "M*-ME",
            "num_hidden_layers": 5,
            "time_step_limit": [0.0, math.inf],
            "rope_theta": 10000,
        },
    ),
    "ministral3_default_rope": ("ministral3", {"rope_parameters": ABSENT}),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_spelling_gives_transformers_loss(job_with, case):
    job = job_with(*SPELLINGS[case])
    job.run(ranks=None)
    compare.assert_peft_gives_the_eval_loss(job)
    loss, _ = reference.evaluate(reference.load_model(job.merged), read_jsonl(job.settings["data.eval"]))
    assert loss == pytest.approx(job.eval_losses()[1], rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mistral3", "model_type", "mistral4"),
        ("mistral3", "rope_parameters", {"rope_type": "default", "llama_4_scaling_beta": 0.1}),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "linear_key_head_dim", 256),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4", "layer_types", ["full_attention", "sliding_attention"] * 2),
        ("gemma4_unified", "enable_moe_block", True),
        ("gpt_oss", "swiglu_limit", 10.0),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v3", "topk_group", 1),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("phi3", "layer_types", ["full_attention", "sliding_attention"]),
        ("granite", "logits_scaling", 0),
        ("nemotron_h", "layers_block_type", ["rwkv"] * 5),
        ("nemotron_h", "time_step_limit", [2.0, 1.0]),
        ("nemotron_h", "sliding_window", 8),
    ],
    ids=lambda value: value if isinstance(value, str) else json.dumps(value)[:20],
)
def test_what_is_not_implemented_is_refused_by_name(job_with, family, key, value):
    assert f"`{key}`" in job_with(family, {key: value}).run(ranks=None, status=2).stderr


def test_a_mambas_out_proj_takes_no_adapter(make_job):
    job = make_job("nemotron_h", {"adapter.target_modules": ["out_proj"]}, adapter=False)
    assert "PEFT loads no adapter" in job.run(ranks=None, status=2).stderr


def test_the_end_of_a_word_saves_what_it_did_and_peft_loads_that(make_job, tiny_model, start_adapter):
    """Upcast takes "norm" for every norm. PEFT once did, and now takes it for model.norm alone."""
    start = start_adapter(tiny_model("llama"), modules_to_save=["norm"])
    job = make_job("llama", {"train.max_steps": 2}, start)
    job.run(ranks=None)
    assert job.column("loss")[0] == pytest.approx(reference.train(job).losses[0], rel=compare.LOSS_TOLERANCE)
    saved = json.loads((job.adapter / "adapter_config.json").read_text())["modules_to_save"]
    assert len(saved) == 5
    compare.assert_peft_gives_the_eval_loss(job)
