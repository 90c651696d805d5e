"""The parity tests can tell each feature of a tiny model from its absence. Only the oracle runs here."""

import copy
import re

import pytest
import torch
import transformers
from harness import compare, reference
from harness.examples import make_examples
from harness.families import FAMILIES, RECENT
from harness.models import auto_class

VISIBLE = 10 * compare.LOSS_TOLERANCE


def rope(**changes):
    return lambda config: config.get("rope_parameters").update(changes)


def full_rope(**changes):
    return lambda config: config["rope_parameters"]["full_attention"].update(changes)


NO_WINDOW = {"sliding_window": 1000}
GROUPED = [{"n_group": 1, "topk_group": 1}, {"routed_scaling_factor": 1.0}, {"norm_topk_prob": False}]
HYBRID = [rope(partial_rotary_factor=1.0)]
GEMMA4 = [NO_WINDOW, {"final_logit_softcapping": None}, full_rope(partial_rotary_factor=1.0)]
# What switches each feature off without changing the shape of a weight.
SWITCHES = {
    "gemma3_multimodal": [NO_WINDOW, full_rope(factor=1.0)],
    "mistral3": [NO_WINDOW],
    "ministral": [NO_WINDOW, {"layer_types": ["sliding_attention"] * 2}],
    "ministral3": [rope(llama_4_scaling_beta=0.0), rope(factor=1.0)],
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID,
    "qwen3_next": [*HYBRID, {"norm_topk_prob": True}],
    "gemma4": [*GEMMA4, {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}],
    "gemma4_moe": [*GEMMA4, {"attention_k_eq_v": False}],
    "gemma4_unified": GEMMA4,
    "gpt_oss": [NO_WINDOW, {"swiglu_limit": 1000.0}, {"swiglu_alpha": 1.0}, rope(truncate=True)],
    "deepseek_v3": [*GROUPED, {"rope_interleave": False}, rope(mscale_all_dim=0.7), rope(mscale=1.3)],
    "glm4_moe": [*GROUPED, {"use_qk_norm": False}, rope(partial_rotary_factor=1.0)],
    "glm4_moe_lite": [{"norm_topk_prob": True}, {"rope_interleave": True}],
    "phi3": [NO_WINDOW, rope(long_factor=[1, 1.5, 2, 3]), rope(short_factor=[2, 4, 6, 9]), rope(factor=1.0)],
    "smollm3": [
        NO_WINDOW,
        {"no_rope_layers": [1, 1], "layer_types": ["full_attention", "sliding_attention"]},
    ],
    "olmo3": [NO_WINDOW, full_rope(factor=1.0)],
    "granite": [{key: 1.0} for key in RECENT["granite"].config if key.endswith(("multiplier", "scaling"))],
    "nemotron_h": [*GROUPED, {"time_step_limit": [0.0, 1.5]}, {"time_step_limit": [0.5, 1000.0]}],
}


def loss_of(model):
    return reference.evaluate(model, make_examples())[0]


@pytest.mark.parametrize("family", SWITCHES)
def test_each_setting_changes_the_loss(tiny_model, family):
    model = reference.load_model(tiny_model(family))

    def loss_with(switch):
        settings = copy.deepcopy(model.config.to_dict())
        text = settings["text_config"] if FAMILIES[family].wrapper else settings
        switch(text) if callable(switch) else text.update(switch)
        config = transformers.AutoConfig.for_model(**settings)
        other = auto_class(config).from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        own = other.state_dict()
        weights = {key: value for key, value in model.state_dict().items() if key in own}
        other.load_state_dict(
            {key: value for key, value in weights.items() if value.shape == own[key].shape}, False
        )
        return loss_of(other.eval())

    unchanged = loss_of(model)
    assert loss_with({}) == pytest.approx(unchanged, rel=1e-6)
    for number, switch in enumerate(SWITCHES[family]):
        assert loss_with(switch) != pytest.approx(unchanged, rel=VISIBLE), number


@pytest.mark.parametrize("family", RECENT)
@torch.no_grad()
def test_each_kind_of_tensor_changes_the_loss(tiny_model, family):
    """A gate, a sink or a bias that was left out would be like one of zeros."""
    model = reference.load_model(tiny_model(family))
    text = "model.language_model." if FAMILIES[family].wrapper else "model."
    kinds = {}
    for name, tensor in model.state_dict().items():
        # A softmax ignores what is added to all its scores.
        if name.startswith(text) and not (family == "smollm3" and name.endswith("k_proj.bias")):
            kinds.setdefault(re.sub(r"\d+\.", "", name), []).append(tensor)
    records = make_examples(4)
    logits, _ = reference.forward(model, records)
    for kind, tensors in kinds.items():
        kept = [tensor.clone() for tensor in tensors]
        torch._foreach_zero_(tensors)
        change = compare.relative_error(reference.forward(model, records)[0], logits)
        torch._foreach_copy_(tensors, kept)
        assert not change < 10 * compare.LOGITS_TOLERANCE, kind
