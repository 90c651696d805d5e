"""Runs of a few steps that need neither torch nor mpirun, and ways to look at what they leave behind."""

import json
import random
import re
import shlex
import shutil

import safetensors.numpy

from harness import released_runs
from harness.launch import Job, run, write_jsonl

TEMPLATE = released_runs.TRAINED_TEMPLATE
ALLOW = "checkpoint.allow_changes"


class SmallJob(Job):
    def variant(self, name, settings=None):
        job = super().variant(name, settings)
        return SmallJob(job.folder, job.settings)

    def start(self, verb="train", overrides=None, **options):
        return super().start(verb, overrides, **({"ranks": None} | options))

    def in_folder(self, verb, overrides=None, **options):
        """The command, given the run's folder in place of the job file."""
        return run(verb, self.output, overrides=overrides, **({"ranks": None} | options))

    def allowing(self, changes, more=None, **options):
        return self.run("train", changes | {ALLOW: list(changes)} | (more or {}), **options)

    def loss(self, overrides=None):
        return self.run("eval", overrides).json()["eval_loss"]

    def merged_loss(self, folder=None):
        scorer = self.variant("scorer", {"model.path": folder or self.merged, "data.train": None})
        return scorer.loss({"adapter.init_from": None})

    def delete_checkpoints(self):
        shutil.rmtree(self.output / "checkpoints")


def counting(seed, count, step=1):
    """Each id follows from the one before, so a few updates lower the loss. Lengths differ."""
    rng = random.Random(seed)
    starts = [(rng.randrange(26), rng.randint(4, 12)) for _ in range(count)]
    return [{"input_ids": [6 + (first + step * i) % 26 for i in range(length)]} for first, length in starts]


def unlike_counting(seed, count):
    """Of ids that `counting` never has, so their loss rises as a model learns to count."""
    rng = random.Random(seed)
    return [{"input_ids": [rng.randrange(6) for _ in range(10)]} for _ in range(count)]


def make_job(folder, settings=None, chat=False):
    """Eight steps, on 24 records in batches of 4."""
    released_runs.write_llama(folder / "model")
    train, held_out = counting(0, 24), counting(1, 6)
    if chat:
        released_runs.write_tokenizer(folder / "model")
        train, held_out = ([as_dialogue(record) for record in records] for records in (train, held_out))
    defaults = {
        "model.path": folder / "model",
        "adapter.r": 2,
        "precision.compute": "fp32",
        "data.train": write_jsonl(folder / "train.jsonl", train),
        "data.eval": write_jsonl(folder / "eval.jsonl", held_out),
        "train.global_batch_size": 4,
        "train.max_steps": 8,
        "optimizer.learning_rate": 0.005,
        "parallel.device": "cpu",
        "checkpoint.every_steps": 2,
        "checkpoint.keep": "all",
    }
    return SmallJob(folder, defaults | (settings or {}))


def as_dialogue(record):
    words = [f"w{index}" for index in record["input_ids"]]
    turns = [("user", words[:2]), ("assistant", words[2:])]
    return {"messages": [{"role": role, "content": " ".join(content)} for role, content in turns]}


def snapshot(folder):
    """Every file's contents, and when it was written."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def adapter_values(folder):
    tensors = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    return b"".join(tensors[name].tobytes() for name in sorted(tensors))


def step_of(folder):
    """The step that an adapter's card or a merge's report names."""
    if (folder / "merge_report.json").exists():
        return json.loads((folder / "merge_report.json").read_text())["step"]
    return int(re.search(r"\| steps \| `(\d+)` \|", (folder / "README.md").read_text())[1])


def remedy(message):
    """The settings that end a refusal's last sentence, as words for the command line."""
    words = shlex.split(re.split(r"\b(?:with|[Aa]dd) (?='?[\w.]+=)", message.strip())[-1])
    return [word for word in words if re.match(r"[\w.]+=", word)]
