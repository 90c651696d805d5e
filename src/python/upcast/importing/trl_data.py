"""The data of TRL's configs, and the mixtures of the Alignment Handbook's."""

from __future__ import annotations

from .account import Keys, Kind, Table
from .sources import TEXT_ONLY, Source, files_for, hold_out, locate, set_sources, weigh

TRAIN, EVAL = "data.train", "data.eval"

# What the trainers read of a record, besides the field that dataset_text_field names.
_IDS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
_BESIDE = ("tools", "chat_template_kwargs")
_JUDGED = ("prompt", "chosen", "rejected", "completion", "label", "margin")
_JUDGED_IDS = (
    "prompt_ids",
    "chosen_ids",
    "rejected_ids",
    "completion_ids",
    "chosen_input_ids",
    "rejected_input_ids",
)
_MIXTURE = Table(unneeded={"train.seed orders the data": "seed"})


def find_sources(keys: Keys) -> tuple[list[Source], list[Source]]:
    """For training and for evaluation. TRL reads the latter only if it evaluates."""
    account = keys.account
    for key in ("dataset_streaming", "streaming"):
        if keys.flag(key):
            keys.unsupported(
                key, "the whole data set is downloaded and tokenized first, up to a source's limit"
            )
    evaluates = keys.text("eval_strategy", keys.text("evaluation_strategy", "no")) != "no"
    split, test_split = keys.text("dataset_train_split", "train"), keys.text("dataset_test_split", "test")
    name, subset = keys.text("dataset_name"), keys.text("dataset_config")
    keys.get("test_split_size")  # only a mixture uses it
    if keys.has("datasets"):
        entries = keys.children("datasets")
        sources = list(map(_mixed, entries))
        if any(entry.has("fraction") for entry in entries):
            if not all(entry.has("fraction") for entry in entries):
                account.refuse("fraction must be given for all of its datasets, or for none.")
            sources = weigh(sources, [entry.number("fraction") for entry in entries], until_one_ends=True)
        hold_out(keys, "test_split_size", sources)
        return sources, []
    if keys.has("dataset_mixture"):
        mixture = keys.child("dataset_mixture")
        sources = [_sampled(entry) for entry in mixture.children("datasets")]
        hold_out(mixture, "test_split_size", sources)
        mixture.finish(_MIXTURE)
        return sources, []
    if keys.has("dataset_mixer"):
        return _old_mixture(keys, evaluates)
    if not name:
        account.say(Kind.OPEN, "The file names no data", setting=TRAIN)
        return [], []
    keys.gives(TRAIN, "dataset_name", "dataset_config", "dataset_train_split")
    train = [locate(account, TRAIN, name, subset=subset, split=split)]
    if not evaluates:
        return train, []
    keys.gives(EVAL, "dataset_test_split")
    return train, [locate(account, EVAL, name, subset=subset, split=test_split)]


def _mixed(entry: Keys) -> Source:
    split = entry.text("split", "train")
    source = locate(
        entry.account,
        TRAIN,
        entry.text("path") or entry.wrong("path", "given"),
        subset=entry.text("name"),
        data_dir=entry.text("data_dir"),
        data_files=files_for(entry, split),
        split=split,
    )
    _select(entry, source)
    entry.gives(TRAIN, "path", "name", "data_dir", "data_files", "split", "fraction")
    entry.finish()
    return source


def _sampled(entry: Keys) -> Source:
    split = _share(entry, "weight", entry.text("split", "train"))
    name = entry.text("id") or entry.wrong("id", "given")
    source = locate(
        entry.account,
        TRAIN,
        name,
        subset=entry.text("config"),
        split=split,
        name=entry.text("config").replace("default", ""),
    )
    _select(entry, source)
    entry.gives(TRAIN, "id", "config", "split")
    entry.finish()
    return source


def _old_mixture(keys: Keys, evaluates: bool) -> tuple[list[Source], list[Source]]:
    mixer = keys.child("dataset_mixer")
    train, evaluation = [], []
    for name in mixer.values:
        for split in keys.names("dataset_splits") or ["train", "test"]:
            if "train" in split:
                train.append(locate(keys.account, TRAIN, name, split=_share(mixer, name, split)))
            elif evaluates:
                evaluation.append(locate(keys.account, EVAL, name, split=split))
    keys.gives(TRAIN, "dataset_splits")
    mixer.finish()
    return train, evaluation


def _share(keys: Keys, key: str, split: str) -> str:
    """The Handbook's weight is the share of a data set to keep."""
    keys.gives(TRAIN, key)
    if (share := keys.number(key, 1)) >= 1:
        return split
    keys.say(
        Kind.DIFFERS, key, "the first records are taken, to a whole percent, in place of a random sample"
    )
    return f"{split}[:{max(1, round(100 * share))}%]"


def _select(entry: Keys, source: Source) -> None:
    if not (columns := entry.names("columns")):
        return
    entry.gives(TRAIN, "columns")
    if source.fields is None:
        entry.say(Kind.DIFFERS, "columns", "the data is not at hand to list its other fields in `ignore`")
    source.keep_only(columns, has_turns=True)
    source.fields = set(columns)


def read_data(keys: Keys, train: list[Source], evaluation: list[Source]) -> None:
    account = keys.account
    kinds = set()
    for source in (*train, *evaluation):
        if source.has_media():
            account.refuse(TEXT_ONLY)
        if account.objective == "sft":
            kinds.add(_read_supervised(keys, source))
        else:
            source.keep_only((*_JUDGED, *_JUDGED_IDS, *_BESIDE), has_turns=True)
        source.ignore = sorted(set(source.ignore))
    set_sources(account, TRAIN, train)
    set_sources(account, EVAL, evaluation)
    if account.objective == "sft":
        _read_supervision(keys, kinds)


def _read_supervised(keys: Keys, source: Source) -> str:
    """Which kind of record TRL finds in it, or "" if that cannot be seen."""
    text = keys.text("dataset_text_field", "text")
    fields = source.fields or set()
    if "input_ids" in fields:
        source.keep_only(_IDS, has_turns=False)
        return "ids"
    if {"prompt", "completion"} <= fields:
        source.keep_only(("prompt", "completion", *_BESIDE), has_turns=True)
        return "completion"
    if fields & {"messages", "conversations"} or text in ("messages", "conversations"):
        source.keep_only(("messages", "conversations", *_BESIDE), has_turns=True)
        return "dialogue"
    if text in fields or (not fields and text != "text"):
        keys.gives(TRAIN, "dataset_text_field")
        source.map(text=text)
        source.keep_only([text], has_turns=False)
        return "text"
    return ""


def _read_supervision(keys: Keys, kinds: set[str]) -> None:
    """By default TRL learns only the completion of a prompt, but every turn of a dialogue."""
    account = keys.account
    names = ("assistant_only_loss", "completion_only_loss")
    if keys.flag(names[0]):
        keys.set("data.train_on", "completion", *names)
    elif "dialogue" in kinds or not keys.flag(names[1], True):
        keys.set("data.train_on", "all", *names)
    elif keys.flag(names[1]) or "" not in kinds:
        keys.set("data.train_on", "completion", *names)
    else:
        keys.set("data.train_on", "all", *names)
        account.say(
            Kind.ASSUMED,
            "The data, whose fields cannot be seen from here, is dialogues or plain text, of which TRL "
            "learns every token. If it has prompt and completion, add data.train_on=completion",
            setting="data.train_on",
        )
    if "text" in kinds and not keys.flag("packing"):
        account.say(
            Kind.DIFFERS, "A text over data.max_length goes on in further windows, where TRL drops the rest"
        )
