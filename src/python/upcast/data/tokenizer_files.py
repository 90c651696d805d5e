"""Mends a tokenizer's files. This needs no transformers, so data that is all ids can do without it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from . import InputError, Json

SETTINGS = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is, in transformers 4 and 5


def read_object(path: Path, place: str) -> Json:
    """Empty if there is no such file. `place` is where the user has it."""
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} in {place} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path.name} in {place} must hold a JSON object.")
    return value


def write_object(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def mend(folder: Path, place: str) -> None:
    _correct_class(folder, place)
    for path in folder.glob("*.model"):
        _forget_corpus(path)


def read_sentencepiece(path: Path) -> Any:
    """None if the file is not a SentencePiece model."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    return proto if proto.pieces else None


def _correct_class(folder: Path, place: str) -> None:
    """DeepSeek's byte-level tokenizers name Llama's class, which would drop every space. transformers exempts
    them by their Hub ids, and no folder has one."""
    settings = read_object(folder / SETTINGS, place)
    if settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return
    if '"ByteLevel"' in json.dumps(read_object(folder / "tokenizer.json", place).get("pre_tokenizer")):
        write_object(folder / SETTINGS, settings | {"tokenizer_class": GENERIC_CLASS})


def _forget_corpus(path: Path) -> None:
    """A SentencePiece model records the paths of its corpus and its output, and may quote the corpus."""
    proto = read_sentencepiece(path)
    if proto is None:
        return
    # The quotations are in a field that newer releases no longer name, so the named ones are copied.
    kept = type(proto)(**{field.name: value for field, value in proto.ListFields()})
    if hasattr(kept, "self_test_data"):
        kept.ClearField("self_test_data")
    for part, field in (
        (kept.trainer_spec, "input"),
        (kept.trainer_spec, "model_prefix"),
        (kept.trainer_spec, "seed_sentencepieces_file"),
        (kept.normalizer_spec, "normalization_rule_tsv"),
        (kept.denormalizer_spec, "normalization_rule_tsv"),
    ):
        if getattr(part, field, None):
            part.ClearField(field)
    if kept.ByteSize() != proto.ByteSize():
        path.write_bytes(kept.SerializeToString())
