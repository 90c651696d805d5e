"""A tokenizer, as transformers' AutoTokenizer loads it, and its files with the run's changes."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import InputError, Json, brief
from .tokenizer_files import GENERIC_CLASS, SETTINGS, mend, read_object, read_sentencepiece, write_object

if TYPE_CHECKING:
    from tokenizers import Encoding

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TEMPLATE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates"

_loaded: dict[str, TextTokenizer] = {}


def load_shared(source: Json) -> TextTokenizer:
    """One that an earlier request has loaded, if it can. It must not be changed."""
    if source["hash"] not in _loaded:
        _loaded.clear()
        _loaded[source["hash"]] = TextTokenizer(source)
    return _loaded[source["hash"]]


class TextTokenizer:
    """`source` has the `folder` of its files, the `model`'s keys that choose its class, and the `place` that
    the user knows it by. `parent` is the model's own tokenizer, whose settings serve a vocabulary that came
    alone."""

    def __init__(self, source: Json, parent: TextTokenizer | None = None) -> None:
        self._place: str = source["place"]
        self._has_new_tokens = False
        self._has_new_templates = False
        self.notes: list[str] = []
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(shutil.copytree(source["folder"], scratch, dirs_exist_ok=True))
            model = source["model"]
            if not (folder / SETTINGS).exists():
                if parent:
                    parent._lend_settings(folder)
                    self._has_new_tokens = self._has_new_templates = True
                model = _settle_bare_pieces(folder, model)
            mend(folder, self._place)
            self._settings = read_object(folder / SETTINGS, self._place)
            self._files = {
                str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()
            }
            self._load(folder, model)
        templates = self.auto.chat_template or {}
        self.templates: dict[str, str] = templates if isinstance(templates, dict) else {"default": templates}
        if not all(isinstance(template, str) for template in self.templates.values()):
            raise InputError(f"The chat template of the tokenizer in {self._place} is not text.")

    @property
    def size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    @property
    def specials(self) -> dict[str, str]:
        return {name: token for name, token in self.auto.special_tokens_map.items() if isinstance(token, str)}

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """Matches the added tokens, one of which normally ends a turn."""
        tokens = (token.content for token in self.backend.get_added_tokens_decoder().values())
        longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def special_id(self, name: str) -> int | None:
        token = self.specials.get(name)
        return None if token is None else self.backend.token_to_id(token)

    def renumbered_from(self, earlier: TextTokenizer) -> list[int]:
        """The ids at which `earlier` has another token."""
        if earlier is self:
            return []
        return sorted(
            index
            for token, index in self.backend.get_vocab().items()
            if earlier.backend.id_to_token(index) not in (token, None)
        )

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        # An added token is a text that any vocabulary can encode.
        added = (token.content for token in self.backend.get_added_tokens_decoder().values())
        encoding = self.backend.encode(next(added, "a"))
        inner = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :]) if inner else ([], [])

    def encode(self, texts: list[str]) -> list[Encoding]:
        """Without the frame. The post-processor is set aside because it also trims spaces from offsets."""
        post_processor, self.backend.post_processor = self.backend.post_processor, None
        try:
            return list(self.backend.encode_batch(texts))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"The tokenizer cannot encode the data: {error}") from error
        finally:
            self.backend.post_processor = post_processor

    def add_token(self, token: str, special: bool) -> int:
        from tokenizers import AddedToken

        known = self.backend.token_to_id(token)
        if special and token not in self.auto.all_special_tokens:
            added = AddedToken(token, normalized=False, special=True)
            self.auto.add_special_tokens(
                {"extra_special_tokens": [added]}, replace_extra_special_tokens=False
            )
        elif known is None:
            self.auto.add_tokens([AddedToken(token, normalized=False)])
        else:
            return int(known)
        self._has_new_tokens = True
        vars(self).pop("markup", None)
        return int(self.auto.convert_tokens_to_ids(token))

    def set_special(self, name: str, token: str) -> int:
        """`name` is eos_token or pad_token."""
        if self.backend.token_to_id(token) is None:
            raise InputError(
                f"model.{name}: {brief(token)} is not a token of the tokenizer. Check its spelling, or add "
                "it in model.special_tokens."
            )
        former = self.specials.get(name)
        index = self.add_token(token, special=True)
        if former != token:
            setattr(self.auto, name, token)
            self._has_new_tokens = True
            if former:
                self.add_token(former, special=True)
        return index

    def set_templates(self, templates: dict[str, str]) -> None:
        self.templates = templates
        self._has_new_templates = True

    def save(self, folder: Path) -> None:
        """Files that nothing has changed keep their bytes."""
        files = dict(self._files)
        settings = dict(self._settings)
        if self._has_new_templates:
            files = {
                name: text
                for name, text in files.items()
                if not name.startswith(("chat_template", _MORE_TEMPLATES))
            }
            files |= _template_files(self.templates)
            settings.pop("chat_template", None)
        for name, contents in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents)

        # An adapter's folder has no config.json to choose the class by.
        kind = type(self.auto).__name__.replace("TokenizersBackend", GENERIC_CLASS)
        named = str(settings.get("tokenizer_class")).replace("TokenizersBackend", GENERIC_CLASS)
        if named.removesuffix("Fast") != kind.removesuffix("Fast"):
            settings["tokenizer_class"] = kind
        if self._has_new_tokens or "tokenizer.json" not in files:
            self.backend.save(str(folder / "tokenizer.json"))
            settings |= self._describe_tokens()
            if not isinstance(settings.get("extra_special_tokens", {}), dict):
                settings["extra_special_tokens"] = settings["additional_special_tokens"]
            if "special_tokens_map.json" in files:
                extra = {"additional_special_tokens": settings["additional_special_tokens"]}
                write_object(folder / "special_tokens_map.json", self.specials | extra)
        if settings != self._settings:
            write_object(folder / SETTINGS, settings)

    def _describe_tokens(self) -> Json:
        """In the form that transformers 4 reads too."""
        return {
            **self.specials,
            "additional_special_tokens": list(map(str, self.auto.extra_special_tokens)),
            "added_tokens_decoder": {
                str(index): {"content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}
                for index, token in sorted(self.backend.get_added_tokens_decoder().items())
            },
        }

    def _lend_settings(self, folder: Path) -> None:
        before, after = self.frame
        settings = {key: value for key, value in self._settings.items() if key != "added_tokens_decoder"}
        settings |= self.specials | {"tokenizer_class": type(self.auto).__name__}
        if not (folder / "tokenizer.json").exists():
            settings |= {"add_bos_token": bool(before), "add_eos_token": bool(after)}
        write_object(folder / SETTINGS, settings)
        if not (folder / _TEMPLATE).exists():
            for name, contents in _template_files(self.templates).items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(contents)

    def _load(self, folder: Path, model: Json) -> None:
        from transformers import AutoTokenizer

        pieces = next(
            (path for path in (folder / "tokenizer.model", folder / "spiece.model") if path.exists()), None
        )
        proto = read_sentencepiece(pieces) if pieces else None
        if pieces and not (folder / "tokenizer.json").exists():
            self._check_pieces(pieces.name, proto)
        write_object(folder / "config.json", model)
        try:
            self.auto: Any = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
            self.backend = self.auto.backend_tokenizer
        except (ModuleNotFoundError, MemoryError):
            raise
        except Exception as error:  # the libraries raise nothing more specific
            read_object(folder / "tokenizer.json", self._place)
            problem = str(error).replace(str(folder), self._place)
            raise InputError(f"The tokenizer in {self._place} cannot be loaded: {problem}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        if pieces and proto and len(proto.pieces) > self.size:
            self.notes.append(
                f"{pieces.name} has {len(proto.pieces)} pieces, but tokenizer.json, with {self.size} "
                f"tokens, is the one in use. To use {pieces.name}, set model.tokenizer to that file."
            )
            del self._files[pieces.name]  # a reader that prefers it would get tokens that never trained

    def _check_pieces(self, name: str, proto: Any) -> None:
        if proto is None:
            raise InputError(
                f"{name} in {self._place} is not a SentencePiece model. Give model.tokenizer a folder with "
                "tokenizer.json."
            )
        ((piece, count),) = Counter(piece.piece for piece in proto.pieces).most_common(1)
        if count > 1:
            raise InputError(
                f"{name} in {self._place} holds the piece {brief(piece)} twice. "
                "Add only pieces that it lacks."
            )


def _settle_bare_pieces(folder: Path, model: Json) -> Json:
    """Gives a SentencePiece model that came alone a class that splits text as SentencePiece does, which the
    generic one does not. Returns the model's keys that still have a say."""
    path = folder / "tokenizer.model"
    proto = read_sentencepiece(path) if path.exists() and not (folder / "tokenizer.json").exists() else None
    if proto is None:
        return model
    if model.get("model_type") == "t5":
        path.rename(folder / "spiece.model")
        return model
    settings, trainer = read_object(folder / SETTINGS, ""), proto.trainer_spec
    if (
        trainer.model_type != trainer.BPE
        or settings.get("tokenizer_class", "TokenizersBackend") != "TokenizersBackend"
    ):
        return model
    ids = {"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": trainer.unk_id, "pad": trainer.pad_id}
    own = {
        f"{name}_token": proto.pieces[index].piece
        for name, index in ids.items()
        if 0 <= index < len(proto.pieces)
    }
    own |= {"add_bos_token": True, "add_prefix_space": proto.normalizer_spec.add_dummy_prefix}
    write_object(folder / SETTINGS, own | settings | {"tokenizer_class": "LlamaTokenizer"})
    return {}


def _template_files(templates: dict[str, str]) -> dict[str, bytes]:
    return {
        _TEMPLATE if name == "default" else f"{_MORE_TEMPLATES}/{Path(name).name}.jinja": source.encode()
        for name, source in templates.items()
    }
