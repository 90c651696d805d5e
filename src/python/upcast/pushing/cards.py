"""The card on the Hub. An adapter brings its own, from src/peft/adapter_card.cpp, and a merge has none."""

from __future__ import annotations

import json
import re
from pathlib import Path

from ..data import Json

CARD = "README.md"
_ADAPTER_CONFIG = "adapter_config.json"
_LOSSES = {"base": "The base", "adapted": "The base with the adapter", "merged": "This model"}


def _front_matter(library: str, base_model: str | None, more: str = "") -> str:
    base = f"base_model: {json.dumps(base_model)}\n" if base_model else ""
    return f"---\n{base}{more}library_name: {library}\ntags:\n- upcast\n---\n\n"


def _auto_class(config: Json) -> str:
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or []):
        return "AutoModelForSequenceClassification"
    return "AutoModelForSeq2SeqLM" if config.get("is_encoder_decoder") else "AutoModelForCausalLM"


def written_card(facts: Json, base_model: str | None) -> str:
    """For an output without one. It takes no text from the user but the base's id on the Hub."""
    base_model = base_model or facts.get("base_model")
    if base_model and not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", base_model):
        base_model = None
    if not facts["is_merge"]:
        return _front_matter("peft", base_model) + "A PEFT adapter, trained with Upcast.\n"

    folder = Path(facts["folder"])
    auto_class = _auto_class(json.loads((folder / "config.json").read_bytes()))
    code = f'model = transformers.{auto_class}.from_pretrained(".")\n'
    if "tokenizer_config.json" in facts["files"]:
        code += 'tokenizer = transformers.AutoTokenizer.from_pretrained(".")\n'
    card = (
        _front_matter("transformers", base_model, "base_model_relation: finetune\n" if base_model else "")
        + f"# {f'`{base_model}`, fine-tuned' if base_model else 'A fine-tuned model'}\n\n"
        "It was trained with Upcast. All that it learned is in its weights, so it needs no adapter.\n\n"
        "## Loading\n\nRun this in the model's folder, or put the repository's name for the dot.\n\n"
        f"```python\nimport transformers\n\n{code}```\n"
    )
    if losses := json.loads((folder / "merge_report.json").read_bytes()).get("losses"):
        rows = (
            f"| {label} | {losses[name]:.6g} |\n"
            for name, label in _LOSSES.items()
            if isinstance(losses.get(name), int | float)
        )
        card += (
            f"\n## Evaluation\n\n| Model | Loss on the run's evaluation data |\n|---|---|\n{''.join(rows)}"
        )
    if "adapter_card" in facts:
        adapter_card = Path(facts["adapter_card"]).read_text(encoding="utf-8")
        rows = (line for line in adapter_card.splitlines(keepends=True) if line.startswith("|"))
        card += "\n## Training\n\n" + "".join(row for row in rows if not row.startswith("| eval_loss "))
    return card


def name_base(files: dict[str, Path | bytes], folder: Path, base_model: str | None) -> list[str]:
    """Names an adapter's base by `base_model` in its config and card. Without that, a path gives way to its
    last part, since it tells of the user's machine. Returns notes for the user."""
    config = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
    old = str(config.get("base_model_name_or_path") or "")
    if base_model == old or not (base_model or old.startswith("/")):
        return []
    name = base_model or Path(old).name
    config |= {"base_model_name_or_path": name, "revision": None}
    files[_ADAPTER_CONFIG] = json.dumps(config, indent=2).encode() + b"\n"

    card = files[CARD]
    assert isinstance(card, bytes)
    text = card.decode()
    literal = re.sub("[<>`]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(name))
    locate = f"base_path, revision = {literal}, None"
    if base_model:
        download = f"huggingface_hub.snapshot_download({literal})"
        locate = f"import huggingface_hub\n\nbase_path, revision = {download}, None"
        text = re.sub(r"\A---\n(base_model: .*\n)?(?=library_name)", f"---\nbase_model: {literal}\n", text)
    title = f"# Adapter for `{name}`" if base_model else "# Adapter"
    text = re.sub(r"^# Adapter for .*", title, text, count=1, flags=re.MULTILINE)
    text = re.sub(r"^base_path, revision = .*", lambda _: locate, text, count=1, flags=re.MULTILINE)
    files[CARD] = (text.replace(old, name) if old.startswith("/") else text).encode()
    return (
        [] if base_model else [f"The base is named {name}, without its path. --base-model gives its Hub id"]
    )
