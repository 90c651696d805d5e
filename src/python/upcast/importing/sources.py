"""Turns what `datasets.load_dataset` would be given into an entry of data.train or data.eval."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import yaml

from ..data import InputError, Json, RecordError, brief
from ..data.messages import TurnReader
from ..data.readers import read_records
from ..data.records import RecordParser
from ..data.splits import files_of_split
from ..data.values import Notes, decoded
from . import places
from .account import Account, Keys, Kind

MEDIA = {"image", "images", "video", "videos", "audio", "audios"}
TEXT_ONLY = "its data has images, video or sound, and Upcast trains on text alone."

_BUILDERS = ("json", "csv", "parquet", "text", "arrow")
_ENDINGS = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|txt|md|arrow)(\.(gz|bz2|xz))?$", re.IGNORECASE)
_RECORDS_SEEN = 200
# A name in `ignore` applies within dialogues too.
_IN_DIALOGUES = {
    *("role", "content", "from", "value", "text", "type", "name", "system", "user", "assistant", "tool"),
    *("reasoning", "reasoning_content", "thinking", "tool_calls", "weight", "train", "training"),
}


@dataclass
class Source:
    account: Account
    setting: str  # data.train or data.eval
    name: str
    paths: list[str] = field(default_factory=list)  # none if it cannot be read
    fields: set[str] | None = None  # of its records, where they can be seen
    seen: list[Any] = field(default_factory=list)  # its first records, if it is local
    columns: dict[str, str] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)
    weight: float | None = None
    limit: int | None = None

    def unreadable(self, reason: str) -> None:
        self.account.say(Kind.OPEN, f"{brief(self.name)}: {reason}", setting=self.setting)

    def map(self, **columns: str) -> None:
        """A field that has our name is not mapped, since every record would then need it."""
        self.columns |= {ours: theirs for ours, theirs in columns.items() if theirs and theirs != ours}

    def keep_only(self, used: Iterable[str], has_turns: bool) -> None:
        """Those tools pass over every other field, where Upcast would read some and refuse others."""
        kept = {name.lower() for name in (*used, *self.columns, *self.columns.values())}
        others = {name for name in self.fields or () if name.lower() not in kept}
        values = [
            decoded(value) for record in self.seen if isinstance(record, dict) for value in record.values()
        ]
        has_turns &= not self.seen or any(isinstance(value, list | dict) for value in values)
        if has_turns and "system" in others and "system" not in self.ignore:
            self.account.say(Kind.DIFFERS, f"{brief(self.name)}: Upcast also reads its field 'system'")
        self.ignore += sorted(others - _IN_DIALOGUES if has_turns else others)

    def require_role(self, spelling: str, role: str) -> None:
        try:
            turns = TurnReader({}, (), Notes()).read([{"role": spelling, "content": "-"}], "")
        except RecordError:
            turns = []
        if [turn.role for turn in turns] != [role]:
            self.unreadable(
                f"Upcast does not read the role {brief(spelling)} as {role}. Rename it in the data"
            )

    def cut(self, most: int) -> None:
        self.limit = min(most, self.limit or most)

    def size(self) -> int | None:
        """The number of its records, if they are at hand."""
        return (
            None
            if self.fields is None or self.is_remote()
            else sum(1 for _ in islice(self.records(), self.limit))
        )

    def has_media(self) -> bool:
        return any(map(_has_media_part, self.seen)) or bool(MEDIA & (self.fields or set()))

    def is_remote(self) -> bool:
        return any(path.startswith("hf://") for path in self.paths)

    def records(self) -> Iterator[Any]:
        settings = {
            "format": self.account.settings.get("data.format", "auto"),
            "objective": "sft",
            "text_unit": "line",
        }
        for pattern in self.paths:
            for path in [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True)):
                with open(path, "rb") as file:
                    parser = _AnyTable({}, (), Notes())
                    yield from (record for _, record in read_records(file, path, settings, parser, Notes()))

    def entry(self) -> Json:
        entry = {"path": self.paths[0] if len(self.paths) == 1 else self.paths, "name": self.name}
        extras = {"columns": self.columns, "ignore": self.ignore, "weight": self.weight, "limit": self.limit}
        return entry | {key: value for key, value in extras.items() if value}


class _AnyTable(RecordParser):
    """Takes a table's first row for its header, whatever the names."""

    def recognised(self, names: list[str]) -> int:
        return len(names)


