"""The configs of a tiny model of every family, with each of its special features switched on.

Windows and RoPE's original lengths are shorter than the examples, so a setting that is ignored changes the
loss.
"""

from dataclasses import dataclass, field

from harness.examples import VOCABULARY


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict
    v4: bool = False  # config.json as transformers 4 wrote it
    save: dict = field(default_factory=dict)  # arguments of save_pretrained
    strip_prefix: str = ""  # the published GPT-2 and OPT files hold the model without its head's wrapper
    wrapper: dict = field(default_factory=dict)  # the config of a multimodal model, whose text_config this is


def _rope(rope_type="default", **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **settings}}


_DECODER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    **_rope(),
}
_LLAMA3 = _rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)
_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=32)
_LINEAR = _rope("linear", factor=3.0)
_BIASES = {"attention_bias": True, "mlp_bias": True}
_TIED = {"tie_word_embeddings": True}
_QWEN2_WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
_GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 128, "layer_norm_epsilon": 1e-3}
_OPT = {
    "hidden_size": 48,
    "ffn_dim": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 128,
    "pad_token_id": 1,
}
_GEMMA = _DECODER | {"num_key_value_heads": 1, "pad_token_id": 0}
_GEMMA2 = _GEMMA | {"sliding_window": 6, "query_pre_attn_scalar": 10}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
_GEMMA3 = _GEMMA2 | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 2000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_T5 = {
    "d_model": 48,
    "d_kv": 16,
    "d_ff": 80,
    "num_heads": 4,
    "num_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "layer_norm_epsilon": 1e-3,
    "decoder_start_token_id": 0,
}
_FLAN = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3}
_EXPERTS = _DECODER | {"intermediate_size": 40, "num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN3_MOE = _DECODER | {"moe_intermediate_size": 40, "num_experts": 5, "num_experts_per_tok": 2}
_QWEN3_MIXED = _QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
_MINIMAX = _EXPERTS | {"rotary_dim": 8} | _rope(partial_rotary_factor=0.5)
_SHARDED = {"max_shard_size": "40KB"}
_FUSED = {"save_original_format": False}

_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = _TOWER | {"image_size": 8, "patch_size": 4}
_IN_GEMMA3 = {"model_type": "gemma3", "vision_config": _IMAGES, "mm_tokens_per_image": 4}
_IN_MISTRAL3 = {"model_type": "mistral3", "vision_config": _IMAGES, "image_token_index": 3}
_QWEN_IMAGES = {"depth": 1, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 2}
_IN_QWEN = {"vision_config": _QWEN_IMAGES | {"out_hidden_size": 48, "num_position_embeddings": 4}}
_IN_GEMMA4 = {
    "model_type": "gemma4",
    "vision_config": _TOWER
    | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 8},
    "audio_config": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "output_proj_dims": 16,
    },
}
_IN_UNIFIED = {
    "model_type": "gemma4_unified",
    "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16},
    "audio_config": {"audio_embed_dim": 16},
}
_IN_KIMI = {
    "model_type": "kimi_k25",
    "vision_config": _TOWER | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    "projection_hidden_size": 32,
    "tie_word_embeddings": False,
}

