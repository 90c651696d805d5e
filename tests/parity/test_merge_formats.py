"""Merging into every format. Folders are decoded by the tests' own reader, and compared in fp64."""

import json
import shutil

import pytest
import torch
import transformers
from harness import compare, quantised, reference
from harness.launch import read_jsonl
from harness.models import edit_tensors, read_config, read_tensors
from harness.requirements import require_module

SMALL = {"lora_alpha": 0.25}  # a delta of about 0.3% of the weights
NO_EVALUATION = {"data.eval": None}
# The error of rounding to nearest, relative to the values.
ERRORS = {"fp32": 1e-7, "bf16": 2e-3, "fp16": 3e-4, "fp8_e4m3": 0.03, "fp8_e5m2": 0.06, "nf4": 0.1}


def deltas(adapter):
    """Of plain LoRA, by the weight's name."""
    config, tensors = json.loads((adapter / "adapter_config.json").read_text()), read_tensors(adapter)
    products = {
        name: tensors[name.replace("lora_A", "lora_B")].double() @ a.double()
        for name, a in tensors.items()
        if "lora_A" in name
    }
    return {
        name.removeprefix("base_model.model.").replace("lora_A.", ""): config["lora_alpha"]
        / config["r"]
        * product
        for name, product in products.items()
    }


def share_kept(merged, base, delta):
    along = sum(((merged[name] - base[name]) * change).sum() for name, change in delta.items())
    return (along / sum(change.square().sum() for change in delta.values())).item()


def merge_error(merged, base, delta):
    exact = {name: base[name] + change for name, change in delta.items()}
    return compare.relative_error({name: merged[name] for name in delta}, exact)


def report(job):
    return json.loads((job.merged / "merge_report.json").read_text())


def table(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read_tensors(folder).items()}


@pytest.mark.parametrize("layout", quantised.LAYOUTS)
def test_a_quantised_model_merges_into_its_own_layout(make_job, tiny_model, start_adapter, tmp_path, layout):
    model = quantised.write_quantised(tiny_model("llama"), tmp_path / "model", quantised.LAYOUTS[layout])
    adapter = start_adapter(tiny_model("llama"), exclude_modules=["v_proj"], **SMALL)
    job = make_job(model, NO_EVALUATION, adapter)
    job.run("merge", ranks=None)
    assert table(job.merged) == table(model)
    assert read_config(job.merged) == read_config(model)

    base, merged, delta = quantised.decode(model), quantised.decode(job.merged), deltas(adapter)
    assert all(torch.equal(merged[name], base[name]) for name in base.keys() - delta.keys())
    assert share_kept(merged, base, delta) == pytest.approx(1, abs=0.05)
    overall = report(job)["overall"]
    assert overall["delta_kept"] == pytest.approx(share_kept(merged, base, delta), abs=1e-3)
    assert overall["noise"] == pytest.approx(merge_error(merged, base, delta), rel=0.01)
    assert overall["noise"] < 0.03
    assert (overall["clamped"], report(job)["warnings"]) == (0, [])


@pytest.mark.parametrize("dtype", ERRORS)
def test_block_fp8_with_scales_far_from_one_merges_into_any_format(
    make_job, tiny_model, start_adapter, tmp_path, dtype
):
    source = tiny_model("llama", hidden_size=64, intermediate_size=128)  # every format can hold these
    model = quantised.write_quantised(source, tmp_path / "model", quantised.LAYOUTS["fp8_block"])

    def spread_scales(tensors):  # most blocks end far smaller than the delta, so a stale scale would clip
        generator = torch.Generator().manual_seed(0)
        for name in sorted(name for name in tensors if name.endswith("_scale_inv")):
            tensors[name] *= 10 ** (-4 * torch.rand(tensors[name].shape, generator=generator))

    edit_tensors(model, spread_scales)
    adapter = start_adapter(source)
    setting = "source" if dtype == "fp8_e4m3" else dtype
    job = make_job(model, NO_EVALUATION | {"merge.dtype": setting, "merge.rounding": "nearest"}, adapter)
    job.run("merge", ranks=None)
    base, merged = quantised.decode(model), quantised.decode(job.merged)
    assert merged.keys() == base.keys()
    for name, change in deltas(adapter).items():
        assert merge_error(merged, base, {name: change}) < ERRORS[dtype] * 1.3, name
    assert {tensor["format"] for tensor in report(job)["tensors"]} == {dtype}


@pytest.mark.parametrize(
    ("dtype", "rounding"), [("source", "stochastic"), ("fp8_e4m3", "auto"), ("nf4", "auto")]
)
def test_bytes_depend_on_the_seed_and_not_on_the_ranks(make_job, tiny_model, dtype, rounding):
    storage = "auto" if dtype == "source" else dtype
    settings = NO_EVALUATION | {"model.storage": storage, "merge.dtype": dtype, "merge.rounding": rounding}
    job = make_job(tiny_model("mixtral_fused", dtype="bf16"), settings, SMALL)
    spread, reseeded = job.variant("spread"), job.variant("reseeded", {"train.seed": 1})
    job.run("merge", ranks=None, env={"OMP_NUM_THREADS": 2})
    spread.run("merge", ranks=3)
    reseeded.run("merge", ranks=None)
    one, three, other = ((run.merged / "model.safetensors").read_bytes() for run in (job, spread, reseeded))
    assert one == three != other
    assert report(job) == report(spread)