def locate(
    account: Account,
    setting: str,
    path: str,
    *,
    split: str = "train",
    subset: str = "",
    data_dir: str = "",
    data_files: Sequence[str] = (),
    revision: str = "",
    name: str = "",
) -> Source:
    label = data_files[0] if path in _BUILDERS and data_files else path
    label = _ENDINGS.sub("", Path(label.partition("?")[0]).name).strip("*")
    source = Source(account, setting, name or label or "data")
    first = re.fullmatch(r"(\w+)\[0?:(\d+)\]", split.replace(" ", ""))
    if first and int(first[2]):
        split, source.limit = first[1], int(first[2])
    if any("://" in each and not each.startswith("hf://") for each in (path, *data_files)):
        source.unreadable(
            f"Upcast reads local files and the Hub. Download it, and name the file in {setting}"
        )
    elif path in _BUILDERS and data_files:
        _on_disk(source, [os.path.join(data_dir, file) for file in data_files], split)
    elif path.startswith("hf://"):
        _on_disk(source, [path], split)
    elif places.is_hub_id(account, path) and not _ENDINGS.search(path) and path not in _BUILDERS:
        _on_hub(source, path, revision, {"name": subset, "data_dir": data_dir, "split": split}, data_files)
    elif not (place := places.local(account, data_dir if path in _BUILDERS else path)).is_dir():
        _on_disk(source, [str(place)], split)
    elif data_files:
        inside = [place / data_dir / file for file in data_files]
        found = [
            str(each) if glob.glob(str(each)) else file for each, file in zip(inside, data_files, strict=True)
        ]
        _on_disk(source, found, split)
    else:
        _in_folder(source, place, subset, "" if path in _BUILDERS else data_dir, split)
    return source


def _on_hub(
    source: Source, repo: str, revision: str, query: dict[str, str], data_files: Sequence[str]
) -> None:
    if "/" not in repo:
        return source.unreadable("it is no local file, and a data set on the Hub is named OWNER/NAME")
    address = f"hf://datasets/{repo}" + (f"@{quote(revision, safe='')}" if revision else "")
    if data_files and query["split"] == "train":
        source.paths = [f"{address}/{os.path.join(query['data_dir'], file)}" for file in data_files]
        return None
    pairs = [*query.items(), *(("data_files", file) for file in data_files)]
    source.paths = [f"{address}?{urlencode([pair for pair in pairs if pair[1]], safe='[]:/*')}"]
    if not data_files and not query["data_dir"]:
        source.fields = _fields_on_card(repo, revision, query["name"])
    return None


def _fields_on_card(repo: str, revision: str, subset: str) -> set[str] | None:
    from huggingface_hub import metadata_load

    try:
        card = places.hub_file(repo, "README.md", revision or None, "dataset")
        described = (card and metadata_load(card)) or {}
        subsets = described["dataset_info"]
        subsets = subsets if isinstance(subsets, list) else [subsets]
        named = [each for each in subsets if each.get("config_name", "default") == (subset or "default")]
        (chosen,) = named if subset or len(subsets) > 1 else subsets
        return {str(feature["name"]) for feature in chosen["features"]}
    except (KeyError, TypeError, AttributeError, ValueError, yaml.YAMLError):  # a card need not list them
        return None


def _in_folder(source: Source, folder: Path, subset: str, data_dir: str, split: str) -> None:
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        return source.unreadable(
            "Upcast does not read the folders of save_to_disk. Write it with "
            f"datasets.load_from_disk(FOLDER).to_parquet(FILE), and name that file in {source.setting}"
        )
    try:
        files = files_of_split(folder, split.partition("[")[0], name=subset, data_dir=data_dir)
    except InputError as error:
        return source.unreadable(str(error).rstrip("."))
    return _on_disk(source, [str(folder / file) for file in files], split)


