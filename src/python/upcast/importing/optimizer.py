"""The batch, the optimizer and its schedule, in the terms that the three tools share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..data import brief
from .account import Account, Keys, Kind, Table

RATE = "optimizer.learning_rate"

_ADAMW = re.compile(r"(paged_)?adamw(_(hf|torch|apex|anyprecision|bnb|torchao|fused|npu|xla|32bit|[48]bit))*")


def replicas(account: Account, implied: int = 0, sharing: int = 1) -> int:
    """How many batches go side by side. The file may imply the GPUs, of which `sharing` have one batch."""
    gpus = account.gpus or implied or sharing
    if gpus % sharing:
        account.refuse(f"it divides each batch among {sharing} GPUs, which cannot be done on {gpus}.")
    if not account.gpus:
        reason = "as the file implies" if gpus > 1 else "since the file does not say"
        account.say(
            Kind.ASSUMED,
            f"The run had {gpus} GPU{'s' * (gpus > 1)}, {reason}. Its batch grows with their number, and "
            "Upcast's does not: if it had N, import it with --gpus N",
        )
    return gpus // sharing


def set_batch(keys: Keys, names: Sequence[str], factors: dict[str, int], packed_length: int = 0) -> None:
    """`factors` multiply to the rows of one update. Packed rows have `packed_length` tokens."""
    if packed_length:
        factors = factors | {"tokens a row": packed_length}
        keys.account.say(
            Kind.DIFFERS,
            "Packing becomes a batch in tokens, which whole examples fill. It has no padding, so an epoch "
            "may take a few updates more or fewer, and no example attends to another",
        )
    size = 1
    for factor in factors.values():
        size *= factor
    setting = "train.global_batch_tokens" if packed_length else "train.global_batch_size"
    keys.set(setting, size, *names)
    sum_ = " x ".join(f"{factor} {name}" for name, factor in factors.items())
    keys.account.say(Kind.TRANSLATED, f"{setting} is {size}: {sum_}")


def set_optimizer(keys: Keys, key: str) -> None:
    name = keys.text(key, "adamw").lower()
    if not _ADAMW.fullmatch(name):
        keys.unsupported(key, f"AdamW takes the place of {brief(name)}, and may need another learning rate")
    elif name.endswith("4bit"):
        keys.account.settings["optimizer.name"] = "adamw_8bit"
        keys.unsupported(key, "Adam's moments have 8 bits in place of 4, which takes more memory")
    elif keys.has(key):
        keys.set("optimizer.name", "adamw_8bit" if name.endswith("8bit") else "adamw", key)
    if keys.has("adam_beta1") or keys.has("adam_beta2"):
        betas = [keys.number("adam_beta1", 0.9), keys.number("adam_beta2", 0.999)]
        keys.set("optimizer.betas", betas, "adam_beta1", "adam_beta2")
    keys.copy("adam_epsilon", "optimizer.eps")
    keys.copy("weight_decay", "optimizer.weight_decay")
    keys.copy("max_grad_norm", "optimizer.max_grad_norm")


def set_length(keys: Keys, epochs: str, default: int) -> None:
    keys.copy(epochs, "train.epochs", default)
    if keys.number("max_steps") > 0:
        keys.copy("max_steps", "train.max_steps")
    else:
        keys.unneeded("max_steps", "turned off")
    keys.copy("seed", "train.seed", 42)


def set_schedule(keys: Keys, key: str, default: str, decay_share: float | None = None) -> None:
    """After the rate and the warm-up. Under WSD, the tool may default to decay in that share of the rest."""
    settings = keys.account.settings
    name = keys.text(key, default).lower()
    options = keys.child("lr_scheduler_kwargs")
    floor = {"cosine_with_min_lr": "min_lr", "cosine_warmup_with_min_lr": "min_lr", "polynomial": "lr_end"}
    if name in floor and options.number("power", 1) == 1:
        keys.set("optimizer.schedule", "linear" if name == "polynomial" else "cosine", key)
        lowest = options.number(floor[name], 1e-7 if name == "polynomial" else 0)
        ratio = options.number("min_lr_rate", float(f"{lowest / (settings.get(RATE) or 1):.12g}"))
        options.set("optimizer.min_lr_ratio", ratio, "min_lr_rate", floor[name])
    elif name in ("cosine", "linear"):
        keys.set("optimizer.schedule", name, key)
    elif name == "cosine_with_restarts" and options.number("num_cycles", 1) == 1:
        keys.set("optimizer.schedule", "cosine", key)
        options.unneeded("num_cycles", "one cycle is the cosine schedule")
    elif name in ("constant", "constant_with_warmup"):
        keys.set("optimizer.schedule", "constant", key)
        if name == "constant" and settings.get("optimizer.warmup_steps"):
            settings["optimizer.warmup_steps"] = 0
            keys.say(
                Kind.DIFFERS, key, "transformers' constant schedule ignores the warm-up, so it is 0 here"
            )
    elif name == "warmup_stable_decay":
        keys.set("optimizer.schedule", "wsd", key)
        _set_decay(options, decay_share)
    else:
        settings["optimizer.schedule"] = "cosine"
        keys.unsupported(key, f"the rate follows a cosine in place of {brief(name)}")
    for option, usual in {
        "num_cycles": 1 if "restarts" in name else 0.5,
        "power": 1,
        "warmup_type": "linear",
    }.items():
        if options.values.get(option) == usual:
            options.unneeded(option, "Upcast's schedule has that shape")
    options.finish(Table(unsupported={"the schedule keeps its usual shape": "*"}))


def _set_decay(options: Keys, share: float | None) -> None:
    settings = options.account.settings
    total, warmup = settings.get("train.max_steps"), settings.get("optimizer.warmup_steps", 0)
    if options.has("num_decay_steps"):
        options.copy("num_decay_steps", "optimizer.decay_steps")
    elif share:
        warming = warmup if warmup < 1 else warmup / total if total else 0
        options.set("optimizer.decay_steps", round((1 - warming) * share, 6))
    if options.has("num_stable_steps"):
        if warmup + options.number("num_stable_steps") + options.number("num_decay_steps") == total:
            options.unneeded("num_stable_steps", "they are the steps between warm-up and decay")
        else:
            options.unsupported(
                "num_stable_steps", "the decay takes the run's last steps, whatever its length"
            )
    options.copy("decay_type", "optimizer.decay_type", kind=str)
    options.copy("min_lr_ratio", "optimizer.min_lr_ratio")


def multiply_rate(keys: Keys, key: str, pattern: str, factor: float) -> None:
    multipliers = keys.account.settings.get("optimizer.rate_multipliers", {})
    keys.set("optimizer.rate_multipliers", multipliers | {pattern: float(f"{factor:.12g}")}, key)


def own_rate(keys: Keys, key: str, pattern: str, default: float = 0) -> None:
    multiply_rate(keys, key, pattern, keys.number(key, default) / (keys.account.settings.get(RATE) or 1))


def set_lora_plus(keys: Keys) -> None:
    """After the adapter and the rate."""
    settings = keys.account.settings
    is_lora = settings.get("adapter.type", "lora") == "lora"
    if keys.number("loraplus_lr_ratio") and is_lora:
        multiply_rate(keys, "loraplus_lr_ratio", "lora_B", keys.number("loraplus_lr_ratio"))
        if "embed_tokens" in settings.get("adapter.target_modules", ""):
            own_rate(keys, "loraplus_lr_embedding", "lora_embedding_", 1e-6)
    keys.get("loraplus_lr_embedding")