def test_a_delta_below_bf16_steps_survives_or_is_reported_lost(make_job, tiny_model, start_adapter, tmp_path):
    source = tiny_model("llama", dtype="bf16")
    model = shutil.copytree(source, tmp_path / "model")
    name, norm = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"
    edit_tensors(
        model, lambda tensors: tensors.update({name: tensors[name] * 0 + 1, norm: tensors[norm].float() / 3})
    )
    adapter = start_adapter(source, r=1, lora_alpha=1, target_modules=[name.removesuffix(".weight")])
    adapter = shutil.copytree(adapter, tmp_path / "adapter")
    edit_tensors(adapter, lambda tensors: [tensor.fill_(0.001**0.5) for tensor in tensors.values()])

    job = make_job(model, NO_EVALUATION, adapter)
    assert "warning" not in job.run("merge", ranks=None).stderr
    assert table(job.merged) == table(model)
    assert torch.equal(read_tensors(job.merged)[norm], read_tensors(model)[norm])
    assert read_tensors(job.merged)[name].double().mean().item() == pytest.approx(1.001, abs=1e-5)

    nearest = job.variant("nearest", {"merge.rounding": "nearest"})
    assert "merge.rounding=auto or merge.dtype=fp32" in nearest.run("merge", ranks=None).stderr
    assert report(nearest)["overall"]["delta_kept"] == pytest.approx(0, abs=1e-3)


def test_unscaled_fp8_clamps_and_counts(make_job, tiny_model, start_adapter, tmp_path):
    model = quantised.write_quantised(
        tiny_model("llama"), tmp_path / "model", quantised.LAYOUTS["unscaled_e4m3"]
    )
    adapter = start_adapter(tiny_model("llama"), lora_alpha=100_000)
    job = make_job(model, NO_EVALUATION, adapter)
    assert "clamped" in job.run("merge", ranks=None).stderr
    base, merged = quantised.decode(model), quantised.decode(job.merged)
    beyond = sum(((base[name] + change).abs() > 448).sum().item() for name, change in deltas(adapter).items())
    assert report(job)["overall"]["clamped"] == beyond > 0
    assert max(tensor.abs().max() for tensor in merged.values()) == 448


def test_merge_base_chooses_between_the_trained_and_the_original_weights(make_job, tmp_path):
    job = make_job("llama", NO_EVALUATION | {"model.storage": "nf4"}, {"target_modules": ["q_proj"]})
    model, delta = job.settings["model.path"], deltas(job.settings["adapter.init_from"])
    bases = {"trained": quantised.write_as_loaded(model, tmp_path / "loaded", "nf4"), "original": model}
    for choice, base in bases.items():
        run = job.variant(choice, {"merge.base": choice})
        run.run("merge", ranks=2)
        expected = {name: tensor + delta.get(name, 0) for name, tensor in quantised.decode(base).items()}
        assert compare.relative_error(quantised.decode(run.merged), expected) < 1e-6


@pytest.mark.parametrize("kind", [{"use_dora": True}, {"type": "loha"}, {"type": "lokr"}, {"type": "oft"}])
def test_every_adapter_type_merges_into_fp8_and_nf4(make_job, kind):
    for storage in ("fp8_e4m3", "nf4"):
        exact = make_job("llama", NO_EVALUATION | {"model.storage": storage}, kind)
        narrow = exact.variant("narrow", {"merge.dtype": storage})
        for job in (exact, narrow):
            job.run("merge", ranks=None)
        error = compare.relative_error(quantised.decode(narrow.merged), quantised.decode(exact.merged))
        assert 0 < error < ERRORS[storage]
        assert report(narrow)["overall"]["delta_kept"] == pytest.approx(1, abs=0.05)


def test_the_report_gives_the_three_losses(make_job, tmp_path):
    settings = {"model.storage": "nf4", "merge.dtype": "nf4", "merge.after_training": True}
    job = make_job("llama", settings | {"train.max_steps": 2})
    assert "base + adapter" in job.run(ranks=2).stderr
    base = quantised.write_as_loaded(job.settings["model.path"], tmp_path / "loaded", "nf4")
    models = {
        "base": reference.load_model(base),
        "adapted": reference.load_model(base, job.adapter),
        "merged": reference.load_model(quantised.write_decoded(job.merged, tmp_path / "merged")),
    }
    for name, model in models.items():
        expected, _ = reference.evaluate(model, read_jsonl(job.settings["data.eval"]))
        assert report(job)["losses"][name] == pytest.approx(expected, rel=compare.LOSS_TOLERANCE), name


@pytest.mark.parametrize(("family", "dtype"), [("llama", "nf4"), ("gpt2", "nf4"), ("llama", "fp8_e4m3")])
def test_transformers_loads_the_quantised_folder(make_job, tiny_model, tmp_path, family, dtype):
    require_module("bitsandbytes")
    sizes = (
        {"n_embd": 192}
        if family == "gpt2"
        else {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    )
    job = make_job(tiny_model(family, **sizes), NO_EVALUATION | {"merge.dtype": dtype})
    job.run("merge", ranks=None)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        job.merged, dtype=torch.float32, device_map="cpu"
    )
    for module in loaded.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes' shortcut computes in bf16
            module.support_avx512bf16_for_cpu = False
    decoded = reference.load_model(quantised.write_decoded(job.merged, tmp_path / "decoded"))
    compare.assert_same_logits(loaded, decoded, read_jsonl(job.settings["data.train"]))


def test_a_merge_replaces_only_an_earlier_merge(make_job, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "models" / "source")
    foreign = tmp_path / "foreign"
    foreign.mkdir()
    (foreign / "notes.txt").write_text("mine")
    job = make_job(model, NO_EVALUATION)
    job.run("merge", ranks=None)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    assert "merge.overwrite=true" in job.run("merge", ranks=2, status=2).stderr
    job.run("merge", {"merge.overwrite": True}, ranks=None)
    for output in (model, model.parent, foreign, foreign / "notes.txt"):
        refusal = job.run("merge", {"merge.overwrite": True, "merge.output": output}, ranks=None, status=2)
        assert f"merge.output: {output}" in refusal.stderr
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