def _on_disk(source: Source, files: Sequence[str], split: str) -> None:
    account = source.account
    source.paths = [file if file.startswith("hf://") else str(places.local(account, file)) for file in files]
    if not source.is_remote():
        try:
            seen = list(islice(source.records(), _RECORDS_SEEN))
        except (InputError, OSError) as error:
            return source.unreadable(str(error).rstrip("."))
        if any(isinstance(record, str) for record in seen):
            account.settings["data.text_unit"] = "line"
            account.say(Kind.DEFAULT, "data.text_unit", setting="data.text_unit")
        names = [record if isinstance(record, dict) else ["text"] for record in seen]
        source.fields = {str(name) for each in names for name in each} or None
        source.seen = seen
    share = re.fullmatch(r"\w+\[(?:0%?)?:(\d+)%\]", split.replace(" ", ""))
    if share and (size := source.size()):
        source.limit = max(1, round(int(share[1]) * size / 100))
    elif not re.fullmatch(r"\w+", split):
        source.unreadable(
            f"of a file, Upcast can take only the first records, and the split is {brief(split)}. "
            "Save those records in a file of their own, or give the source a limit"
        )
    return None


def _has_media_part(record: Any) -> bool:
    messages = record.get("messages") if isinstance(record, dict) else None
    contents = (
        [each.get("content") for each in messages if isinstance(each, dict)]
        if isinstance(messages, list)
        else []
    )
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return any(
        isinstance(part, dict) and str(part.get("type")).removesuffix("_url") in MEDIA for part in parts
    )


def files_for(keys: Keys, split: str) -> list[str]:
    """`data_files` is a file, a list of them, or a map from splits to those."""
    if not isinstance(keys.get("data_files"), dict):
        return keys.names("data_files", None)
    by_split = Keys(keys.get("data_files"), keys.account, f"{keys.prefix}data_files.")
    return by_split.names(split.partition("[")[0], None) or keys.wrong(
        "data_files", f"given for {brief(split)}"
    )


def set_sources(account: Account, setting: str, sources: Collection[Source]) -> None:
    taken: set[str] = set()
    for source in sources:
        stem, number = source.name[:24] if len(source.name.encode(errors="replace")) > 90 else source.name, 1
        source.name = stem
        while source.name in {*taken, "end", "nll"}:  # the last two are parts of metrics' names
            number += 1
            source.name = f"{stem}-{number}"
        taken.add(source.name)
    if entries := [source.entry() for source in sources if source.paths]:
        account.settings[setting] = entries


def weigh(sources: Sequence[Source], weights: Sequence[float], until_one_ends: bool) -> list[Source]:
    """Those with a weight above 0. If the mixture ends with its first source, the others lose their rest."""
    for source, weight in zip(sources, weights, strict=True):
        source.weight = weight
    kept = [source for source in sources if source.weight]
    sizes = [source.size() or 0 for source in kept] if until_one_ends else []
    if sizes and all(sizes):
        rounds = min(size / (source.weight or 1) for source, size in zip(kept, sizes, strict=True))
        for source, size in zip(kept, sizes, strict=True):
            if (share := max(1, round(rounds * (source.weight or 1)))) < size:
                source.cut(share)
                remark = "The mixture ends when one source does, so the others have limits"
                source.account.say(Kind.DIFFERS, remark)
    elif len(kept) > 1:
        remark = "An epoch is as long as all sources together, and may repeat some: see `upcast prepare`"
        kept[0].account.say(Kind.DIFFERS, remark)
    return kept


def hold_out(keys: Keys, key: str, sources: Collection[Source]) -> None:
    """The key is a fraction of the training data, or a number of its records."""
    if (share := keys.number(key)) <= 0:
        return
    if share >= 1:
        sizes = [source.size() for source in sources]
        if not sizes or None in sizes:
            keys.account.settings["data.eval"] = 0.01
            keys.unsupported(key, "Upcast holds out a share, and the data is not at hand to count: it is 1%")
            return
        share /= max(1, sum(filter(None, sizes)))
    keys.set("data.eval", share, key)
    keys.say(Kind.DIFFERS, key, "other records are held out, so the evaluation loss is not comparable")
