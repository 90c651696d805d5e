"""Seeded histories of whatever a user may do to a run. UPCAST_HISTORIES sets how many are played."""

import json
import os
import random
import shutil
import time

import h5py
import numpy
import pytest
import safetensors.numpy
from harness.small_runs import ALLOW, adapter_values, make_job, snapshot, step_of

MOVES = 12


class History:
    def __init__(self, job, rng):
        self.job, self.rng = job, rng
        self.users_files = set()
        self.adapters = set()  # the values of every adapter that was ever written
        self.trained = {}  # the LoRA factors that each step has had, on any branch
        self.base = safetensors.numpy.load_file(job.settings["model.path"] / "model.safetensors")
        self.lost_checkpoints = False

    # The moves

    def train(self, overrides=None):
        refused = self.lost_checkpoints and self.outputs()
        was_idle = "nothing to train" in self.job.run("train", overrides, status=2 if refused else 0).stderr
        self.lost_checkpoints = bool(refused)
        if not refused and not was_idle and self.job.summary()["finished"]:
            self.assert_is_result(self.job.adapter)
            if self.job.settings["merge.after_training"]:
                self.assert_is_result(self.job.merged)

    def stop(self):
        self.train({"train.stop_after_steps": self.rng.randint(1, self.job.settings["train.max_steps"])})

    def kill(self):
        verb = self.rng.choice(["train", "train", "merge", "export"])
        with self.job.start(verb) as process:
            # Most of a command's time is start-up, so the delay counts from its first line.
            while not process.stderr() and process.popen.poll() is None:
                time.sleep(0.002)
            time.sleep(self.rng.uniform(0, 0.06))
        if verb == "train" and not self.outputs():
            self.lost_checkpoints = False
        if self.rng.random() < 0.5:
            self.check()
            getattr(self, verb)()

    def extend(self):
        self.job.settings["train.max_steps"] += self.rng.randint(1, 5)
        self.train()

    def change_the_batch(self):
        self.job.settings["train.global_batch_size"] = self.rng.randint(2, 7)
        self.job.settings["train.max_steps"] += 1
        self.stop()

    def go_back(self):
        if steps := self.job.checkpoint_steps():
            step = self.rng.choice(steps)
            self.job.settings["train.seed"] += 1  # so the branch has other values
            self.job.settings["train.max_steps"] += 1
            self.train({"checkpoint.from": step, "train.stop_after_steps": step + self.rng.randint(0, 2)})

    def write(self, verb, folder, overrides):
        steps = self.job.checkpoint_steps()
        if steps and self.rng.random() < 0.4:
            step = self.rng.choice(steps)
            self.job.run(verb, overrides | {"checkpoint.from": step})
            assert step_of(folder) == step
        elif steps or any(self.job.output.glob("adapter*/adapter_config.json")):
            result = self.job.run(verb, status=0 if steps else None)
            if steps and self.result() in steps:
                assert step_of(folder) == self.result(), result.stderr
        else:
            self.job.run(verb, status=2)

    def export(self):
        self.write("export", self.job.adapter, {})

    def merge(self):
        self.write("merge", self.job.merged, {"merge.overwrite": True})

    def delete_checkpoints(self):
        if self.job.checkpoint_steps() and self.rng.random() < 0.5:
            self.users_files -= self.contents(self.job.output / "checkpoints")
            self.job.delete_checkpoints()
            self.lost_checkpoints = True

    def add_a_file(self):
        job = self.job
        folders = [job.output, job.adapter, job.merged, *map(job.checkpoint, job.checkpoint_steps())]
        if folders := [folder for folder in folders if folder.exists()]:
            folder, text = self.rng.choice(folders), f"mine {self.rng.random()}"
            if folder == job.adapter and "mine" not in (card := (folder / "README.md").read_text()):
                (folder / "README.md").write_text(text := card + text)
            else:
                (folder / f"notes-{len(self.users_files)}-{text[-4:]}.txt").write_text(text)
            self.users_files.add(text.encode())

    # The checks

    def outputs(self):
        return [path for pattern in ("adapter*", "merged*") for path in self.job.output.glob(pattern)]

    @staticmethod
    def contents(folder):
        return {contents for contents, _ in snapshot(folder).values()}

    def result(self):
        newest = self.job.checkpoint_steps()[-1]
        state = json.loads((self.job.checkpoint(newest) / "manifest.json").read_text())["trainer"]
        wants_best = self.job.settings["checkpoint.result"] == "best" and "best_evaluation" in state
        return state["best_evaluation"]["step"] if wants_best else newest

    def factors_in(self, checkpoint):
        tensors = json.loads((checkpoint / "manifest.json").read_text())["tensors"]
        with h5py.File(checkpoint / "rank-00000.h5") as file:
            names = sorted(name for name in tensors if name.startswith("adapter/"))
            return [file[name][:].reshape(tensors[name]["shape"]) for name in names]

    def holds(self, folder, factors):
        if folder.name.startswith("adapter"):
            return adapter_values(folder) == b"".join(factor.tobytes() for factor in factors)
        name = "model.layers.0.self_attn.q_proj.weight"
        delta = safetensors.numpy.load_file(folder / "model.safetensors")[name] - self.base[name]
        return numpy.allclose(delta, 16 * factors[1] @ factors[0], atol=1e-6)

    def assert_is_result(self, folder):
        assert step_of(folder) == self.result() == self.job.summary()["result_step"]
        assert self.holds(folder, self.factors_in(self.job.checkpoint(self.result())))

    def check(self):
        job = self.job
        if not job.output.exists():
            return
        assert self.users_files <= self.contents(job.output)
        present = {adapter_values(folder) for folder in job.output.glob("adapter*")}
        assert self.adapters <= present
        self.adapters |= present

        if steps := job.checkpoint_steps():
            for step in steps:
                self.trained.setdefault(step, []).append(self.factors_in(job.checkpoint(step)))
            # Only a killed job's metrics run ahead of its checkpoints, and it leaves no summary.
            ended = (job.output / "summary.json").exists()
            logged = job.updates() if ended else job.updates()[: steps[-1]]
            assert [line["step"] for line in logged] == list(range(1, steps[-1] + 1))
            state = json.loads((job.checkpoint(steps[-1]) / "manifest.json").read_text())["trainer"]
            assert (state["loss"], state["tokens"]) == (
                logged[-1]["loss"],
                sum(each["tokens"] for each in logged),
            )
            assert not ended or job.summary()["steps"] == steps[-1]
        for folder in self.outputs():
            assert any(self.holds(folder, factors) for factors in self.trained[step_of(folder)]), folder


WEIGHTS = {
    History.train: 2,
    History.stop: 3,
    History.kill: 4,
    History.extend: 2,
    History.go_back: 2,
    History.change_the_batch: 2,
    History.export: 2,
    History.merge: 2,
    History.delete_checkpoints: 1,
    History.add_a_file: 4,
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("seed", range(int(os.environ.get("UPCAST_HISTORIES", 4))))
def test_nothing_is_lost_and_everything_agrees(tmp_path, cache, seed):
    rng = random.Random(seed)
    settings = {
        "cache_dir": cache,
        "adapter.target_modules": ["q_proj"],
        "train.seed": 0,
        "train.eval_every": 3,
        "checkpoint.keep": rng.choice([1, 2, "all"]),
        "checkpoint.result": rng.choice(["last", "best"]),
        "merge.after_training": rng.random() < 0.5,
        ALLOW: ["train"],
    }
    history = History(make_job(tmp_path, settings), rng)
    for move in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=MOVES):
        print(move.__name__)
        move(history)
        history.check()
    shutil.rmtree(tmp_path)
