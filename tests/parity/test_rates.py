"""WSD, a floor under a schedule, and rates by parameter, against transformers, PEFT and torch."""

import pytest
import torch
import transformers
from harness import compare, reference
from harness.scenarios import ONE, POISON, resident, train_in_legs
from peft.optimizers import create_loraplus_optimizer

RATE = 2e-3
ALONE = (None, {}, POISON)
SHARDED = (3, {"parallel.shard_optimizer": True}, POISON)


def rates_of(name, steps, warmup, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
    scheduler = transformers.get_scheduler(name, optimizer, warmup, steps, arguments)
    return pytest.approx([RATE * scheduler.lr_lambdas[0](step) for step in range(steps)], rel=1e-9)


def wsd(steps, warmup, decay, **arguments):
    return rates_of("warmup_stable_decay", steps, warmup, num_decay_steps=decay, **arguments)


def optimizer_keys(**keys):
    return {f"optimizer.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "wsd", "warmup_steps": 0}, wsd(10, 0, 1)),
        ({"schedule": "wsd", "decay_steps": 0.45, "min_lr_ratio": 0.2}, wsd(10, 2, 5, min_lr_ratio=0.2)),
        ({"schedule": "wsd", "decay_steps": 8, "decay_type": "linear"}, wsd(10, 2, 8, decay_type="linear")),
        ({"schedule": "wsd", "warmup_steps": 0.45, "decay_steps": 0.55}, wsd(10, 5, 5)),
        ({"min_lr_ratio": 0.1}, rates_of("cosine_with_min_lr", 10, 2, min_lr_rate=0.1)),
        ({"schedule": "linear", "min_lr_ratio": 0.3}, rates_of("polynomial", 10, 2, lr_end=0.3 * RATE)),
    ],
)
def test_the_rates_are_those_of_transformers(make_job, keys, expected):
    job = make_job(settings=optimizer_keys(**{"warmup_steps": 2} | keys))
    job.run(ranks=None)
    assert job.column("learning_rate") == expected


@pytest.mark.parametrize(
    ("warmup", "steps"), [(2, 2), (0.5, 5)], ids=["steps", "a fraction that would outgrow the step"]
)
def test_a_finished_wsd_run_is_extended_from_its_last_stable_step(make_job, warmup, steps):
    settings = optimizer_keys(schedule="wsd", warmup_steps=warmup, decay_steps=3)
    job = make_job(settings=settings | {"checkpoint.keep": 1, "data.eval": None})
    job.run(ranks=None)
    assert job.checkpoint_steps() == [7, 10]
    longer = {"train.max_steps": 20, "checkpoint.allow_changes": ["train.max_steps"]}
    assert "checkpoint.from=7 would extend" in job.run("plan", longer, ranks=None).stderr
    result = job.run("train", longer | {"checkpoint.from": 7, "train.stop_after_steps": 8}, ranks=None)
    assert "warms up again" not in result.stderr
    job.run("train", longer, ranks=None)
    planned = job.variant("planned", {"train.max_steps": 20, "optimizer.warmup_steps": steps})
    planned.run(ranks=None)
    compare.assert_identical_runs(job, planned)
    assert job.checkpoint_steps() == [7, 17, 20]


def test_the_last_stable_step_outlives_an_extension_that_did_not_go_back_to_it(make_job):
    job = make_job(
        settings=optimizer_keys(schedule="wsd", decay_steps=3) | {"checkpoint.keep": 1, "data.eval": None}
    )
    job.run(ranks=None)
    job.run(overrides={"train.max_steps": 20, "checkpoint.allow_changes": ["train.max_steps"]}, ranks=None)
    assert job.checkpoint_steps() == [7, 17, 20]


def test_lora_plus_under_wsd_follows_pefts_optimizer(make_job):
    shape = {"decay_type": "1-sqrt", "min_lr_ratio": 0.1}
    keys = optimizer_keys(schedule="wsd", warmup_steps=2, decay_steps=4, weight_decay=0.5, **shape)
    job = make_job("qwen3_moe", keys | {"optimizer.rate_multipliers": {"lora_B": 4}})
    train_in_legs(job, SHARDED, resident(2), ONE)

    def make_optimizer(model, _parameters, _settings, steps):
        optimizer = create_loraplus_optimizer(
            model, torch.optim.AdamW, lr=RATE, loraplus_lr_ratio=4, loraplus_weight_decay=0.5
        )
        return optimizer, transformers.get_wsd_schedule(optimizer, 2, 4, steps, **shape)

    compare.assert_parity(job, reference.train(job, make_optimizer=make_optimizer))


def test_the_first_match_gives_a_parameter_its_group(make_job):
    factors = {r"layers\.0\..*lora_B": 0, "lora_B": 3, "embed_tokens": 0.1, "norm": 2}
    settings = optimizer_keys(rate_multipliers=factors, weight_decay=0.5, schedule="constant")
    job = make_job(settings=settings, adapter={"modules_to_save": ["embed_tokens", "input_layernorm"]})
    train_in_legs(job, ALONE, (None, {"parallel.kernels": "reference"}, POISON))

    def make_optimizer(_model, parameters, _settings, _steps):
        def group(name, value):
            factor = (0 if ".0." in name else 3) if "lora_B" in name else 0.1 if "embed" in name else 1
            if "norm" in name:
                return {"params": value, "lr": 2 * RATE, "weight_decay": 0}
            return {"params": value, "lr": factor * RATE, "weight_decay": 0.5}

        optimizer = torch.optim.AdamW([{"params": []}, *(group(*item) for item in parameters.items())], RATE)
        return optimizer, transformers.get_constant_schedule(optimizer)

    compare.assert_parity(job, reference.train(job, make_optimizer=make_optimizer))


def test_with_8_bit_moments_a_factor_on_everything_is_another_rate(make_job):
    job = make_job(settings=optimizer_keys(name="adamw_8bit", weight_decay=0.5) | {"train.max_steps": 4})
    scaled = job.variant("scaled", optimizer_keys(learning_rate=RATE / 4, rate_multipliers={"lora_": 4}))
    for run in (job, scaled):
        train_in_legs(run, ALONE, ALONE)
    assert scaled.column("loss") == pytest.approx(job.column("loss"), rel=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("verb", "settings", "words"),
    [
        ("train", optimizer_keys(decay_steps=3), "decay_steps has no effect"),
        ("train", optimizer_keys(decay_type="linear"), "decay_type has no effect"),
        (
            "plan",
            optimizer_keys(schedule="wsd", warmup_steps=6, decay_steps=5),
            "6 and 5 steps, and the run has only 10",
        ),
        ("prepare", optimizer_keys(schedule="wsd", decay_steps=5) | {"train.max_steps": None}, "has only 4"),
        ("train", optimizer_keys(schedule="wsd", decay_steps=5) | {"train.max_steps": None}, "has only 4"),
        (
            "train",
            optimizer_keys(rate_multipliers={"embed_tokens": 0.1}),
            "'embed_tokens' matches no parameter",
        ),
        ("plan", optimizer_keys(rate_multipliers={"lora_b": 2}), "down_proj.lora_B.weight"),
        ("prepare", optimizer_keys(rate_multipliers={"lora": 2, "lora_B": 4}), "the first match wins"),
        ("train", optimizer_keys(rate_multipliers={"*.lora_B": 2}), "rate_multipliers"),
    ],
)
def test_what_cannot_work_is_refused_before_training(make_job, verb, settings, words):
    job = make_job(settings=settings)
    assert words in job.run(verb, ranks=None, status=2).stderr
    assert not (job.output / "config.yaml").exists()
