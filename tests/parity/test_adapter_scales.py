"""An exported LoRA has one rank and one scale, which servers read rightly, and still trains on exactly."""

import json
import shutil

import pytest
from harness import compare, reference
from harness.adapters import ATTENTION, EXPERTS
from harness.launch import read_jsonl
from harness.models import edit_tensors, read_tensors

PATTERNS = {"rank_pattern": {"k_proj": 1, "up_proj": 7}, "alpha_pattern": {"v_proj": 20, "embed_tokens": 5}}
TABLES = {"target_modules": ["k_proj", "up_proj", "embed_tokens"], "ensure_weight_tying": True}
SETTINGS = {
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", PATTERNS | {"use_rslora": True}),
    "lora_bias": ("llama_linear_rope", PATTERNS | {"lora_bias": True}),
    "tied_tables": ("llama_tied", PATTERNS | TABLES),
    "experts": (
        "mixtral",
        {
            "target_modules": ATTENTION,
            "target_parameters": EXPERTS,
            "rank_pattern": {"k_proj": 1, "down_proj": 2},
            "alpha_pattern": {"gate_up_proj": 7},
        },
    ),
}


def read_settings(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


def new_job(make_job, family, fields, settings=None):
    named = {f"adapter.{key}": value for key, value in ({"r": 3, "lora_alpha": 5} | fields).items()}
    short = {"train.max_steps": 3, "optimizer.learning_rate": 0.02, "optimizer.schedule": "constant"}
    return make_job(family, short | named | (settings or {}), adapter=False)


@pytest.mark.parametrize("case", ["rslora", "patterns"])
def test_servers_scales_give_the_trained_delta(make_job, case):
    job = new_job(make_job, *SETTINGS[case], {"merge.after_training": True})
    job.run(ranks=None)
    config, tensors = read_settings(job.adapter), read_tensors(job.adapter)
    assert not (config["use_rslora"] or config["rank_pattern"] or config["alpha_pattern"])
    trained = compare.change(read_tensors(job.merged), read_tensors(job.settings["model.path"]))
    for key in [key for key in tensors if "lora_A" in key]:
        a, b = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        delta = trained[key.removeprefix("base_model.model.").replace("lora_A.", "")]
        for rank in (config["r"], len(a)):  # vLLM divides by the first, and llama.cpp by the second
            assert compare.relative_error(config["lora_alpha"] / rank * b @ a, delta) < 1e-4
    assert "serve the merge" not in (job.adapter / "README.md").read_text()


@pytest.mark.parametrize("case", SETTINGS)
def test_folded_adapter_loads_in_peft_and_continues_exactly(make_job, case):
    job = new_job(make_job, *SETTINGS[case])
    job.run(ranks=None)
    compare.assert_peft_gives_the_eval_loss(job)
    assert not read_settings(job.adapter)["use_rslora"]

    # The only step has a rate of 0, so its checkpoint holds what was read. The job file names the settings.
    still = {"adapter.init_from": job.adapter, "train.max_steps": 1, "optimizer.warmup_steps": 1}
    second = job.variant("second", still)
    second.run(ranks=None)
    assert second.eval_losses()[1] == job.eval_losses()[3]
    compare.assert_identical_tensors(read_tensors(second.adapter), read_tensors(job.adapter))
    for name in ("adapter_config.json", "fold_remainders.upcast"):
        ours, theirs = (run.adapter / name for run in (second, job))
        assert (ours.exists() and ours.read_bytes()) == (theirs.exists() and theirs.read_bytes())
    assert (job.adapter / "fold_remainders.upcast").exists() == (case != "rslora")


def test_training_on_follows_peft_under_the_original_settings(make_job):
    job = make_job(adapter=SETTINGS["patterns"][1])
    job.run("export", ranks=None)
    second = job.variant("second", {"adapter.init_from": job.adapter})
    second.run(ranks=None)
    compare.assert_parity(second, reference.train(job))


def test_an_edited_adapter_means_what_it_now_says(make_job, tmp_path):
    job = make_job(adapter=SETTINGS["patterns"][1])
    job.run("export", ranks=None)
    weaker, rewritten = (shutil.copytree(job.adapter, tmp_path / name) for name in ("weaker", "rewritten"))
    (weaker / "adapter_config.json").write_text(json.dumps(read_settings(weaker) | {"lora_alpha": 2}))
    edit_tensors(rewritten, lambda tensors: [tensor.add_(0.01) for tensor in tensors.values()])
    for adapter in (weaker, rewritten):
        result = job.variant(adapter.name, {"adapter.init_from": adapter}).run("eval", ranks=None)
        model = compare.load_adapter(job.settings["model.path"], adapter)
        expected, _ = reference.evaluate(model, read_jsonl(job.settings["data.eval"]))
        assert result.json()["eval_loss"] == pytest.approx(expected, rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("llama", {"use_dora": True, "use_rslora": True}, "DoRA"),
        ("llama", {"type": "loha"}, "other than LoRA"),
        ("llama", {"modules_to_save": ["model.norm"]}, "modules_to_save"),
        ("llama", {"trainable_token_indices": [5]}, "token rows"),
        ("minimax_m2", {}, "experts"),
    ],
)
def test_card_says_to_serve_the_merge(make_job, family, fields, cause):
    job = make_job(family, adapter=fields)
    job.run("export", ranks=None)
    (advice,) = [line for line in (job.adapter / "README.md").read_text().splitlines() if "vLLM" in line]
    assert "serve the merge" in advice
    assert cause in advice
    compare.assert_identical_tensors(
        read_tensors(job.adapter), read_tensors(job.settings["adapter.init_from"])
    )


def test_settings_that_were_respelt_for_peft_come_back(make_job):
    job = new_job(make_job, "mixtral", {"target_modules": ["q_proj", "gate"], "lora_dropout": 0.25})
    job.run(ranks=None)
    assert read_settings(job.adapter)["lora_dropout"] == 0
    second = job.variant("second", {"adapter.init_from": job.adapter, "adapter.lora_dropout": None})
    second.run(ranks=None)
    assert "| adapter.lora_dropout | `0.25` |" in (second.adapter / "README.md").read_text()
    compare.assert_peft_gives_the_eval_loss(second)
