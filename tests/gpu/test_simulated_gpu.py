"""Whole runs through the CUDA kernels' own source and LibTorch calls, on the simulator of tests/unit/cuda."""

import math
import sys

import h5py
import pytest
from harness import compare, reference
from harness.families import DISTINCT, without_choices
from harness.launch import PROGRAM, ROOT
from harness.preferences import train_dpo, with_objective
from harness.requirements import unavailable
from harness.scenarios import resident, train_in_legs

sys.path.append(str(ROOT / "tests/gpu/check"))

import check
from inputs import SCENARIOS
from machine import Machine

SIMULATED = PROGRAM.parent / "tests/simulated"
ANNOUNCEMENT = "The CUDA kernels run on a simulator."


@pytest.fixture(scope="module", autouse=True)
def needs_the_simulator():
    if not (SIMULATED / "upcast").exists():
        unavailable("this build has no CUDA")


@pytest.mark.parametrize(
    "scenario", [s for s in SCENARIOS if s.ranks == 1 or s.on_ranks], ids=lambda scenario: scenario.name
)
def test_the_gpu_checks_runs_follow_the_cpu(scenario, tmp_path):
    runs = []
    for name, programs, ranks in (("simulated", SIMULATED, scenario.ranks), ("cpu", PROGRAM.parent, 1)):
        (tmp_path / name).mkdir()
        machine = Machine(programs, tmp_path / name, math.inf, log=tmp_path / f"{name}.log")
        try:
            runs.append(check.train(machine, scenario, "cpu", ranks))
        except check.Failed as problem:
            pytest.fail(f"{problem}\n{machine.log.read_text()}")
    assert ANNOUNCEMENT in (tmp_path / "simulated.log").read_text()
    print(check.compare(*runs, scenario.compute))


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        ("gpt2", {"use_dora": True}),
        ("opt", {"modules_to_save": ["final_layer_norm"]}),
        ("t5", {}),
        ("gemma3", {"type": "oft"}),
        ("minimax_m2", {"type": "lokr"}),
        (
            "qwen2",
            {"target_modules": ["k_proj", "v_proj", "up_proj", "lm_head"], "modules_to_save": ["q_proj"]},
        ),
    ],
)
def test_other_families_and_adapters_match_peft(make_job, monkeypatch, family, adapter):
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED / "upcast")
    job = make_job(family, adapter=adapter)
    assert ANNOUNCEMENT in job.run(ranks=None).stderr
    compare.assert_parity(job, reference.train(job))


@pytest.mark.parametrize("family", DISTINCT)
def test_recent_layers_follow_peft_in_each_compute_type(make_job, tiny_model, monkeypatch, family):
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED / "upcast")
    settings = {"train.max_steps": 2, "data.eval": None, "optimizer.eps": 1e-6}
    job = make_job(tiny_model(family, **without_choices(family)), settings)
    expected = reference.train(job)
    assert ANNOUNCEMENT in job.run(ranks=None).stderr
    compare.assert_parity(job, expected)
    for compute in compare.NARROW_TOLERANCES:
        narrow = job.variant(compute, {"precision.compute": compute})
        assert "takes over" not in narrow.run(ranks=None).stderr
        compare.assert_follows(narrow, expected, compute)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_shared_prompts_follow_transformers_in_each_compute_type(make_job, tiny_model, monkeypatch, family):
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED / "upcast")
    job = with_objective(make_job(tiny_model(family, **without_choices(family))), "dpo")
    job.settings |= {"train.max_steps": 2, "data.eval": None, "optimizer.eps": 1e-6}
    expected = train_dpo(job)
    job.run(ranks=None)
    compare.assert_parity(job, expected)
    for compute in ("bf16", "fp16"):
        narrow = job.variant(compute, {"precision.compute": compute})
        assert "takes over" not in narrow.run(ranks=None).stderr
        compare.assert_follows(narrow, expected, compute)


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_divided_experts_follow_peft(make_job, monkeypatch, family):
    """Of Qwen's five experts, three ranks have one each."""
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED / "upcast")
    job = make_job(family, {"train.max_steps": 2, "data.eval": None, "optimizer.eps": 1e-6})
    recomputing = {"train.offload_activations": True, "train.micro_batch_tokens": 1}
    assert ANNOUNCEMENT in train_in_legs(job, resident(4), resident(2, recomputing)).stderr
    compare.assert_parity(job, reference.train(job))


def test_a_wrong_library_is_replaced_and_the_run_says_so(make_job, monkeypatch):
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED / "upcast")
    job = make_job("qwen3_moe", {"precision.compute": "bf16", "train.max_steps": 3})
    messages = job.run(ranks=None, env={"UPCAST_SIMULATED_FAULT": "_grouped_mm"}).stderr
    assert messages.count("takes over") == 1
    assert "LibTorch's grouped product cannot be used on this GPU" in messages
    of_loss, of_norm = compare.NARROW_TOLERANCES["bf16"]
    expected = reference.train(job)
    assert job.column("loss") == pytest.approx(expected.losses, rel=of_loss)
    assert job.column("grad_norm") == pytest.approx(expected.grad_norms, rel=of_norm)


def saved_base(job):
    tensors = {}
    for path in (job.output / "base").glob("rank-*.h5"):
        with h5py.File(path) as file:
            tensors |= {name: data[()].tobytes() for name, data in file["tensors"].items()}
    return tensors


@pytest.mark.parametrize(("family", "storage", "ranks"), [("gpt2", "nf4", 3), ("mixtral", "fp8_e5m2", None)])
def test_a_run_quantises_its_base_as_the_cpu_does(make_job, monkeypatch, family, storage, ranks):
    on_cpu = make_job(family, {"model.storage": storage, "train.max_steps": 2, "data.eval": None})
    on_cpu.run(ranks=None)
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED / "upcast")
    simulated = on_cpu.variant("simulated", {"parallel.shard_size": "all"})
    assert ANNOUNCEMENT in simulated.run(ranks=ranks).stderr
    assert saved_base(simulated) == saved_base(on_cpu) != {}
    assert simulated.column("loss") == pytest.approx(on_cpu.column("loss"), rel=compare.LOSS_TOLERANCE)
