"""Published checkpoints give transformers' loss. Their files and configs hold what tiny ones cannot show."""

import pytest
import transformers
from harness import compare, reference
from harness.launch import write_jsonl
from harness.requirements import require_hub_model

PAIRS = [
    ("translate English to German: The house is small.", " Das Haus ist klein."),
    ("Answer the question: what colour is the sky on a clear day?", " It is blue."),
    ("summarize: The train left late because of the snow, and arrived at noon.", " Snow delayed the train."),
]


def real_job(make_job, name, settings=None):
    """A job on the Hub id, and the oracle's loss on its one batch."""
    folder = require_hub_model(name)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), reference.load_model(folder)
    if model.config.is_encoder_decoder:
        records = [{"input_ids": tokenizer.encode(a), "labels": tokenizer.encode(b)} for a, b in PAIRS]
    else:
        records = [{"input_ids": tokenizer.encode(a + b)} for a, b in PAIRS]
    job = make_job(folder, {"model.path": name} | (settings or {}), adapter=False, records=records)
    write_jsonl(job.folder / "eval.jsonl", records)
    return job, reference.evaluate(model, records)[0]


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", compare.LOSS_TOLERANCE),
        ("distilbert/distilgpt2", compare.LOSS_TOLERANCE),
        ("google-t5/t5-small", 1e-4),
    ],
)
def test_fp32_loss_equals_transformers(make_job, name, tolerance):
    job, expected = real_job(make_job, name)
    assert job.run("eval", ranks=2).json()["eval_loss"] == pytest.approx(expected, rel=tolerance)


def test_flan_t5_in_fp16_follows_its_fp32_loss(make_job):
    settings = {"train.max_steps": 3, "optimizer.learning_rate": 1e-4, "data.eval": None}
    job, expected = real_job(make_job, "google/flan-t5-base", settings)
    half = job.variant("half", {"precision.compute": "fp16"})
    for run in (job, half):
        run.run(ranks=2)
    assert job.column("loss")[0] == pytest.approx(expected, rel=1e-4)
    assert job.column("loss")[-1] < expected
    assert half.column("loss") == pytest.approx(job.column("loss"), rel=0.01)
    assert half.column("grad_norm") == pytest.approx(job.column("grad_norm"), rel=0.05)
    assert half.column("loss") != pytest.approx(job.column("loss"), rel=1e-6)
