"""Passes Python's values to the program, which alone knows the keys, merges them and checks them."""

from __future__ import annotations

import enum
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from datetime import timedelta
from pathlib import Path
from typing import Any

from .errors import InputError
from .records import Records, is_records, refuse_other_tables

_DATA_KEYS = ("data.train", "data.eval", "generate.prompts")
_MOST_LEVELS = 32


class Settings:
    """`config` counts as a config file in the working directory, and `overrides` as the command line."""

    def __init__(self, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self.data: list[Records] = []
        self._layers = {
            "config": self._plain(config, "", 0),
            "overrides": self._plain({dotted(key): value for key, value in overrides.items()}, "", 0),
        }

    def override(self, key: str, value: str) -> None:
        self._layers["overrides"].pop(key, None)
        self._layers["overrides"][key] = value

    def flat(self) -> dict[str, Any]:
        """The values that were given, by their dotted keys."""
        return dict(pair for layer in self._layers.values() for pair in _leaves(layer, ""))

    def digest(self, without: Sequence[str]) -> str:
        """Of what was given, however it was spelt and ordered. Data counts once it has been written."""
        given = {key: value for key, value in self.flat().items() if key not in without}
        text = json.dumps(given, sort_keys=True, default=lambda records: records.digest)
        return hashlib.sha256(text.encode()).hexdigest()

    def arguments(self, folder: Path, with_data: bool) -> list[str]:
        """Writes the settings to `folder`, since a command line is short and other users can read it."""
        for records in self.data:
            if with_data and not records.digest:
                records.write(folder)
        for name, layer in self._layers.items():
            # The program refuses a lone surrogate, as it does any other text that is not UTF-8.
            (folder / name).write_text(_yaml(layer), encoding="utf-8", errors="surrogatepass")
        return [f"@{name}={folder / name}" for name in self._layers]

    def _plain(self, value: Any, key: str, level: int, position: str = "") -> Any:
        """A copy in JSON's types, with a Records in the place of any data."""
        if level > _MOST_LEVELS:
            raise InputError(f"{key[:100]}: values nest more than {_MOST_LEVELS} levels deep.")
        own_key = key.removeprefix("sweep.").removesuffix(".path")
        if own_key in _DATA_KEYS:
            refuse_other_tables(value, key)
            if is_records(value):
                name = own_key.partition(".")[2] + position
                self.data.append(Records(value, key, name, len(self.data)))
                return self.data[-1]
        if isinstance(value, Mapping):
            prefix = f"{key}." if key else ""
            return {
                str(name): self._plain(item, f"{prefix}{name}", level + 1, position)
                for name, item in value.items()
            }
        value = _simplified(value)
        if isinstance(value, list):
            return [
                self._plain(item, key, level + 1, f"{position}-{number}")
                for number, item in enumerate(value, 1)
            ]
        if value is None or isinstance(value, str | int | float):
            return value
        raise InputError(
            f"{key}: a setting is text, a number, a path, a list or a dict; found {type(value).__name__}."
        )


def dotted(keyword: str) -> str:
    """train__epochs is train.epochs."""
    return keyword if "." in keyword else keyword.replace("__", ".")


def _simplified(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Set):  # as PEFT keeps target_modules
        return sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's and PyTorch's


def _leaves(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _yaml(value: Any) -> str:
    """JSON, but for YAML's two differences: a long key needs a '?', and there are no surrogate pairs."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"? {_yaml(key)} : {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    return json.dumps(str(value.path) if isinstance(value, Records) else value, ensure_ascii=False)
