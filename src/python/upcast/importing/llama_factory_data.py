"""LLaMA-Factory's data sets, which a config names and dataset_info.json describes."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from ..data import brief
from . import model, places
from .account import Keys, Kind, Table
from .reading import read_map
from .sources import TEXT_ONLY, Source, hold_out, locate, set_sources, weigh

_INFO = "dataset_info.json"
_DEFAULT_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
_BESIDE = {
    "system": "system",
    "tools": "tools",
    "chosen": "chosen",
    "rejected": "rejected",
    "kto_tag": "label",
}
_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
}
_ENTRY = Table(
    unneeded={"the first place that Upcast can read is used": "ms_hub_url om_hub_url file_name file_sha1"}
)


def read_data(keys: Keys, stage: str) -> None:
    account = keys.account
    train, evaluation = _sources(keys, stage)
    if not keys.has("dataset"):
        account.say(Kind.OPEN, "The file names no dataset", setting="data.train")
    if most := keys.count("max_samples"):
        for source in (*train, *evaluation):
            source.cut(most)
        keys.gives("data.train", "max_samples")
    train = _mix(keys, train)
    set_sources(account, "data.train", train)
    set_sources(account, "data.eval", evaluation)
    if not keys.has("eval_dataset"):
        hold_out(keys, "val_size", train)
    keys.get("val_size")

    keys.copy("cutoff_len", "data.max_length", 2048)
    keys.set("data.overlong", "truncate")
    if stage == "pt":
        keys.unneeded("template", "plain text has no template")
    else:
        keys.say(
            Kind.DIFFERS, "template", f"in place of {brief(keys.text('template'))}, {model.OWN_TEMPLATE}"
        )
        account.say(
            Kind.DIFFERS, "A long example loses its end, where LLaMA-Factory shortens both prompt and answer"
        )
    if keys.flag("train_on_prompt") and stage == "sft":
        keys.set("data.train_on", "all", "train_on_prompt")
    if keys.flag("disable_shuffling"):
        keys.set("data.shuffle", False, "disable_shuffling")
    if keys.has("enable_thinking"):
        keys.set("data.template_kwargs", {"enable_thinking": keys.flag("enable_thinking")}, "enable_thinking")


def _mix(keys: Keys, train: list[Source]) -> list[Source]:
    strategy = keys.choice(
        "mix_strategy", ("concat", "interleave_under", "interleave_over", "interleave_once"), "concat"
    )
    weights = keys.numbers("interleave_probs")
    if weights and len(weights) != len(keys.names("dataset")):
        keys.wrong("interleave_probs", "one number for each name in dataset")
    keys.gives("data.train", "mix_strategy", "interleave_probs")
    if len(train) > 1 and (weights or strategy != "concat"):
        return weigh(train, weights or [1] * len(train), until_one_ends=strategy == "interleave_under")
    return train


def _sources(keys: Keys, stage: str) -> tuple[list[Source], list[Source]]:
    account = keys.account
    folder = keys.text("dataset_dir", "data")
    keys.gives("data.train", "dataset", "dataset_dir")
    keys.gives("data.eval", "eval_dataset")
    lists = {"data.train": keys.names("dataset"), "data.eval": keys.names("eval_dataset")}
    file = None
    if folder == "ONLINE":
        described = {name: {"hf_hub_url": name} for names in lists.values() for name in names}
    else:
        is_remote = folder.startswith("REMOTE:")
        file = (
            places.hub_file(folder[7:], _INFO, None, "dataset")
            if is_remote
            else places.find(account, os.path.join(folder, _INFO))
        )
        described = read_map(file, account) if file else {}
    found: dict[str, list[Source]] = {setting: [] for setting in lists}
    for setting, names in lists.items():
        for name in names:
            if name in described:
                entry = Keys(described, account, f"{_INFO}:").child(name)
                found[setting].append(_source(entry, setting, name, file.parent if file else Path(), stage))
                continue
            source = Source(account, setting, name)
            source.unreadable(
                f"it is not in {file}"
                if file
                else f"{brief(folder)} has no {_INFO} that can be read from here. "
                "Import from LLaMA-Factory's working directory, or add dataset_dir=FOLDER"
            )
            found[setting].append(source)
    return found["data.train"], found["data.eval"]


def _source(entry: Keys, setting: str, name: str, folder: Path, stage: str) -> Source:
    account = entry.account
    columns = entry.child("columns")
    if any(map(columns.has, ("images", "videos", "audios"))):
        account.refuse(TEXT_ONLY)
    split = entry.text("split", "train")
    if entry.has("hf_hub_url"):
        source = locate(
            account,
            setting,
            entry.text("hf_hub_url"),
            split=split,
            subset=entry.text("subset"),
            data_dir=entry.text("folder"),
            name=name,
        )
        entry.gives(setting, "hf_hub_url")
    elif entry.has("file_name"):
        path = folder / entry.text("file_name")
        files = [os.path.join(glob.escape(str(path)), "*") if path.is_dir() else str(path)]
        source = locate(account, setting, "json", data_files=files, split=split, name=name)
        entry.gives(setting, "file_name")
    else:
        source = Source(account, setting, name)
        source.unreadable(
            f"Upcast reads local files and Hugging Face's Hub. Download it, and name the file in {setting}"
        )
        for key in ("script_url", "cloud_file_name"):
            entry.unsupported(key, "no script is run, and no bucket is read")
    entry.gives(setting, "split", "subset", "folder", "formatting", "ranking")
    if samples := entry.count("num_samples"):
        source.cut(samples)
        entry.say(
            Kind.DIFFERS,
            "num_samples",
            "the first records are taken, not a random sample, and none is repeated",
        )
    _map_columns(entry, columns, source, stage)
    entry.finish(_ENTRY)
    return source


def _map_columns(entry: Keys, columns: Keys, source: Source, stage: str) -> None:
    has_turns = entry.choice("formatting", ("alpaca", "sharegpt", "openai"), "alpaca") != "alpaca"
    # With any columns given, the query has no default.
    defaults = _DEFAULT_COLUMNS | ({"query": ""} if columns.values else {})
    if stage == "pt" and not has_turns:
        read = {"prompt": "text"}
    else:
        read = ({"messages": "messages"} if has_turns else _ALPACA) | _BESIDE
        if entry.flag("ranking"):
            read.pop("response", None)
    fields = {ours: columns.text(key, defaults.get(key, "")) for key, ours in read.items()}
    columns.gives(source.setting, *read)
    columns.finish(
        Table(
            unneeded={"this kind of record has no such field": f"messages {' '.join([*_ALPACA, *_BESIDE])}"}
        )
    )
    source.map(**{ours: theirs for ours, theirs in fields.items() if theirs != "conversations"})
    source.keep_only(filter(None, fields.values()), has_turns)
    if fields.get("input") and fields["input"] in (source.fields or [fields["input"]]):
        entry.account.say(
            Kind.DIFFERS, "A blank line stands between an instruction and its input, in place of a line break"
        )

    tags = entry.child("tags")
    for ours, usual in {"role": "from", "content": "value"}.items():
        if (theirs := tags.text(f"{ours}_tag", usual)) != usual:
            source.map(**{ours: theirs})
    for key, role in _TAGS.items():
        if tags.has(key):
            source.require_role(tags.text(key), role)
    if tags.text("function_tag", "function_call") not in ("function_call", "tool_call", "tool_calls"):
        tags.unsupported("function_tag", "a call needs the role function_call, or the field tool_calls")
    tags.gives(source.setting, "role_tag", "content_tag")
    tags.finish(
        Table(unneeded={"the usual spellings of a role are all read": f"function_tag {' '.join(_TAGS)}"})
    )
