"""What the keys of Axolotl, LLaMA-Factory and TRL become, and that each of them is accounted for."""

import dataclasses

import pytest
from harness.importing import AXOLOTL, LLAMA_FACTORY, TRL, InputError, Kind
from harness.launch import run
from harness.requirements import require_module

from upcast.importing.checks import check_settings
from upcast.importing.writing import settings_text

SIZE, TOKENS, RATE = "train.global_batch_size", "train.global_batch_tokens", "optimizer.learning_rate"
STEPS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
MICRO = {"micro_batch_size": 2, "gradient_accumulation_steps": 3}
V1 = {"model": "acme/tiny", "train_dataset": "acme/set", "peft_config": {"name": "lora"}}


@pytest.mark.parametrize(
    ("config", "gpus", "setting", "size"),
    [
        (AXOLOTL | MICRO, None, SIZE, 6),
        (AXOLOTL | MICRO, 4, SIZE, 24),
        (AXOLOTL | {"micro_batch_size": 2, "batch_size": 8}, 2, SIZE, 16),
        (AXOLOTL | MICRO | {"context_parallel_size": 2, "tensor_parallel_size": 2}, 8, SIZE, 12),
        (AXOLOTL | MICRO | {"context_parallel_size": 2, "dp_shard_size": 4}, None, SIZE, 24),
        (AXOLOTL | MICRO | {"sample_packing": True, "sequence_len": 100}, 2, TOKENS, 1200),
        (LLAMA_FACTORY, None, SIZE, 8),
        (LLAMA_FACTORY | STEPS | {"ray_num_workers": 4}, None, SIZE, 24),
        (LLAMA_FACTORY | STEPS | {"neat_packing": True, "cutoff_len": 100}, None, TOKENS, 600),
        (LLAMA_FACTORY | STEPS | {"stage": "pt"}, None, TOKENS, 6 * 2048),
        (V1 | {"micro_batch_size": 2, "cp_size": 2}, 8, SIZE, 8),
        (V1 | {"micro_batch_size": 2, "global_batch_size": 64}, 8, SIZE, 64),
        (TRL | STEPS | {"parallelism_config": {"cp_size": 2}}, 4, SIZE, 12),
        (TRL | STEPS | {"packing": True}, 2, TOKENS, 12 * 1024),
    ],
)
def test_the_global_batch(imported, config, gpus, setting, size):
    result = imported(config, gpus=gpus)
    assert result.of([SIZE, TOKENS]) == {SIZE: None, TOKENS: None, setting: size}
    assert ("--gpus N" in result.said(Kind.ASSUMED)) == (gpus is None)


def test_gpus_that_cannot_share_batches_as_the_file_says(imported):
    with pytest.raises(InputError, match="among 4 GPUs, which cannot be done on 6"):
        imported(AXOLOTL | {"context_parallel_size": 4}, gpus=6)


