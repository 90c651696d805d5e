"""A classifier's classes: what a record's label means, and the names that the training data implies."""

from __future__ import annotations

import re
import unicodedata
from contextlib import closing
from typing import Any

from . import InputError, Json, RecordError, at_record, brief
from .judged_records import UNLABELLED, JudgedParser
from .readers import read_files
from .values import ClassIndex, Notes, decoded, is_given

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_GAP = re.compile(r"NaN|#N/A|#[A-Z/0]+[!?]")  # what tables write where they have no value
_FEW_CLASSES = 100  # more than these must be borne out by the data
_MOST_CLASSES = 100_000


class Classes:
    """`names` is empty while they are being found."""

    def __init__(self, names: list[str], ignore: list[str]) -> None:
        self._names = names
        self._indices = {name: index for index, name in enumerate(names)}
        self._drops_unlabelled = UNLABELLED in map(str.lower, ignore)
        # Under the names 1 to 5, a label of 1 cannot also mean the second class.
        self._takes_indices = all(
            name == str(n) or not _NUMBER.fullmatch(name) for n, name in enumerate(names)
        )

    def read(self, value: Any) -> str | int | None:
        """A name or a whole number. None for a record that has no label, and is dropped."""
        if isinstance(value, ClassIndex):
            return value if value >= 0 else None
        if isinstance(decoded(value), list | dict) and not (
            isinstance(value, str) and value in self._indices
        ):
            raise RecordError(
                f"its label is {brief(value)}. A classifier takes one class for each record, and several at "
                "once (multi-label) are not supported."
            )
        text = str(value).strip() if is_given(value) else ""
        if text in self._indices:
            return text
        text = "" if _GAP.fullmatch(text) else unicodedata.normalize("NFC", text)
        whole = _NUMBER.fullmatch(text)
        if whole and float(text).is_integer():  # pandas writes 1.0 in a column that has a gap
            text = str(int(float(text)))
        elif whole:
            raise RecordError(
                f"its label is {text[:30]}, which is not a class. Regression is not supported: round the "
                "labels, or list them as names in objective.labels."
            )
        if text in self._indices:
            return text
        if text and not (whole and text.startswith("-")):
            return int(text) if whole else text.lower() if text.lower() in ("true", "false") else text
        if self._drops_unlabelled and text in ("", "-1"):
            return None
        problem = (
            f"its label is {text}. If that is a class, list all the classes in objective.labels, as "
            "in [-1, 0, 1]."
            if text
            else "its label is null or empty."
        )
        raise RecordError(
            f"{problem} To drop the records without a label, add '{UNLABELLED}' to data.ignore."
        )

    def index(self, value: Any) -> int | None:
        label = self.read(value)
        if label is None:
            return None
        takes_indices = self._takes_indices
        if isinstance(label, ClassIndex):
            if self._indices.keys().isdisjoint(label.names):  # objective.labels renames them
                takes_indices = len(label.names) == len(self._names)
            elif label < len(label.names):
                label = label.names[label]
        if isinstance(label, str) and label in self._indices:
            return self._indices[label]
        if label in ("false", "true"):
            spelt = [index for name, index in self._indices.items() if name.lower() == label]
            is_plain = len(self._names) == 2 and takes_indices
            label = spelt[0] if spelt else int(label == "true") if is_plain else label
            takes_indices = True
        if isinstance(label, int) and takes_indices and label < len(self._names):
            return int(label)
        names = ", ".join(map(brief, self._names[:30])) + (", ..." if len(self._names) > 30 else "")
        raise RecordError(
            f"its label {brief(label if isinstance(label, str) else int(label))} is not one of the "
            f"{len(self._names):,} classes: {names}. They come from objective.labels, a starting adapter, or "
            "else the training data."
        )


def find_labels(key: str, sources: list[Json]) -> list[str]:
    """The names of the classes in the sources of the setting `key`. Each has its files and its settings."""
    found: set[str | int] = set()
    spellings: dict[str, str | int] = {}
    declared: list[str] = []
    count = 0
    for source in sources:
        settings = source["settings"]
        parser = JudgedParser("classify", settings["columns"], settings["ignore"], Notes())
        classes = Classes([], settings["ignore"])
        with closing(read_files(source["files"], settings, parser)) as records:
            for index, position, fields in records:
                with at_record(source["files"][index], position):
                    record = parser.parse_judged(fields)
                    label = classes.read(record.label) if record else None
                    if isinstance(label, ClassIndex):
                        declared = declared or label.names
                        label = label.names[label] if label < len(label.names) else label
                    elif label is not None and label not in found:
                        _refuse_likely_slip(label, spellings)
                if label is not None:
                    count += 1
                    found.add(label)
    files = [name for source in sources for name in source["files"]]
    if not found:
        raise InputError(
            f"{key}: there are no labelled records in {files[0]}{' and the others' * (len(files) > 1)}."
        )
    if len(found) == 1 and (key == "data.train" or not declared):
        raise InputError(
            f"{key}: every record has the label {brief(next(iter(found)))}, and a classifier needs two "
            "classes or more. Add records of the others, or name them all in objective.labels."
        )
    if declared:
        return declared + sorted({label for label in found if isinstance(label, str)} - set(declared))
    return _names_of(found, count, key)


def _refuse_likely_slip(label: str | int, spellings: dict[str, str | int]) -> None:
    """A label that is new would silently become a class. `spellings` holds the earlier ones, and gains it."""
    first = next(iter(spellings.values()), label)
    if isinstance(label, int) != isinstance(first, int):
        raise RecordError(
            f"its label is {brief(label)}, and an earlier one is {brief(first)}. Use numbers or names, or "
            "list all the classes in objective.labels."
        )
    known = spellings.setdefault(unicodedata.normalize("NFKC", str(label)).casefold().rstrip(".,;"), label)
    if known != label:
        raise RecordError(
            f"its label {brief(label)} looks like another spelling of {brief(known)}. Spell them alike, or "
            "list both in objective.labels."
        )


def _names_of(found: set[str | int], records: int, key: str) -> list[str]:
    numbers = [label for label in found if isinstance(label, int)]
    are_indices = len(numbers) == len(found)
    size = max(numbers) + 1 if are_indices else len(found)
    if size > _MOST_CLASSES or (size > _FEW_CLASSES and (size > 2 * len(found) or 2 * size > records)):
        cause = f", since the largest is {size - 1} and a number is its class's index" if are_indices else ""
        raise InputError(
            f"{key}: the labels of {records:,} records would make {size:,} classes{cause}. Check which field "
            "is the label (data.columns names it). If it is the right one, list the classes in "
            "objective.labels."
        )
    return list(map(str, range(size))) if are_indices else sorted(map(str, found))
