"""Converts verl's `key=value` overrides to a Baton config, with verl's defaults set explicitly."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton_launcher.config.overrides import parse_overrides, plain
from baton_launcher.importers.conversion import KL_ESTIMATORS, Conversion, Renamings
from baton_launcher.importers.script import UNKNOWN, Command, run_script
from baton_trainer.config import flattened
from baton_trainer.parts import ADVANTAGES

_ROLE = "actor_rollout_ref."  # The keys in the tables below omit this prefix.
_RENAMED: Renamings = {
    "model.path": ("model", None),
    "model.trust_remote_code": ("trust_remote_code", None),
    "model.custom_chat_template": ("data.chat_template", None),
    "model.enable_gradient_checkpointing": ("trainer.gradient_checkpointing", True),
    "model.lora_rank": ("trainer.lora.rank", None),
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
    "actor.ulysses_sequence_parallel_size": ("trainer.context_parallel", None),
    "actor.fsdp_config.offload_policy": ("trainer.cpu_offload", None),
    "rollout.n": ("batch.group_size", 1),
    "rollout.temperature": ("sampling.temperature", None),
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
_OPTIMIZER: Renamings = {
    "lr": ("learning_rate", None),
    "betas": ("betas", None),
    "weight_decay": ("weight_decay", 0.01),
    "lr_warmup_steps_ratio": ("warmup_ratio", None),
    "min_lr_ratio": ("final_ratio", None),
}
_MAPPINGS = ("data.apply_chat_template_kwargs", "data.mm_processor_kwargs", "custom_reward_function.reward_kwargs")
_LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
_AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sequence"}
# Maps a regex for verl keys to the only values that Baton supports, and the reason to refuse any other.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    r"rollout\.top_p": ((1,), "in training it would bias every importance ratio"),
    r"rollout\.top_k": ((-1, 0), "in training it would bias every importance ratio"),
    r"rollout\.do_sample": ((True,), "training needs sampled responses"),
    r"rollout\.ignore_eos|trainer\.val_only|algorithm\.use_pf_ppo": ((False,), "`baton train` has no such mode"),
    r"data\.truncation": (("error",), "Baton never cuts a prompt; set data.filter_overlong_prompts=True to drop it"),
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
    r"actor\.optim\.optimizer": (("AdamW",), "Baton has only AdamW"),
    r"algorithm\.rollout_correction\.rollout_is": (("token",), "Baton's importance weights are for each token"),
    r"model\.(lora_adapter_path|tokenizer_path|hf_config_path|external_lib|exclude_modules)|data\.custom_cls\..*"
    r"|algorithm\.rollout_correction\.rollout_rs|trainer\.resume_from_path": ((), "Baton has no counterpart"),
}
_NO_EFFECT = {
    r".*(micro_batch_size|dynamic_bsz|max_token_len|remove_padding|balance_batch|val_batch_size|gen_batch_size).*": (
        "Baton packs and balances batches by their tokens"
    ),
    r".*(offload|free_cache_engine|gpu_memory_utilization|hybrid_engine|layered_summon|load_format|use_shm).*": (
        "with colocate, Baton moves the trainer and the replicas out of each other's way"
    ),
    r"(actor|ref|critic)\.(.*\.)?(fsdp_config|fsdp|megatron|strategy|checkpoint|use_torch_compile|entropy_\w+|shuffle).*"
    r"|model\.(use_liger|use_fused_kernels|fused_kernel_options|tiled_mlp|override_config\.attn).*"
    r"|(ref|critic)\..*|nccl_timeout": "it tunes verl's own workers",
    r"rollout\.(name|mode|enable_\w+|max_num_batched_tokens|disable_log_stats|calculate_log_probs|engine_kwargs"
    r"|cudagraph|checkpoint_engine|update_weights|agent|multi_turn|trace|multi_stage|logprobs_mode|seed).*": (
        "Baton sets up vLLM itself, and `rollout.vllm` takes its options"
    ),
    r"data\.(return_\w+|filter_overlong_prompts_workers|dataloader_\w+|reward_fn_key|trust_remote_code|validation_shuffle)"
    r"|(reward_model|reward)\..*|algorithm\.filter_groups\.max_\w+": "Baton's data reader and reward workers need none",
    r".*profiler.*|ray_\w+\..*|trainer\.(device|resume_mode|use_\w+|v1\..*|default_hdfs_dir|\w+_data_dir|max_critic\w+"
    r"|del_local\w+|ray_\w+|remove_previous\w+)|hydra\..*": "it is about running verl itself",
}


def read_overrides(overrides: Sequence[str]) -> Conversion:
    settings: dict[str, Any] = {}
    for word in overrides:
        key, equals, text = word.lstrip("+").removeprefix(_ROLE).partition("=")
        # verl has moved its reward function under `reward`, and still takes the old keys.
        key = key.replace("reward.custom_reward_function", "custom_reward_function")
        settings |= flattened(plain(parse_overrides([key + equals + text])), whole=_MAPPINGS)
    return _VerlConversion(settings)


def read_script(path: Path, arguments: Sequence[str]) -> Conversion:
    """An argument of the form key=value overrides the script's setting. The script is given the others."""
    run = run_script(path, [word for word in arguments if "=" not in word])
    launches = [command for command in run.commands if _entry_point_of(command) is not None]
    if not launches and run.failure:
        raise ValueError(f"{path} failed before it started verl: {run.failure}")
    if len(launches) != 1:
        raise ValueError(f"{path} must start verl.trainer.main_ppo once, but does so {len(launches)} times")

    overrides = _overrides_of(launches[0], path)
    conversion = read_overrides([*overrides, *(word for word in arguments if "=" in word)])
    for command in run.commands:
        if command.is_output_read and command is not launches[0]:
            shown = shlex.join(command.words)[:200]
            conversion.remarks.append(f"check what the script takes from the output of `{shown}`, which was not run")
    return conversion


