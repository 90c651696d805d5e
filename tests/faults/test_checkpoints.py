"""No lost checkpoint, checked resumes and `upcast inspect`, through the real program."""

import json
import os
import re
import shutil
import signal
import subprocess

import h5py
import numpy
import pytest
import safetensors.numpy
from harness import fixed_run
from harness.launch import ROOT, Job, run
from harness.mounts import in_private_mounts
from harness.requirements import require_program
from harness.waiting import wait_until

ALONE = {"ranks": None}


def flip_a_bit(file):
    contents = bytearray(file.read_bytes())
    contents[len(contents) * 3 // 4] ^= 1
    file.write_bytes(contents)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two ranks have saved steps 2 and 4 of 6."""
    job = fixed_run.make_job(tmp_path_factory.mktemp("stopped"))
    job.run(overrides={"train.stop_after_steps": 4}, ranks=2)
    return job


@pytest.fixture(scope="module")
def unbroken(original):
    job = original.variant("unbroken")
    job.run(**ALONE)
    return job


@pytest.fixture
def stopped(original, tmp_path):
    shutil.copytree(original.output, tmp_path / "run")
    return Job(tmp_path, original.settings | {"output": tmp_path / "run"})


def assert_same_run(job, unbroken):
    assert job.summary()["finished"]
    assert job.column("step") == unbroken.column("step")
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)


def test_a_version_1_checkpoint_resumes(unbroken, tmp_path):
    job = Job(tmp_path, unbroken.settings | {"output": tmp_path / "run"})
    shutil.copytree(fixed_run.VERSION_1, job.checkpoint(4))
    job.run(**ALONE)
    assert job.column("step") == [5, 6]
    assert job.column("loss") == pytest.approx(unbroken.column("loss")[4:], rel=1e-5)
    assert job.eval_losses()[6] == pytest.approx(unbroken.eval_losses()[6], rel=1e-5)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_manuals_reader_gives_the_exported_adapter(make_job, tiny_model, dtype):
    from harness.models import read_tensors

    settings = {"train.max_steps": 2, "adapter.autocast_adapter_dtype": dtype == "fp32"}
    job = make_job(tiny_model("llama", dtype=dtype), settings | {"precision.compute": dtype}, adapter=False)
    job.run(ranks=3)
    manual = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.S)[1], manual)
    for key, exported in read_tensors(job.adapter).items():
        saved = manual["read"](job.checkpoint(2), "adapter/" + key.removeprefix("base_model.model."))
        numpy.testing.assert_array_equal(saved, exported.float().numpy())
    with h5py.File(job.checkpoint(2) / "rank-00001.h5") as file:
        for dataset in file["exp_avg"].values():
            assert dataset.attrs["offset"][0] + dataset.size <= dataset.attrs["global_shape"].prod()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00001.h5", flip_a_bit),
        ("rank-00000.h5", truncate),
        ("rank-00001.h5", os.remove),
        ("manifest.json", flip_a_bit),
        ("manifest.json", os.remove),
    ],
)
def test_only_training_falls_back_from_damage(stopped, unbroken, name, damage):
    damage(stopped.checkpoint(4) / name)
    assert name in stopped.run("eval", status=2, **ALONE).stderr
    assert name in run("inspect", stopped.output, status=2, **ALONE).stdout
    result = stopped.run(**ALONE)
    assert name in result.stderr
    assert "falling back to step 2" in result.stderr
    assert_same_run(stopped, unbroken)
    assert len(list((stopped.output / "checkpoints/set-aside").iterdir())) == 1
    run("inspect", stopped.output, **ALONE)


def test_a_run_without_a_valid_checkpoint_is_left_untouched(stopped):
    for step in stopped.checkpoint_steps():
        truncate(stopped.checkpoint(step) / "rank-00001.h5")
    before = files_in(stopped.output)
    assert stopped.run(status=2, ranks=2).stderr.count("every checkpoint") == 1
    assert {
        file: data for file, data in files_in(stopped.output).items() if ".lease" not in file.name
    } == before


def test_everything_may_move(stopped, unbroken, tmp_path):
    moved = {"train.micro_batch_tokens": 12, "cache_dir": tmp_path / "cache"}
    moved["model.path"] = shutil.copytree(stopped.settings["model.path"], tmp_path / "model")
    moved["data.train"] = shutil.copy(stopped.settings["data.train"], tmp_path / "renamed.jsonl")
    run("train", stopped.output, overrides=moved, ranks=3)
    assert_same_run(stopped, unbroken)


def test_an_edited_model_config_is_refused_unless_allowed(stopped, tmp_path):
    model = shutil.copytree(stopped.settings["model.path"], tmp_path / "model")
    (model / "config.json").write_text(json.dumps(fixed_run.CONFIG | {"rope_theta": 20.0}))
    result = stopped.run(overrides={"model.path": model}, status=2, **ALONE)
    assert "model.path: the contents have changed" in result.stderr
    stopped.run(overrides={"model.path": model, "checkpoint.allow_changes": ["model.path"]}, **ALONE)
    assert stopped.summary()["finished"]


@pytest.mark.quick
def test_a_second_job_is_refused_and_a_killed_one_is_no_obstacle(original):
    settings = {
        "train.max_steps": 10**6,
        "checkpoint.every_steps": 1,
        "checkpoint.keep": 1,
        "data.eval": None,
    }
    job = original.variant("contested", settings)
    with job.start(**ALONE) as first:
        wait_until(job.checkpoint_steps, first)
        first.popen.send_signal(signal.SIGSTOP)
        result = job.run(status=2, **ALONE)
        assert f"in use by another job: process {first.popen.pid}" in result.stderr
    step = job.checkpoint_steps()[-1]
    job.run(overrides={"train.stop_after_steps": step + 2}, **ALONE)
    assert job.column("step") == list(range(1, step + 3))
    assert not list(job.output.glob(".lease-*"))


def test_a_full_disk_keeps_the_last_checkpoint(original, unbroken):
    job = original.variant("full")
    script = """
        mount -t tmpfs -o size=2m none "$OUT"
        "$UPCAST" train "$@" train.stop_after_steps=2
        fallocate -l $(($(df -B1 --output=avail "$OUT" | tail -1) - 32768)) "$OUT/ballast"
        "$UPCAST" train "$@" || echo "status $?"
        ls -A "$OUT/checkpoints"
        rm "$OUT/ballast"
        "$UPCAST" train "$@"
        cp -r "$OUT" "$OUT.kept"
    """
    result = in_private_mounts(script, job)
    assert (result.returncode, result.stdout) == (0, "status 1\nstep-00000002\n"), result.stderr
    assert re.search("step 4 was not saved.*No space left on device", result.stderr), result.stderr
    os.replace(f"{job.output}.kept", job.output)
    assert_same_run(job, unbroken)


def test_a_read_only_output_is_found_at_the_start(original):
    script = 'mount -t tmpfs -o ro none "$OUT"; "$UPCAST" train "$@" model.path=/no/model/is/read/yet'
    result = in_private_mounts(script, original.variant("read-only"))
    assert result.returncode == 1
    assert "Read-only file system" in result.stderr


def test_a_file_system_without_locks_is_enough(original, unbroken, tmp_path):
    (tmp_path / "no_locks.c").write_text("#include <errno.h>\nint flock() { errno = ENOLCK; return -1; }\n")
    subprocess.run(
        [require_program("cc"), "-shared", "-fPIC", "no_locks.c", "-o", "no_locks.so"],
        cwd=tmp_path,
        check=True,
    )
    environment = {"LD_PRELOAD": tmp_path / "no_locks.so", "HDF5_USE_FILE_LOCKING": "TRUE"}
    job = original.variant("no-locks", {"checkpoint.save_base": True, "cache_dir": tmp_path / "cache"})
    job.run(overrides={"train.stop_after_steps": 3}, env=environment, **ALONE)
    job.run(env=environment, **ALONE)
    assert_same_run(job, unbroken)


def test_another_tools_adapter_folder_is_refused_before_training(original):
    job = original.variant("occupied")
    job.adapter.mkdir(parents=True)
    (job.adapter / "adapter_config.json").write_text("theirs")
    assert "Upcast did not write it" in job.run(status=2, **ALONE).stderr
    assert (job.adapter / "adapter_config.json").read_text() == "theirs"
    assert not job.checkpoint_steps()


def test_inspect_describes_every_part_of_a_run_once(original):
    job = original.variant("whole", {"checkpoint.save_base": True, "merge.after_training": True})
    job.run(**ALONE)
    report = run("inspect", job.output, ranks=2).stdout
    assert re.findall(r"^(\w[\w ]*) /", report, re.M) == [
        "Run",
        *["Checkpoint"] * 3,
        "Saved base",
        "Adapter",
        "Model",
    ]
    assert re.search(r"finished +true", report)
    assert "llama: 1 layers of width 16" in report
    assert "lora_alpha=4" in run("inspect", job.checkpoint(4), **ALONE).stdout

    tensors = safetensors.numpy.load_file(job.adapter / "adapter_model.safetensors")
    next(iter(tensors.values()))[0, 0] = numpy.nan
    safetensors.numpy.save_file(tensors, job.adapter / "adapter_model.safetensors")
    flip_a_bit(job.output / "base/rank-00000.h5")
    truncate(job.merged / "model.safetensors")
    faults = run("inspect", job.output, status=2, **ALONE).stderr
    for words in ("3 fault(s)", "not finite", "base/rank-00000.h5", "is truncated"):
        assert words in faults
    assert "is not a run, checkpoint" in run("inspect", job.settings["cache_dir"], status=2, **ALONE).stderr
