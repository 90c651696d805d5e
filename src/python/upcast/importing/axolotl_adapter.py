"""Axolotl's adapter."""

from __future__ import annotations

import re

from ..data import brief
from . import model
from .account import Keys, Kind, Table

_IN_BLOCKS = (
    r".*\.\d+\..*(_proj\w*|c_attn|c_fc|fc[12]|w[123])"  # the linear modules, where all-linear cannot stand
)
_NEW_ADAPTER = (
    "lora_r lora_alpha lora_dropout lora_target_modules lora_target_linear lora_target_parameters "
    "lora_modules_to_save lora_exclude_modules lora_rank_pattern lora_alpha_pattern peft peft_use_dora "
    "peft_use_rslora peft_layers_to_transform peft_layers_pattern peft_init_lora_weights "
    "peft_trainable_token_indices peft_ensure_weight_tying peft_autocast_adapter_dtype"
)


def read_adapter(keys: Keys) -> None:
    kind = keys.text("adapter").lower()
    if not kind:
        keys.set("adapter.type", "full")
        for key in _NEW_ADAPTER.split():
            keys.unneeded(key, "without an adapter, every weight trains")
        keys.say(
            Kind.OPEN,
            "unfrozen_parameters",
            "name the modules to train in adapter.modules_to_save, beside an adapter",
            "adapter.type",
        )
        return
    if kind not in ("lora", "qlora"):
        keys.account.refuse(f"Upcast has no adapter like {brief(kind)}.")
    keys.set("adapter.type", "lora", "adapter")
    if keys.has("lora_model_dir"):
        model.start_from(keys, "lora_model_dir", keys.text("lora_model_dir"), _NEW_ADAPTER)
        return
    keys.copy("lora_r", "adapter.r", 8)
    keys.copy("lora_alpha", "adapter.lora_alpha", 8)
    keys.copy("lora_dropout", "adapter.lora_dropout")
    _read_targets(keys)
    model.set_names(keys, "lora_modules_to_save", "adapter.modules_to_save")
    for key in ("use_dora", "use_rslora", "ensure_weight_tying", "autocast_adapter_dtype"):
        keys.copy(f"peft_{key}", f"adapter.{key}", kind=bool)
    for key in (
        "lora_exclude_modules",
        "lora_rank_pattern",
        "lora_alpha_pattern",
        "peft_trainable_token_indices",
        "peft_layers_to_transform",
        "peft_layers_pattern",
    ):
        if keys.has(key):
            keys.set(f"adapter.{key.partition('_')[2]}", keys.get(key), key)
    _read_start(keys)


def _read_targets(keys: Keys) -> None:
    if not keys.flag("lora_target_linear"):
        model.set_peft_targets(keys)
        return
    if keys.has("lora_target_parameters"):
        model.set_peft_targets(keys)
    # Axolotl adds the named modules to every linear one.
    names = keys.names("lora_target_modules", None)
    tables = [name for name in ("embed_tokens", "lm_head") if name in names]
    target = rf"{_IN_BLOCKS}|(.*\.)?({'|'.join(tables)})" if tables else model.ALL_LINEAR
    keys.set("adapter.target_modules", target, "lora_target_linear", "lora_target_modules")


def _read_start(keys: Keys) -> None:
    peft = keys.child("peft")
    loftq = peft.child("loftq_config")
    start = keys.text("peft_init_lora_weights", "true").lower()
    if loftq.values and loftq.number("loftq_bits", 4) == 4:
        loftq.set("adapter.init_lora_weights", "loftq", "loftq_bits")
        loftq.set("model.storage", "nf4", "loftq_bits")
        loftq.copy("loftq_iter", "adapter.loftq_config.loftq_iter")
    elif not re.fullmatch(r"true|gaussian|pissa(_niter_\d+)?|loftq", start):
        keys.unsupported("peft_init_lora_weights", "the adapter starts in LoRA's usual way")
    elif keys.has("peft_init_lora_weights"):
        keys.set("adapter.init_lora_weights", start == "true" or start, "peft_init_lora_weights")
    loftq.finish(
        Table(unsupported={"LoftQ is only for 4 bits, so the adapter starts in the usual way": "loftq_*"})
    )
    peft.finish()