CASES = {
    "axolotl's defaults": (
        AXOLOTL | {"lora_r": 4, "lora_alpha": 2},
        {
            RATE: 1e-4,
            "adapter.target_modules": ["q_proj", "v_proj"],
            "data.max_length": 512,
            "data.overlong": "drop",
            "optimizer.warmup_steps": 0.03,
            "optimizer.schedule": "cosine",
            "train.seed": 42,
            "checkpoint.save_strategy": "epoch",
            "checkpoint.keep": 4,
        },
    ),
    "axolotl's recipes": (
        AXOLOTL
        | {
            "adapter": "qlora",
            "load_in_4bit": True,
            "lora_target_linear": True,
            "optimizer": "paged_adamw_8bit",
        }
        | {"loraplus_lr_ratio": 16, "embedding_lr": "1e-5", "lora_modules_to_save": ["embed_tokens"]}
        | {"peft": {"loftq_config": {"loftq_bits": 4}}, "cosine_min_lr_ratio": 0.1, "warmup_steps": 1}
        | {"val_set_size": 0.1, "num_epochs": 2, "evals_per_epoch": 4, "saves_per_epoch": 2}
        | {"early_stopping_patience": 3, "wandb_project": "p", "wandb_name": 7, "train_on_inputs": True}
        | {"special_tokens": {"eos_token": "<end>"}, "tokens": ["<end>", "<a>"]},
        {
            "model.storage": "nf4",
            "adapter.target_modules": "all-linear",
            "adapter.init_lora_weights": "loftq",
            "optimizer.name": "adamw_8bit",
            "optimizer.rate_multipliers": {"lora_B": 16, "embed_tokens|lm_head": 0.1},
            "optimizer.min_lr_ratio": 0.1,
            "optimizer.warmup_steps": 2,
            "train.eval_every": 1 / 8,
            "checkpoint.every_steps": 1 / 4,
            "train.early_stopping": 3,
            "report.to": ["wandb"],
            "report.run_name": "7",
            "data.train_on": "all",
            "model.eos_token": "<end>",
            "model.special_tokens": ["<end>"],
            "model.new_tokens": ["<a>"],
        },
    ),
    "axolotl's simpo": (
        AXOLOTL | {"adapter": None, "rl": "simpo", "rl_beta": 2, "val_set_size": 0.1, "evals_per_epoch": 1},
        {
            "adapter.type": "full",
            "objective.beta": 2,
            "objective.cpo_alpha": 1,
            "train.eval_strategy": "epoch",
        },
    ),
    "llama-factory's defaults": (
        LLAMA_FACTORY | {"lora_rank": 4},
        {
            RATE: 5e-5,
            "adapter.lora_alpha": 8,
            "adapter.target_modules": "all-linear",
            "data.max_length": 2048,
            "train.epochs": 3,
            "optimizer.schedule": "linear",
            "checkpoint.every_steps": 500,
        },
    ),
    "llama-factory's recipes": (
        LLAMA_FACTORY
        | {
            "stage": "dpo",
            "pref_ftx": 0.5,
            "pissa_init": True,
            "pissa_iter": -1,
            "lora_target": "q_proj, o_proj",
        }
        | {
            "lr_scheduler_type": "warmup_stable_decay",
            "warmup_ratio": 0.1,
            "quantization_bit": 4,
            "fp16": True,
        }
        | {"val_size": 0.1, "eval_strategy": "steps", "logging_steps": 7, "load_best_model_at_end": True},
        {
            "objective.loss_type": ["sigmoid", "sft"],
            "objective.loss_weights": [1, 0.5],
            "adapter.init_lora_weights": "pissa",
            "adapter.target_modules": ["q_proj", "o_proj"],
            "optimizer.schedule": "wsd",
            "optimizer.decay_steps": 0.6,
            "precision.compute": "fp16",
            "train.eval_every": 7,
            "checkpoint.result": "best",
        },
    ),
    "llama-factory's simpo, from an adapter": (
        LLAMA_FACTORY
        | {"stage": "dpo", "pref_loss": "simpo", "adapter_name_or_path": "/a/b", "lora_rank": 4},
        {
            "objective.type": "simpo",
            "objective.cpo_alpha": None,
            "adapter.init_from": "/a/b",
            "adapter.r": None,
        },
    ),
    "llama-factory's second trainer": (
        V1 | {"quant_config": {"name": "bnb", "quantization_bit": 4}},
        {
            "optimizer.schedule": "constant",
            "optimizer.weight_decay": 0.01,
            "model.storage": "nf4",
            "adapter.r": 8,
        },
    ),
    "trl without use_peft, or a warm-up that counts": (
        TRL | {"use_peft": None, "lora_r": 4, "lr_scheduler_type": "constant", "warmup_steps": 9},
        {"adapter.type": "full", "adapter.r": None, "optimizer.warmup_steps": 0},
    ),
    "trl's floor": (
        TRL
        | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": "2e-6"}}
        | {"max_length": None, "lora_target_modules": ["all-linear"], "assistant_only_loss": True}
        | {"report_to": ["mlflow", "tensorboard"], "env": {"MLFLOW_EXPERIMENT_NAME": "e"}},
        {
            "optimizer.min_lr_ratio": 0.1,
            "data.max_length": None,
            "adapter.target_modules": "all-linear",
            "data.train_on": "completion",
            "report.to": ["mlflow"],
            "report.project": "e",
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_settings(imported, case):
    config, expected = CASES[case]
    result = imported(config)
    assert result.of(expected) == expected
    assert check_settings(result.account), result.said(Kind.OPEN)
    assert not result.listed(Kind.UNSUPPORTED)
    assert {key.partition("[")[0].partition(".")[0] for key in result.listed()} >= config.keys()


@pytest.mark.parametrize(
    ("extra", "name", "objective"),
    [
        ({}, "config.yaml", "sft"),
        ({}, "qwen_dpo.yaml", "dpo"),
        ({"output_dir": "out/kto-1"}, "config.yaml", "kto"),
        ({"beta": 0.1}, "after_sft.yaml", "dpo"),
        ({"beta": 0.1}, "orpo.yaml", "orpo"),
        ({"desirable_weight": 2}, "config.yaml", "kto"),
        ({"loss_type": "simpo"}, "config.yaml", "simpo"),
        ({"lora_task_type": "SEQ_CLS"}, "config.yaml", "reward"),
    ],
)
def test_trls_trainer_is_inferred_and_said(imported, extra, name, objective):
    result = imported(TRL | extra, name=name)
    assert result.settings["objective.type"] == objective
    assert f"TRL's {objective} trainer" in result.said(Kind.ASSUMED)


def trl_classes(objective):
    from harness.preferences import _trainer_classes

    trl = require_module("trl")
    return trl, trl.SFTConfig if objective == "sft" else next(_trainer_classes(objective))


@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "reward", "orpo", "simpo"])
def test_trls_own_defaults_and_keys(imported, objective, tmp_path):
    """Spelling out every default of TRL's changes nothing, and no key is unknown."""
    trl, trainer = trl_classes(objective)
    spelled = {}
    for kind in (trl.ScriptArguments, trl.DatasetMixtureConfig, trl.ModelConfig, trainer):
        for each in filter(lambda each: each.init, dataclasses.fields(kind)):
            value = each.default_factory() if each.default is dataclasses.MISSING else each.default
            spelled[each.name] = getattr(value, "value", value)
    config = TRL | ({"loss_type": "simpo"} if objective == "simpo" else {})
    resolved = []
    for values in (config, spelled | config | {"train_sampling_strategy": "random"}):
        result = imported(values, f"objective.type={objective}")
        assert not result.listed(Kind.UNSUPPORTED)
        (tmp_path / "job.yaml").write_text(settings_text(result.settings))
        resolved.append(run("config", tmp_path / "job.yaml", ranks=None).json())
    assert resolved[0] == resolved[1]
    assert resolved[0][RATE] == spelled["learning_rate"]
    assert not result.account.unknown


def test_pefts_own_default_targets(imported, tmp_path):
    targets = require_module("peft.utils.constants").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    for family in ("llama", "t5", "gpt2", "gemma4", "nemotron_h"):
        (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
        result = imported(TRL | {"model_name_or_path": str(tmp_path)})
        assert result.settings["adapter.target_modules"] == targets[family]


def test_no_key_is_dropped_silently(imported):
    entry = {"path": "acme/set", "type": "chat_template", "feild_messages": "m", "roles_to_train": ["user"]}
    result = imported(
        AXOLOTL
        | {"datasets": [entry], "lora_dropuot": 0.1, "mine": {"a": {"b": False}}, "neftune_noise_alpha": 5}
        | {"optimizer": "lion_8bit", "lr_scheduler": "rex", "load_in_8bit": True, "relora": False}
        | {"fsdp_config": {"offload_params": True}, "wandb_watch": None, "plugins": ["mine.Plugin"]}
    )
    assert result.listed(Kind.UNSUPPORTED) == {
        *("datasets[0].feild_messages", "datasets[0].roles_to_train", "lora_dropuot", "mine.a.b", "plugins"),
        *("neftune_noise_alpha", "optimizer", "lr_scheduler", "load_in_8bit"),
    }
    assert "Is it lora_dropout?" in result.said(Kind.UNSUPPORTED)
    assert result.listed(Kind.UNNEEDED) == {"relora", "fsdp_config.offload_params", "wandb_watch"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AXOLOTL | {"rl": "grpo"}, "rl is 'grpo'"),
        (AXOLOTL | {"processor_type": "AutoProcessor", "skip_prepare_dataset": True}, "text alone"),
        (AXOLOTL | {"kd_trainer": True}, "distillation"),
        (AXOLOTL | {"learning_rate": "fast"}, "learning_rate must be a number; found 'fast'"),
        (AXOLOTL | {"micro_batch_size": 0.5}, "micro_batch_size must be a whole number"),
        (AXOLOTL | {"datasets": [{"type": "alpaca"}]}, r"datasets\[0\].path must be given"),
        (LLAMA_FACTORY | {"stage": "ppo"}, "ppo"),
        (LLAMA_FACTORY | {"do_train": None, "export_dir": "out"}, "`upcast merge`"),
        ({"model_name_or_path": "acme/tiny", "template": "llama3"}, "trains nothing"),
        (TRL | {"num_generations": 8}, "GRPO"),
        ({"distributed_type": "FSDP", "num_processes": 8}, "config of accelerate.*--gpus N"),
        ({"zero_optimization": {"stage": 3}, "optimizer": {}}, "config of DeepSpeed"),
        ({"model": {"path": "a/b"}, "train": {"epochs": 1}}, "already a config of Upcast's"),
        ({"model_name_or_path": "acme/tiny", "learning_rate": 1}, "--from trl"),
    ],
)
def test_refusals(imported, config, message):
    with pytest.raises(InputError, match=message):
        imported(config)


def test_overrides_of_ours_and_of_the_files(imported, tmp_path):
    config = AXOLOTL | {"sample_packing": True, "max_steps": 5, "gptq": True, "hub_model_id": "me/it's"}
    words = ["lora_r=4", "train.global_batch_size=3", "train.epochs=2", "model.path=./base", "output=out"]
    result = imported(config, *words)
    expected = {
        "adapter.r": 4,
        SIZE: 3,
        TOKENS: None,
        "train.max_steps": None,
        "output": str(tmp_path / "out"),
    }
    assert result.of(expected) == expected
    assert not result.said(Kind.OPEN)
    assert {"sample_packing", "max_steps", "gptq"} <= result.listed(Kind.UNNEEDED)
    assert "upcast push out 'me/it'\"'\"'s'" in result.said(Kind.YOURS)
    for word, message in {"lora_q=4": "not a key of Axolotl's", "train.epoch=2": "train.epochs"}.items():
        with pytest.raises(InputError, match=message):
            imported(config, word)
