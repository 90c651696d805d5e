"""The keys of Axolotl's that give no setting."""

from __future__ import annotations

from .account import Table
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

KEYS = Table(
    unsupported={
        "model.storage applies to the whole base": "gemma4_*_nonexpert nonexpert_quantization",
        "the loss is the plain cross-entropy": "liger_use_token_scaling use_eaft eaft_*",
        "the adapter is never merged and restarted: this is plain LoRA": "relora* jagged_restart_*",
        "the adapter section alone says what trains": "lisa_* spectrum_* unfrozen_parameters",
        "the adapter is plain LoRA, on the model as it is": "mora peft_layer_replication",
        "training is not quantisation-aware": "qat quantization use_onebitllms nvfp4_merge_aware*",
        "gradients are the plain ones": "grokfast_* dense_mixer",
        "the schedule keeps its usual shape": "lr_quadratic_warmup cosine_constant_lr_ratio",
        "a high loss does not stop the run, though a non-finite one does": "loss_watchdog_*",
        "the model is as its config.json says": (
            "model_config overrides_of_model_* model_kwargs rope_scaling"
        ),
        "attention and positions are the model's own": "scaling_softmax* s2_attention use_pose pose_*",
        "transformers tokenizes, so the model needs a tokenizer.json and a chat template": (
            "tokenizer_use_mistral_common"
        ),
        "the tokenizer is as its files say": "tokenizer_legacy added_tokens_overrides",
        "the chat template stays as it is": "default_system_message role_boundaries",
        "no noise is added to the embeddings": "noisy_embedding_alpha",
        "copies of a record are all trained on": "dataset_exact_deduplication",
        "short examples are kept": "min_sample_len",
        "data.max_length is the only limit": "eval_sequence_len max_prompt_len max_packed_sequence_len",
        "all of the data is read": "dataset_shard_*",
        "each text is an example of its own": "pretraining_sample_concatenation",
        "the whole data set is downloaded and tokenized first, up to a source's limit": "streaming",
        "the tokenized data stays in the local cache": "push_dataset_to_hub",
        "the loss is as objective.loss_type says": "dpo_use_weighting dpo_norm_loss rpo_alpha",
        "evaluation gives only loss and accuracy": "do_*_eval eval_causal_lm_metrics bench_* lm_eval_*",
        "no answers are generated": "eval_table_size eval_max_new_tokens dpo_generate_during_eval",
        "samples answer the prompts of data.eval": "generate_samples generation_* num_generation_samples",
        "nothing is profiled unless you set train.trace": "profiler_*",
        "a tracker gets only settings and metrics, in a run of its own": (
            "wandb_run_id wandb_watch wandb_log_model hf_mlflow_log_artifacts"
        ),
        NO_TRACKER: "*swanlab* *comet* use_trackio *otel_metrics*",
    },
    unneeded={
        KERNELS: (
            "*_attention flash_* flex_attn_* sdpa_varlen *_kernel use_*kernels *_attn_impl "
            "cut_cross_entropy chunked_cross_entropy* tiled_mlp* unsloth_* deepcompile "
            "experts_implementation use_scattermoe use_sonicmoe expert_backend moe_* dsv4_* "
            "llama4_linearized_experts fp8_enable_fsdp_float8_all_gather dpo_use_l*"
        ),
        SHARDING: (
            "dp_*_size expert_parallel_* heads_k_stride ring_attn_func eval_batch_size gc_*steps max_memory "
            "gpu_memory_limit lora_on_cpu qlora_sharded_model_loading selective_checkpointing "
            "layer_offloading experimental_skip_move_to_device"
        ),
        LAUNCH: "ddp device world_size use_ray ray_* resources_per_worker",
        LOADING: (
            "dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset "
            "num_dataset_shards_to_save is_preprocess preprocess_iterable *multipack_buffer_size "
            "total_num_tokens total_supervised_tokens"
        ),
        "nothing is ever padded": (
            "*sample_packing* pad_to_sequence_len multipack_real_batches batch_flattening dpo_padding_free "
            "pretrain_multipack_attn"
        ),
        _AS_SAVED: (
            "model_type type_of_model tokenizer_type processor_* cls_model_config num_labels "
            "is_*_derived_model lora_fan_in_fan_out torch_dtype tokenizer_use_fast "
            "model_quantization_config* gptq_* base_model_config"
        ),
        "model.storage applies to the whole base": "quantize_moe_experts bnb_config_kwargs",
        "what trains is fp32, and norms compute in fp32": "embeddings_skip_upcast fp32_norm*",
        "only the text model is loaded": "freeze_mm_modules image_*",
        "the token that ends a turn is found from the template, and learned": "eot_tokens",
        "Upcast starts new and untrained rows itself": "fix_untrained_tokens mean_resizing_embeddings",
        "the tables grow only for new tokens": "resize_token_embeddings_to_32x shrink_embeddings",
        "the same command resumes a run of Upcast's": "auto_resume_from_checkpoints",
        "a stop signal always saves a checkpoint": "dynamic_checkpoint save_first_step",
        LOGGING: "use_tensorboard include_tkps",
        BY_TOKEN: "hf_use_auth_token",
        "it concerns only Axolotl's own files": "strict axolotl_config_path tokenizer_save_jinja_files",
        "`upcast merge` merges": "merge_lora merge_method",
        "it is not about training": "gradio_* vllm",
        "it is for another objective": (
            "trl ebft rl_beta orpo_alpha kto_* simpo_gamma cpo_alpha dpo_l* center_rewards_coefficient "
            "dpo_beta"
        ),
        "it is for another optimizer": "adam_beta3 adam_epsilon2 dion_* qgalore_* torchdistx_path",
        "it is for another schedule": "lr_div_factor cosine_min_lr_ratio",
        "data.shuffle orders all sources together": "shuffle_before_merging_datasets",
    },
)
