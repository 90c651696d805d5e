"""Holds out a fraction of the records. The choice depends on neither train.seed nor any length setting, so
that runs compare, and copies of a record stay on one side."""

from __future__ import annotations

import hashlib
import math
import pickle
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from . import InputError
from .lengths import Example
from .store import Origin

_HELD_OUT = "held_out.npy"
_DOCUMENT = 2048  # tokens. A longer text is too large a share to hold out whole, if there are few


class Splitter:
    """`spool` is an empty file, where examples wait until all are known."""

    def __init__(self, fraction: float, spool: BinaryIO) -> None:
        self._fraction = fraction
        self._spool = spool
        self._hashes = array("q")
        self._prompts = array("q")
        self._held_out = array("q")
        self._tokens = array("q")
        self._longest_text = 0

    def add(self, example: Example | None, origin: Origin, prompt: int | None) -> None:
        """`example` is None if a length limit dropped it. It still takes part in the draw. Examples with the
        same hash of their `prompt` stay on one side, unless one prompt alone has more than the fraction."""
        self._prompts.append(origin.hash if prompt is None else prompt)
        self._hashes.append(origin.hash)
        self._tokens.append(len(example.ids) if example else 0)
        if example and example.is_text:
            self._longest_text = max(self._longest_text, len(example.ids))
        pickle.dump((example, origin), self._spool)

    def split(self, label: str) -> Iterator[tuple[Example, Origin, bool]]:
        """Each example, and whether it is held out. `label` names the data in a message."""
        most = np.unique(self._prompts, return_counts=True)[1].max()
        keys = self._prompts if most <= self._fraction * len(self._prompts) else self._hashes
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        groups = np.argsort(np.argsort(firsts))[groups]  # numbered in the files' order
        count = len(firsts)
        tokens = np.array(self._tokens)[np.sort(firsts)]
        # For each distinct record, its first token that is held out.
        too_few = count == 1 or (count * self._fraction < 0.5 and self._longest_text > _DOCUMENT)
        if too_few and self._longest_text * self._fraction >= 1:
            cuts = math.ceil(tokens.sum() * (1 - self._fraction)) - (np.cumsum(tokens) - tokens)
        elif count < 2:
            raise InputError(
                f"data.eval holds out a fraction of {label}, which has only {count} distinct record."
            )
        else:
            held = _draw(len(groups), self._fraction)
            if np.isin(groups[held], groups[~held]).any():  # it parts copies, so draw among distinct records
                by_group = _draw(count, self._fraction)
            else:
                by_group = np.isin(np.arange(count), groups[held])
            cuts = np.where(by_group, 0, np.iinfo(np.int64).max)

        self._spool.seek(0)
        for cut in cuts[groups].tolist():
            example, origin = pickle.load(self._spool)
            if cut < (len(example.ids) if example else 1):
                self._held_out.extend(origin[:2])
            if example is None:
                continue
            if example.is_text and 1 < cut < len(example.ids):
                # The token before the cut only opens the first held-out window.
                for part, is_held in ((slice(cut), False), (slice(cut - 1, None), True)):
                    yield (
                        replace(example, ids=example.ids[part], labels=example.labels[part]),
                        origin,
                        is_held,
                    )
            else:
                yield example, origin, cut < len(example.ids)

    def save_held_out(self, folder: Path) -> None:
        """After split(). Generation takes its prompts from these records, even from dropped ones."""
        np.save(folder / _HELD_OUT, np.array(self._held_out).reshape(-1, 2))


def read_held_out(folder: Path) -> set[tuple[int, int]]:
    """The source and the position of each record."""
    if not (folder / _HELD_OUT).exists():
        raise InputError("data.eval holds out a fraction of data.train, which has nothing to train on.")
    return set(map(tuple, np.load(folder / _HELD_OUT).tolist()))


def _draw(size: int, fraction: float) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
    """Selection sampling: exactly the wanted number, and every such set is as likely."""
    wanted = min(max(math.floor(size * fraction + 0.5), 1), size - 1)
    chosen = np.zeros(size, np.bool_)
    for index in range(size):
        draw = int.from_bytes(hashlib.sha256(index.to_bytes(8, "little")).digest()[:8], "little")
        if draw % (size - index) < wanted:
            chosen[index] = True
            wanted -= 1
    return chosen
