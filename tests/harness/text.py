"""Drives the text preparation package in this process, which is many times quicker than `upcast prepare`."""

import functools
import json
import sys
import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from harness.launch import ROOT
from harness.requirements import require_hub_model

sys.path.insert(0, str(ROOT / "src" / "data"))

from upcast_data import InputError
from upcast_data.build import StoreBuilder
from upcast_data.examples import ExampleMaker
from upcast_data.store import read_store
from upcast_data.tokenizer import TextTokenizer

__all__ = ["CHAT_MODEL", "InputError", "build", "hub_tokenizer", "load_tokenizer", "read_examples"]

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "encoder_decoder": False,
    "columns": {},
    "template_kwargs": {},
    "train_on": "completion",
    "max_length": 2048,
    "max_target_length": 2048,
    "length_is_the_models": False,
    "overlong": "truncate",
}


def load_tokenizer(folder, parent=None):
    files = {str(path.relative_to(folder)): str(path) for path in Path(folder).rglob("*") if path.is_file()}
    config = files.pop("config.json", None)
    files.pop("model.safetensors", None)
    return TextTokenizer(files, json.loads(Path(config).read_text())["model_type"] if config else "", parent)


@functools.cache
def hub_tokenizer(name=CHAT_MODEL):
    """Shared between tests: copy it before changing its template."""
    return load_tokenizer(require_hub_model(name, weights=False))


def read_examples(store):
    return [example for example, *_ in read_store(Path(store))]


@dataclass
class Built:
    examples: list
    facts: dict
    tokenizer: TextTokenizer

    @property
    def counts(self):
        return {name: entry["count"] for name, entry in self.facts["counts"].items()}

    @property
    def notes(self):
        return " | ".join(self.facts["notes"])

    def supervised(self, index=0):
        """The text of each supervised stretch of an example."""
        runs = groupby(self.examples[index].labels, lambda label: label != -100)
        return [self.tokenizer.backend.decode(list(ids), False) for counts, ids in runs if counts]


def build(data, tokenizer=None, **settings):
    """`data` is a file, or a list of records."""
    tokenizer = tokenizer or hub_tokenizer()
    settings = SETTINGS | settings
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if isinstance(data, list):
            (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in data))
            data = folder / "data.jsonl"
        builder = StoreBuilder(folder, settings, ExampleMaker(settings, lambda: tokenizer))
        facts = builder.build("data.train", [str(data)], None, 0)
        return Built(read_examples(folder / "examples.h5"), facts, tokenizer)