def _entry_point_of(command: Command) -> int | None:
    """Returns the index of the word that names verl's main module, if the command has one."""
    for index, word in enumerate(command.words):
        if re.fullmatch(r"[\w./]*main_(ppo|dapo)(\.py)?", word):
            return index
    return None


def _overrides_of(launch: Command, path: Path) -> list[str]:
    words = launch.words[_entry_point_of(launch) :]
    other = re.search(r"--config-name[= ](?!ppo_(megatron_)?trainer|dapo_trainer)(\S+)", " ".join(words))
    if other:
        raise ValueError(f"{path} takes values from verl's config {other[2]}; write those as key=value overrides")
    for word in words:
        if word.startswith(UNKNOWN):
            raise ValueError(f"{path} takes arguments from the output of {word.removeprefix(UNKNOWN)}; write them out")
    return [word for word in words if "=" in word and not word.startswith("--")]


class _VerlConversion(Conversion):
    """Accounts for each of verl's keys: it is converted, listed as having no effect, or refused."""

    def take(self, key: str, default: Any = None) -> Any:
        value = super().take(key, default)
        if key in _MAPPINGS:
            inner = [name for name in self.unread if name.startswith(f"{key}.")]
            return (value or {}) | {name.removeprefix(f"{key}."): self.take(name) for name in inner}
        if UNKNOWN in str(value):
            cause = f"the output of {str(value).partition(UNKNOWN)[2]}"
            if key in ("trainer.experiment_name", "trainer.project_name", "trainer.default_local_dir"):
                self.remarks.append(f"left at its default, since it depends on {cause}: {key}")
            else:
                self.refusals.append(f"{key}: it depends on {cause}; give it after the script's name, as key=value")
            return default
        return value

    def run(self) -> None:
        self.rename(_RENAMED)
        for part in (self._algorithm, self._kl, self._data, self._reward, self._cluster, self._schedule):
            part()
        for key, value in self.unread.items():
            self._account_for(key, value)

    def _account_for(self, key: str, value: Any) -> None:
        rule = next((rule for pattern, rule in _REFUSED.items() if re.fullmatch(pattern, key)), None)
        reason = next((reason for pattern, reason in _NO_EFFECT.items() if re.fullmatch(pattern, key)), None)
        name = _ROLE + key if key.startswith(("actor.", "rollout.", "ref.", "model.")) else key
        if value is None or (rule and value in rule[0]):
            self.remarks.append(f"no effect: {name} = {value} (Baton behaves so already)")
        elif rule or not reason:
            self.refusals.append(f"{name} = {value}: {rule[1] if rule else 'Baton does not know this key'}")
        else:
            self.remarks.append(f"no effect: {name} = {value} ({reason})")

    def _algorithm(self) -> None:
        result = self.result
        clip = self.take("actor.clip_ratio")
        result["advantage.function"] = self.choose(
            "algorithm.adv_estimator", "gae", {name: name for name in ADVANTAGES}
        )
        result["loss.function"] = self.choose("actor.policy_loss.loss_mode", "vanilla", _LOSSES)
        # verl's GSPO and SAPO are means over sequences, as in their papers.
        average = "seq-mean-token-mean" if result["loss.function"] in ("gspo", "sapo") else "token-mean"
        result["loss.average"] = self.choose("actor.loss_agg_mode", average, _AVERAGES)
        if clip is None and result["loss.function"] in ("gspo", "cispo"):
            clip = 0.2  # verl has one default for every loss, where Baton would take the paper's.
        result |= {f"loss.clip_{side}": self.take(f"actor.clip_ratio_{side}", clip) for side in ("low", "high")}
        # verl's SAPO scripts give the temperatures under `policy_loss`, and its config has them under `actor`.
        for old, new in (("tau_pos", "loss.tau_positive"), ("tau_neg", "loss.tau_negative")):
            in_script = self.take(f"actor.policy_loss.{old}")
            if result[new] is None and result["loss.function"] == "sapo":
                result[new] = in_script
        self.drop_unread_loss_keys()
        metric = self.take("algorithm.filter_groups.metric")
        result["filter.key"] = "accuracy" if metric == "acc" and result["filter.equal_rewards"] else None
        if self.take("algorithm.rollout_correction.bypass_mode"):
            result["batch.anchor"] = "rollout"
        self._optimizer("actor", "optimizer")
        if result["advantage.function"] == "gae":
            self._optimizer("critic", "trainer.critic.optimizer")
            result["trainer.critic.model"] = self.take("critic.model.path")
            result["loss.value_clip"] = self.take("critic.cliprange_value")
        alpha = self.take("model.lora_alpha", 16)
        targets = self.take("model.target_modules", "all-linear")
        if result["trainer.lora.rank"]:
            result |= {
                "trainer.lora.alpha": alpha,
                "trainer.lora.targets": None if targets == "all-linear" else targets,
            }

    def _optimizer(self, role: str, section: str) -> None:
        self.rename(_OPTIMIZER, f"{role}.optim.", f"{section}.")
        self.result |= {
            f"{section}.warmup_steps": max(self.take(f"{role}.optim.lr_warmup_steps", -1), 0) or None,
            f"{section}.schedule": self.take(
                f"{role}.optim.lr_scheduler_type", self.take(f"{role}.optim.warmup_style")
            ),
            f"{section}.max_grad_norm": self.take(f"{role}.optim.clip_grad", self.take(f"{role}.grad_clip")),
        }

    def _kl(self) -> None:
        in_loss = {
            "kl.coefficient": self.take("actor.kl_loss_coef", 0.001),
            "kl.estimator": self.choose("actor.kl_loss_type", "low_var_kl", KL_ESTIMATORS),
        }
        in_reward = {
            "kl.coefficient": self.take("algorithm.kl_ctrl.kl_coef", 0.001),
            "kl.estimator": self.choose("algorithm.kl_penalty", "kl", KL_ESTIMATORS),
            "kl.into": "reward",
        }
        adaptive = {
            "kl.target": self.take("algorithm.kl_ctrl.target_kl", 0.1),
            "kl.horizon": self.take("algorithm.kl_ctrl.horizon", 10_000),
        }
        in_reward |= adaptive if self.take("algorithm.kl_ctrl.type") == "adaptive" else {}
        use_loss = self.take("actor.use_kl_loss")
        use_reward = self.take("algorithm.use_kl_in_reward")
        if use_loss and use_reward:
            self.refusals.append("algorithm.use_kl_in_reward: Baton puts the KL into the loss or the reward, not both")
        if use_loss or use_reward:
            self.result |= in_loss if use_loss else in_reward

    def _data(self) -> None:
        result = self.result
        for key, source in {"model": "actor_rollout_ref.model.path", "data.train": "data.train_files"}.items():
            if result[key] is None and not self.refusals:
                self.refusals.append(f"{source}: it is not set")
        for key in ("data.train", "data.validation"):
            result[key] = result[key][0] if isinstance(result[key], list) and len(result[key]) == 1 else result[key]
        result["data.answer_key"] = "reward_model.ground_truth"
        result["data.overlong"] = "drop" if self.take("data.filter_overlong_prompts") else "error"
        if result["data.overlong"] == "drop":
            self.take("data.truncation")  # No prompt is left that verl would cut.
        context = result["data.max_prompt_tokens"] + result["sampling.max_tokens"]
        result["rollout.max_model_len"] = self.take("rollout.max_model_len", context)
        temperature = self.take("rollout.val_kwargs.temperature", 0)
        top_k = self.take("rollout.val_kwargs.top_k", -1)
        result["validation.temperature"] = temperature if self.take("rollout.val_kwargs.do_sample") else None
        result["validation.top_k"] = max(top_k, 0) or None

    def _reward(self) -> None:
        result = self.result
        path = self.take("custom_reward_function.path")
        name = self.take("custom_reward_function.name", "compute_score")
        result["reward.arguments"] = self.take("custom_reward_function.reward_kwargs")
        if path:
            result["reward.function"] = f"{str(path).removeprefix('pkg://').removeprefix('file://')}:{name}"
        else:
            self.remarks.append(
                "the reward is Baton's `math`, which is not as strict about the answer's format as verl's scorers; for "
                "those, install verl and set reward.function=verl.utils.reward_score:default_compute_score"
            )
        # verl's versions keep DAPO's overlong penalty under different keys.
        penalty = {key.rpartition(".")[2]: self.take(key) for key in list(self.unread) if ".overlong_buffer" in key}
        if penalty.get("enable"):
            result["reward.overlong_tokens"] = penalty.get("len")
            result["reward.overlong_penalty"] = penalty.get("penalty_factor")

    def _cluster(self) -> None:
        nodes = self.take("trainer.nnodes", 1)
        gpus = nodes * self.take("trainer.n_gpus_per_node", 8)
        width = min(self.take("rollout.tensor_model_parallel_size", 2), gpus)
        self.result |= {
            "colocate": True,
            "trainer.ranks": gpus,
            "trainer.shard_size": max(self.take("actor.fsdp_config.fsdp_size", -1), 0) or None,
            "rollout.replicas": gpus // width,
            "rollout.tensor_parallel_size": width,
            "ray.address": "auto" if nodes > 1 else None,
        }

    def _schedule(self) -> None:
        result = self.result
        result["epochs"] = self.take("trainer.total_epochs", 30)
        self.take_schedule("trainer.test_freq", "trainer.max_actor_ckpt_to_keep")
        project = self.take("trainer.project_name", "verl_examples")
        name = self.take("trainer.experiment_name", "gsm8k")
        result["run_dir"] = self.take("trainer.default_local_dir", f"checkpoints/{project}/{name}")
        self.take_loggers(project)
