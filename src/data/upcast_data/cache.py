"""Builds the cache entries that a request names. The C++ side chose their paths, from their contents.

An entry is a folder that appears whole, by a rename, and never changes. Jobs that share a cache need no lock:
if two build the same entry, the slower one discards its own.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from . import Json

if TYPE_CHECKING:
    from .tokenizer import TextTokenizer


class _TokenizerSetup:
    """The run's tokenizer, loaded when first needed."""

    def __init__(self, request: Json) -> None:
        self._request = request
        self._inherited_size = 0  # the tokens that the model was trained with
        self._numbering: Json = {}

    @cached_property
    def tokenizer(self) -> TextTokenizer | None:
        own, other = self._request["own"], self._request["other"]
        if not own and not other:
            return None
        from .tokenizer import TextTokenizer, read_template

        parent = TextTokenizer(own["files"], own["model_type"]) if own else None
        tokenizer = TextTokenizer(other["files"], other["model_type"], parent) if other else parent
        assert tokenizer
        self._inherited_size = min(tokenizer.size, parent.size) if parent else tokenizer.size
        start = self._request.get("start")
        adapters: TextTokenizer | None = None
        if start:
            adapters = (
                tokenizer if start == other else TextTokenizer(start["files"], start["model_type"], parent)
            )
        self._numbering = {
            "start_size": adapters.size if adapters else 0,
            "base_size": parent.size if parent else 0,
            "given_size": tokenizer.size,
            "renumbered_ids": tokenizer.renumbered_from(adapters or parent or tokenizer),
        }
        tokenizer.add_tokens(self._request["new_tokens"])
        if self._request["chat_template"]:
            tokenizer.set_template(read_template(Path(self._request["chat_template"])))
        return tokenizer

    def save(self, folder: Path) -> Json:
        tokenizer = self.tokenizer
        assert tokenizer
        folder.mkdir()
        tokenizer.save(folder)
        if self._request["chat_template"]:
            self._save_stop_token(tokenizer, folder)
        size = tokenizer.size
        return {
            "size": size,
            # Gemma 3's text-only models have no row for the image token that ends their tokenizer.
            "text_size": size - (tokenizer.special_id("image_token") == size - 1),
            "inherited_size": self._inherited_size,
            **self._numbering,
            "notes": tokenizer.notes,
        }

    def _save_stop_token(self, tokenizer: TextTokenizer, folder: Path) -> None:
        """generate() must stop where the new template ends a turn; the base model may not have."""
        token = tokenizer.chat_template("default", {}).end_token()
        generation = self._request["generation_config"]
        stops = generation.get("eos_token_id")
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        if token and (stop := tokenizer.backend.token_to_id(token)) not in stops:
            # With this flag, transformers would let config.json overrule the file.
            generation.pop("_from_model_config", None)
            text = json.dumps({**generation, "eos_token_id": [stop, *stops]}, indent=2)
            (folder / "generation_config.json").write_text(text + "\n")


def fill_cache(request: Json) -> None:
    setup = _TokenizerSetup(request["tokenizer"])
    if request["tokenizer_entry"]:
        with _new_entry(Path(request["tokenizer_entry"])) as folder:
            _write_facts(folder, setup.save(folder / "files"))
    for store in request["stores"]:
        from .build import StoreBuilder
        from .examples import ExampleMaker

        with _new_entry(Path(store["entry"])) as folder:
            maker = ExampleMaker(request["settings"], lambda: setup.tokenizer)
            builder = StoreBuilder(folder, request["settings"], maker)
            _write_facts(
                folder,
                builder.build(store["key"], store["files"], store["fraction"], request["terminal_columns"]),
            )


def _write_facts(folder: Path, facts: Json) -> None:
    (folder / "facts.json").write_text(json.dumps(facts))


@contextmanager
def _new_entry(entry: Path) -> Iterator[Path]:
    staging = entry.with_name(f"{entry.name}.partial-{uuid.uuid4().hex[:8]}")
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in [*staging.rglob("*"), staging]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # some file systems cannot sync folders
                    raise
            finally:
                os.close(descriptor)
        try:
            staging.rename(entry)
        except OSError:
            if not entry.is_dir():
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
