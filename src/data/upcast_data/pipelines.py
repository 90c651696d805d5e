"""Builds the contents of a tokenizer.json that gives transformers' ids.

For a few tokenizer classes, transformers 5 keeps only the vocabulary of the files and supplies the rest of
the pipeline itself. Users will run that at inference, so training must do the same.
"""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from . import InputError, Json

_SPACE = "\u2581"
_GENERIC = "TokenizersBackend"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_CLASS_OF_MODEL = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("gpt2", "opt"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    "t5": "T5Tokenizer",
}
# For these, transformers overrules the class that tokenizer_config.json names.
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer", **dict.fromkeys(("mistral", "mixtral", "minimax_m2"), _GENERIC)}

# In transformers' order, which decides the ids of those that the vocabulary lacks.
SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
DEFAULT_SPECIALS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}


def tokenizer_class(settings: Json, model_type: str) -> str:
    """The class that AutoTokenizer would pick."""
    named = str(settings.get("tokenizer_class") or _CLASS_OF_MODEL.get(model_type, _GENERIC))
    return _FORCED_CLASS.get(model_type, named.removesuffix("Fast"))


def apply_class(spec: Json, name: str, settings: Json) -> None:
    """Overwrites the parts of `spec` that the class supplies. Any other class takes the file as it is."""
    model = spec["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else "Unigram" if "unk_id" in model else None)
    prefix_space = settings.get("add_prefix_space")
    if name == "T5Tokenizer" and kind == "Unigram":
        model.update(unk_id=2, byte_fallback=False)
        spec["normalizer"] = next((s for s in _steps(spec, "normalizer") if s["type"] == "Precompiled"), None)
        spec["pre_tokenizer"] = _sequence({"type": "WhitespaceSplit"}, _metaspace("always", split=True))
        spec["decoder"] = _metaspace("always", split=True)
    elif name == "GPT2Tokenizer" and kind == "BPE":
        spec.update(_bpe(model, pieces=False), pre_tokenizer=_byte_level(bool(prefix_space), use_regex=True))
    elif name == "Qwen2Tokenizer" and kind == "BPE":
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        spec.update(_bpe(model, pieces=False), normalizer={"type": "NFC"})
        spec["pre_tokenizer"] = _sequence(words, _byte_level(bool(prefix_space), use_regex=False))
    elif name == "GemmaTokenizer" and kind == "BPE":
        spec.update(
            _bpe(model, pieces=True, unknown=model.get("unk_token")), normalizer=_replace(" ", _SPACE)
        )
    elif name == "LlamaTokenizer" and kind == "BPE":
        # DeepSeek's byte-level tokenizers name this class by mistake; transformers exempts them by name.
        if any(step["type"] == "ByteLevel" for step in _steps(spec, "pre_tokenizer")):
            return
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        spec.update(_bpe(model, pieces=True), pre_tokenizer=_metaspace(scheme, split=False))
        spec["decoder"] = _piece_decoder(strip=scheme != "never")


def from_vocabulary(vocabulary: dict[str, int], merges_text: str) -> Json:
    """From GPT-2's vocab.json and merges.txt."""
    merges = [line.split(" ") for line in merges_text.split("\n") if line and not line.startswith("#version")]
    spec = _bpe({"vocab": vocabulary, "merges": merges}, pieces=False)
    return {"version": "1.0", "added_tokens": [], **spec, "pre_tokenizer": _byte_level(False, use_regex=True)}


def read_sentencepiece(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    return proto if proto.pieces else None


def from_sentencepiece(path: Path, sentinels: int) -> tuple[Json, dict[str, str]]:
    """A pipeline that splits text as SentencePiece does, and its special tokens. `sentinels` are T5's."""
    proto = read_sentencepiece(path)
    if proto is None:
        raise InputError(
            f"{path} is not a SentencePiece model. Give model.tokenizer a folder with tokenizer.json."
        )
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    pieces = [piece.piece for piece in proto.pieces]
    if len(set(pieces)) < len(pieces):
        repeated = next(piece for piece in reversed(pieces) if pieces.count(piece) > 1)
        raise InputError(f"{path} holds the piece {repeated!r} twice. Add only pieces that it lacks.")

    unknown = next((index for index, piece in enumerate(proto.pieces) if piece.type == piece.UNKNOWN), 0)
    added = [
        _added(index, piece.piece, special=piece.type == piece.CONTROL)
        for index, piece in enumerate(proto.pieces)
        if piece.type in (piece.CONTROL, piece.USER_DEFINED)
    ]
    if trainer.model_type == trainer.UNIGRAM:
        scores = [[piece.piece, piece.score] for piece in proto.pieces]
        for number in reversed(range(sentinels)):
            added.append(_added(len(scores), f"<extra_id_{number}>", special=True))
            scores.append([f"<extra_id_{number}>", 0.0])
        model = {"type": "Unigram", "vocab": scores, "unk_id": unknown}
    elif trainer.model_type == trainer.BPE:
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        model = _bpe({"vocab": vocabulary, "merges": _merges(vocabulary)}, True, pieces[unknown])["model"]
    else:
        raise InputError(
            f"{path} is a SentencePiece model of words or characters; only BPE and Unigram are read."
        )

    steps: list[Json] = []
    if rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if rules.remove_extra_whitespaces:
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z| +(?= )"}, "content": ""})
    spec = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": _metaspace("first" if rules.add_dummy_prefix else "never", split=False),
        "decoder": _piece_decoder(strip=rules.add_dummy_prefix),
        "model": {**model, "byte_fallback": trainer.byte_fallback},
    }
    ids = {"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": unknown, "pad": trainer.pad_id}
    return spec, {f"{name}_token": pieces[index] for name, index in ids.items() if 0 <= index < len(pieces)}


def _merges(vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges: any two pieces join if the result is one, earlier results first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in vocabulary
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _bpe(model: Json, pieces: bool, unknown: str | None = None) -> Json:
    """`pieces`: SentencePiece's conventions, as against byte-level ones."""
    return {
        "normalizer": None,
        "pre_tokenizer": None,
        "decoder": _piece_decoder(strip=False) if pieces else _byte_level(True, use_regex=True),
        "model": {
            "type": "BPE",
            "vocab": model["vocab"],
            "merges": model["merges"],
            "unk_token": unknown,
            "fuse_unk": pieces,
            "byte_fallback": pieces,
        },
    }


def _steps(spec: Json, stage: str) -> list[Json]:
    step = spec.get(stage)
    return list(step.get("normalizers") or step.get("pretokenizers") or [step]) if step else []


def _sequence(*steps: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def _byte_level(prefix_space: bool, use_regex: bool) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _metaspace(scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": split}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _piece_decoder(strip: bool) -> Json:
    steps = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strip:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _added(index: int, content: str, special: bool) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": special, **flags}
