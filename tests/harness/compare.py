"""Checks of a finished run against the oracle, and against another run."""

import re
import warnings

import pytest
import torch

from harness import reference
from harness.launch import read_jsonl
from harness.models import read_tensors

LOSS_TOLERANCE = 1e-5
GRAD_NORM_TOLERANCE = 1e-4  # Adam and clipping hide a gradient of the wrong size, so the norm is compared too
CHANGE_TOLERANCE = 1e-3
LOGITS_TOLERANCE = 1e-4
# (loss, grad_norm) for types whose steps are 2^-11, 2^-8 and 2^-4 of a value.
NARROW_TOLERANCES = {"fp16": (1e-3, 1e-2), "bf16": (1e-2, 5e-2), "fp8": (5e-2, 0.2)}


def relative_error(actual, expected):
    """In L2, over two tensors or over two dicts of tensors."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = (
            torch.cat([side[key].flatten() for key in expected]) for side in (actual, expected)
        )
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def change(tensors, start):
    return {name: tensor.detach().double() - start[name].double() for name, tensor in tensors.items()}


def load_adapter(base, adapter, **options):
    """Loads through PEFT, which must find a place for every tensor, and a tensor for every place."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing adapter keys|Unexpected keyword arguments)")
        model = reference.load_model(base, adapter, **options)
    assert model.load_adapter(adapter, "default", is_trainable=True).unexpected_keys == []
    return model.eval()


def trainable_as_in(model, other):
    """The tensors of `model`, at the ranks and scales of `other`'s LoRAs. What is cut off must be zero."""
    tensors, theirs = reference.trainable(model), reference.trainable(other)
    for name, tensor in tensors.items():
        if not (found := re.fullmatch(r"(.*)\.lora_(?:embedding_)?([AB])\.default.*", name)):
            continue
        rank, padded = (side.get_submodule(found[1]).r["default"] for side in (other, model))
        if padded > rank and tensor.ndim == 2:
            tensor, padding = tensor.split([rank, padded - rank], dim="AB".index(found[2]))
            assert not padding.any(), name
        ours, wanted = (side.get_submodule(found[1]).scaling["default"] for side in (model, other))
        tensors[name] = tensor * (ours / wanted) if found[2] == "B" else tensor
    assert tensors.keys() == theirs.keys()
    return tensors


def assert_same_metrics(job, expected):
    assert job.column("step") == list(range(1, len(expected.losses) + 1))
    assert job.column("loss") == pytest.approx(expected.losses, rel=LOSS_TOLERANCE)
    assert job.column("grad_norm") == pytest.approx(expected.grad_norms, rel=GRAD_NORM_TOLERANCE)
    assert job.column("learning_rate") == pytest.approx(expected.learning_rates, rel=1e-6, abs=1e-12)


def assert_parity(job, expected):
    """The job's metrics, and its exported adapter as PEFT loads it, follow the trajectory `expected`."""
    assert_same_metrics(job, expected)
    ours = change(trainable_as_in(load_adapter(expected.base, job.adapter), expected.model), expected.start)
    theirs = change(reference.trainable(expected.model), expected.start)
    assert relative_error(ours, theirs) < CHANGE_TOLERANCE
    for step, eval_loss in list(job.eval_losses().items())[-1:]:
        wanted, _ = reference.evaluate(expected.model, read_jsonl(job.settings["data.eval"]))
        assert (step, eval_loss) == (len(expected.losses), pytest.approx(wanted, rel=LOSS_TOLERANCE))


@torch.no_grad()
def assert_same_logits(actual_model, expected_model, records, tolerance=LOGITS_TOLERANCE):
    actual, expected = (reference.forward(model, records)[0] for model in (actual_model, expected_model))
    assert relative_error(actual, expected) < tolerance


def assert_merged(job, base=None, tolerance=LOGITS_TOLERANCE, **options):
    """transformers loads the merged folder, and gives the logits of PEFT with the job's exported adapter."""
    adapted = load_adapter(base or job.settings["model.path"], job.adapter, **options)
    records = read_jsonl(job.settings["data.train"])
    assert_same_logits(reference.load_model(job.merged), adapted, records, tolerance)


def assert_identical_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


def assert_identical_runs(job, other):
    """Bit for bit, in every figure that is not about time or memory, and in the adapter."""
    for name in ("step", "loss", "grad_norm", "learning_rate", "loss_scale", "overflow_retries", "tokens"):
        assert job.column(name) == other.column(name), name
    assert_identical_tensors(read_tensors(job.adapter), read_tensors(other.adapter))


def assert_same_to_rounding(job, other):
    """Two runs from one starting adapter differ by no more than a run may differ from the oracle."""
    for name in ("step", "learning_rate", "tokens"):
        assert job.column(name) == other.column(name), name
    assert job.column("loss") == pytest.approx(other.column("loss"), rel=LOSS_TOLERANCE)
    assert job.column("grad_norm") == pytest.approx(other.column("grad_norm"), rel=GRAD_NORM_TOLERANCE)
    start = read_tensors(job.settings["adapter.init_from"])
    changes = [change(read_tensors(run.adapter), start) for run in (job, other)]
    assert relative_error(*changes) < CHANGE_TOLERANCE


def assert_follows(job, expected, compute):
    """A run in a narrow type stays near the fp32 trajectory, and is not secretly the same as it."""
    loss_tolerance, grad_norm_tolerance = NARROW_TOLERANCES[compute]
    assert job.column("loss") == pytest.approx(expected.losses, rel=loss_tolerance)
    assert job.column("grad_norm") == pytest.approx(expected.grad_norms, rel=grad_norm_tolerance)
    assert job.column("loss") != pytest.approx(expected.losses, rel=1e-6)


def assert_peft_gives_the_eval_loss(job, base=None, tolerance=LOSS_TOLERANCE, **options):
    """The exported adapter is the one that the run evaluated last."""
    model = load_adapter(base or job.settings["model.path"], job.adapter, **options)
    expected, _ = reference.evaluate(model, read_jsonl(job.settings["data.eval"]))
    assert list(job.eval_losses().values())[-1] == pytest.approx(expected, rel=tolerance)


def assert_nan_report(result, direction, file, line, *words):
    """`line` is None where every example would do."""
    assert re.search(rf"\b{direction}\b", result.stderr), result.stderr
    assert re.search(r"\brank \d", result.stderr), result.stderr
    place = rf"{re.escape(file)}(?::|,? line )({line or '[0-9]+'})\b"
    assert len(re.findall(place, result.stderr)) == 1, result.stderr
    for word in words:
        assert word in result.stderr
