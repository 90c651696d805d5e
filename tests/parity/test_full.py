"""adapter.type: full follows plain transformers and AdamW, and writes a model that transformers loads."""

import json
import re

import pytest
from harness import compare, reference
from harness.launch import read_jsonl, run
from harness.preferences import dpo_loss, with_objective
from harness.scenarios import POISON, resident, train_in_legs

ALONE = (None, {}, POISON)
SHARDED = (3, {"parallel.shard_optimizer": True, "train.recompute": True}, POISON)
FULL = {
    "adapter.type": "full",
    "optimizer.learning_rate": 2e-4,
    "optimizer.weight_decay": 0.5,
    "optimizer.eps": 1e-6,  # a key's bias has no gradient, and Adam would magnify its rounding errors
    "train.max_steps": 4,
}


def whole_model(base, _adapter):
    return reference.load_model(base).requires_grad_()


@pytest.mark.parametrize(
    ("family", "legs"),
    [
        ("llama", (SHARDED, ALONE)),
        ("qwen3_moe", (resident(2), ALONE)),
        *((family, (ALONE,)) for family in ("gemma2", "gpt2", "flan_t5", "gpt_oss", "qwen3_5")),
    ],
)
def test_every_weight_follows_transformers(make_job, family, legs):
    job = make_job(family, FULL, adapter=False)
    train_in_legs(job, *legs)
    expected = reference.train(job, load=whole_model)
    compare.assert_same_metrics(job, expected)
    merged = reference.load_model(job.merged)
    changes = [
        compare.change(reference.trainable(model), expected.start) for model in (merged, expected.model)
    ]
    assert compare.relative_error(*changes) < compare.CHANGE_TOLERANCE
    compare.assert_same_logits(merged, expected.model, read_jsonl(job.settings["data.eval"]))
    assert not job.adapter.exists()


def test_dpo_compares_with_the_frozen_base(make_job):
    job = with_objective(make_job("llama_tied", FULL, adapter=False), "dpo")
    train_in_legs(job, ALONE, ALONE)
    loss = dpo_loss(reference.load_model(job.settings["model.path"]))
    compare.assert_same_metrics(job, reference.train(job, load=whole_model, loss=loss))


def test_a_lora_job_becomes_full_on_the_command_line(make_job):
    job = make_job(
        settings={"adapter.r": 4, "optimizer.learning_rate": None, "train.max_steps": 3}, adapter=False
    )
    assert (
        "adapter.r is a key of lora"
        in job.run("train", {"adapter.type": "full"}, ranks=None, status=2).stderr
    )
    full = {"adapter.type": "full", "adapter.r": None}
    job.run("train", full | {"train.stop_after_steps": 1}, ranks=None)
    job.run("train", full | {"train.stop_after_steps": 2}, ranks=None)
    del job.settings["adapter.r"]
    job.run(ranks=None)  # the run remembers its type, and so still owes the model
    assert (job.merged / "config.json").exists()
    assert job.column("learning_rate")[0] == 2e-5
    assert run("eval", job.output, ranks=None).json()["eval_loss"] == job.eval_losses()[3]
    assert "`upcast merge` writes" in run("export", job.output, ranks=None, status=2).stderr
    assert "has none" in job.run("train", full | {"model.storage": "nf4"}, ranks=None, status=2).stderr


def test_plan_says_what_fits_and_up_to_what_size(tmp_path):
    def rows(layers):
        shape = {
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        }
        config = {
            "model_type": "llama",
            "vocab_size": 128256,
            "num_hidden_layers": layers,
            "dtype": "bfloat16",
        }
        (tmp_path / "config.json").write_text(json.dumps(config | shape))
        settings = {"model.path": tmp_path, "adapter.type": "full"}
        text = run(
            "plan", "--ranks=8", "--gpu-memory=80", overrides=settings, ranks=None, cwd=tmp_path
        ).stdout
        size = float(re.search(r"trains ([\d.]+) billion", text)[1])
        found = re.findall(
            r"^  (\S+=.*?) +[\d.]+ GiB  (fits|does not fit)(?:, up to about ([\d.]+))?", text, re.M
        )
        for _, verdict, limit in found[:-1]:
            assert (verdict == "fits") == (size <= float(limit))
        return {name: verdict == "fits" for name, verdict, _ in found}

    assert [name for name, fits in rows(32).items() if fits] == ["adapter.type=lora"]
    smaller = rows(20)
    assert not smaller["optimizer.name=adamw parallel.shard_optimizer=false"]
    assert smaller["optimizer.name=adamw parallel.shard_optimizer=true"]
