"""Whole runs on the simulator, through each route that attention takes on a GPU."""

import pytest
from harness import compare, reference
from harness.launch import PROGRAM, read_jsonl
from harness.requirements import unavailable

SIMULATED = PROGRAM.parent / "tests/simulated/upcast"
STEPS = 3
TRAINED_BIAS = {"modules_to_save": ["relative_attention_bias"]}


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    if not SIMULATED.exists():
        unavailable("this build has no CUDA")
    monkeypatch.setattr("harness.launch.PROGRAM", SIMULATED)


def train(job, capability):
    """Returns each update's launches of attention, by the kernel's name."""
    ledger = job.folder / "ledger.jsonl"
    result = job.run(ranks=None, env={"UPCAST_LEDGER": ledger, "UPCAST_SIMULATED_CAPABILITY": capability})
    assert "takes over" not in result.stderr
    return [
        {
            name.removesuffix(" attention"): operation["launches"]
            for name, operation in update["operations"].items()
            if name.endswith(" attention")
        }
        for update in read_jsonl(ledger)
    ]


@pytest.mark.parametrize(
    ("family", "adapter", "launches"),
    [
        ("gemma2", {}, {"CUDA-core": 2 * 3}),
        ("t5", TRAINED_BIAS, {"CUDA-core": 4 * 4, "memory-efficient": 2 * 2}),
    ],
)
def test_a_soft_cap_and_a_trained_bias_match_peft_in_fp32(make_job, family, adapter, launches):
    job = make_job(family, {"train.max_steps": STEPS}, adapter)
    assert train(job, 90) == [launches] * STEPS
    compare.assert_parity(job, reference.train(job))


@pytest.mark.parametrize(
    ("family", "adapter", "compute", "capability", "launches"),
    [
        ("mistral", {}, "bf16", 90, {"cudnn": 2 * 2}),
        ("mistral", {}, "bf16", 80, {"flash": 2 * 2}),
        ("gemma2", {}, "bf16", 90, {"tensor-core": 2 * 3}),
        ("t5", {}, "bf16", 90, {"tensor-core": 4 * 3, "cudnn": 2 * 2}),
        ("t5", TRAINED_BIAS, "fp16", 75, {"tensor-core": 4 * 4, "memory-efficient": 2 * 2}),
    ],
)
def test_16_bit_routes_follow_peft(make_job, family, adapter, compute, capability, launches):
    job = make_job(family, {"train.max_steps": STEPS, "precision.compute": compute}, adapter)
    assert train(job, capability) == [launches] * STEPS
    expected = reference.train(job)
    of_loss, of_norm = compare.NARROW_TOLERANCES[compute]
    assert job.column("loss") == pytest.approx(expected.losses, rel=of_loss)
    assert job.column("grad_norm") == pytest.approx(expected.grad_norms, rel=of_norm)
