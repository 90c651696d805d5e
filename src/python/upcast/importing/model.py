"""The model, its adapter and the outputs, in the terms that the three tools share."""

from __future__ import annotations

import json
import os
import re
import shlex
from pathlib import Path

from ..data import Json, brief
from . import places
from .account import Account, Keys, Kind

ALL_LINEAR = "all-linear"
OWN_TEMPLATE = (
    "prompts go through the tokenizer's own chat template, or data.chat_template. Compare the text that "
    "`upcast prepare` shows. A base model without a template needs one for dialogues"
)

# What PEFT adapts when no module is named. It is q_proj and v_proj for the other families that it knows.
_PEFT_TARGETS: dict[str, list[str] | str] = {
    "t5": ["q", "v"],
    "gpt2": ["c_attn"],
    "gemma4": r".*language_model\..*\.(q_proj|v_proj)",
    "nemotron_h": ["q_proj", "k_proj", "v_proj", "o_proj"],
}


def set_model(keys: Keys, key: str, revision: str) -> None:
    account = keys.account
    if keys.has(key):
        keys.set("model.path", places.folder_or_id(account, keys.text(key)), key)
    else:
        account.say(Kind.OPEN, f"The file has no {key}", setting="model.path")
    keys.copy(revision, "model.revision", kind=str)


def model_config(account: Account) -> Json:
    """Empty if it is out of reach. The program judges one that is malformed."""
    file = places.model_file(account, "config.json")
    try:
        config = json.loads(file.read_bytes()) if file else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def set_output(keys: Keys, default: str | None = None) -> None:
    if not (name := keys.text("output_dir", default or "")):
        return
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    is_ours = os.path.exists(folder / "config.yaml") and os.path.exists(folder / "metrics.jsonl")
    if os.path.isdir(folder) and os.listdir(folder) and not is_ours:
        keys.account.say(Kind.DIFFERS, f"{folder} already holds files, so the run gets another folder")
        folder = folder / "upcast" if folder == Path.cwd() else Path(f"{folder}-upcast")
    keys.set("output", str(folder), "output_dir")


def set_bits(keys: Keys, bits: int, *names: str) -> None:
    """The first of `names` asks for bitsandbytes' quantisation."""
    if bits == 4:
        keys.set("model.storage", "nf4", *names)
    else:
        keys.unsupported(
            names[0],
            f"there is no {bits}-bit integer storage, so the base is held as it is on disk, which takes more "
            "memory. model.storage=fp8_e4m3 or nf4 takes less",
        )


def set_4bit_format(keys: Keys, kind: str, double: str, double_by_default: bool) -> None:
    if keys.choice(kind, ("nf4", "fp4"), "nf4") == "nf4":
        keys.gives("model.storage", kind)
    else:
        keys.unsupported(kind, "the base is quantised to NF4, and not to FP4")
    if keys.flag(double, double_by_default):
        keys.gives("model.storage", double)
    else:
        remark = "NF4's scales are always quantised too, which rounds the base a little more"
        keys.account.say(Kind.DIFFERS, remark, keys.prefix + double)


def set_targets(keys: Keys, key: str, names: list[str]) -> None:
    """A single name that is no module's name is a regular expression."""
    if names in (["all"], [ALL_LINEAR]):
        keys.set("adapter.target_modules", ALL_LINEAR, key)
    elif len(names) == 1 and not re.fullmatch(r"[\w.]+", names[0]):
        keys.set("adapter.target_modules", names[0], key)
    else:
        keys.set("adapter.target_modules", list(dict.fromkeys(names)), key)


def set_peft_targets(keys: Keys) -> None:
    """Axolotl and TRL have the same two keys."""
    account = keys.account
    names = keys.names("lora_target_modules", None)
    if len(names) == 1 and re.fullmatch(r"[\w., ]+", names[0]):
        names = names[0].replace(",", " ").split()
    if parameters := keys.names("lora_target_parameters"):
        keys.set("adapter.target_parameters", parameters, "lora_target_parameters")
        if account.settings.pop("adapter.lora_dropout", 0):
            keys.unsupported("lora_dropout", "an adapter with target_parameters has no dropout")
    if names or parameters:
        return set_targets(keys, "lora_target_modules", names)
    family = model_config(account).get("model_type")
    keys.set("adapter.target_modules", _PEFT_TARGETS.get(str(family), ["q_proj", "v_proj"]))
    return None


def set_names(keys: Keys, key: str, setting: str) -> None:
    if names := keys.names(key):
        keys.set(setting, list(dict.fromkeys(names)), key)


def start_from(keys: Keys, key: str, folder: str, unused: str) -> None:
    """`unused` names the keys that describe a new adapter."""
    if places.is_hub_id(keys.account, folder) and "/" in folder:
        keys.account.say(
            Kind.YOURS,
            f"{brief(folder)} is no folder here. If it is on the Hub, download it to adapter.init_from: "
            f"hf download {shlex.quote(folder)} --local-dir {shlex.quote(folder)}",
        )
    keys.set("adapter.init_from", str(places.local(keys.account, folder)), key)
    for name in unused.split():
        keys.unneeded(name, "the starting adapter has its own settings")


def add_tokens(keys: Keys, key: str, setting: str, tokens: list[str]) -> None:
    settings = keys.account.settings
    listed = [*settings.get("model.new_tokens", []), *settings.get("model.special_tokens", [])]
    if new := [token for token in dict.fromkeys(tokens) if token not in listed]:
        settings[setting] = [*settings.get(setting, []), *new]
    keys.gives(setting, key)


def set_template(keys: Keys, key: str) -> None:
    """The key holds Jinja, or the path of a file of it."""
    text = keys.text(key)
    if "{{" in text or "{%" in text:
        keys.account.template = text
        keys.gives("data.chat_template", key)
    elif text:
        keys.set("data.chat_template", str(places.local(keys.account, text)), key)


def set_trackers(keys: Keys, trackers: list[str], *names: str) -> None:
    if ours := [name for name in ("wandb", "mlflow") if name in trackers]:
        keys.set("report.to", ours, *names)


def suggest_push(keys: Keys, *names: str) -> None:
    output = keys.account.overrides.get("output") or keys.account.settings.get("output", "RUN_DIR")
    repo = keys.text("hub_model_id") or Path(str(output)).name
    command = shlex.join(["upcast", "push", str(output), repo])
    for name in names:
        keys.say(Kind.YOURS, name, f"nothing is uploaded during the run. After it, privately: {command}")
