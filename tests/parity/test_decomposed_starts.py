"""PiSSA and LoftQ follow PEFT, and what they write is an ordinary adapter for the original base."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
from harness import compare, generation, reference
from harness.adapters import EXPERTS, attach, card_loss, run_card
from harness.launch import read_jsonl
from harness.models import read_tensors
from harness.preferences import dpo_loss, with_objective
from harness.quantised import LAYOUTS, Nf4, write_quantised
from harness.requirements import require_module
from harness.scenarios import POISON, THREE, TWO, train_in_legs

ALONE = (None, {}, POISON)
PISSA = {"init_lora_weights": "pissa"}
LOFTQ = {"init_lora_weights": "loftq", "lora_alpha": 4}  # PEFT's start ignores the scale, so it is 1 here
UNEVEN = {"use_rslora": True, "rank_pattern": {"k_proj": 2, "up_proj": 6}, "alpha_pattern": {"v_proj": 20}}
NF4 = {"model.storage": "nf4"}
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 192}


@pytest.fixture
def new_job(make_job):
    def make(model, fields, settings=None):
        adapter = {f"adapter.{key}": value for key, value in ({"r": 4, "lora_alpha": 6} | fields).items()}
        return make_job(model, adapter | {"train.max_steps": 6} | (settings or {}), adapter=False)

    return make


def lora_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]


def started_by_peft(fields, rounding=None):
    """For reference.train(). `rounding` is applied to what PEFT leaves of each adapted weight."""

    def load(base, _adapter):
        model = attach(reference.load_model(base), **fields).eval()
        for layer in lora_layers(model) if rounding else []:
            layer.base_layer.weight.data = rounding(layer.base_layer.weight.data).float()
        return model

    return load


def assert_outputs_are(job, model):
    """The merge, and the code on the adapter's card, both give that model."""
    records = read_jsonl(job.settings["data.eval"])
    compare.assert_same_logits(reference.load_model(job.merged), model, records)
    loss, _ = reference.evaluate(run_card(job.adapter)["model"], records)
    assert loss == pytest.approx(card_loss(job.adapter), rel=compare.LOSS_TOLERANCE)
    assert loss == pytest.approx(reference.evaluate(model, records)[0], rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("family", "fields", "legs"),
    [
        ("llama", UNEVEN | {"modules_to_save": ["lm_head"]}, (THREE, ALONE)),
        ("gpt2", {}, (ALONE, TWO)),
    ],
)
def test_pissa_follows_peft_and_loads_on_the_original_base(new_job, family, fields, legs):
    job = new_job(family, PISSA | fields, {"merge.after_training": True})
    assert "Decomposing" not in train_in_legs(job, *legs).stderr
    expected = reference.train(job, load=started_by_peft(PISSA | fields))
    compare.assert_same_metrics(job, expected)
    assert_outputs_are(job, expected.model)
    exported = compare.load_adapter(expected.base, job.adapter)
    compare.assert_same_logits(exported, expected.model, read_jsonl(job.settings["data.train"]))
    # The merge is judged against the original base, which is also the model at step 0.
    losses = json.loads((job.merged / "merge_report.json").read_text())["losses"]
    assert losses["base"] == pytest.approx(job.eval_losses()[0], rel=compare.LOSS_TOLERANCE)


