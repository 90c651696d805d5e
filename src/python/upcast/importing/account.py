"""The settings that an import has reached, and what became of each key of the file."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

from ..data import InputError, Json, brief


class Kind(Enum):
    """The headings of the account, in its order."""

    OPEN = "To settle before this config can train"
    ASSUMED = "Assumed"
    UNSUPPORTED = "Unsupported"
    DIFFERS = "Differs"
    YOURS = "To do yourself"
    TRANSLATED = "Translated"
    DEFAULT = "Defaults written out"
    UNNEEDED = "Unneeded"


@dataclass(frozen=True)
class Entry:
    kind: Kind
    key: str  # of the file. Empty for a remark on the whole
    text: str
    setting: str = ""  # ours: the one that it gave, or whose override settles it


@dataclass
class Account:
    file: Path
    gpus: int | None = None
    overrides: Json = field(default_factory=dict)  # of our keys
    settings: Json = field(default_factory=dict)  # by dotted key
    entries: list[Entry] = field(default_factory=list)
    unknown: set[str] = field(default_factory=set)  # keys of the file
    template: str | None = None  # a chat template that the file holds as text

    def say(self, kind: Kind, text: str, key: str = "", setting: str = "") -> None:
        if (entry := Entry(kind, key, text, setting)) not in self.entries:
            self.entries.append(entry)

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self.file} cannot be imported: {reason}")

    @property
    def objective(self) -> str:
        return str(self.settings.get("objective.type", "sft"))


@dataclass(frozen=True)
class Table:
    """Keys that need no code. Each map goes from what to say to their names or globs, between spaces."""

    unsupported: Mapping[str, str] = field(default_factory=dict)
    unneeded: Mapping[str, str] = field(default_factory=dict)
    yours: Mapping[str, str] = field(default_factory=dict)

    def rows(self) -> list[tuple[Kind, str, str]]:
        maps = {Kind.UNSUPPORTED: self.unsupported, Kind.UNNEEDED: self.unneeded, Kind.YOURS: self.yours}
        return [
            (kind, name, text)
            for kind in maps
            for text, names in maps[kind].items()
            for name in names.split()
        ]


_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Keys:
    """A map in the file. An empty value is an absent one. `finish` accounts for what nothing else has."""

    def __init__(self, values: Mapping[Any, Any], account: Account, prefix: str = "") -> None:
        self.values = {str(key): value for key, value in values.items()}
        self.account = account
        self.prefix = prefix
        self._known: set[str] = set()
        self._settled: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._known.add(key)
        value = self.values.get(key)
        return default if value is None or value in ("", [], {}) else value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def first(self, *spellings: str) -> str:
        """The first of those keys that the file has, or else the first."""
        given = [key for key in spellings if self.has(key)]
        for other in given[1:]:
            self.unneeded(other, f"{given[0]} is used in its place")
        return (given or spellings)[0]

    def wrong(self, key: str, expected: str) -> NoReturn:
        self.account.refuse(f"{self.prefix}{key} must be {expected}; found {brief(self.values.get(key))}.")

    def number(self, key: str, default: float = 0) -> float:
        """YAML 1.1 reads 1e-4 as text."""
        value = as_number(self.get(key, default))
        return self.wrong(key, "a number") if value is None else value

    def count(self, key: str, default: int = 0, least: int = 1) -> int:
        value = self.number(key, default)
        if self.has(key) and (not isinstance(value, int) or value < least):
            self.wrong(key, f"a whole number, {least} or more")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        value = _FLAGS.get(value.lower()) if isinstance(value, str) else value
        return bool(value) if value in (0, 1) else self.wrong(key, "true or false")

    def text(self, key: str, default: str = "") -> str:
        value = self.get(key, default)
        if isinstance(value, list | dict | set | bytes):
            self.wrong(key, "text")
        return "no" if value is False else str(value)  # YAML 1.1 reads `eval_strategy: no` as false

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        value = self.text(key, default).lower()
        return value if value in choices else self.wrong(key, f"one of {', '.join(choices)}")

    def names(self, key: str, separator: str | None = ",") -> list[str]:
        """A list, or one text with the separator between its items."""
        value = self.get(key, [])
        if isinstance(value, str):
            return [name.strip() for name in value.split(separator) if name.strip()] if separator else [value]
        items = value if isinstance(value, list) else [value]
        if any(item is None or isinstance(item, list | dict) for item in items):
            self.wrong(key, "a list of names")
        return [str(item) for item in items]

    def numbers(self, key: str) -> list[float]:
        values = [value for value in map(as_number, self.names(key)) if value is not None]
        return values if len(values) == len(self.names(key)) else self.wrong(key, "a list of numbers")

    def child(self, key: str) -> Keys:
        """The caller must finish it."""
        if not isinstance(value := self.get(key, {}), dict):
            self.wrong(key, "a map")
        if value:
            self._settled.add(key)
        return Keys(value, self.account, f"{self.prefix}{key}.")

    def children(self, key: str) -> list[Keys]:
        items = self.get(key, [])
        items = [items] if isinstance(items, dict) else items
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            self.wrong(key, "a list of maps")
        if items:
            self._settled.add(key)
        return [Keys(item, self.account, f"{self.prefix}{key}[{n}].") for n, item in enumerate(items)]

    def say(self, kind: Kind, key: str, text: str, setting: str = "") -> None:
        """Accounts for that key and all below it, if the file has it. No value is shown: some are secret."""
        if self.has(key):
            self._settled.add(key)
            for name in _leaves(f"{self.prefix}{key}", self.values[key]):
                self.account.say(kind, text, name, setting)

    def unneeded(self, key: str, why: str) -> None:
        self.say(Kind.UNNEEDED, key, why)

    def unsupported(self, key: str, change: str) -> None:
        self.say(Kind.UNSUPPORTED, key, change)

    def gives(self, setting: str, *keys: str) -> None:
        for key in keys:
            self.say(Kind.TRANSLATED, key, setting, setting)

    def set(self, setting: str, value: Any, *keys: str) -> None:
        """`keys` gave that value. If the file has none of them, it is the tool's default."""
        self.account.settings[setting] = value
        self.gives(setting, *keys)
        if not any(map(self.has, keys)):
            self.account.say(Kind.DEFAULT, setting, setting=setting)

    def copy(self, key: str, setting: str, default: float | str | None = None, kind: type = float) -> None:
        """Without a default, an absent key leaves the setting out. The program checks the value's range."""
        if self.has(key):
            value = self.flag(key) if kind is bool else self.text(key) if kind is str else self.number(key)
            self.set(setting, value, key)
        elif default is not None:
            self.set(setting, default)

    def finish(self, *tables: Table) -> None:
        rows = [row for table in tables for row in table.rows()]
        for key, value in self.values.items():
            if key in self._settled:
                continue
            found = next((row for row in rows if fnmatchcase(key, row[1])), None)
            is_known = found is not None or key in self._known
            if not is_known:
                self.account.unknown.add(self.prefix + key)
            if not self.has(key):
                self.account.say(Kind.UNNEEDED, "empty", self.prefix + key)
            elif found and (found[0] is not Kind.UNSUPPORTED or value not in (False, "none")):
                self.say(found[0], key, found[2])
            elif is_known:
                self.unneeded(key, "no effect beside the file's other keys" if value else "turned off")
            else:
                known = {name for _, name, _ in rows if "*" not in name} | self._known - self.values.keys()
                near = difflib.get_close_matches(key[:100], sorted(known), n=1, cutoff=0.8)
                hint = f". Is it {near[0]}?" if near else ""
                self.unsupported(key, f"unknown to the import, so whatever it did is not done{hint}")


def as_number(value: Any) -> float | None:
    """An int if it is whole."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if isinstance(value, bool) or not math.isfinite(number):
        return None
    return value if isinstance(value, int) else int(number) if number.is_integer() else number


def _leaves(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    else:
        yield name
