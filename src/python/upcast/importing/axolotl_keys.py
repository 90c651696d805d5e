"""The keys of Axolotl's that give no setting."""

from __future__ import annotations

from .account import Kind, Table
from .trainer_keys import BY_TOKEN, KERNELS, LAUNCH, LOADING, LOGGING, NO_TRACKER, SHARDING

# By a key, or by a plugin's package.
OTHER_TRAINING = {
    "kd_trainer": "knowledge distillation",
    "diffusion": "a diffusion model",
    "process_reward_model": "a process reward model",
    "reinit_weights": "training from random weights",
    "llmcompressor": "training a sparse model",
    "hatchery": "training on a remote service",
    "trainer_cls": "a trainer of your own",
}
# These change only speed and memory.
PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel")

_AS_SAVED = "the model's own files say what it is"

KEYS: Table = [
    (
        Kind.UNSUPPORTED,
        "gemma4_*_nonexpert nonexpert_quantization",
        "model.storage applies to the whole base",
    ),
    (Kind.UNSUPPORTED, "liger_use_token_scaling use_eaft eaft_*", "the loss is the plain cross-entropy"),
    (Kind.UNNEEDED, "*_attention flash_* flex_attn_* sdpa_varlen *_kernel use_*kernels *_attn_impl", KERNELS),
    (Kind.UNNEEDED, "cut_cross_entropy chunked_cross_entropy* tiled_mlp* unsloth_* deepcompile", KERNELS),
    (
        Kind.UNNEEDED,
        "experts_implementation use_scattermoe use_sonicmoe expert_backend moe_* dsv4_*",
        KERNELS,
    ),
    (
        Kind.UNNEEDED,
        "llama4_linearized_experts fp8_enable_fsdp_float8_all_gather dpo_use_liger_kernel",
        KERNELS,
    ),
    (Kind.UNNEEDED, "dp_*_size expert_parallel_* heads_k_stride ring_attn_func eval_batch_size", SHARDING),
    (
        Kind.UNNEEDED,
        "gc_*steps max_memory gpu_memory_limit lora_on_cpu qlora_sharded_model_loading",
        SHARDING,
    ),
    (Kind.UNNEEDED, "selective_checkpointing layer_offloading experimental_skip_move_to_device", SHARDING),
    (Kind.UNNEEDED, "ddp device world_size use_ray ray_* resources_per_worker", LAUNCH),
    (
        Kind.UNNEEDED,
        "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset",
        LOADING,
    ),
    (
        Kind.UNNEEDED,
        "num_dataset_shards_to_save is_preprocess preprocess_iterable *multipack_buffer_size",
        LOADING,
    ),
    (Kind.UNNEEDED, "total_num_tokens total_supervised_tokens", LOADING),
    (Kind.UNNEEDED, "*sample_packing* pad_to_sequence_len multipack_real_batches", "nothing is ever padded"),
    (Kind.UNNEEDED, "batch_flattening dpo_padding_free pretrain_multipack_attn", "nothing is ever padded"),
    (
        Kind.UNNEEDED,
        "model_type type_of_model tokenizer_type processor_* cls_model_config num_labels",
        _AS_SAVED,
    ),
    (Kind.UNNEEDED, "is_*_derived_model lora_fan_in_fan_out torch_dtype tokenizer_use_fast", _AS_SAVED),
    (Kind.UNNEEDED, "model_quantization_config* gptq_* base_model_config", _AS_SAVED),
    (Kind.UNNEEDED, "quantize_moe_experts bnb_config_kwargs", "model.storage applies to the whole base"),
    (Kind.UNNEEDED, "embeddings_skip_upcast fp32_norm*", "what trains is fp32, and norms compute in fp32"),
    (Kind.UNNEEDED, "freeze_mm_modules image_resize_algorithm", "only the text model is loaded"),
    (Kind.UNNEEDED, "eot_tokens", "the token that ends a turn is found from the template, and learned"),
    (
        Kind.UNNEEDED,
        "fix_untrained_tokens mean_resizing_embeddings",
        "Upcast starts new and untrained rows itself",
    ),
    (
        Kind.UNNEEDED,
        "resize_token_embeddings_to_32x shrink_embeddings",
        "the tables grow only for new tokens",
    ),
    (Kind.UNNEEDED, "auto_resume_from_checkpoints", "the same command resumes a run of Upcast's"),
    (Kind.UNNEEDED, "dynamic_checkpoint save_first_step", "a stop signal always saves a checkpoint"),
    (Kind.UNNEEDED, "use_tensorboard include_tkps", LOGGING),
    (Kind.UNNEEDED, "hf_use_auth_token", BY_TOKEN),
    (
        Kind.UNNEEDED,
        "strict axolotl_config_path tokenizer_save_jinja_files",
        "it concerns only Axolotl's own files",
    ),
    (Kind.UNNEEDED, "merge_lora merge_method", "`upcast merge` merges"),
    (Kind.UNNEEDED, "gradio_* vllm", "it is not about training"),
    (
        Kind.UNNEEDED,
        "trl ebft rl_beta orpo_alpha kto_* simpo_gamma cpo_alpha dpo_l*",
        "it is for another objective",
    ),
    (Kind.UNNEEDED, "center_rewards_coefficient dpo_beta", "it is for another objective"),
    (
        Kind.UNNEEDED,
        "adam_beta3 adam_epsilon2 dion_* qgalore_* torchdistx_path",
        "it is for another optimizer",
    ),
    (Kind.UNNEEDED, "lr_div_factor cosine_min_lr_ratio", "it is for another schedule"),
    (Kind.UNNEEDED, "shuffle_before_merging_datasets", "data.shuffle orders all sources together"),
    (
        Kind.UNSUPPORTED,
        "relora* jagged_restart_*",
        "the adapter is never merged and restarted: this is plain LoRA",
    ),
    (Kind.UNSUPPORTED, "lisa_* spectrum_* unfrozen_parameters", "the adapter section alone says what trains"),
    (Kind.UNSUPPORTED, "mora peft_layer_replication", "the adapter is plain LoRA, on the model as it is"),
    (
        Kind.UNSUPPORTED,
        "qat quantization use_onebitllms nvfp4_merge_aware*",
        "training is not quantisation-aware",
    ),
    (Kind.UNSUPPORTED, "grokfast_* dense_mixer", "gradients are the plain ones"),
    (Kind.UNSUPPORTED, "lr_quadratic_warmup cosine_constant_lr_ratio", "the schedule keeps its usual shape"),
    (Kind.UNSUPPORTED, "loss_watchdog_*", "a high loss does not stop the run, though a non-finite one does"),
    (
        Kind.UNSUPPORTED,
        "model_config overrides_of_model_* model_kwargs rope_scaling",
        "the model is as its config.json says",
    ),
    (Kind.UNSUPPORTED, "scaling_softmax* use_pose pose_*", "attention and positions are the model's own"),
    (
        Kind.UNSUPPORTED,
        "tokenizer_use_mistral_common",
        "transformers tokenizes, so the model needs a tokenizer.json and a chat template",
    ),
    (Kind.UNSUPPORTED, "tokenizer_legacy added_tokens_overrides", "the tokenizer is as its files say"),
    (Kind.UNSUPPORTED, "default_system_message role_boundaries", "the chat template stays as it is"),
    (Kind.UNSUPPORTED, "noisy_embedding_alpha", "no noise is added to the embeddings"),
    (Kind.UNSUPPORTED, "dataset_exact_deduplication", "copies of a record are all trained on"),
    (Kind.UNSUPPORTED, "min_sample_len", "short examples are kept"),
    (
        Kind.UNSUPPORTED,
        "eval_sequence_len max_prompt_len max_packed_sequence_len",
        "data.max_length is the only limit",
    ),
    (Kind.UNSUPPORTED, "dataset_shard_*", "all of the data is read"),
    (
        Kind.UNSUPPORTED,
        "streaming",
        "the whole data set is downloaded and tokenized first, up to a source's limit",
    ),
    (Kind.UNSUPPORTED, "push_dataset_to_hub", "the tokenized data stays in the local cache"),
    (Kind.UNSUPPORTED, "dpo_use_* dpo_norm_loss rpo_alpha", "the loss is as objective.loss_type says"),
    (
        Kind.UNSUPPORTED,
        "do_*_eval eval_causal_lm_metrics bench_* lm_eval_*",
        "evaluation gives only loss and accuracy",
    ),
    (
        Kind.UNSUPPORTED,
        "eval_table_size eval_max_new_tokens dpo_generate_during_eval",
        "no answers are generated",
    ),
    (
        Kind.UNSUPPORTED,
        "generate_samples generation_* num_generation_samples",
        "samples answer the prompts of data.eval",
    ),
    (Kind.UNSUPPORTED, "profiler_*", "nothing is profiled unless you set train.trace"),
    (
        Kind.UNSUPPORTED,
        "wandb_run_id wandb_watch wandb_log_model hf_mlflow_log_artifacts",
        "a tracker gets only settings and metrics, in a run of its own",
    ),
    (Kind.UNSUPPORTED, "*swanlab* *comet* use_trackio *otel_metrics*", NO_TRACKER),
]
