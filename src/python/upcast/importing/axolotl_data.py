"""Axolotl's data sets, their prompt strategies and its chat templates."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

from ..data import brief
from ..data.messages import REASONING_NAMES
from . import model, places, trainer_keys
from .account import Keys, Kind, Table
from .sources import TEXT_ONLY, Source, files_for, hold_out, locate, set_sources

_ALPACA = {"instruction": "instruction", "input": "input", "output": "output"}
_ORCA = {"question": "question", "answer": "response", "system": "system_prompt"}
# For each strategy, our fields and the record's.
_SUPERVISED = {
    **dict.fromkeys(("alpaca", "alpaca_chat", "alpaca_instruct"), _ALPACA),
    **dict.fromkeys(("alpaca_w_system", "orcamini"), _ALPACA | {"system": "system"}),
    "alpaca_chat.load_qa": {"question": "question", "answer": "answer"},
    "alpaca_chat.load_camel_ai": {"question": "message_1", "answer": "message_2"},
    "alpaca_w_system.load_open_orca": _ORCA,
    "alpaca_w_system.load_open_orca_chatml": _ORCA,
    "gpteacher": _ALPACA | {"output": "response"},
    "oasst": {"question": "INSTRUCTION", "answer": "RESPONSE"},
    "summarizetldr": {"question": "article", "answer": "summary"},
    "context_qa": {"question": "question", "context": "article", "answer": "answer"},
    "context_qa.load_v2": {"question": "question", "context": "context", "answer": "answer"},
    "metharme": {"prompt": "prompt", "completion": "generation"},
}
# The field that holds the question, under the strategies of preference training that have a fixed one.
_QUESTIONS = {
    "intel": "question",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
    "icr": "input",
    "argilla": "instruction",
}
_JUDGED = (
    "system",
    "tools",
    "chosen",
    "rejected",
    "chosen_response",
    "rejected_response",
    "completion",
    "label",
)
_ROLES = ("system", "user", "assistant", "tool")
_MARKS = ("train", "training", "weight", "train_detail", "training_detail")
_TEMPLATES = "utils/chat_templates/templates"
_OTHER_PROMPT = (
    "Axolotl's own wording around the question is not used. It goes through the tokenizer's chat template, "
    "or gets ### Instruction: and ### Response: headings if there is none"
)
_ENTRY = Table(
    unneeded={
        trainer_keys.NO_CODE: "trust_remote_code",
        trainer_keys.LOADING: "preprocess_shards",
        "it is for another type of data set": "field field_* text_column",
        "a file's name says its format, or else data.format": "ds_type input_format",
        "reasoning goes where the template reads it": "template_thinking_key split_thinking",
    },
    unsupported={
        "all of the data is read": "shards shards_idx skip",
        "records are read as they are": "input_transform conversation field_human field_model",
        "there is no distillation": "logprobs_field temperature",
    },
)


def read_data(keys: Keys) -> None:
    account = keys.account
    _read_template(keys)
    is_plain = keys.has("pretraining_dataset")
    key = keys.first("pretraining_dataset", "datasets")
    if is_plain:
        keys.say(
            Kind.DIFFERS, key, "nothing is streamed: all of it is downloaded first, up to a source's limit"
        )
    if isinstance(keys.get(key), str):
        entries = [Keys({"path": keys.text(key)}, account, f"{key}.")]
        keys.gives("data.train", key)
    else:
        entries = keys.children(key)
    if not entries:
        account.say(Kind.OPEN, "The file names no data", setting="data.train")
    train = [_source(entry, "data.train", "pretrain" if is_plain else "") for entry in entries]
    set_sources(account, "data.train", train)
    if keys.has("test_datasets"):
        set_sources(
            account, "data.eval", [_source(each, "data.eval") for each in keys.children("test_datasets")]
        )
        keys.get("val_set_size")
    else:
        hold_out(keys, "val_set_size", train)

    keys.copy("sequence_len", "data.max_length", 512)
    keys.count("sequence_len")
    has_texts = is_plain or any(entry.get("type") in ("completion", "pretrain") for entry in entries)
    excess = keys.choice("excess_length_strategy", ("drop", "truncate", "raise"), "drop")
    # Axolotl splits long texts, as `truncate` does.
    keys.set(
        "data.overlong",
        "truncate" if has_texts else excess.replace("raise", "error"),
        "excess_length_strategy",
    )
    if has_texts and excess == "drop" and len({str(entry.get("type")) for entry in entries}) > 1:
        account.say(Kind.DIFFERS, "So that long texts are split, other long examples are cut and not dropped")
    if keys.flag("train_on_inputs") and account.objective == "sft":
        keys.set("data.train_on", "all", "train_on_inputs")
    if keys.flag("curriculum_sampling"):
        keys.set("data.shuffle", False, "curriculum_sampling")
    keys.unneeded("shuffle_merged_datasets", "data.shuffle orders all sources together")
    if keys.has("chat_template_kwargs"):
        keys.set("data.template_kwargs", keys.get("chat_template_kwargs"), "chat_template_kwargs")


def _read_template(keys: Keys) -> None:
    """The config and each of its data sets may have these keys. A run has one template."""
    account = keys.account
    before = account.template, account.settings.get("data.chat_template")
    name = keys.text("chat_template", "tokenizer_default")
    if keys.has("chat_template_jinja"):
        model.set_template(keys, "chat_template_jinja")
        keys.gives("data.chat_template", "chat_template")
    elif name == "tokenizer_default":
        keys.unneeded("chat_template", "the tokenizer's template is the default")
    elif file := _named_template(keys, name):
        keys.set("data.chat_template", str(file), "chat_template")
    else:
        keys.say(
            Kind.DIFFERS, "chat_template", f"Axolotl's {brief(name)} is not at hand, so {model.OWN_TEMPLATE}"
        )
    if any(before) and before != (account.template, account.settings.get("data.chat_template")):
        account.say(
            Kind.OPEN, "It has several chat templates, and a run has one", setting="data.chat_template"
        )


def _named_template(keys: Keys, name: str) -> Path | None:
    """In the checkout of Axolotl that holds the config, or in its installed package."""
    if not re.fullmatch(r"\w+", name):
        return None
    package = importlib.util.find_spec("axolotl")
    folders = [*((package and package.submodule_search_locations) or []), "src/axolotl"]
    return next(
        filter(None, (places.find(keys.account, f"{each}/{_TEMPLATES}/{name}.jinja") for each in folders)),
        None,
    )


def _source(entry: Keys, setting: str, default_type: str = "") -> Source:
    account = entry.account
    split = entry.text("split", "train")
    path = entry.text("path") or entry.wrong("path", "given")
    kind = entry.get("type", default_type)
    if kind == "_synthetic":
        account.refuse("its data is random tokens, for a benchmark.")
    form, found = entry.text("ds_type"), places.find(account, path)
    if form and entry.has("data_files") and not found and not re.fullmatch(r"[^/.]+/[^/]+", path):
        path = form
    if form in ("json", "csv", "parquet") and found and found.suffix in (".txt", ".data", ".dat"):
        entry.set("data.format", form, "ds_type")
    source = locate(
        account,
        setting,
        path,
        split=split,
        subset=entry.text("name"),
        data_files=files_for(entry, split),
        revision=entry.text("revision"),
    )
    entry.gives(setting, "path", "name", "data_files", "split", "revision")
    if kind == "chat_template" and source.has_media():
        account.refuse(TEXT_ONLY)
    _read_template(entry)
    if isinstance(kind, dict):
        _user_defined(entry.child("type"), source)
    elif account.objective != "sft":
        _judged(entry, source, entry.text("type"))
    else:
        _supervised(entry, source, entry.text("type", default_type))
    entry.finish(_ENTRY)
    return source


def _supervised(entry: Keys, source: Source, kind: str) -> None:
    kind = kind.partition(":")[0]
    entry.gives(source.setting, "type")
    if kind in ("chat_template", "sharegpt"):
        messages = entry.text("field_messages", "messages" if kind == "chat_template" else "conversations")
        tools = entry.text("field_tools", "tools")
        source.map(tools=tools)
        _dialogue(entry, source, messages)
        source.keep_only([messages, tools], has_turns=True)
        entry.gives(source.setting, "field_tools")
    elif kind in ("completion", "pretrain"):
        key = entry.first("field", "text_column")
        source.map(text=entry.text(key, "text"))
        source.keep_only(["text"], has_turns=False)
        entry.gives(source.setting, key)
    elif fields := _SUPERVISED.get(kind) or _SUPERVISED.get(kind.partition(".")[0]):
        source.map(**fields)
        source.keep_only(fields.values(), has_turns=False)
        entry.say(Kind.DIFFERS, "type", _OTHER_PROMPT)
    elif kind not in ("", "input_output"):  # ids, and segments
        _unknown(entry, kind)


def _unknown(entry: Keys, kind: str) -> None:
    entry.unsupported(
        "type",
        f"the strategy {brief(kind)} is not run, so the records are read by their fields' names. Check what "
        "`upcast prepare` shows, and map other names in the source's columns",
    )


def _dialogue(entry: Keys, source: Source, messages: str) -> None:
    setting = source.setting
    if messages != "conversations":
        source.map(messages=messages)
    mappings = entry.child("message_property_mappings")
    for ours in ("role", "content"):
        theirs = mappings.text(ours, entry.text(f"message_field_{ours}", ours))
        if theirs not in ("from", "value"):
            source.map(**{ours: theirs})
        mappings.gives(setting, ours)
        entry.gives(setting, f"message_field_{ours}")
    mappings.finish(Table(unsupported={"a message's other fields keep their names": "*"}))
    roles = entry.child("roles")
    for role in _ROLES:
        for spelling in roles.names(role):
            source.require_role(spelling, role)
        roles.unneeded(role, "the usual spellings of a role are all read")
    roles.finish(Table(unsupported={"the roles are system, user, assistant and tool": "*"}))
    entry.gives(setting, "field_messages")
    if entry.flag("drop_system_message"):
        source.ignore.append("system")
        entry.gives(setting, "drop_system_message")
    if set(entry.names("roles_to_train")) - {"assistant", "gpt", "model"}:
        entry.unsupported(
            "roles_to_train", "only the assistant's turns are learned, or all under data.train_on: all"
        )
    else:
        entry.unneeded("roles_to_train", "the assistant's turns are learned")
    for key in ("train_on_eos", "train_on_eot"):
        if entry.text(key, "turn") == "turn":
            entry.unneeded(key, "each learned turn has its end token")
        else:
            entry.unsupported(key, "the end token of each of the assistant's turns is learned, and no other")
    for key, known in {
        "field_thinking": REASONING_NAMES,
        "message_field_training": _MARKS,
        "message_field_training_detail": _MARKS,
    }.items():
        if entry.text(key, known[0]) in known:
            entry.unneeded(key, "Upcast reads a field of that name")
        else:
            entry.say(
                Kind.OPEN,
                key,
                f"Upcast would not read that field. Rename it in the data, to one of {', '.join(known[:5])}",
                setting,
            )


def _judged(entry: Keys, source: Source, kind: str) -> None:
    family, _, variant = kind.partition(".")
    entry.gives(source.setting, "type", "field_chosen", "field_rejected")
    source.map(chosen=entry.text("field_chosen"), rejected=entry.text("field_rejected"))
    asked = ["instruction", "input", "question"]
    if family == "bradley_terry":
        asked = ["input"]
    elif "chat_template" in kind:
        asked = ["prompt", entry.text("field_messages", "messages")]
        _dialogue(entry, source, asked[1])
    elif family in ("chatml", "llama3"):
        asked = [_QUESTIONS[variant]] if variant in _QUESTIONS else asked
        if asked == ["prompt"]:  # under its own name, it would get no template
            source.map(question="prompt")
        entry.say(Kind.DIFFERS, "type", f"in place of the fixed {brief(family)} format, {model.OWN_TEMPLATE}")
    elif family in ("", "passthrough"):
        asked = ["prompt"]
    else:
        return _unknown(entry, kind)
    return source.keep_only([*asked, *_JUDGED], has_turns=True)


def _user_defined(kind: Keys, source: Source) -> None:
    is_supervised = kind.account.objective == "sft"
    names = (
        ("instruction", "input", "output")
        if is_supervised
        else ("prompt", "chosen", "rejected", "completion", "label")
    )
    fields = {name: kind.text(f"field_{name}", name) for name in (*names, "system")}
    kind.gives(source.setting, *(f"field_{name}" for name in fields))
    if source.fields is not None:  # Axolotl takes a missing one for empty
        fields = {
            ours: theirs for ours, theirs in fields.items() if theirs in source.fields or ours == names[0]
        }
    if not is_supervised and kind.text("prompt_format", "{prompt}") != "{prompt}":
        fields["question"] = fields.pop("prompt")
    source.map(**fields)
    source.keep_only(fields.values(), has_turns=False)
    if is_supervised:
        kind.account.say(Kind.DIFFERS, _OTHER_PROMPT, kind.prefix[:-1])
    for key in ("prompt", "chosen", "rejected", "completion"):
        if kind.get(f"{key}_format") == f"{{{key}}}":
            kind.unneeded(f"{key}_format", "the field is used as it is")
    kind.finish(
        Table(unsupported={f"that wording is not used: {model.OWN_TEMPLATE}": "*format system_prompt"})
    )