def test_the_residual_is_quantised_and_every_later_command_finds_it_again(new_job, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama", **WHOLE_BLOCKS), tmp_path / "model")
    job = new_job(model, PISSA | UNEVEN, NF4 | {"merge.after_training": True, "checkpoint.save_base": True})
    train_in_legs(job, TWO, ALONE)
    expected = reference.train(job, load=started_by_peft(PISSA | UNEVEN, Nf4().round_trip))
    compare.assert_same_metrics(job, expected)
    assert_outputs_are(job, expected.model)
    prompts = generation.make_prompts([9, 2])
    assert generation.answers(job, prompts) == generation.greedy(expected.model, prompts)
    job.run("merge", {"merge.base": "original", "merge.overwrite": True}, ranks=None)
    compare.assert_merged(job)

    trained = job.eval_losses()[6]
    further = job.variant("further", {"adapter.init_from": job.adapter, "optimizer.learning_rate": 0})
    assert "Decomposing" not in further.run(ranks=None).stderr
    assert further.eval_losses()[0] == trained
    compare.assert_identical_tensors(read_tensors(further.adapter), read_tensors(job.adapter))
    shutil.rmtree(model)
    assert job.run("eval", ranks=None).json()["eval_loss"] == trained
    shutil.rmtree(job.output / "checkpoints")
    assert job.run("eval", ranks=None).json()["eval_loss"] == trained


def test_a_16_bit_base_holds_the_rounded_residual(new_job, tiny_model):
    job = new_job(
        tiny_model("gpt2", dtype="bf16"), PISSA, {"merge.after_training": True, "merge.dtype": "fp32"}
    )
    job.run(ranks=None)
    # The residuals are taken in fp64, and so could round otherwise than PEFT's.
    loss, _ = reference.evaluate(
        run_card(job.adapter)["model"], records := read_jsonl(job.settings["data.eval"])
    )
    assert loss == pytest.approx(card_loss(job.adapter), rel=compare.LOSS_TOLERANCE)
    assert loss == pytest.approx(
        reference.evaluate(reference.load_model(job.merged), records)[0], rel=compare.LOSS_TOLERANCE
    )
    compare.assert_merged(job, tolerance=2**-8)


@pytest.mark.parametrize("iterations", [1, 3])
def test_loftq_follows_peft(new_job, tiny_model, monkeypatch, iterations):
    bnb = require_module("bitsandbytes")
    fields = LOFTQ | {"loftq_config": {"loftq_iter": iterations}}
    job = new_job(tiny_model("llama", **WHOLE_BLOCKS), fields, NF4 | {"merge.after_training": True})
    train_in_legs(job, TWO, ALONE)

    def load(base, _adapter):
        model = attach(reference.load_model(base), lora_alpha=4).eval()
        # LoraConfig would ask for SciPy, which none of this uses.
        config = SimpleNamespace(loftq_config={"loftq_bits": 4, "loftq_iter": iterations})
        for layer in lora_layers(model):
            layer.loftq_init("default", config)
        return model

    # model.storage also quantises the scales. PEFT's iterations leave that out.
    plain = bnb.nn.Params4bit
    with monkeypatch.context() as patch:
        patch.setattr(
            bnb.nn, "Params4bit", lambda values, **keys: plain(values, **keys | {"compress_statistics": True})
        )
        expected = reference.train(job, load=load)
    compare.assert_same_metrics(job, expected)
    assert_outputs_are(job, expected.model)
    written = json.loads((job.adapter / "adapter_config.json").read_text())
    assert (written["r"], written["init_lora_weights"]) == (4 if iterations == 1 else 8, True)


def test_loftq_starts_from_the_same_model_at_any_scale_and_trains_unquantised_layers(new_job):
    """Qwen3-Next has a gate of one row, which is never quantised."""
    job = new_job("qwen3_next", LOFTQ, {"model.storage": "fp8_e5m2", "train.max_steps": 2})
    scaled = job.variant("scaled", {"adapter.lora_alpha": 16})
    for run in (job, scaled):
        run.run(ranks=None)
    assert scaled.eval_losses()[0] == pytest.approx(job.eval_losses()[0], rel=compare.LOSS_TOLERANCE)
    assert all(tensor.any() for tensor in read_tensors(job.adapter).values())


def test_the_fast_svd_nears_the_exact_one_and_a_sweep_decomposes_once(new_job):
    settings = {"train.max_steps": 2, "optimizer.schedule": "constant"}
    exact = new_job("qwen3_next", PISSA, settings)
    fast = exact.variant("fast", {"adapter.init_lora_weights": "pissa_niter_1000"})
    exact.run(ranks=None)
    result = fast.run("train", {"sweep": {"optimizer.learning_rate": [2e-3, 1e-3]}}, ranks=None)
    assert result.stderr.count("Decomposing") == 1
    members = [read_jsonl(file) for file in fast.output.glob("*/metrics.jsonl")]
    first, second = sorted(
        ([line["loss"] for line in lines if "loss" in line] for lines in members),
        key=lambda losses: abs(losses[1] - exact.column("loss")[1]),
    )
    assert first == pytest.approx(exact.column("loss"), rel=compare.LOSS_TOLERANCE)
    assert second[0] == first[0]
    assert second[1] != first[1]


def test_dpo_compares_with_the_start_and_not_the_residual(new_job):
    job = with_objective(
        new_job("llama", PISSA, {"optimizer.learning_rate": 2e-4, "merge.after_training": True}), "dpo"
    )
    train_in_legs(job, ALONE, ALONE)
    loss = dpo_loss(reference.load_model(job.settings["model.path"]))
    compare.assert_same_metrics(job, reference.train(job, load=started_by_peft(PISSA), loss=loss))


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("llama", PISSA | {"use_dora": True}, "use_dora cannot be used with"),
        ("llama", PISSA | {"target_modules": ["embed_tokens"]}, "cannot start model.embed_tokens"),
        ("llama", PISSA | {"target_modules": ["lm_head"]}, "cannot start lm_head"),
        ("mixtral", PISSA | {"target_parameters": EXPERTS}, "experts.gate_up_proj"),
        ("llama", {"init_lora_weights": "pissa_niter_0"}, "pissa_niter_N"),
        ("llama", LOFTQ, "Set model.storage=nf4"),
        ("llama", PISSA | {"loftq_config": {"loftq_iter": 2}}, "loftq_iter has no effect"),
    ],
)
def test_what_cannot_start_so_is_refused(new_job, family, fields, words):
    assert words in new_job(family, fields).run("plan", ranks=None, status=2).stderr


def test_a_base_that_is_quantised_on_disk_is_refused(new_job, tiny_model, tmp_path):
    job = new_job(write_quantised(tiny_model("llama"), tmp_path / "fp8", next(iter(LAYOUTS.values()))), PISSA)
    assert "before they were quantised" in job.run(ranks=None, status=2).stderr
