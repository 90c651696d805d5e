"""LLaMA-Factory's configs for `llamafactory-cli train`."""

from __future__ import annotations

from ..data import brief
from . import llama_factory_data, model, optimizer, places, trainer_keys
from .account import Keys, Kind, Table
from .reading import read_map
from .trainer_keys import BY_TOKEN, KERNELS, LAUNCH, LOADING, LOGGING, NO_ROUTER_LOSS, NO_TRACKER, SHARDING

PARTIAL = "Upcast trains an adapter or every weight, and freezes no layers. Choose adapter.type=lora or full"

_STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_LORA = "lora_rank lora_alpha lora_dropout lora_target use_rslora use_dora pissa_init pissa_iter"
_OFT = "oft_rank oft_block_size oft_target module_dropout"
_OTHER_TRAINING = {
    "train_from_scratch": "training from random weights",
    "mixture_of_depths": "a mixture of depths",
}
_SHARING = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "hyper_parallel_cp_size",
)
_KEYS = Table(
    unsupported={
        "no experts are added to the model": "kt_use_lora_experts kt_lora_expert_*",
        "evaluation gives the loss, and no BLEU or ROUGE": "predict_with_generate",
        "the optimizer is AdamW, which may need more memory and another rate": (
            "*galore* *apollo* *badam* use_adam_mini use_muon"
        ),
        "the loss is the plain cross-entropy": "use_*_loss asft_alpha eaft_alpha",
        "the adapter section alone says what trains": "use_llama_pro freeze_language_model",
        "attention and positions are as the model's config.json says": "rope_scaling shift_attn",
        "the reference is the model that training starts from": "ref_model*",
        NO_ROUTER_LOSS: "moe_aux_loss_coef",
        "every answer is learned, and not just the last. Mark the others train: false in the data": (
            "mask_history"
        ),
        "the chat template stays as it is": "default_system tool_format preserve_thinking",
        "a special token's text becomes that token": "split_special_tokens",
        "the whole data set is downloaded and tokenized first, up to a source's limit": "streaming",
        "the data is tokenized anew, into Upcast's cache": "tokenized_path",
        "nothing is profiled unless you set train.trace": "enable_torch_profiler profiler_* profile_modules",
        NO_TRACKER: "*swanlab*",
    },
    unneeded={
        KERNELS: (
            "flash_attn use_unsloth* enable_liger_kernel use_v1_kernels use_kv_cache fp8_* *_fusion "
            "moe_grouped_gemm moe_token_dispatcher_type use_packed_sequences"
        ),
        SHARDING: (
            "use_kt kt_* use_mca *megatron* *hyper_parallel* *_parallel_size sequence_parallel recompute_* "
            "overlap_* use_distributed_optimizer account_for_* mixed_precision "
            "disable_gradient_checkpointing use_reentrant_gc offload_folder quantization_device_map"
        ),
        "it is for Megatron": "export_hf_on_finish extra_config calculate_per_token_loss",
        LAUNCH: "ray_* master_addr master_port resources_per_worker placement_strategy",
        LOADING: "overwrite_cache preprocessing_* buffer_size data_shared_file_system cache_dir",
        "report.html has the curves": "plot_loss",
        LOGGING: "print_param_status include_effective_tokens_per_second",
        "every evaluation has the accuracy": "compute_accuracy",
        "each evaluation set has its own curve": "eval_on_each_dataset",
        BY_TOKEN: "hf_hub_token ms_hub_token om_hub_token",
        "norms and the loss compute in fp32": "upcast_layernorm upcast_lmhead_output",
        "Upcast adds and starts the rows of new tokens itself": "resize_vocab init_special_tokens",
        "the model's own files say what it is": "use_fast_tokenizer",
        "nothing is ever padded": "ignore_pad_token_for_loss neat_packing",
        "the adapter is always exported for the original base": "pissa_convert",
        "there is no starting adapter": "adapter_folder",
        "only text is read": "image_* video_* audio_* use_audio_in_video crop_to_patches media_dir",
        "only the text model is loaded": "freeze_vision_tower freeze_multi_modal_projector",
        "it is for another kind of adapter": (
            f"{_LORA} {_OFT} additional_target create_new_adapter freeze_trainable_* freeze_extra_modules"
        ),
        "the base is not loaded in 4 bits": "quantization_method quantization_type double_quantization",
        "it is for another stage": "pref_* ld_alpha dpo_label_* kto_* simpo_gamma ppo_* reward_model*",
        "it is not about training": (
            "infer_* vllm_* sglang_* export_* do_sample temperature top_[pk] *num_beams max_length "
            "max_new_tokens *_penalty skip_special_tokens generation_*"
        ),
    },
)


