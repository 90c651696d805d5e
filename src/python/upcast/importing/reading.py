"""Reads a config file, and recognises whose it is."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..data import InputError, Json, brief
from .account import Account, Kind

TOOLS = {"axolotl": "Axolotl", "llama-factory": "LLaMA-Factory", "trl": "TRL"}
SECTIONS = (
    *("output", "cache_dir", "model", "adapter", "objective", "precision", "data", "train", "optimizer"),
    *("generate", "parallel", "checkpoint", "report", "merge", "export", "sweep"),
)

_MOST_BYTES = 1 << 20
_MOST_VALUES = 20_000
_MOST_LEVELS = 32

# Keys that only that tool has.
_MARKS = {
    "axolotl": "base_model sequence_len sample_packing lora_target_linear val_set_size num_epochs",
    "llama-factory": "stage finetuning_type template cutoff_len lora_rank lora_target dataset dataset_dir "
    "train_dataset peft_config model_class adapter_name_or_path export_dir infer_backend",
    "trl": "dataset_name use_peft dataset_mixture dataset_mixer dataset_text_field assistant_only_loss "
    "completion_only_loss dataset_train_split model_init_kwargs env",
}
_LAUNCHERS = {
    "accelerate": "compute_environment distributed_type num_processes",
    "DeepSpeed": "zero_optimization train_micro_batch_size_per_gpu",
}


def read_map(file: Path, account: Account) -> Json:
    """YAML, or JSON if the name says so. As in those tools, the last of a repeated key counts."""

    def note_repeats(keys: Iterable[str]) -> None:
        seen = set()
        for key in keys:
            if key in seen:
                account.say(Kind.ASSUMED, f"{brief(key)} is repeated in {file.name}. The last one counts")
            seen.add(key)

    def json_map(pairs: list[tuple[str, Any]]) -> Json:
        note_repeats(key for key, _ in pairs)
        return dict(pairs)

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            note_repeats(
                key.value for key, _ in node.value if isinstance(key.value, str) and key.value != "<<"
            )
            return node

        def construct_document(self, node: Any) -> Any:
            _require_small(node, file)
            return super().construct_document(node)

    try:
        with file.open("rb") as stream:
            contents = stream.read(_MOST_BYTES + 1)
        if len(contents) > _MOST_BYTES:
            raise InputError(f"{file} is over the limit of 1 MiB for a config.")
        if file.suffix.lower() == ".json":
            values = json.loads(contents, object_pairs_hook=json_map)
            _require_small(values, file)
        else:
            values = yaml.load(contents, Loader)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a token
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{file}{line} is not valid YAML: {problem}.") from error
    except (yaml.reader.ReaderError, UnicodeError) as error:
        raise InputError(f"{file} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from error  # type: ignore[union-attr]
    except ValueError as error:
        raise InputError(f"{file} cannot be read: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{file} is over the limit of {_MOST_LEVELS} levels.") from error
    if not isinstance(values, dict) or not values:
        raise InputError(f"{file} holds no settings. A config is a map of keys to values, in YAML or JSON.")
    return {str(key): value for key, value in values.items()}


def _require_small(root: Any, file: Path) -> None:
    """`root` is a value or a YAML node, in which aliases may multiply or go in circles."""
    waiting, seen = [(root, 0)], 1
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, yaml.MappingNode):
            items = [node for pair in value.value for node in pair]
        elif isinstance(value, yaml.SequenceNode):
            items = value.value
        else:
            items = (
                list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
            )
        seen += len(items)
        if seen > _MOST_VALUES or level > _MOST_LEVELS:
            raise InputError(
                f"{file} is over the limit of {_MOST_VALUES:,} values and {_MOST_LEVELS} levels, with its "
                "aliases expanded."
            )
        waiting += [(item, level + 1) for item in items]


def recognise(values: Json, file: Path) -> str:
    scores = {tool: len(values.keys() & set(marks.split())) for tool, marks in _MARKS.items()}
    if "base_model" in values:
        return "axolotl"
    if "model_name_or_path" in values:
        scores["axolotl"] = 0
        scores["trl"] += len(values.keys() & {"datasets", "lora_r", "lora_target_modules"})
    for launcher, marks in _LAUNCHERS.items():
        if values.keys() & set(marks.split()) and not any(scores.values()):
            raise InputError(
                f"{file} is a config of {launcher}, which says how to launch and not what to train. Import "
                "the training config that goes with it, and give the number of processes as --gpus N."
            )
    if all(key.partition(".")[0] in SECTIONS for key in values) and not isinstance(values.get("model"), str):
        raise InputError(f"{file} is already a config of Upcast's. `upcast config FILE` checks it.")
    best, second = sorted(scores, key=lambda tool: -scores[tool])[:2]
    if scores[best] == scores[second]:
        raise InputError(
            f"Cannot tell whether {file} is a training config of Axolotl, LLaMA-Factory or TRL. If so, "
            "say which with --from axolotl, --from llama-factory or --from trl."
        )
    return best
