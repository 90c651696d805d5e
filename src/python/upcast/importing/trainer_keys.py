"""transformers' TrainingArguments, which TRL and LLaMA-Factory take as they are, and Axolotl in part."""

from __future__ import annotations

from . import model, optimizer
from .account import Keys, Kind, Table

KERNELS = "Upcast has its own kernels, which compute the same"
SHARDING = "Upcast shards the base and plans memory itself (`upcast plan`)"
LAUNCH = "mpirun or launch/run starts the ranks"
LOADING = "data is tokenized once, cached, and read on demand"
LOGGING = "every update goes to metrics.jsonl and TensorBoard"
NO_TRACKER = "Upcast reports only to W&B, MLflow and TensorBoard"
NO_CODE = "Upcast never runs a repository's code"
NO_RESUME = "another tool's checkpoint cannot be resumed. adapter.init_from starts from its adapter"
NO_ROUTER_LOSS = "no auxiliary routing loss is added"
NO_LENGTH_WEIGHTS = "every token of an answer has its full weight"
BY_TOKEN = "the Hub's token comes from HF_TOKEN or `hf auth login`"

COMMON = Table(
    unneeded={
        KERNELS: "attn_implementation use_liger_kernel liger_* torch_compile* tf32 use_cache",
        SHARDING: (
            "deepspeed fsdp fsdp_* low_cpu_mem_usage device_map auto_find_batch_size "
            "torch_empty_cache_steps gradient_checkpointing_kwargs activation_checkpointing_kwargs"
        ),
        LAUNCH: "ddp_* local_rank accelerator_config ignore_bias_buffers save_on_each_node",
        LOADING: (
            "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
            "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order "
            "dataset_num_proc remove_unused_columns label_names length_column_name"
        ),
        "nothing is ever padded": "pad_to_multiple_of padding_free eval_packing group_by_length",
        LOGGING: (
            "logging_* log_level* log_on_each_node disable_tqdm debug skip_memory_metrics "
            "include_num_input_tokens_seen include_tokens_per_second"
        ),
        NO_CODE: "trust_remote_code",
        BY_TOKEN: "hub_token",
        "`upcast push` uploads": "hub_strategy hub_always_push hub_private_repo hub_revision",
        "a checkpoint always holds what resuming needs": "save_only_model save_safetensors",
        "the reference model sees each example once": "precompute_ref_*",
        "the best step has the lowest evaluation loss": "greater_is_better",
    },
    unsupported={
        "an epoch's last, short batch is trained on too": "dataloader_drop_last",
        "no noise is added to the embeddings": "neftune_noise_alpha",
        "AdamW takes only the keys under optimizer": "optim_args optim_target_modules",
        NO_TRACKER: "trackio_*",
    },
)
TRAINER = Table(
    unneeded={
        "`upcast train` trains, and evaluates if there is data.eval": "do_train do_eval",
        "a run is never overwritten: the same command resumes it": "overwrite_output_dir",
        "resuming is exact": "ignore_data_skip restore_callback_states_from_checkpoint",
        "a stop signal always saves a checkpoint": "enable_jit_checkpoint",
        "train.seed fixes the order of the data and all else": "full_determinism data_seed",
        "the loss is always the mean over the global batch": "average_tokens_across_devices",
        SHARDING: (
            "per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches "
            "eval_use_gather_object batch_eval_metrics prediction_loss_only"
        ),
        "evaluation computes as training does": "bf16_full_eval fp16_full_eval half_precision_backend",
        "a run with data.eval is always evaluated at step 0": "eval_on_start",
        "evaluation reports its own metrics": "include_for_metrics",
        "it names a project of Trackio's": "project",
    },
    unsupported={
        "evaluations start at once": "eval_delay",
        "the cross-entropy is not smoothed": "label_smoothing_factor",
        "nothing is predicted after training. `upcast generate` does that": "do_predict",
    },
)


def read_trainer(keys: Keys, rate: float, logging_steps: int, decay_share: float | None = None) -> None:
    """After the data. The arguments are the tool's defaults."""
    model.set_output(keys)
    optimizer.set_length(keys, "num_train_epochs", 3)
    keys.copy("learning_rate", optimizer.RATE, rate)
    optimizer.set_optimizer(keys, "optim")
    warmup, other = ("warmup_steps", "warmup_ratio")[:: 1 if keys.number("warmup_steps") else -1]
    keys.copy(warmup, "optimizer.warmup_steps")
    keys.get(other)
    optimizer.set_schedule(keys, "lr_scheduler_type", "linear", decay_share)
    if keys.flag(cpu := keys.first("use_cpu", "no_cuda")):
        keys.set("parallel.device", "cpu", cpu)
    order = keys.text("train_sampling_strategy")
    if order in ("random", "sequential"):
        keys.set("data.shuffle", order == "random", "train_sampling_strategy")
    else:
        keys.unneeded("train_sampling_strategy", "nothing is ever padded")
    set_recompute(keys)

    strategy = keys.first("eval_strategy", "evaluation_strategy")
    when = keys.choice(strategy, ("no", "steps", "epoch"), "no")
    set_evaluations(
        keys,
        when,
        keys.number("eval_steps") or keys.number("logging_steps", logging_steps),
        strategy,
        "eval_steps",
    )
    when = keys.choice("save_strategy", ("no", "steps", "epoch", "best"), "steps")
    set_checkpoints(keys, when, keys.number("save_steps", 500), "save_strategy", "save_steps")
    if keys.number("save_total_limit") > 0:
        keys.copy("save_total_limit", "checkpoint.keep")
    elif when != "no":
        keys.set("checkpoint.keep", "all", "save_total_limit")
    set_result(keys)
    _read_reports(keys)