def translate(keys: Keys) -> None:
    account = keys.account
    if keys.has("export_dir") and not keys.flag("do_train"):
        account.refuse("it merges a model, and trains none. `upcast merge` does that.")
    if not keys.flag("do_train", keys.has("dataset") and not keys.flag("do_predict")):
        account.refuse(
            "it trains nothing. `upcast generate` answers prompts, and `upcast eval` gives the loss."
        )
    for key, what in _OTHER_TRAINING.items():
        if keys.get(key):
            account.refuse(f"it is for {what}, which Upcast does not do.")
    stage = keys.choice("stage", (*_STAGES, "ppo"), "sft")
    if stage == "ppo":
        account.refuse("its stage is ppo, and Upcast learns only from fixed data.")
    keys.set("objective.type", _STAGES[stage], "stage")
    _read_stage(keys, stage)
    _read_model(keys)
    _read_adapter(keys)
    llama_factory_data.read_data(keys, stage)

    is_packed = stage in ("pt", "sft") and (keys.flag("packing", stage == "pt") or keys.flag("neat_packing"))
    sharing = 1
    for key in _SHARING:
        sharing *= keys.count(key, 1)
    length = keys.count("cutoff_len", 2048) * is_packed
    trainer_keys.set_trainer_batch(keys, length, keys.count("ray_num_workers"), sharing)
    trainer_keys.read_trainer(keys, 5e-5, logging_steps=500, decay_share=2 / 3)
    trainer_keys.set_result(keys, "early_stopping_steps")
    optimizer.set_lora_plus(keys)
    keys.finish(_KEYS, trainer_keys.TRAINER, trainer_keys.COMMON)


def _read_stage(keys: Keys, stage: str) -> None:
    if stage == "dpo":
        read_preference_loss(keys)
    elif stage == "kto":
        keys.copy("pref_beta", "objective.beta", 0.1)
        keys.copy("kto_chosen_weight", "objective.desirable_weight")
        keys.copy("kto_rejected_weight", "objective.undesirable_weight")
    elif stage == "rm":
        keys.set("objective.disable_dropout", False)
        keys.say(
            Kind.DIFFERS,
            "stage",
            "the score comes from transformers' classification head, and not a value head",
        )
    if stage == "kto" and keys.number("pref_ftx"):
        keys.unsupported("pref_ftx", "no cross-entropy is added to KTO's loss")


def read_preference_loss(keys: Keys) -> None:
    loss = keys.choice("pref_loss", ("sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"), "sigmoid")
    added = keys.number("pref_ftx")
    keys.copy("pref_beta", "objective.beta", 0.1)
    if loss == "kto_pair":
        keys.account.refuse("Upcast has no kto_pair loss. `stage: kto` learns from the same pairs.")
    if loss == "simpo":
        keys.set("objective.type", loss, "pref_loss")
        keys.copy("simpo_gamma", "objective.simpo_gamma", 0.5)
        keys.copy("pref_ftx", "objective.cpo_alpha")
    elif loss == "orpo":
        keys.set("objective.type", loss, "pref_loss")
        keys.say(Kind.DIFFERS, "pref_loss", "as in TRL, ORPO's cross-entropy covers the prompt too")
        if added:
            keys.unsupported("pref_ftx", "ORPO's cross-entropy keeps a weight of 1")
    elif added:
        keys.set("objective.loss_type", [loss, "sft"], "pref_loss", "pref_ftx")
        keys.set("objective.loss_weights", [1, added], "pref_ftx")
    else:
        keys.set("objective.loss_type", loss, "pref_loss")
    if added and loss != "orpo":
        keys.say(
            Kind.DIFFERS, "pref_ftx", "that cross-entropy is a mean over the batch's tokens, not its answers"
        )
    if keys.number("dpo_label_smoothing"):
        keys.unsupported("dpo_label_smoothing", "the sigmoid loss is not smoothed. loss_type robust can be")
    keys.unsupported("ld_alpha", trainer_keys.NO_LENGTH_WEIGHTS)  # 0 does not turn it off
    if keys.number("pref_bco_weight"):
        keys.unsupported("pref_bco_weight", "no BCO loss is added")


