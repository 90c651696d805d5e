"""Axolotl's configs."""

from __future__ import annotations

import re

from ..data import brief
from . import axolotl_adapter, axolotl_data, model, optimizer, places, trainer_keys
from .account import Keys, Kind, Table
from .axolotl_keys import KEYS, OTHER_TRAINING, PLUGINS
from .sources import TEXT_ONLY


def translate(keys: Keys) -> None:
    _refuse_other_training(keys)
    _read_model(keys)
    _read_tokens(keys)
    axolotl_adapter.read_adapter(keys)
    _read_objective(keys)
    axolotl_data.read_data(keys)
    _read_batch(keys)
    _read_optimizer(keys)
    _read_run(keys)
    _read_trackers(keys)
    keys.finish(KEYS, trainer_keys.COMMON)


def _refuse_other_training(keys: Keys) -> None:
    account = keys.account
    plugins = keys.names("plugins")
    for key, what in OTHER_TRAINING.items():
        if keys.get(key) or any(f".{key}." in plugin for plugin in plugins):
            account.refuse(f"it is for {what}, which Upcast does not do.")
    if keys.has("processor_type") and (keys.flag("skip_prepare_dataset") or keys.has("image_size")):
        account.refuse(TEXT_ONLY)
    others = [plugin for plugin in plugins if not any(f".integrations.{name}." in plugin for name in PLUGINS)]
    if others:
        keys.unsupported(
            "plugins", f"what {', '.join(brief(each.rpartition('.')[2]) for each in others)} does is not done"
        )
    else:
        keys.unneeded("plugins", trainer_keys.KERNELS)


def _read_model(keys: Keys) -> None:
    account = keys.account
    model.set_model(keys, "base_model", keys.first("revision_of_model", "model_revision"))
    if keys.has(key := keys.first("tokenizer_config", "base_model_config")) and keys.text(key) != keys.text(
        "base_model"
    ):
        keys.set("model.tokenizer", places.folder_or_id(account, keys.text(key)), key)
    if keys.flag("gptq"):
        keys.say(
            Kind.OPEN,
            "gptq",
            "Upcast does not read GPTQ. Name the original model, with model.storage=nf4",
            "model.path",
        )
    if keys.flag("load_in_4bit", keys.text("adapter").lower() == "qlora"):
        model.set_bits(keys, 4, "load_in_4bit")
        options = keys.child("bnb_config_kwargs")
        model.set_4bit_format(
            options, "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", double_by_default=True
        )
        options.finish(
            Table(unneeded={"model.storage and precision.compute say it all": "bnb_4bit_* llm_int8_*"})
        )
    if keys.flag("load_in_8bit"):
        model.set_bits(keys, 8, "load_in_8bit")
    bf16 = keys.text("bf16", "auto").lower()
    if keys.flag("fp8"):
        keys.set("precision.compute", "fp8", "fp8")
    elif bf16 in ("true", "full") or keys.flag("bfloat16"):
        keys.set("precision.compute", "bf16", "bf16", "bfloat16")
    elif keys.flag("fp16") or keys.flag("float16"):
        keys.set("precision.compute", "fp16", "fp16", "float16")
    elif keys.has("bf16") or keys.has("float32"):
        keys.set("precision.compute", "auto" if bf16 == "auto" else "fp32", "bf16", "float32")
    for key in ("bfloat16", "fp16", "float16", "float32"):
        keys.get(key)


def _read_tokens(keys: Keys) -> None:
    special = keys.child("special_tokens")
    for key in ("eos_token", "pad_token"):
        special.copy(key, f"model.{key}", kind=str)
    for key in ("eos_token", "pad_token", "additional_special_tokens"):  # Axolotl adds those that are new
        model.add_tokens(special, key, "model.special_tokens", special.names(key, None))
    model.add_tokens(keys, "tokens", "model.new_tokens", keys.names("tokens", None))
    special.finish(
        Table(unsupported={"the tokenizer keeps its own, which matters only if that differs": "*_token"})
    )


