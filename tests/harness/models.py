"""Tiny random models of every family, built and saved by transformers.

Gains, biases and attention scores are far from their neutral values, and windows and RoPE's original
lengths are shorter than the examples, so a setting that is ignored changes the loss.
"""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.examples import SPECIAL_TOKENS, VOCABULARY

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict
    v4: bool = False  # config.json as transformers 4 wrote it
    save: dict = field(default_factory=dict)  # arguments of save_pretrained
    strip_prefix: str = ""  # the published GPT-2 and OPT files hold the model without its head's wrapper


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


def auto_class(config):
    seq2seq = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def write_config(folder, config):
    Path(folder, "config.json").write_text(json.dumps(config, indent=2))


def read_tensors(folder):
    """Every tensor of a model or adapter folder."""
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"{folder} holds no safetensors file"
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def edit_tensors(folder, edit):
    """Rewrites a one-file model or adapter after `edit(tensors)` has changed its tensors in place."""
    (file,) = Path(folder).glob("*.safetensors")
    tensors = read_tensors(folder)
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})


def write_tokenizer(folder, size=VOCABULARY):
    """A word-level tokenizer: id N is the word "wN", after the special tokens."""
    words = SPECIAL_TOKENS + [f"w{index}" for index in range(len(SPECIAL_TOKENS), size)]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    roles = dict(zip(["pad_token", "eos_token", "bos_token", "unk_token"], SPECIAL_TOKENS, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)


@torch.no_grad()
def _randomize(model):
    kind = model.config.model_type
    for name, tensor in model.state_dict().items():
        module = model.get_submodule(name.rpartition(".")[0])
        if "Norm" in type(module).__name__ and name.endswith("weight"):
            tensor.normal_(0 if kind.startswith("gemma") else 1, 0.2)
        elif tensor.ndim == 1:
            tensor.normal_(0, 0.2)
        elif "relative_attention_bias" in name:
            tensor.normal_(0, 1)
        elif isinstance(module, torch.nn.Embedding) or name == "lm_head.weight":
            tensor.normal_(0, 0.25)
        else:
            inputs = tensor.shape[0 if kind == "gpt2" else -1]
            unscaled_scores = kind == "t5" and name.endswith(".q.weight")
            tensor.normal_(0, inputs**-0.5 * (0.25 if unscaled_scores else 1))


def _as_v4(config):
    config["torch_dtype"] = config.pop("dtype")
    config["transformers_version"] = "4.51.0"
    config.pop("layer_types", None)
    config.pop("_sliding_window_pattern", None)
    if "scale_decoder_outputs" in config:
        config["tie_word_embeddings"] = config.pop("scale_decoder_outputs")
    if rope := config.pop("rope_parameters", None):
        if "sliding_attention" in rope:
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
            rope = rope["full_attention"]
        config["rope_theta"] = rope.pop("rope_theta")
        if config["model_type"] == "llama" and rope["rope_type"] == "linear":
            rope["type"] = rope.pop("rope_type")  # the oldest spelling
        config["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    return config


def make_model(folder, name, dtype="fp32", tokenizer=False, seed=0, **changes):
    """Saves FAMILIES[name] in `folder`. `changes` replace fields of its config."""
    family = FAMILIES[name]
    fields = {"vocab_size": VOCABULARY, "bos_token_id": 2, "eos_token_id": 1} | family.config | changes
    config = transformers.AutoConfig.for_model(family.model_type, **copy.deepcopy(fields))
    torch.manual_seed(seed)
    model = auto_class(config).from_config(config)
    if family.model_type == "t5" and not config.scale_decoder_outputs:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    _randomize(model)
    model.to(DTYPES[dtype]).save_pretrained(folder, **family.save)

    if family.v4:
        write_config(folder, _as_v4(read_config(folder)))
    if family.strip_prefix:

        def strip(tensors):
            for key in list(tensors):
                tensors[key.removeprefix(family.strip_prefix)] = tensors.pop(key)

        edit_tensors(folder, strip)
    if tokenizer:
        write_tokenizer(folder, config.vocab_size)
    return Path(folder)
