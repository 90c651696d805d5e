"""The configs of `trl sft|dpo|kto|reward --config`, and of scripts that use TrlParser likewise."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from . import model, places, trainer_keys, trl_data
from .account import Keys, Kind, Table
from .sources import Source

RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "orpo": 1e-6, "simpo": 1e-6}
MAX_LENGTH = 1024

# Keys that only some of the trainers take.
_TAKEN_BY = [
    (
        "packing* assistant_only_loss completion_only_loss dataset_text_field max_seq_length dataset_kwargs",
        {"sft"},
    ),
    ("beta", {"dpo", "kto", "orpo", "simpo"}),
    ("*desirable_weight", {"kto"}),
    ("center_rewards_coefficient", {"reward"}),
    ("simpo_gamma cpo_alpha", {"simpo"}),
    ("loss_weights f_divergence_type rpo_alpha ld_alpha use_weighting discopop_tau", {"dpo"}),
    ("precompute_ref_log_probs sync_ref_model", {"dpo", "kto"}),
]
_LOSSES = {
    "nll": "sft",
    "chunked_nll": "sft",
    "dft": "sft",
    "simpo": "simpo",
    "kto": "kto",
    "apo_zero_unpaired": "kto",
}
_ONLINE = "num_generations reward_funcs reward_model_* use_vllm num_ppo_epochs kl_coef teacher_model_*"
_STORAGE = {"bfloat16": "bf16", "float16": "fp16"}
_KEYS = Table(
    unneeded={
        "objective.type decides the head": "lora_task_type",
        trainer_keys.SHARDING: "bnb_4bit_quant_storage",
        "without use_peft, every weight trains": "lora_* use_rslora use_dora",
        "the base is not loaded in 4 bits": "bnb_4bit_* use_bnb_nested_quant",
        "nothing is ever padded": "padding_value label_pad_token_id packing_strategy",
        "it is for another trainer": "disable_dropout label_smoothing",
        "each epoch is shuffled": "shuffle_dataset",
        "the model's config.json says so": "is_encoder_decoder",
        "`upcast push` uploads": "hub_model_revision",
        "they belong to sync_ref_model": "ref_model_mixup_alpha ref_model_sync_steps",
        "it belongs to f_divergence_type": "f_alpha_divergence_coef",
    },
    unsupported={
        "the reference model stays as it starts": "sync_ref_model",
        "all pairs weigh the same": "use_weighting",
        "rewards are SimPO's, and not AlphaPO's": "alpha",
        trainer_keys.NO_ROUTER_LOSS: "router_aux_loss_coef",
        "only the whole example's length is limited": "max_prompt_length max_completion_length",
        "nothing is generated unless you set generate.samples": "generate_during_eval",
        "records are tokenized in Upcast's way: see `upcast prepare`": "dataset_kwargs",
    },
)


def translate(keys: Keys) -> None:
    account = keys.account
    if online := _matching(keys, _ONLINE):
        account.refuse(
            f"{online[0]} belongs to GRPO, PPO or distillation, and Upcast learns only from fixed data."
        )
    options = keys.child("model_init_kwargs")
    model.set_model(keys, "model_name_or_path", "model_revision")
    options.copy("revision", "model.revision", kind=str)
    train, evaluation = trl_data.find_sources(keys)
    objective = _choose_trainer(keys, train)
    account.settings["objective.type"] = objective
    _read_precision(keys, options)
    _read_adapter(keys)
    _read_objective(keys, objective)
    trl_data.read_data(keys, train, evaluation)
    _read_tokens(keys)
    trainer_keys.set_trainer_batch(keys, _read_length(keys))
    trainer_keys.read_trainer(keys, RATES[objective], logging_steps=10)
    _read_environment(keys.child("env"))
    options.finish(trainer_keys.COMMON, Table(unsupported={"the model is as its config.json says": "*"}))
    keys.finish(_KEYS, trainer_keys.TRAINER, trainer_keys.COMMON)


def _matching(keys: Keys, patterns: str) -> list[str]:
    given = [key for key, value in keys.values.items() if value is not None]
    return [key for key in given if any(fnmatchcase(key, pattern) for pattern in patterns.split())]


def _choose_trainer(keys: Keys, train: list[Source]) -> str:
    """The command names the trainer, and the file does not."""
    account = keys.account
    if chosen := account.overrides.get("objective.type"):
        if str(chosen) not in RATES:
            account.refuse(f"for TRL, objective.type must be one of {', '.join(RATES)}.")
        return str(chosen)
    clues = [
        (f"its key {found[0]}", takers) for names, takers in _TAKEN_BY if (found := _matching(keys, names))
    ]
    if keys.text("lora_task_type") == "SEQ_CLS":
        clues.append(("its lora_task_type", {"reward"}))
    if losses := keys.names("loss_type"):
        clues.append(("its loss_type", {_LOSSES.get(losses[0], "dpo")}))
    for fields in filter(None, (source.fields for source in train)):
        if {"chosen", "rejected"} <= fields and "messages" not in fields:
            clues.append(("its data", set(RATES) - {"sft"}))
        elif {"completion", "label"} <= fields:
            clues.append(("its data", {"kto"}))
        elif "chosen" not in fields:
            clues.append(("its data", {"sft"}))
    file = account.file.absolute()
    names = {
        "its name": file.stem,
        "its folder's name": file.parent.name,
        "its output_dir": keys.text("output_dir"),
    }
    for clue, name in names.items():
        words = set(re.split("[^a-z]+", name.lower()))
        if clue == "its name" and words & {"grpo", "ppo", "rloo"} and not words & RATES.keys():
            account.refuse(
                "by its name it is for an online method, and Upcast learns only from fixed data. If it is "
                "not, add objective.type=sft or another."
            )
        clues.append((clue, words & RATES.keys() | ({"reward"} if "rm" in words else set())))
    possible = list(RATES)
    reasons: list[str] = []
    for clue, takers in clues:
        if (left := [each for each in possible if each in takers]) and left != possible:
            possible, reasons = left, [*reasons, clue]
    why = f"to judge by {' and '.join(reasons)}" if reasons else "since nothing in it points to another"
    account.say(
        Kind.ASSUMED, f"The file is for TRL's {possible[0]} trainer, {why}. If not, add objective.type=..."
    )
    return possible[0]


def _read_precision(keys: Keys, options: Keys) -> None:
    dtype = "float32"
    for section in (keys, options):
        key = section.first("dtype", "torch_dtype")
        dtype = section.choice(key, ("auto", "float32", *_STORAGE), dtype)
        is_quantised = keys.flag("load_in_4bit") or "quantization_config" in model.model_config(keys.account)
        if section.has(key) and dtype in _STORAGE and not is_quantised:
            section.set("model.storage", _STORAGE[dtype], key)
        else:
            section.unneeded(key, "the base keeps its values, and what trains is fp32")
    if keys.flag("load_in_4bit"):
        model.set_bits(keys, 4, "load_in_4bit")
        model.set_4bit_format(keys, "bnb_4bit_quant_type", "use_bnb_nested_quant", double_by_default=False)
    if keys.flag("load_in_8bit"):
        model.set_bits(keys, 8, "load_in_8bit")
    trainer_keys.set_compute(keys, _STORAGE.get(dtype, "fp32") if keys.has("bf16") else "bf16")


def _read_adapter(keys: Keys) -> None:
    if not keys.flag("use_peft"):
        keys.set("adapter.type", "full", "use_peft")
        if _matching(keys, "lora_*"):
            keys.account.say(
                Kind.ASSUMED, "Every weight trains, as in TRL: the lora_ keys need use_peft: true"
            )
        return
    keys.set("adapter.type", "lora", "use_peft")
    keys.copy("lora_r", "adapter.r", 16)
    keys.copy("lora_alpha", "adapter.lora_alpha", 32)
    keys.copy("lora_dropout", "adapter.lora_dropout", 0.05)
    model.set_peft_targets(keys)
    model.set_names(keys, "lora_modules_to_save", "adapter.modules_to_save")
    for key in ("use_rslora", "use_dora"):
        keys.copy(key, f"adapter.{key}", kind=bool)


def _read_objective(keys: Keys, objective: str) -> None:
    losses = keys.names("loss_type")
    if objective == "sft":
        if losses == ["dft"]:
            keys.unsupported("loss_type", "the loss is the plain cross-entropy, and not DFT's")
        else:
            keys.unneeded("loss_type", "the loss is the cross-entropy, computed a few rows at a time")
        return
    keys.copy("disable_dropout", "objective.disable_dropout", kind=bool)
    if objective == "reward":
        keys.copy("center_rewards_coefficient", "objective.center_rewards_coefficient")
        return
    keys.copy("beta", "objective.beta", 0.1)
    if objective in ("dpo", "simpo"):
        keys.copy("label_smoothing", "objective.label_smoothing")
    if objective == "simpo":
        if losses != ["simpo"] and (losses or "objective.type" not in keys.account.overrides):
            keys.account.refuse("of CPOTrainer's losses, Upcast has only loss_type: simpo.")
        keys.gives("objective.type", "loss_type")
        keys.copy("simpo_gamma", "objective.simpo_gamma", 0.5)
        keys.copy("cpo_alpha", "objective.cpo_alpha", 1)
    elif objective == "kto":
        keys.copy("loss_type", "objective.loss_type", kind=str)
        for key in ("desirable_weight", "undesirable_weight"):
            keys.copy(key, f"objective.{key}")
    elif objective == "dpo":
        _read_dpo(keys, losses)


def _read_dpo(keys: Keys, losses: list[str]) -> None:
    weights = keys.numbers("loss_weights")
    if added := keys.number("rpo_alpha"):  # earlier releases' name for the weight of the sft loss
        losses = losses or ["sigmoid"]
        losses, weights = [*losses, "sft"], [*(weights or [1] * len(losses)), added]
    if losses:
        keys.set("objective.loss_type", losses, "loss_type", "rpo_alpha")
    if weights:
        keys.set("objective.loss_weights", weights, "loss_weights", "rpo_alpha")
    keys.unsupported("ld_alpha", trainer_keys.NO_LENGTH_WEIGHTS)  # 0 does not turn it off
    keys.copy("discopop_tau", "objective.discopop_tau")
    if keys.text("f_divergence_type", "reverse_kl") != "reverse_kl":
        keys.unsupported("f_divergence_type", "the divergence is the reverse KL")


def _read_length(keys: Keys) -> int:
    """The length of a packed row, or 0."""
    key = keys.first("max_length", "max_seq_length")
    if key in keys.values and not keys.has(key):  # here, null is not the default
        keys.account.say(
            Kind.DIFFERS, "examples stay whole up to the model's context, and texts go in windows", key
        )
        if keys.flag("packing"):
            keys.wrong(key, "a number when packing is on")
        return 0
    length = keys.count(key, MAX_LENGTH)
    keys.set("data.max_length", length, key)
    keys.set("data.overlong", "drop" if keys.account.objective == "reward" else "truncate")
    if keys.text("truncation_mode", "keep_start") != "keep_start":
        keys.unsupported("truncation_mode", "a long example keeps its start, and loses its end")
    if not keys.flag("packing"):
        return 0
    if keys.text("packing_strategy", "bfd") not in ("bfd", "ffd"):
        keys.unsupported(
            "packing_strategy", "a long dialogue loses its end. Only plain text goes on in another row"
        )
    return length


def _read_tokens(keys: Keys) -> None:
    for key in ("eos_token", "pad_token"):
        keys.copy(key, f"model.{key}", kind=str)
    key = keys.first("chat_template_path", "chat_template")
    if key == "chat_template" or keys.text(key).endswith((".jinja", ".j2")):
        model.set_template(keys, key)
    elif keys.has(key):
        folder = places.folder_or_id(keys.account, keys.text(key))
        keys.say(
            Kind.OPEN,
            key,
            f"TRL copies the template and the added tokens of {folder}. Save its template in a file and name "
            "that. Give its tokens in model.special_tokens and model.eos_token",
            "data.chat_template",
        )


def _read_environment(env: Keys) -> None:
    if "report.to" in env.account.settings:
        env.copy(env.first("WANDB_PROJECT", "MLFLOW_EXPERIMENT_NAME"), "report.project", kind=str)
    env.finish(Table(yours={"a config sets no variables. Export those that you need before the run": "*"}))
