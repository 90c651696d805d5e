"""How the time and memory of `upcast prepare` grow with the number of records, their length and their turns.

python bench/prepare_scaling.py [PROGRAM]
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["send", "three", "green", "lamps", "to", "the", "harbour", "before", "noon", "and", "count", "them"]

Records = Iterable[dict[str, object]]


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def dialogue(turns: int, length: int = 12) -> dict[str, object]:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[turn % 2], "content": words(length)} for turn in range(turns)]}


# What grows, from which size, the records of a size, and the settings.
CASES: list[tuple[str, int, Callable[[int], Records], list[str]]] = [
    ("dialogues of two turns", 3_000, lambda size: (dialogue(2) for _ in range(size)), []),
    ("turns in each of 10 dialogues", 200, lambda size: (dialogue(size) for _ in range(10)), []),
    ("words in each turn of 10 dialogues", 2_000, lambda size: (dialogue(2, size) for _ in range(10)), []),
    ("words in one text, in windows", 100_000, lambda size: [{"text": words(size)}], []),
    (
        "words in one answer, cut at 2,048 tokens",
        100_000,
        lambda size: [{"prompt": "Go on. ", "completion": words(size)}],
        ["data.max_length=2048", "data.overlong=truncate"],
    ),
]


def write_model(folder: Path) -> None:
    """No weights, and a context that cuts nothing."""
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 20}))


def measure(program: str, folder: Path, records: Records, settings: list[str]) -> str:
    with (folder / "data.jsonl").open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        keys = [f"model.path={folder}/model", f"data.train={folder}/data.jsonl", f"cache_dir={cache}"]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([program, "prepare", *keys, *settings], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit((folder / "log").read_text())
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss >> 10} MiB"


def main() -> None:
    program = sys.argv[1] if len(sys.argv) > 1 else str(Path(__file__).resolve().parents[1] / "build/upcast")
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder / "model")
        print("| Data | That size | 10 times | 100 times |\n|---|---|---|---|")
        for what, size, records, settings in CASES:
            figures = [measure(program, folder, records(size * times), settings) for times in (1, 10, 100)]
            print(f"| {size:,} {what} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
