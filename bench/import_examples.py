"""Counts the example configs of Axolotl and LLaMA-Factory that `upcast import` turns into usable ones.

    .venv/bin/python bench/import_examples.py AXOLOTL/examples LLAMA-FACTORY/examples

It counts the configs that train LoRA or QLoRA on text, with a model of a supported family. The Hub is not
asked, so a model's family is told from its name. --all also lists the configs that are not counted.
"""

import argparse
import os
import re
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import yaml

PROGRAM = os.environ.get("UPCAST_PROGRAM", Path(__file__).resolve().parents[1] / "build/upcast")

# The first match gives the model_type. None is one that docs/models.md lacks.
FAMILIES = {
    r"Llama-4|Vision|-VL|gemma-3n|Mistral-Small-4": None,
    r"llama|Yi-34B|xgen": "llama",
    r"DeepSeek-V3": "deepseek_v3",
    r"Mixtral": "mixtral",
    r"Ministral-8B": "ministral",
    r"Ministral-3|Mistral-Small-3|Mistral-Medium-3|Magistral-Small-2509": "mistral3",
    r"Mistral-7B|Magistral|Devstral-Small": "mistral",
    r"Qwen3-Next": "qwen3_next",
    r"Qwen3\.5-\d+B-A": "qwen3_5_moe",
    r"Qwen3\.5": "qwen3_5",
    r"Qwen3-\d+B-A": "qwen3_moe",
    r"Qwen3|Plano-Orchestrator": "qwen3",
    r"Qwen2|DeepCoder|preview-qwen": "qwen2",
    r"gemma-4-12B": "gemma4_unified",
    r"gemma-4": "gemma4",
    r"gemma-3-(270m|1b)": "gemma3_text",
    r"gemma-3": "gemma3",
    r"gemma-2-": "gemma2",
    r"gemma-7b": "gemma",
    r"GLM-4\.7-Flash": "glm4_moe_lite",
    r"GLM-4\.5": "glm4_moe",
    r"Nemotron-3": "nemotron_h",
    r"Cerebras-GPT": "gpt2",
    r"Phi-3": "phi3",
    r"Olmo-3": "olmo3",
    r"MiniMax-M2": "minimax_m2",
    r"gpt-oss": "gpt_oss",
}
WITH_MEDIA = re.compile(r"llava|vision|audio|mllm|multimodal|rlhf_v")  # in the name of a data set


def model_of(config):
    return str(config.get("base_model") or config.get("model_name_or_path") or config.get("model"))


def family_of(config):
    name = model_of(config)
    return next((kind for pattern, kind in FAMILIES.items() if re.search(pattern, name, re.IGNORECASE)), None)


def why_not_counted(config):
    """Judged from the file alone, and not by what the import makes of it."""
    data = config.get("datasets") or config.get("pretraining_dataset") or config.get("train_dataset")
    if not (data := data or (config.get("do_train") and config.get("dataset"))):
        return "trains nothing"
    adapter = (
        config.get("adapter") or config.get("finetuning_type") or config.get("peft_config", {}).get("name")
    )
    if adapter not in ("lora", "qlora"):
        return "not LoRA or QLoRA"
    if WITH_MEDIA.search(str(data)):
        return "not text only"
    return None if family_of(config) else "a model that Upcast lacks"


def why_not_imported(file, folder):
    done = subprocess.run(
        [PROGRAM, "import", file],
        cwd=folder.parent,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode == 0:
        return None
    if not done.stdout:
        return done.stderr.rpartition("cannot be imported: ")[2].strip()
    return " ".join(done.stderr.rpartition("can train:")[2].split("\n  - ")[1].partition("error:")[0].split())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    totals = Counter()
    for folder in arguments.folders:
        left_out, outcomes = defaultdict(list), defaultdict(list)
        for file in sorted(folder.rglob("*.y*ml")):
            config = yaml.safe_load(file.read_bytes())
            if reason := why_not_counted(config):
                left_out[reason].append(f"{file.relative_to(folder)} ({model_of(config)})")
            else:
                outcomes[why_not_imported(file, folder)].append(file.relative_to(folder))
        counted, imported = sum(map(len, outcomes.values())), len(outcomes.pop(None, []))
        totals += Counter(counted=counted, imported=imported)
        print(f"{folder}: {imported} of {counted}")
        for reason, files in outcomes.items():
            print(f"  {len(files)} not imported: {reason}", *files, sep="\n      ")
        for reason, files in left_out.items():
            print(f"  {len(files)} not counted: {reason}", *files * arguments.all, sep="\n      ")
    print(f"In all: {totals['imported']} of {totals['counted']}")


if __name__ == "__main__":
    main()
