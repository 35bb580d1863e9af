"""What each of verl's keys means for Baton: it has a counterpart, it is refused, or it has no effect."""

from typing import Any

from baton_launcher.importers.conversion import Renamings

ROLE = "actor_rollout_ref."  # The keys in the tables below omit this prefix.
RENAMED: Renamings = {
    "model.path": ("model", None),
    "model.trust_remote_code": ("trust_remote_code", None),
    "model.custom_chat_template": ("data.chat_template", None),
    "model.enable_gradient_checkpointing": ("trainer.gradient_checkpointing", True),
    "data.train_files": ("data.train", None),
    "data.val_files": ("data.validation", None),
    "data.prompt_key": ("data.prompt_key", "prompt"),
    "data.image_key": ("data.image_key", None),
    "data.apply_chat_template_kwargs": ("data.chat_template_arguments", None),
    "data.mm_processor_kwargs": ("image_options", None),
    "data.max_prompt_length": ("data.max_prompt_tokens", 512),
    "data.max_response_length": ("sampling.max_tokens", 512),
    "data.train_batch_size": ("batch.prompts", 1024),
    "data.shuffle": ("data.shuffle", None),
    "data.seed": ("seed", None),
    "algorithm.gamma": ("advantage.gamma", None),
    "algorithm.lam": ("advantage.lam", None),
    "algorithm.norm_adv_by_std_in_grpo": ("advantage.divide_by_std", None),
    "algorithm.filter_groups.enable": ("filter.equal_rewards", None),
    "algorithm.rollout_correction.rollout_is_threshold": ("loss.importance_cap", None),
    "actor.ppo_mini_batch_size": ("batch.mini_batch_prompts", 256),
    "actor.ppo_epochs": ("batch.ppo_epochs", None),
    "actor.ppo_max_token_len_per_gpu": ("trainer.micro_batch_tokens", None),
    "actor.clip_ratio_c": ("loss.clip_dual", None),
    "actor.tau_pos": ("loss.tau_positive", None),
    "actor.tau_neg": ("loss.tau_negative", None),
    "actor.entropy_coeff": ("loss.entropy_bonus", None),
    "actor.freeze_vision_tower": ("trainer.freeze_vision", None),
    "actor.fsdp_config.offload_policy": ("trainer.cpu_offload", None),
    "rollout.n": ("batch.group_size", 1),
    "rollout.temperature": ("sampling.temperature", None),
    "rollout.quantization": ("rollout.quantization", None),
    "rollout.dtype": ("rollout.dtype", None),
    "rollout.enforce_eager": ("rollout.vllm.enforce_eager", None),
    "rollout.max_num_seqs": ("rollout.vllm.max_num_seqs", None),
    "rollout.val_kwargs.n": ("validation.samples", None),
    "rollout.val_kwargs.top_p": ("validation.top_p", None),
    "trainer.total_training_steps": ("steps", None),
    "trainer.critic_warmup": ("trainer.critic.warmup_steps", None),
    "trainer.val_before_train": ("validation.before", None),
    "trainer.log_val_generations": ("validation.show", None),
}
OPTIMIZER: Renamings = {
    "lr": ("learning_rate", None),
    "betas": ("betas", None),
    "weight_decay": ("weight_decay", 0.01),
    "lr_warmup_steps_ratio": ("warmup_ratio", None),
    "min_lr_ratio": ("final_ratio", None),
}
# These names only say where a run's results go.
NAMES = ("trainer.experiment_name", "trainer.project_name", "trainer.default_local_dir")
MAPPINGS = (
    "data.apply_chat_template_kwargs",
    "data.mm_processor_kwargs",
    "custom_reward_function.reward_kwargs",
    "model.override_config",
)
MEGATRON_LORA_TARGETS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]  # All of a block's linear layers.
LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sequence"}
# Maps a regex for verl keys to the only values that Baton supports, and the reason to refuse any other.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    r"rollout\.do_sample": ((True,), "training needs sampled responses"),
    r"rollout\.ignore_eos|trainer\.val_only|algorithm\.use_pf_ppo": ((False,), "`baton train` has no such mode"),
    r"rollout\.agent\.default_agent_loop": (
        ("single_turn_agent",),
        "write the agent loop as an environment, or its tools as Python functions for the `tools` environment",
    ),
    r"rollout\.(agent\.(agent_loop_config_path|agent_loop_manager_class|custom_async_server\..*)"
    r"|multi_turn\.(\w*tool\w*_path|interaction_config_path))": (
        (),
        "write the agent loop as an environment, or its tools as Python functions for the `tools` environment",
    ),
    r"data\.(train|val)_max_samples": ((-1,), "make a smaller file, or set `steps` or `validation.limit` afterwards"),
    r"rollout\.multi_turn\.enable": ((False,), "write the tools as Python functions, for the `tools` environment"),
    r"(reward\.)?reward_model\.enable": (
        (False,),
        "name the reward model under `models`, and call it from an environment",
    ),
    r"(reward_model\.reward_manager|reward\.reward_manager\.name)": (
        ("naive", "prime", "batch", "dapo"),
        "Baton calls the reward function itself",
    ),
    r"distillation\.enabled": ((False,), "Baton's distillation has other losses; set `method: distill` afterwards"),
    r"(actor|critic)\.optim\.optimizer": (("AdamW", "adam"), "Baton has only AdamW"),  # Megatron's adam is AdamW.
    r"actor\.optim\.(min_lr|lr_warmup_init)": ((0,), "the rate starts at 0, and ends at `optimizer.final_ratio`"),
    r"actor\.optim\.num_cycles": ((0.5,), "Baton's cosine falls once"),
    r"actor\.optim\.weight_decay_incr_style": (("constant",), "Baton's weight decay is constant"),
    r"actor\.qat\.enable|model\.mtp\.enable_train|skip\.\w+\.enable|rollout\.over_sample_rate|model\.lora\.dropout"
    r"|algorithm\.rollout_correction\.(rollout_is_batch_normalize|use_policy_gradient)": (
        (False,),
        "Baton has no counterpart",
    ),
    r"algorithm\.rollout_correction\.loss_type": (("ppo_clip",), "choose the loss with actor.policy_loss.loss_mode"),
    r"model\.lora\.type": (("lora",), "Baton has only plain LoRA"),
    r"model\.lora\.exclude_modules": (([],), "name the layers to adapt in `trainer.lora.targets` afterwards"),
    r"ref\.model\.path": ((), "Baton's reference is the model that the run starts from"),
    r"trainer\.resume_mode": (("auto", "disable"), "merge verl's checkpoint into a model, and start from that"),
    r"algorithm\.rollout_correction\.rollout_is": (("token",), "Baton's importance weights are for each token"),
    r"model\.(lora[_.]adapter_path|tokenizer_path|hf_config_path|external_lib|exclude_modules)|data\.custom_cls\..*"
    r"|algorithm\.rollout_correction\.rollout_rs": ((), "Baton has no counterpart"),
}
NO_EFFECT = {
    r"(actor\.qat|model\.mtp|model\.lora|algorithm\.pf_ppo|distillation|skip)\..*|trainer\.resume_from_path"
    r"|actor\.policy_loss\.(clip_cov_\w+|kl_cov_ratio|ppo_kl_coef)|actor\.optim\.(muon_|lr_wsd_)\w+"
    r"|data\.(video|audio)_key": "it belongs to a feature that the result does not use",
    r"model_engine|transfer_queue\..*|actor\.(veomni|torchtitan|mindspeed|automodel)\..*|data\.image_patch_size"
    r"|actor\.(calculate_\w+|use_prefix_grouper|use_fused_kernels|data_loader_seed|pad_to_length|router_replay\..*)"
    r"|actor\.optim\.(optimizer_impl|total_training_steps|zero_indexed_step|use_\w+|\w+_dtype"
    r"|override_optimizer_config(\.(overlap_\w+|use_precision_aware_optimizer|\w+_dtype))?)": (
        "Baton has one trainer, which chooses its own kernels"
    ),
    r"rollout\.(\w+_parallel_size|nnodes|n_gpus_per_node|disaggregation\..*)": (
        "replicas are split by tensor parallelism only, unless `rollout.vllm` says more"
    ),
    r".*(micro_batch_size|dynamic_bsz|max_token_len|remove_padding|balance_batch|val_batch_size|gen_batch_size).*": (
        "Baton packs and balances batches by their tokens"
    ),
    r".*(offload|free_cache_engine|gpu_memory_utilization|hybrid_engine|layered_summon|load_format|use_shm).*": (
        "with colocate, Baton moves the trainer and the replicas out of each other's way"
    ),
    r"(actor|ref|critic)\.(.*\.)?(fsdp_config|fsdp|megatron|strategy|checkpoint|use_torch_compile|entropy_\w+|shuffle).*"
    r"|model\.(use_liger|use_fused_kernels|fused_kernel_options|tiled_mlp).*"
    r"|(ref|critic)\..*|nccl_timeout": "it tunes verl's own workers",
    r"rollout\.(name|mode|enable_\w+|max_num_batched_tokens|disable_log_stats|calculate_log_probs|engine_kwargs"
    r"|cudagraph|checkpoint_engine|update_weights|agent|multi_turn|trace|multi_stage|logprobs_mode|seed"
    r"|prometheus|scheduling_policy|skip_tokenizer_init|full_determinism|moe_load|prompt_length|limit_images).*": (
        "Baton sets up vLLM itself, and `rollout.vllm` takes its options"
    ),
    r"data\.(return_\w+|filter_overlong_prompts_workers|dataloader_\w+|reward_fn_key|trust_remote_code|validation_shuffle)"
    r"|(reward_model|reward)\..*|algorithm\.filter_groups\.max_\w+": "Baton's data reader and reward workers need none",
    r".*profiler.*|ray_\w+\..*|trainer\.(device|esi_\w+|use_\w+|v1\..*|default_hdfs_dir|\w+_data_dir|max_critic\w+"
    r"|del_local\w+|ray_\w+|remove_previous\w+)|hydra\..*": "it is about running verl itself",
}
