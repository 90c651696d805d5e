"""Tiny random models of every family, built and saved by transformers.

Gains, biases and attention scores are far from their neutral values, so that ignoring one changes the loss.
"""

import copy
import json
import re
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.examples import SPECIAL_TOKENS, VOCABULARY
from harness.families import FAMILIES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def auto_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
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


def _neutral_gain(module):
    """Some norms store their gains minus 1."""
    kind = type(module).__name__
    return 0 if re.fullmatch(r"(Gemma[23]?|Qwen3(_5(Moe)?|Next))RMSNorm", kind) else 1


@torch.no_grad()
def _randomize(model):
    kind = model.config.get_text_config().model_type
    for name, tensor in model.state_dict().items():
        module = model.get_submodule(name.rpartition(".")[0])
        if tensor.ndim == 0:  # the bounds of Gemma 4's audio layers
            continue
        if kind.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.normal_(0.5, 0.1)  # its scores are not scaled
        elif "Norm" in type(module).__name__ and name.endswith("weight"):
            tensor.normal_(_neutral_gain(module), 0.2)
        elif name.endswith((".layer_scalar", ".per_expert_scale", ".D")):
            tensor.normal_(1, 0.2)
        elif name.endswith(".router.scale"):
            tensor.normal_(1, 0.2).mul_(len(tensor) ** 0.5)
        elif name.endswith((".sinks", ".A_log")) or "relative_attention_bias" in name:
            tensor.normal_(-1 if name.endswith(".A_log") else 0, 1)
        elif tensor.ndim == 1:
            tensor.normal_(0, 0.2)
        elif name.endswith("_proj_bias"):
            tensor.normal_(0, 4 if "gate_up" in name else 0.2)  # so that gpt-oss's limit of 7 bites
        elif isinstance(module, torch.nn.Embedding) or name == "lm_head.weight":
            tensor.normal_(0, 0.25)
        else:
            inputs = tensor.shape[-2 if kind == "gpt2" or (kind == "gpt_oss" and tensor.ndim == 3) else -1]
            unscaled_scores = kind == "t5" and name.endswith(".q.weight")
            large_inputs = kind == "gpt_oss" and name.endswith("down_proj")
            tensor.normal_(0, inputs**-0.5 * (0.25 if unscaled_scores or large_inputs else 1))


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
    """Saves FAMILIES[name] in `folder`. `changes` replace fields of its text model's config."""
    family = FAMILIES[name]
    fields = {"vocab_size": VOCABULARY, "bos_token_id": 2, "eos_token_id": 1} | family.config | changes
    fields["model_type"] = family.model_type
    fields = family.wrapper | {"text_config": fields} if family.wrapper else fields
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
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
        write_tokenizer(folder, config.get_text_config().vocab_size)
    return Path(folder)
