"""A tied head stays tied where the user asks for it, and in Gemma, which vLLM and llama.cpp read only so."""

import pytest
from harness import compare
from harness.examples import VOCABULARY
from harness.models import read_config, read_tensors

SHORT = {"train.max_steps": 3, "merge.after_training": True}
TABLES = ["embed_tokens", "lm_head"]
ASKED = {"adapter.ensure_weight_tying": True}
NEW_TOKENS = {"model.new_tokens": ["<a>", "<b>"]}


def is_tied(folder):
    tied = read_config(folder)["tie_word_embeddings"]
    rows = read_config(folder)["vocab_size"]
    assert tied == (sum(len(tensor) == rows for tensor in read_tensors(folder).values()) == 1)
    return tied


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"adapter.target_modules": ["q_proj", *TABLES]} | NEW_TOKENS),
        ("gemma", {"adapter.target_modules": ["q_proj", "lm_head"]}),
        ("gemma3", {"adapter.modules_to_save": ["embed_tokens"]}),
        ("gemma", {"adapter.modules_to_save": ["embed_tokens"], "adapter.target_modules": ["lm_head"]}),
        ("gpt2", ASKED | {"adapter.modules_to_save": ["transformer"]}),
        ("gpt2", ASKED | {"adapter.modules_to_save": ["transformer", "lm_head"]}),
        ("gpt2", ASKED | {"adapter.modules_to_save": ["wte"]}),
        ("t5", ASKED | {"adapter.modules_to_save": ["decoder"]}),
    ],
)
def test_the_tie_is_kept(make_job, tiny_model, family, settings):
    job = make_job(tiny_model(family, tokenizer=True), SHORT | settings, adapter=False)
    job.run(ranks=None)
    assert is_tied(job.merged)
    rows = VOCABULARY + len(settings.get("model.new_tokens", []))
    compare.assert_peft_gives_the_eval_loss(job, rows=rows)
    compare.assert_merged(job, rows=rows)

    exported = job.variant("exported", dict.fromkeys(settings) | {"adapter.init_from": job.adapter})
    exported.run("merge", ranks=None)
    assert is_tied(exported.merged)


def test_gemma_is_untied_only_when_asked(make_job):
    job = make_job("gemma", SHORT | {"adapter.target_modules": TABLES, "adapter.use_dora": True}, False)
    assert "adapter.ensure_weight_tying=false" in job.run(status=2, ranks=None).stderr
    job.run("train", {"adapter.ensure_weight_tying": False}, ranks=None)
    assert not is_tied(job.merged)

    loha = make_job("gemma", SHORT | {"adapter.type": "loha", "adapter.modules_to_save": TABLES}, False)
    assert "adapter.type=lora" in loha.run(status=2, ranks=None).stderr


def test_an_adapter_that_peft_left_untied_stays_so(make_job):
    fields = {"target_modules": "dummy-target-modules", "modules_to_save": ["transformer"]}
    with pytest.warns(UserWarning, match="no tied modules are added"):
        job = make_job("gpt2", SHORT, fields | {"ensure_weight_tying": True})
    job.run(ranks=None)
    assert not is_tied(job.merged)
    compare.assert_peft_gives_the_eval_loss(job)
