"""Drives the text preparation package in this process, which is many times quicker than `upcast prepare`."""

import copy
import csv
import functools
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path

import h5py
import pyarrow.parquet

from harness.launch import ROOT
from harness.requirements import require_hub_model, require_module

sys.path.insert(0, str(ROOT / "src" / "python"))

from upcast.data import InputError
from upcast.data.build import StoreBuilder
from upcast.data.classes import find_labels
from upcast.data.judged_build import JudgedBuilder
from upcast.data.tokenizer import TextTokenizer

__all__ = ["CHAT_MODEL", "InputError", "build", "hub_tokenizer", "load_tokenizer", "read_examples"]

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "encoder_decoder": False,
    "objective": "sft",
    "labels": [],
    "date": "",
    "format": "auto",
    "text_unit": "auto",
    "columns": {},
    "ignore": [],
    "most_records": None,
    "template_kwargs": {},
    "train_on": "completion",
    "max_length": 2048,
    "max_target_length": 2048,
    "length_is_the_models": False,
    "overlong": "auto",
}


def load_tokenizer(folder, parent=None):
    config = Path(folder) / "config.json"
    model = {"model_type": json.loads(config.read_text())["model_type"]} if config.exists() else {}
    others = shutil.ignore_patterns("*.safetensors", "config.json", "generation_config.json", "onnx", "runs")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder, scratch, ignore=others, dirs_exist_ok=True)
        return TextTokenizer({"folder": scratch, "model": model, "place": str(folder)}, parent)


@functools.cache
def hub_tokenizer(name=CHAT_MODEL):
    """Shared between tests, so leave it as it is."""
    return load_tokenizer(require_hub_model(name, weights=False))


def write_pieces(folder, extra=(), **settings):
    """A small SentencePiece model in the manner of Gemma's, extended the way people do it."""
    library = require_module("sentencepiece")
    folder.mkdir()
    with (folder / "tokenizer.model").open("wb") as file:
        library.SentencePieceTrainer.train(
            input=str(ROOT / "configs/data/orders-train.jsonl"),
            model_writer=file,
            model_type="bpe",
            vocab_size=420,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            pad_id=3,
            bos_piece="<bos>",
            eos_piece="<eos>",
            num_threads=1,
            minloglevel=2,
        )
    proto = require_module("sentencepiece.sentencepiece_model_pb2").ModelProto()
    proto.ParseFromString((folder / "tokenizer.model").read_bytes())
    for text in extra:
        proto.pieces.add(piece=text, score=-1000, type="USER_DEFINED" if text.startswith("<") else "NORMAL")
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_template(source, tokenizer=None):
    tokenizer = copy.copy(tokenizer or hub_tokenizer())
    tokenizer.set_templates({"default": source})
    return tokenizer


def dialogue(*words, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(words)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def write_table(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        for record in records:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()}
            )
    return path


@dataclass
class Example:
    ids: list
    labels: list
    columns: dict = field(default_factory=dict)  # the datasets that only some objectives have

    @property
    def parts(self):
        """A decoder's prompt, and then each answer."""
        prompt = self.columns["prompt_counts"]
        cuts = (
            [prompt, prompt + self.columns["chosen_counts"]] if "chosen_counts" in self.columns else [prompt]
        )
        return [self.ids[start:end] for start, end in pairwise([0, *cuts, len(self.ids)])]


def read_examples(store):
    with h5py.File(store, "r", locking=False) as file:
        columns = [
            (file[values][:].tolist(), file[offsets][:])
            for values, offsets in (("ids", "id_offsets"), ("labels", "label_offsets"))
        ]
        names = file.keys() & {"prompt_counts", "chosen_counts", "classes", "margins"}
        further = [{name: file[name][n].item() for name in names} for n in range(len(file["sources"]))]
    ids, labels = ([values[a:b] for a, b in pairwise(offsets)] for values, offsets in columns)
    return list(map(Example, ids, labels, further))


@dataclass
class Built:
    examples: list
    held_out: list
    facts: dict
    tokenizer: TextTokenizer

    @property
    def counts(self):
        return {name: entry["count"] for name, entry in self.facts["counts"].items()}

    @property
    def notes(self):
        return " | ".join(self.facts["notes"])

    @property
    def end_tokens(self):
        return [self.tokenizer.backend.id_to_token(token) for token in self.facts["end_tokens"]]

    def text(self, index=0):
        return self.tokenizer.backend.decode(self.examples[index].ids, False)

    def parts(self, index=0):
        return [self.tokenizer.backend.decode(ids, False) for ids in self.examples[index].parts]

    def supervised(self, index=0):
        """The text of each supervised stretch of an example."""
        runs = groupby(self.examples[index].labels, lambda label: label != -100)
        return [self.tokenizer.backend.decode(list(ids), False) for counts, ids in runs if counts]


def build(data, tokenizer=None, fraction=None, **settings):
    """`data` is a file, or a list of records."""
    tokenizer = tokenizer or hub_tokenizer()
    settings = SETTINGS | settings
    settings.setdefault("window", settings["max_length"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if isinstance(data, list):
            (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in data))
            data = folder / "data.jsonl"
        if settings["objective"] == "classify" and not settings["labels"]:
            settings["labels"] = find_labels("data.train", [{"files": [str(data)], "settings": settings}])
        kind = StoreBuilder if settings["objective"] == "sft" else JudgedBuilder
        facts = kind(folder, settings, lambda: tokenizer).build("data.train", [str(data)], fraction, 0)
        held_out = read_examples(folder / "held_out.h5") if fraction else []
        return Built(read_examples(folder / "examples.h5"), held_out, facts, tokenizer)
