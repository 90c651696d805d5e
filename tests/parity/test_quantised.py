"""Training on fp8 and NF4 bases. The oracle is PEFT on the decoded weights."""

import json
import shutil
import sys

import pytest
import torch
from harness import compare, quantised
from harness.launch import PROGRAM, ROOT, Process
from harness.models import edit_tensors, read_config, read_tensors, write_config
from harness.scenarios import ONE, THREE, check_train_resume_merge, train_in_legs

# Among so many bases, some gradient falls within rounding error of the default eps, and Adam then turns
# that error into a whole step.
SHORT = {"train.max_steps": 4, "optimizer.eps": 1e-6}
WIDE = {"hidden_size": 256, "intermediate_size": 520, "num_hidden_layers": 1, "head_dim": 128}


@pytest.mark.parametrize(
    ("family", "storage"),
    [
        ("gemma2", "nf4"),
        ("gpt2_bare", "nf4"),
        ("mixtral", "nf4"),
        ("qwen3_moe_fused", "nf4"),
        ("flan_t5", "fp8_e4m3"),
        ("minimax_m2_fused", "fp8_e5m2"),
    ],
)
def test_quantising_at_load(make_job, tmp_path, family, storage):
    job = make_job(family, SHORT | {"model.storage": storage})
    base = quantised.write_as_loaded(job.settings["model.path"], tmp_path / "loaded", storage)
    check_train_resume_merge(job, THREE, ONE, base=base)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("llama", layout) for layout in quantised.LAYOUTS if layout != "fp8_block"),
        ("minimax_m2", "fp8_block"),
        ("mixtral_fused", "fp8_block"),
        ("gpt2", "nf4"),
    ],
)
def test_quantised_checkpoint(make_job, tiny_model, start_adapter, tmp_path, family, layout):
    model = quantised.write_quantised(tiny_model(family), tmp_path / "model", quantised.LAYOUTS[layout])
    job = make_job(model, SHORT | {"merge.dtype": "fp32"}, start_adapter(tiny_model(family)))
    check_train_resume_merge(job, THREE, ONE, base=quantised.write_decoded(model, tmp_path / "decoded"))
    assert not (job.output / "base").exists()


@pytest.mark.quick
def test_nf4_is_bitsandbytes_own(make_job, tiny_model, tmp_path):
    """Large enough for several groups of scales. Only the mean of the scales is summed in another order."""
    model = tiny_model("llama", dtype="bf16", **WIDE | {"intermediate_size": 576})
    settings = {"model.storage": "nf4", "merge.dtype": "nf4", "data.eval": None}
    job = make_job(model, settings, {"target_modules": ["k_proj"]})
    job.run("merge", ranks=3)
    ours = read_tensors(job.merged)
    theirs = read_tensors(quantised.write_quantised(model, tmp_path / "theirs", quantised.Nf4()))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        if "k_proj" in name:
            continue
        if name.endswith(quantised.STATE):
            state, expected = (json.loads(bytes(side[name].tolist())) for side in (ours, theirs))
            assert state == expected | {"nested_offset": pytest.approx(expected["nested_offset"], rel=2e-7)}
        elif name.endswith("nested_absmax"):
            torch.testing.assert_close(ours[name], tensor, rtol=1e-6, atol=0)
        else:
            assert ours[name].dtype == tensor.dtype and torch.equal(ours[name], tensor), name


def test_gathers_stay_narrow(make_job, tiny_model):
    model = tiny_model("llama", dtype="bf16", **WIDE | {"num_hidden_layers": 4})
    gathered = {}
    for storage in ("bf16", "fp8_e4m3", "nf4"):
        settings = {"model.storage": storage, "train.max_steps": 1, "data.eval": None}
        job = make_job(model, settings | {"checkpoint.save_base": False}, False)
        job.run(ranks=2)
        (gathered[storage],) = job.column("gathered_bytes")
    # What is not quantised is the same in all three, so the differences are the matrices' alone.
    nf4_bits = 8 - 8 * (gathered["fp8_e4m3"] - gathered["nf4"]) / (gathered["bf16"] - gathered["fp8_e4m3"])
    assert 4 < nf4_bits <= 4.2


@pytest.mark.parametrize(("storage", "save_base"), [("nf4", None), ("auto", True)])
def test_a_saved_base_outlives_the_model_folder(make_job, tiny_model, tmp_path, storage, save_base):
    model = shutil.copytree(tiny_model("llama_tied", dtype="bf16", tokenizer=True), tmp_path / "model")
    settings = {"model.storage": storage, "checkpoint.save_base": save_base, "train.max_steps": 4}
    job = make_job(model, settings | {"merge.after_training": True}, {"modules_to_save": ["norm"]})
    unbroken = job.variant("unbroken", {"checkpoint.save_base": False})
    train_in_legs(unbroken, THREE, ONE)
    assert not (unbroken.output / "base").exists()

    job.run("train", THREE[1] | {"train.stop_after_steps": 2}, ranks=3, env=THREE[2])
    written = {file: file.stat().st_mtime_ns for file in (job.output / "base").iterdir()}
    assert len([file for file in written if file.suffix == ".h5"]) == 3
    shutil.rmtree(model)
    job.run("train", ONE[1])
    job.run("merge", {"merge.overwrite": True}, ranks=2)

    compare.assert_identical_runs(job, unbroken)
    compare.assert_identical_tensors(read_tensors(job.merged), read_tensors(unbroken.merged))
    assert (job.merged / "tokenizer.json").read_bytes() == (unbroken.merged / "tokenizer.json").read_bytes()
    assert written == {file: file.stat().st_mtime_ns for file in (job.output / "base").iterdir()}
    if storage == "nf4":
        refusal = job.run("merge", {"merge.overwrite": True, "merge.base": "original"}, status=2)
        assert "needs the original model" in refusal.stderr


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        (".absmax", lambda tensor: tensor[:-1], "its quant_state implies"),
        (".quant_map", lambda tensor: tensor.flip(0), "usual codebook"),
        (quantised.STATE, lambda tensor: tensor[:-9], quantised.STATE),
        ("", lambda tensor: tensor[:-8], "NF4 values of shape"),
    ],
)
def test_damaged_nf4_is_refused(make_job, tiny_model, tmp_path, suffix, damage, words):
    model = quantised.write_quantised(tiny_model("llama"), tmp_path / "model", quantised.Nf4())
    name = "model.layers.1.mlp.up_proj.weight" + suffix
    edit_tensors(model, lambda tensors: tensors.update({name: damage(tensors[name])}))
    message = make_job(model, adapter=False).run(ranks=None, status=2).stderr
    assert name in message and words in message


def test_an_unknown_quantisation_is_refused_by_name(make_job, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    write_config(model, read_config(model) | {"quantization_config": {"quant_method": "awq"}})
    assert 'quant_method is "awq"' in make_job(model, adapter=False).run(ranks=None, status=2).stderr


def test_a_rank_never_holds_much_more_than_its_share(tmp_path):
    report = tmp_path / "report.json"
    options = ["--small", "--train=auto:4", "--merge=source:1", f"--json={report}", f"--program={PROGRAM}"]
    with Process([sys.executable, ROOT / "bench" / "memory.py", *options]) as process:
        process.wait()
    training, merging = json.loads(report.read_text())
    assert training["expected_bytes"] < 0.32 * training["model_bytes"]
    assert training["extra_bytes"] < training["expected_bytes"] + 0.1 * training["model_bytes"]
    assert merging["extra_bytes"] < 0.15 * merging["model_bytes"]