def _read_objective(keys: Keys) -> None:
    kind = keys.text("rl").lower()
    if kind not in ("", "dpo", "ipo", "orpo", "simpo", "kto"):
        keys.account.refuse(f"rl is {brief(kind)}, and Upcast learns only from fixed data.")
    if keys.flag("reward_model"):
        keys.set("objective.type", "reward", "reward_model")
        keys.copy("center_rewards_coefficient", "objective.center_rewards_coefficient")
    if not kind:
        return
    keys.set("objective.type", "dpo" if kind == "ipo" else kind, "rl")
    trl = keys.child("trl")
    if trl.has("beta") and not keys.has("orpo_alpha"):
        trl.copy("beta", "objective.beta")
    else:
        keys.copy(keys.first("orpo_alpha", "rl_beta", "dpo_beta"), "objective.beta", 0.1)
    trl.finish(Table(unneeded={"it is for online methods": "*"}))
    if kind == "ipo":
        keys.set("objective.loss_type", "ipo", "rl")
    elif kind == "dpo":
        if losses := keys.names("dpo_loss_type"):
            keys.set("objective.loss_type", losses, "dpo_loss_type")
        if weights := keys.numbers("dpo_loss_weights"):
            keys.set("objective.loss_weights", weights, "dpo_loss_weights")
        keys.copy("dpo_label_smoothing", "objective.label_smoothing")
    elif kind == "simpo":
        keys.copy("simpo_gamma", "objective.simpo_gamma", 0.5)
        keys.copy("cpo_alpha", "objective.cpo_alpha", 1)
    elif kind == "kto":
        for key in ("desirable_weight", "undesirable_weight"):
            keys.copy(f"kto_{key}", f"objective.{key}")


def _read_batch(keys: Keys) -> None:
    sharing = keys.count("tensor_parallel_size", 1) * keys.count(
        keys.first("context_parallel_size", "sequence_parallel_degree"), 1
    )
    implied = sharing * keys.count("dp_shard_size", 1) * keys.count("dp_replicate_size", 1)
    if keys.flag("use_ray"):
        implied = keys.count("ray_num_workers", implied)
    if keys.has("batch_size"):
        factors = {"a device": keys.count("batch_size")}
    else:
        factors = {
            "a device": keys.count("micro_batch_size", 1),
            "accumulated": keys.count("gradient_accumulation_steps", 1),
        }
    factors["in parallel"] = optimizer.replicas(
        keys.account, max(implied, keys.count("expert_parallel_size", 1)), sharing
    )
    is_packed = keys.flag("sample_packing") and keys.account.objective == "sft"
    names = ["batch_size", "micro_batch_size", "gradient_accumulation_steps", *["sample_packing"] * is_packed]
    names += ["tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree"]
    optimizer.set_batch(keys, names, factors, keys.account.settings["data.max_length"] * is_packed)


def _read_optimizer(keys: Keys) -> None:
    settings = keys.account.settings
    optimizer.set_length(keys, "num_epochs", 1)
    keys.copy("learning_rate", optimizer.RATE)
    if not keys.has("learning_rate"):
        keys.account.say(
            Kind.ASSUMED, "The file has no learning_rate, so it is Upcast's default", setting=optimizer.RATE
        )
    optimizer.set_optimizer(keys, "optimizer")
    if keys.has(warmup := keys.first("warmup_steps", "warmup_ratio")):
        steps = keys.number(warmup)
        keys.set("optimizer.warmup_steps", 2 if (warmup, steps) == ("warmup_steps", 1) else steps, warmup)
    elif total := settings.get("train.max_steps"):
        keys.set("optimizer.warmup_steps", min(int(0.03 * total), 100))
    else:
        keys.set("optimizer.warmup_steps", 0.03)
        keys.account.say(
            Kind.DIFFERS, "Axolotl's default warm-up is 3% of the steps but at most 100. Here it has no cap"
        )
    optimizer.set_schedule(keys, "lr_scheduler", "cosine")
    if settings["optimizer.schedule"] == "cosine":
        keys.copy("cosine_min_lr_ratio", "optimizer.min_lr_ratio")
    optimizer.set_lora_plus(keys)
    tables = keys.first("embedding_lr_scale", "embedding_lr")
    trained = str([settings.get(f"adapter.{key}") for key in ("type", "modules_to_save", "target_modules")])
    if keys.has(tables) and re.search("full|embed_tokens|lm_head", trained):
        if tables == "embedding_lr":
            optimizer.own_rate(keys, tables, "embed_tokens|lm_head")
        else:
            optimizer.multiply_rate(keys, tables, "embed_tokens|lm_head", keys.number(tables))
    for group in keys.children("lr_groups"):
        modules = group.names("modules") or group.wrong("modules", "a list of names")
        optimizer.own_rate(group, "lr", "|".join(map(re.escape, modules)))
        group.gives("optimizer.rate_multipliers", "modules")
        group.finish(Table(unneeded={"a group is known by its pattern": "name"}))