def _read_model(keys: Keys) -> None:
    account = keys.account
    model.set_model(keys, "model_name_or_path", "model_revision")
    if bits := keys.count("quantization_bit"):
        model.set_bits(keys, bits, "quantization_bit")
        if keys.text("quantization_method", "bnb") in ("bnb", "bitsandbytes"):
            keys.unneeded("quantization_method", "NF4 is bitsandbytes' format")
        else:
            keys.unsupported("quantization_method", "4 bits are bitsandbytes' NF4")
        if bits == 4:
            model.set_4bit_format(keys, "quantization_type", "double_quantization", double_by_default=True)
    if keys.flag("fp8"):
        keys.set("precision.compute", "fp8", "fp8")
        for key in ("bf16", "fp16", "pure_bf16"):
            keys.unneeded(key, "precision.compute names one type")
    elif keys.flag("pure_bf16"):
        keys.set("precision.compute", "bf16", "pure_bf16", "bf16")
        keys.say(Kind.DIFFERS, "pure_bf16", "what trains is kept in fp32, which takes more memory")
    else:
        trainer_keys.set_compute(keys, "auto")
    model.add_tokens(keys, "add_tokens", "model.new_tokens", keys.names("add_tokens"))
    key = keys.first("new_special_tokens_config", "add_special_tokens", "new_special_tokens")
    tokens = keys.names(key)
    if key == "new_special_tokens_config" and tokens:
        tokens = list(read_map(places.local(account, keys.text(key)), account))
    model.add_tokens(keys, key, "model.special_tokens", tokens)


def _read_adapter(keys: Keys) -> None:
    kind = keys.choice("finetuning_type", ("lora", "oft", "full", "freeze"), "lora")
    if kind == "freeze":
        keys.say(Kind.OPEN, "finetuning_type", PARTIAL, "adapter.type")
        return
    keys.set("adapter.type", kind, "finetuning_type")
    if kind == "full":
        return
    if continue_adapter(keys, keys.flag("create_new_adapter"), f"{_LORA} {_OFT} additional_target"):
        return
    target = "lora_target" if kind == "lora" else "oft_target"
    if kind == "oft":
        keys.copy(
            *(
                ("oft_rank", "adapter.r")
                if keys.number("oft_rank")
                else ("oft_block_size", "adapter.oft_block_size")
            )
        )
        if keys.number("module_dropout"):
            keys.unsupported("module_dropout", "the adapter has no dropout")
    else:
        keys.copy("lora_rank", "adapter.r", 8)
        keys.copy("lora_alpha", "adapter.lora_alpha", 2 * keys.number("lora_rank", 8))
        keys.copy("lora_dropout", "adapter.lora_dropout")
        for key in ("use_rslora", "use_dora"):
            keys.copy(key, f"adapter.{key}", kind=bool)
        if keys.flag("pissa_init"):
            steps = keys.count("pissa_iter", 16, least=-1)
            keys.set(
                "adapter.init_lora_weights",
                f"pissa_niter_{steps}" if steps > 0 else "pissa",
                "pissa_init",
                "pissa_iter",
            )
    model.set_targets(keys, target, keys.names(target) or ["all"])
    model.set_names(keys, "additional_target", "adapter.modules_to_save")
    if keys.flag("resize_vocab") and not keys.has(
        "additional_target"
    ):  # LLaMA-Factory then trains both tables
        keys.set("adapter.modules_to_save", ["embed_tokens", "lm_head"], "resize_vocab")


def continue_adapter(keys: Keys, is_new: bool, unused: str) -> bool:
    """Whether training goes on from an adapter. LLaMA-Factory merges any others into the base first."""
    key = "adapter_name_or_path"
    adapters = keys.names(key)
    merged, continued = (adapters, []) if is_new else (adapters[:-1], adapters[-1:])
    if merged:
        keys.say(
            Kind.OPEN,
            key,
            f"merge {', '.join(map(brief, merged))} into the base with `upcast merge`, and name the result",
            "model.path",
        )
    if not continued:
        return False
    subfolder = keys.text("adapter_folder")
    model.start_from(keys, key, f"{continued[0]}/{subfolder}" if subfolder else continued[0], unused)
    keys.gives("adapter.init_from", "adapter_folder")
    if keys.account.objective in ("dpo", "kto"):
        keys.say(
            Kind.DIFFERS,
            key,
            "the reference model has this adapter too, where LLaMA-Factory's is the base alone",
        )
    return True
