"""Loads a tokenizer's files the way AutoTokenizer does, and writes them out again with the run's changes."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Encoding, Tokenizer, processors

from . import InputError, Json, pipelines

if TYPE_CHECKING:
    from .chat import ChatTemplate

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TEMPLATE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates/"


class TextTokenizer:
    """`files` maps standard names, such as tokenizer.json, to paths. `model_type` is that of a config.json
    beside them. `parent` is the model's own tokenizer, whose settings serve a vocabulary that came alone."""

    def __init__(self, files: dict[str, str], model_type: str, parent: TextTokenizer | None = None) -> None:
        self._files = {name: Path(path) for name, path in files.items()}
        self._pieces = self._files.get("tokenizer.model") or self._files.get("spiece.model")
        self._settings = self._read_settings()
        self._class = pipelines.tokenizer_class(self._settings, model_type)
        self.templates = self._read_templates()
        self.notes: list[str] = []
        self._rewrite = False  # the files no longer describe the tokenizer
        self._own_template = False

        if parent and "tokenizer_config.json" not in files:
            self._settings = {k: v for k, v in parent._settings.items() if k != "added_tokens_decoder"}
            self._class = parent._class
            self.templates = self.templates or parent.templates
            self._rewrite = True
        else:
            parent = None
        try:
            self._build(parent)
        except (InputError, ImportError, OSError):
            raise
        except Exception as error:  # the library raises nothing more specific
            folder = next(iter(self._files.values())).parent
            raise InputError(f"The tokenizer in {folder} cannot be loaded: {error}") from error

    @property
    def size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    def special_id(self, name: str) -> int | None:
        token = self.specials.get(name)
        return None if token is None else self.backend.token_to_id(token)

    def added_tokens(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values()]

    def renumbered_from(self, earlier: TextTokenizer) -> list[int]:
        """The ids at which `earlier` has another token."""
        if earlier is self:
            return []
        return sorted(
            index
            for token, index in self.backend.get_vocab().items()
            if earlier.backend.id_to_token(index) not in (token, None)
        )

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        # An added token is a text that any vocabulary can encode.
        encoding = self.backend.encode(next(iter(self.added_tokens()), "a"))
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

    def chat_template(self, name: str, variables: Json) -> ChatTemplate:
        from .chat import ChatTemplate

        return ChatTemplate(self.templates[name], {**self.specials, **variables}, self.added_tokens())

    def add_tokens(self, tokens: list[str]) -> None:
        for token in tokens:
            if (known := self.backend.token_to_id(token)) is not None:
                self.notes.append(
                    f"model.new_tokens: {token!r} is already token {known}, and stays as it is."
                )
            else:
                self.backend.add_tokens([AddedToken(token, normalized=False)])
                self._rewrite = True

    def set_template(self, source: str) -> None:
        self.templates = {"default": source}
        self._own_template = True

    def save(self, folder: Path) -> None:
        """Files that nothing has changed keep their bytes, unless they say where they were made."""
        rewrite_templates = self._own_template or self._rewrite
        for name, path in self._files.items():
            if not (rewrite_templates and name.startswith((_TEMPLATE, _MORE_TEMPLATES))):
                shutil.copyfile(path, _new_file(folder, name))
            if name.endswith(".model"):
                _forget_corpus(folder / name)
        if not rewrite_templates:
            return
        for name, source in self.templates.items():
            file = _TEMPLATE if name == "default" else f"{_MORE_TEMPLATES}{Path(name).name}.jinja"
            _new_file(folder, file).write_text(source, encoding="utf-8")

        settings = {key: value for key, value in self._settings.items() if key != "chat_template"}
        if self._rewrite:
            self.backend.save(str(folder / "tokenizer.json"))
            settings.update(self.specials)
            settings["tokenizer_class"] = (
                self._class if self._class in pipelines.DEFAULT_SPECIALS else "PreTrainedTokenizerFast"
            )
            settings["added_tokens_decoder"] = {
                str(index): {"content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}
                for index, token in sorted(self.backend.get_added_tokens_decoder().items())
            }
        text = json.dumps(settings, indent=2, ensure_ascii=False)
        (folder / "tokenizer_config.json").write_text(text + "\n", encoding="utf-8")

    def _json(self, name: str) -> Json:
        return read_json_object(self._files[name]) if name in self._files else {}

    def _read_settings(self) -> Json:
        settings = self._json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # older folders spread it over three files
            settings.update(self._json("special_tokens_map.json"))
            for name, value in settings.items():
                if name.endswith("_token") and isinstance(value, dict):
                    value["__type"] = "AddedToken"
        return settings

    def _read_templates(self) -> dict[str, str]:
        templates = {
            "default" if name == _TEMPLATE else path.stem: read_template(path)
            for name, path in self._files.items()
            if name.endswith(".jinja")
        }
        inline = self._settings.get("chat_template")
        if templates or not inline:
            return templates
        if isinstance(inline, list):
            return {entry["name"]: entry["template"] for entry in inline}
        return inline if isinstance(inline, dict) else {"default": inline}

    def _build(self, parent: TextTokenizer | None) -> None:
        defaults = pipelines.DEFAULT_SPECIALS.get(self._class)
        wants_bos = self._settings.get("add_bos_token", False)
        if "tokenizer.json" in self._files:
            spec = self._json("tokenizer.json")
        elif self._pieces:
            sentinels = self._settings.get("extra_ids", 100) if self._class == "T5Tokenizer" else 0
            spec, own_specials = pipelines.from_sentencepiece(self._pieces, sentinels)
            if defaults is None:
                defaults, wants_bos = own_specials, self._settings.get("add_bos_token", True)
            self._rewrite = True
        else:
            merges = self._files["merges.txt"].read_text(encoding="utf-8")
            spec = pipelines.from_vocabulary(self._json("vocab.json"), merges)
        pipelines.apply_class(spec, self._class, self._settings)
        self.backend = Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
        self._add_declared_tokens(defaults or {})

        if self._class == "T5Tokenizer":
            self._set_frame([], [self.special_id("eos_token")])
        elif parent and "tokenizer.json" not in self._files:
            self._set_frame(*parent.frame())
        elif "tokenizer.json" not in self._files:
            self._set_frame(
                [self.special_id("bos_token")] if wants_bos else [],
                [self.special_id("eos_token")] if self._settings.get("add_eos_token") else [],
            )
        elif (
            self._pieces
            and (proto := pipelines.read_sentencepiece(self._pieces))
            and len(proto.pieces) > self.size
        ):
            self.notes.append(
                f"{self._pieces.name} has {len(proto.pieces)} pieces, but tokenizer.json, with {self.size} "
                f"tokens, is the one in use. To use {self._pieces.name}, set model.tokenizer to that file."
            )
            del self._files[self._pieces.name]  # a reader that prefers it would get tokens that never trained

    def _add_declared_tokens(self, defaults: dict[str, str]) -> None:
        settings = self._settings
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        named = {name: settings.get(name, defaults.get(name)) for name in pipelines.SPECIAL_NAMES}
        named.update(
            {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str | dict)}
        )
        if isinstance(extra, dict):
            named, extra = {**named, **extra}, []
        self.specials = {name: _content(token) for name, token in named.items() if token is not None}
        special = [*self.specials.values(), *map(_content, extra)]

        declared = settings.get("added_tokens_decoder")
        if declared is None:
            declared = {
                index: {"content": text, "special": text in special, "normalized": text not in special}
                for text, index in self._json("added_tokens.json").items()
            }
        self.backend.add_tokens(
            [
                AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})
                for _, token in sorted(declared.items(), key=lambda item: int(item[0]))
            ]
        )
        present = set(self.added_tokens())
        self.backend.add_special_tokens([token for token in special if token not in present])

    def _set_frame(self, before: list[Any], after: list[Any]) -> None:
        """Each is a list of ids, where None stands for a special token that the tokenizer lacks."""
        ids = {self.backend.id_to_token(index): index for index in before + after if index is not None}
        first, last = (
            [self.backend.id_to_token(i) for i in side if i is not None] for side in (before, after)
        )
        self.backend.post_processor = processors.TemplateProcessing(
            single=[*first, "$A", *last],
            pair=[*first, "$A", *last, *first, "$B", *last],
            special_tokens=list(ids.items()),
        )


def read_json_object(path: Path) -> Json:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"The chat template {path} is not UTF-8. Save it as UTF-8.") from error


def _forget_corpus(path: Path) -> None:
    """A SentencePiece model records the paths of its corpus and its output, and may quote the corpus."""
    proto = pipelines.read_sentencepiece(path)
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


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _new_file(folder: Path, name: str) -> Path:
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    return path
