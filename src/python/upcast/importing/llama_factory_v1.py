"""The configs of LLaMA-Factory's second trainer, which USE_V1=1 selects."""

from __future__ import annotations

from ..data import Json
from . import model, optimizer, places, trainer_keys
from .account import Keys, Kind, Table
from .llama_factory import PARTIAL, continue_adapter, read_preference_loss
from .reading import read_map
from .sources import TEXT_ONLY, Source, locate, set_sources

_NEW_ADAPTER = "r lora_alpha lora_dropout target_modules use_rslora use_dora modules_to_save"
_KEYS = Table(
    unneeded={
        trainer_keys.KERNELS: "kernel_config flash_attn",
        trainer_keys.SHARDING: "dist_config init_config mp_*_size cp_mode enable_activation_checkpointing",
        trainer_keys.LAUNCH: "dist_timeout",
        trainer_keys.LOADING: "batching_workers",
        "it is not about training": "sample_backend max_new_tokens",
        "`upcast export` and `upcast merge` write any checkpoint in that form": "save_ckpt_as_hf",
        "it is for another objective": "pref_* ld_alpha simpo_gamma dpo_label_smoothing",
    },
    unsupported={
        "the optimizer is AdamW, which may need another rate": "optim_config",
        "the rate is constant": "lr_scheduler_config",
    },
)


def is_v1(values: Json) -> bool:
    return "train_dataset" in values or isinstance(values.get("model"), str)


def translate(keys: Keys) -> None:
    account = keys.account
    if not keys.has("train_dataset"):
        account.refuse("it has no train_dataset, so it trains nothing. `upcast merge` merges an adapter.")
    model.set_model(keys, "model", "model_revision")
    model.set_output(keys)
    _read_data(keys)
    _read_adapter(keys.child("peft_config"))
    quantisation = keys.child("quant_config")
    if quantisation.values:
        model.set_bits(quantisation, quantisation.count("quantization_bit", 4), "quantization_bit", "name")
        model.set_4bit_format(
            quantisation, "quantization_type", "double_quantization", double_by_default=True
        )
    quantisation.finish(
        Table(unneeded={"model.storage and precision.compute say it all": "name compute_dtype"})
    )
    keys.set("precision.compute", "bf16" if keys.flag("bf16", True) else "fp32", "bf16")
    _read_batch(keys)
    optimizer.set_length(keys, "num_train_epochs", 3)
    keys.copy("learning_rate", optimizer.RATE, 1e-4)
    keys.copy("max_grad_norm", "optimizer.max_grad_norm")
    keys.set("optimizer.schedule", "constant")
    keys.set("optimizer.weight_decay", 0.01)  # torch's
    if keys.number("save_epochs") == 1:
        keys.set("checkpoint.save_strategy", "epoch", "save_epochs")
    else:
        keys.unsupported("save_epochs", "checkpoints follow checkpoint.every_steps")
        keys.copy("save_steps", "checkpoint.every_steps")
    keys.get("save_steps")
    keys.copy("save_total_limit", "checkpoint.keep")
    trainer_keys.set_result(keys)
    keys.finish(_KEYS, trainer_keys.TRAINER, trainer_keys.COMMON)


def _read_adapter(peft: Keys) -> None:
    kind = peft.choice("name", ("lora", "freeze"), "lora")
    if not peft.values:
        peft.set("adapter.type", "full")
    elif kind == "freeze":
        peft.say(Kind.OPEN, "name", PARTIAL, "adapter.type")
    elif not continue_adapter(peft, False, f"name {_NEW_ADAPTER}"):
        peft.set("adapter.type", "lora", "name")
        for key, default in {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05}.items():
            peft.copy(key, f"adapter.{key}", default)
        for key in ("use_rslora", "use_dora"):
            peft.copy(key, f"adapter.{key}", kind=bool)
        model.set_targets(peft, "target_modules", peft.names("target_modules") or ["all"])
        model.set_names(peft, "modules_to_save", "adapter.modules_to_save")
    peft.finish(
        Table(
            unneeded={"it is not about training": "export_* infer_dtype"},
            unsupported={"no layers are frozen": "freeze_*"},
        )
    )


def _read_batch(keys: Keys) -> None:
    length = keys.count("cutoff_len", 2048)
    keys.set("data.max_length", length, "cutoff_len")
    keys.set("data.overlong", "truncate")
    sharing = keys.count("cp_size", 1)
    if keys.has("global_batch_size"):
        factors = {"in all": keys.count("global_batch_size")}
    else:
        copies = optimizer.replicas(keys.account, keys.count("dp_size") * sharing, sharing)
        factors = {"a device": keys.count("micro_batch_size", 1), "in parallel": copies}
    is_by_tokens = keys.text("batching_strategy").startswith("dynamic")
    names = ("global_batch_size", "micro_batch_size", "dp_size", "cp_size", "batching_strategy")
    optimizer.set_batch(keys, names, factors, length * is_by_tokens)


def _read_data(keys: Keys) -> None:
    account = keys.account
    has_pairs = False
    for key, setting in {"train_dataset": "data.train", "eval_dataset": "data.eval"}.items():
        if not (name := keys.text(key)):
            continue
        keys.gives(setting, key)
        if not name.endswith(".yaml"):
            set_sources(account, setting, [locate(account, setting, name)])
        elif file := places.find(account, name):
            described = Keys(read_map(file, account), account, f"{file.name}:")
            entries = {each: described.child(each) for each in described.values}
            has_pairs |= any(entry.text("converter") == "pair" for entry in entries.values())
            set_sources(account, setting, [_source(entry, setting, each) for each, entry in entries.items()])
        else:
            Source(account, setting, name).unreadable(
                "there is no such file. Import from LLaMA-Factory's working directory"
            )
    if keys.choice("model_class", ("llm", "cls", "other"), "llm") == "cls":
        keys.set("objective.type", "reward", "model_class")
    elif has_pairs or keys.has("pref_loss") or keys.has("pref_beta"):
        keys.set("objective.type", "dpo", "model_class")
        account.say(Kind.ASSUMED, "The file is for DPO, to judge by its keys and its data")
        read_preference_loss(keys)
    else:
        keys.set("objective.type", "sft", "model_class")
        account.say(
            Kind.DIFFERS, "A dialogue is one example, where LLaMA-Factory makes one of each of its answers"
        )
    model.set_template(keys, "custom_chat_template")


def _source(entry: Keys, setting: str, name: str) -> Source:
    account = entry.account
    path = entry.text("path") or entry.wrong("path", "given")
    source = locate(account, setting, path, split=entry.text("split", "train"), name=name)
    if source.has_media():
        account.refuse(TEXT_ONLY)
    entry.gives(setting, "path", "source", "split")
    if size := entry.count("size"):
        source.cut(size)
        entry.say(
            Kind.DIFFERS, "size", "the first records are taken, not a random sample, and none is repeated"
        )
    entry.finish(
        Table(
            unneeded={"a record's fields say what it is": "converter"},
            unsupported={
                "each record is used once in an epoch. A source's weight sets its share": "weight",
                "the whole data set is downloaded and tokenized first": "streaming",
            },
        )
    )
    return source
