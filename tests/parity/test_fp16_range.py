"""Models whose activations leave fp16's range still follow fp32 with fp16 products. A clamp would not."""

import shutil

import pytest
import torch
from harness import compare, reference
from harness.examples import make_examples
from harness.models import edit_tensors
from harness.scenarios import ONE_RECOMPUTING, THREE, train_in_legs

# Tensors whose names hold the key are multiplied by the value.
LARGE_ACTIVATIONS = {
    "t5": {".wi.": 1e3, ".wo.": 1e3},
    "flan_t5": {".wi_0.": 1e3, ".wi_1.": 1e3},
    "gemma3": {"pre_feedforward_layernorm": 5e3, "post_feedforward_layernorm": 3e6},
    "llama": {"gate_proj": 1e3, "up_proj": 1e3},
}
LARGE_SCORES = {"t5": {".q.": 300, ".k.": 300}, "qwen2": {"q_proj": 300, "k_proj": 300}}


def enlarged(model, folder, factors):
    def enlarge(tensors):
        for part, factor in factors.items():
            for name in filter(lambda name, part=part: part in name, tensors):
                tensors[name] *= factor
        # Such a model is so sensitive that rounding its matrices alone moves fp32's grad_norm by 5%. The
        # oracle gets the same rounded ones, so that only the arithmetic differs.
        tensors.update({name: tensor.half().float() for name, tensor in tensors.items() if tensor.ndim == 2})

    edit_tensors(shutil.copytree(model, folder), enlarge)
    return folder


def largest_activation(model, records):
    peaks = []

    def note(_module, _inputs, output):
        if isinstance(output, torch.Tensor):
            peaks.append(output.abs().max().item())

    for module in model.modules():
        module.register_forward_hook(note)
    reference.evaluate(model, records)
    return max(peaks)


def assert_autocast_fails(folder, records):
    model = reference.load_model(folder)
    expected, _ = reference.evaluate(model, records)
    with torch.autocast("cpu", torch.float16):
        assert reference.evaluate(model, records)[0] != pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("family", LARGE_ACTIVATIONS)
def test_activations_of_a_million(make_job, tiny_model, tmp_path, family):
    model = enlarged(tiny_model(family), tmp_path / "model", LARGE_ACTIVATIONS[family])
    records = make_examples(4, seq2seq="t5" in family)
    assert largest_activation(reference.load_model(model), records) > 1e6
    assert_autocast_fails(model, records)

    job = make_job(model, {"precision.compute": "fp16"})
    train_in_legs(job, THREE if family == "flan_t5" else ONE_RECOMPUTING)
    expected = reference.train(job)
    assert job.column("loss") == pytest.approx(expected.losses, rel=0.01)
    assert job.column("grad_norm") == pytest.approx(expected.grad_norms, rel=0.05)
    assert job.column("loss") != pytest.approx(expected.losses, rel=1e-6)
    compare.assert_peft_gives_the_eval_loss(job, tolerance=0.01)


@pytest.mark.parametrize("family", LARGE_SCORES)
def test_attention_scores_beyond_fp16(make_job, tiny_model, tmp_path, family):
    model = enlarged(tiny_model(family), tmp_path / "model", LARGE_SCORES[family])
    records = make_examples(40, seq2seq=family == "t5")
    assert_autocast_fails(model, records)

    settings = {"precision.compute": "fp16", "train.global_batch_size": 40, "train.max_steps": 1}
    job = make_job(model, settings, records=records)
    job.run()
    assert job.column("loss") == pytest.approx(reference.train(job).losses, rel=0.01)