def _read_reports(keys: Keys) -> None:
    trackers = [] if keys.get("report_to") is False else [name.lower() for name in keys.names("report_to")]
    model.set_trackers(keys, trackers, "report_to")
    if "all" in trackers:
        keys.say(Kind.YOURS, "report_to", "name the trackers that you want in report.to: wandb, mlflow")
    elif set(trackers) - {"wandb", "mlflow", "tensorboard", "none"}:
        keys.unsupported("report_to", NO_TRACKER)
    elif "report.to" not in keys.account.settings:
        keys.unneeded("report_to", LOGGING)
    keys.copy("run_name", "report.run_name", kind=str)
    if keys.flag("push_to_hub") or keys.has("hub_model_id"):
        model.suggest_push(keys, "hub_model_id", *["push_to_hub"] * keys.flag("push_to_hub"))


def set_trainer_batch(keys: Keys, packed_length: int, implied_gpus: int = 0, sharing: int = 1) -> None:
    parallel = keys.child("parallelism_config")
    copies = parallel.count("dp_replicate_size", 1) * parallel.count("dp_shard_size", 1)
    for name in ("tp_size", "cp_size", "sp_size"):
        sharing *= parallel.count(name, 1)
    names = ("per_device_train_batch_size", "gradient_accumulation_steps")
    factors = {
        "a device": keys.count(names[0], 8),
        "accumulated": keys.count(names[1], 1),
        "in parallel": optimizer.replicas(keys.account, implied_gpus or copies * sharing, sharing),
    }
    optimizer.set_batch(keys, [*names, *["packing"] * bool(packed_length)], factors, packed_length)
    parallel.finish(Table(unneeded={f"counted in the batch. {SHARDING}": "*"}))


def set_compute(keys: Keys, default: str) -> None:
    """`default` is what the tool computes in when neither flag is on."""
    on = [name for name in ("fp16", "bf16") if keys.flag(name)]
    keys.set("precision.compute", on[0] if on else default, *(on[:1] or ["bf16", "fp16"]))


def set_recompute(keys: Keys) -> None:
    for key in ("gradient_checkpointing", "activation_checkpointing"):
        keys.unneeded(key, "train.recompute: auto recomputes when memory needs it")
    if keys.get("activation_offloading") not in (None, False):
        keys.set("train.offload_activations", True, "activation_offloading")


def set_evaluations(keys: Keys, when: str, steps: float, *names: str) -> None:
    """`names` are the keys that gave `when` and `steps`, the last being the latter's."""
    if not (keys.account.settings | keys.account.overrides).get("data.eval"):
        for name in names:
            keys.unneeded(name, "there is no evaluation data")
    elif when == "epoch":
        keys.set("train.eval_strategy", "epoch", *names[:-1])
    elif when == "steps":
        keys.set("train.eval_every", steps, *names)
    else:
        for name in names:
            keys.unneeded(name, "data.eval is evaluated at the start and at the end")


def set_checkpoints(keys: Keys, when: str, steps: float, *names: str) -> None:
    if when == "epoch":
        keys.set("checkpoint.save_strategy", "epoch", *names[:-1])
    elif when == "steps" and steps:
        keys.set("checkpoint.every_steps", steps, *names)
    else:
        for name in names:
            keys.say(
                Kind.DIFFERS, name, "Upcast still saves every 200 steps or 30 minutes, and keeps the best"
            )


def set_result(keys: Keys, patience: str = "") -> None:
    settings = keys.account.settings
    evaluates = "train.eval_every" in settings or "train.eval_strategy" in settings
    if keys.flag("load_best_model_at_end") and evaluates:
        keys.set("checkpoint.result", "best", "load_best_model_at_end")
    if patience and keys.number(patience) and evaluates:
        keys.copy(patience, "train.early_stopping")
    if keys.text("metric_for_best_model", "loss") not in ("loss", "eval_loss"):
        keys.unsupported("metric_for_best_model", "the best step is the one with the lowest evaluation loss")
    if keys.get("resume_from_checkpoint") in (True, False):
        keys.unneeded("resume_from_checkpoint", "the same command resumes a run of Upcast's")
    else:
        keys.unsupported("resume_from_checkpoint", NO_RESUME)