def _read_run(keys: Keys) -> None:
    model.set_output(keys)
    trainer_keys.set_recompute(keys)
    trainer_keys.set_evaluations(
        keys,
        *_cadence(
            keys, "evals_per_epoch", "eval_steps", keys.first("eval_strategy", "evaluation_strategy"), "no"
        ),
    )
    trainer_keys.set_checkpoints(
        keys, *_cadence(keys, "saves_per_epoch", "save_steps", "save_strategy", "epoch")
    )
    keys.set("checkpoint.keep", keys.count("save_total_limit", least=0) or 4, "save_total_limit")
    trainer_keys.set_result(keys, "early_stopping_patience")
    if keys.flag("generate_samples") and "data.eval" in keys.account.settings:
        keys.set(
            "generate.samples",
            keys.count("num_generation_samples", 3),
            "generate_samples",
            "num_generation_samples",
        )
        keys.copy("generation_max_new_tokens", "generate.max_new_tokens", 50)
        if keys.flag("generation_do_sample", True):
            keys.copy("generation_temperature", "generate.temperature", 0.7)
            keys.copy("generation_top_p", "generate.top_p")
            keys.copy("generation_top_k", "generate.top_k")
    model.suggest_push(keys, "hub_model_id")


def _cadence(
    keys: Keys, per_epoch: str, steps: str, strategy: str, default: str
) -> tuple[str, float, str, str, str]:
    """When, after how many steps, and the keys. Axolotl takes a count per epoch for a share of all steps."""
    count = keys.number(per_epoch)
    all_of_them = count * keys.number("num_epochs", 1)
    if count == 1 and not keys.number("max_steps") > 0:
        when, every = "epoch", 0.0
    elif all_of_them > 1:
        when, every = "steps", 1 / all_of_them
    elif keys.number(steps):
        when, every = "steps", keys.number(steps)
    else:
        when, every = keys.choice(strategy, ("no", "steps", "epoch", "best"), default), 500
    return when, every, per_epoch, strategy, steps


def _read_trackers(keys: Keys) -> None:
    """A project's name turns its tracker on."""
    trackers = []
    if (keys.flag("use_wandb") or keys.has("wandb_project")) and keys.text("wandb_mode") != "disabled":
        trackers.append("wandb")
    if keys.flag("use_mlflow") or keys.has("mlflow_experiment_name"):
        trackers.append("mlflow")
    names = ("use_wandb", "wandb_project", "use_mlflow", "mlflow_experiment_name")
    model.set_trackers(keys, trackers, *filter(keys.get, names))
    if trackers:
        keys.copy(keys.first("wandb_project", "mlflow_experiment_name"), "report.project", kind=str)
    keys.copy(keys.first("wandb_name", "mlflow_run_name"), "report.run_name", kind=str)
    for key in ("wandb_entity", "wandb_mode", "mlflow_tracking_uri"):
        keys.say(Kind.YOURS, key, f"export its value as {key.upper()} before the run")