_QWEN3_5 = (
    _DECODER
    | _rope(partial_rotary_factor=0.5)
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
    }
)
_QWEN_EXPERTS = {
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 24,
    "num_experts": 5,
    "num_experts_per_tok": 2,
}
_QWEN3_NEXT = _QWEN3_5 | _QWEN_EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False}
_GEMMA4 = _DECODER | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 2000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_GPT_OSS = _EXPERTS | {"hidden_size": 64, "intermediate_size": 32, "sliding_window": 6}
_GPT_OSS |= _rope("yarn", factor=4.0, original_max_position_embeddings=32, truncate=False)
_GROUPED = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
_LATENT = (
    {key: value for key, value in _DECODER.items() if key != "head_dim"}
    | _GROUPED
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    }
)
_DEEPSEEK = _LATENT | {"attention_bias": True}
_DEEPSEEK |= _rope("yarn", factor=4.0, original_max_position_embeddings=32, mscale=0.7, mscale_all_dim=1.3)
_GLM_LITE = _LATENT | {
    "q_lora_rank": None,
    "v_head_dim": 32,
    "rope_interleave": False,
    "norm_topk_prob": False,
}
_GLM = _DECODER | _GROUPED | _rope(partial_rotary_factor=0.5) | {"use_qk_norm": True, "attention_bias": True}
_PHI3 = {key: value for key, value in _DECODER.items() if key != "head_dim"} | {
    "hidden_size": 64,
    "pad_token_id": 0,
    "sliding_window": 9,
    "original_max_position_embeddings": 16,
    **_rope("longrope", partial_rotary_factor=0.5, short_factor=[1, 1.5, 2, 3], long_factor=[2, 4, 6, 9]),
}
_MINISTRAL3 = _DECODER | {"pad_token_id": 0}
_MINISTRAL3 |= _rope("yarn", factor=16.0, original_max_position_embeddings=8, llama_4_scaling_beta=0.5)
_ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_SMOLLM3 = (
    _DECODER
    | _BIASES
    | {"pad_token_id": 0, "no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 6}
)
_OLMO3 = (
    _DECODER
    | _ALTERNATING
    | {
        "rope_parameters": {
            "full_attention": _YARN["rope_parameters"],
            "sliding_attention": _rope()["rope_parameters"],
        }
    }
)
_GRANITE = (
    _DECODER
    | _BIASES
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.5,
    }
)
_LFM2 = {key: value for key, value in _DECODER.items() if key != "rms_norm_eps"} | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 1e-3,
    "conv_bias": True,
    "block_multiple_of": 16,
    "block_ffn_dim_multiplier": 1.1,
}
_NEMOTRON = {key: value for key, value in _GROUPED.items() if key != "first_k_dense_replace"} | {
    "hidden_size": 48,
    "intermediate_size": 80,
    "layers_block_type": ["linear_attention", "full_attention", "mlp", "linear_attention", "moe"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 8,
    "time_step_limit": [0.5, 1.5],
    "use_bias": True,
    "mlp_bias": True,
    "moe_shared_expert_intermediate_size": 24,
    "moe_latent_size": 32,
}

FAMILIES = {
    "llama": Family("llama", _DECODER),
    "llama_tied": Family("llama", _DECODER | _TIED),
    "llama3_rope": Family("llama", _DECODER | _LLAMA3, v4=True, save=_SHARDED),
    "llama_linear_rope": Family("llama", _DECODER | _LINEAR | _BIASES, v4=True),
    "llama_yarn_rope": Family("llama", _DECODER | _YARN | {"num_key_value_heads": 4}, save=_SHARDED),
    "mistral": Family("mistral", _DECODER | {"sliding_window": 6}),
    "qwen2": Family("qwen2", _DECODER | _QWEN2_WINDOW, v4=True),
    "qwen3": Family("qwen3", _DECODER | _TIED),
    "olmo2": Family("olmo2", _DECODER | {"attention_bias": True}, v4=True),
    "gpt2": Family("gpt2", _GPT2),
    "gpt2_bare": Family("gpt2", _GPT2 | {"n_inner": 80}, v4=True, strip_prefix="transformer."),
    "opt": Family("opt", _OPT),
    "opt_post_norm": Family(
        "opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32}, True, strip_prefix="model."
    ),
    "gemma": Family("gemma", _GEMMA),
    "gemma2": Family("gemma2", _GEMMA2 | _CAPS, v4=True),
    "gemma3": Family("gemma3_text", _GEMMA3),
    "gemma3_v4": Family("gemma3_text", _GEMMA3, v4=True),
    "t5": Family("t5", _T5),
    "flan_t5": Family("t5", _FLAN, v4=True),
    "flan_t5_v5": Family("t5", _FLAN),
    "mixtral": Family("mixtral", _EXPERTS, v4=True),
    "mixtral_fused": Family("mixtral", _EXPERTS, save=_FUSED),
    "qwen3_moe": Family("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True}, save=_SHARDED),
    "qwen3_moe_fused": Family("qwen3_moe", _QWEN3_MIXED, save=_FUSED),
    "minimax_m2": Family("minimax_m2", _MINIMAX),
    "minimax_m2_fused": Family("minimax_m2", _MINIMAX, save=_FUSED),
}
RECENT = {
    "gemma3_multimodal": Family("gemma3_text", _GEMMA3, wrapper=_IN_GEMMA3),
    "mistral3": Family("mistral", _DECODER | {"sliding_window": 6}, wrapper=_IN_MISTRAL3),
    "ministral": Family("ministral", _DECODER | _ALTERNATING),
    "ministral3": Family("ministral3", _MINISTRAL3),
    "ministral3_multimodal": Family(
        "ministral3", _MINISTRAL3, wrapper=_IN_MISTRAL3 | {"tie_word_embeddings": False}
    ),
    "qwen3_5": Family("qwen3_5_text", _QWEN3_5, wrapper=_IN_QWEN | {"model_type": "qwen3_5"} | _TIED),
    "qwen3_5_text": Family("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": Family(
        "qwen3_5_moe_text",
        _QWEN3_5 | _QWEN_EXPERTS,
        save=_FUSED,
        wrapper=_IN_QWEN | {"model_type": "qwen3_5_moe"},
    ),
    "qwen3_5_moe_text": Family("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_next": Family("qwen3_next", _QWEN3_NEXT),
    "gemma4": Family("gemma4_text", _GEMMA4 | _PER_LAYER | {"attention_k_eq_v": False}, wrapper=_IN_GEMMA4),
    "gemma4_moe": Family("gemma4_text", _GEMMA4 | _PER_LAYER | _GEMMA4_EXPERTS),
    "gemma4_unified": Family("gemma4_unified_text", _GEMMA4, wrapper=_IN_UNIFIED),
    "gemma4_unified_text": Family("gemma4_unified_text", _GEMMA4 | {"num_kv_shared_layers": 0}),
    "gpt_oss": Family("gpt_oss", _GPT_OSS),
    "deepseek_v3": Family("deepseek_v3", _DEEPSEEK),
    "kimi_k25": Family("deepseek_v3", _LATENT | {"n_group": 1, "topk_group": 1}, wrapper=_IN_KIMI),
    "glm4_moe": Family("glm4_moe", _GLM),
    "glm4_moe_lite": Family("glm4_moe_lite", _GLM_LITE, save=_FUSED),
    "phi3": Family("phi3", _PHI3),
    "smollm3": Family("smollm3", _SMOLLM3),
    "olmo3": Family("olmo3", _OLMO3),
    "granite": Family("granite", _GRANITE),
    "lfm2": Family("lfm2", _LFM2),
    "nemotron_h": Family("nemotron_h", _NEMOTRON),
    "nemotron_h_wide_state": Family(
        "nemotron_h", _NEMOTRON | {"ssm_state_size": 144, "moe_latent_size": None, "use_bias": False}
    ),
}
FAMILIES |= RECENT
# Between them, these have every kind of recent layer.
DISTINCT = [
    "qwen3_5_moe",
    "qwen3_next",
    "gemma4",
    "gemma4_moe",
    "gpt_oss",
    "deepseek_v3",
    "lfm2",
    "nemotron_h",
]


def without_choices(name):
    """Settings that give every token every expert, so that no rounding error can change a choice."""
    config = FAMILIES[name].config
    count = config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts")
    choices = {"num_experts_per_tok": count, "top_k_experts": count, "topk_group": config.get("n_group")}
    return {key: value for key, value in choices.items() if key in config}
