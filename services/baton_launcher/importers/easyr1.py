"""Converts an EasyR1 config to an equivalent Baton config.

EasyR1's defaults differ from Baton's, so the result sets them explicitly. Both count batch sizes in prompts.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from baton_launcher.config.overrides import merged, parse_overrides, parse_yaml, plain
from baton_launcher.importers.conversion import KL_ESTIMATORS, Conversion, Renamings
from baton_trainer.config import flattened

_RENAMED: Renamings = {
    "worker.actor.model.model_path": ("model", None),
    "data.train_files": ("data.train", None),
    "data.val_files": ("data.validation", None),
    "data.prompt_key": ("data.prompt_key", "prompt"),
    "data.answer_key": ("data.answer_key", "answer"),
    "data.format_prompt": ("data.prompt_template", None),
    "data.override_chat_template": ("data.chat_template", None),
    "data.max_prompt_length": ("data.max_prompt_tokens", 512),
    "data.max_response_length": ("sampling.max_tokens", 512),
    "data.rollout_batch_size": ("batch.prompts", 512),
    "data.shuffle": ("data.shuffle", True),
    "data.seed": ("seed", 1),
    "algorithm.adv_estimator": ("advantage.function", "grpo"),
    "algorithm.gamma": ("advantage.gamma", 1.0),
    "algorithm.lam": ("advantage.lam", 1.0),
    "worker.actor.global_batch_size": ("batch.mini_batch_prompts", 256),
    "worker.actor.ppo_epochs": ("batch.ppo_epochs", 1),
    "worker.actor.clip_ratio_low": ("loss.clip_low", 0.2),
    "worker.actor.clip_ratio_high": ("loss.clip_high", 0.3),
    "worker.actor.clip_ratio_dual": ("loss.clip_dual", 3.0),
    "worker.actor.tau_positive": ("loss.tau_positive", None),
    "worker.actor.tau_negative": ("loss.tau_negative", None),
    "worker.actor.model.enable_gradient_checkpointing": ("trainer.gradient_checkpointing", True),
    "worker.actor.model.freeze_vision_tower": ("trainer.freeze_vision", None),
    "worker.actor.model.lora.rank": ("trainer.lora.rank", None),
    "worker.actor.model.lora.alpha": ("trainer.lora.alpha", None),
    "worker.actor.fsdp.enable_cpu_offload": ("trainer.cpu_offload", None),
    "worker.ref.fsdp.enable_cpu_offload": ("trainer.reference.cpu_offload", None),
    "worker.critic.fsdp.enable_cpu_offload": ("trainer.critic.cpu_offload", None),
    "worker.critic.model.model_path": ("trainer.critic.model", None),
    "worker.critic.cliprange_value": ("loss.value_clip", None),
    "worker.rollout.n": ("batch.group_size", 1),
    "worker.rollout.temperature": ("sampling.temperature", 1.0),
    "worker.rollout.tensor_parallel_size": ("rollout.tensor_parallel_size", 2),
    "worker.rollout.enforce_eager": ("rollout.vllm.enforce_eager", None),
    "worker.rollout.val_override_config.n": ("validation.samples", None),
    "worker.rollout.val_override_config.temperature": ("validation.temperature", None),
    "worker.rollout.val_override_config.top_p": ("validation.top_p", None),
    "worker.reward.reward_function_kwargs": ("reward.arguments", None),
    "trainer.max_steps": ("steps", None),
    "trainer.critic_warmup": ("trainer.critic.warmup_steps", None),
    "trainer.val_before_train": ("validation.before", True),
    "trainer.val_generations_to_log": ("validation.show", 0),
}
_OPTIMIZER: Renamings = {
    "max_grad_norm": ("max_grad_norm", 1.0),
    "optim.lr": ("learning_rate", 1e-6),
    "optim.betas": ("betas", None),
    "optim.weight_decay": ("weight_decay", 0.01),
    "optim.lr_warmup_ratio": ("warmup_ratio", None),
    "optim.lr_warmup_steps": ("warmup_steps", None),
    "optim.lr_scheduler_type": ("schedule", None),
    "optim.min_lr_ratio": ("final_ratio", None),
}
_LOSSES = {"default": "ppo", "gspo": "gspo", "gspo_token": "gspo", "cispo": "cispo", "sapo": "sapo"}


class _EasyR1Conversion(Conversion):
    """Converts those of EasyR1's keys that have a counterpart, and lists the others."""

    def run(self) -> None:
        self.rename(_RENAMED)
        self.rename(_OPTIMIZER, "worker.actor.", "optimizer.")
        if self.result["advantage.function"] == "gae":
            self.rename(_OPTIMIZER, "worker.critic.", "trainer.critic.optimizer.")
        for part in (self._algorithm, self._data_and_reward, self._sampling, self._cluster, self._schedule_and_logs):
            part()
        self.remarks += [f"not mapped: {key} = {value}" for key, value in self.unread.items() if value is not None]

    def _algorithm(self) -> None:
        result = self.result
        result["loss.function"] = self.choose("worker.actor.loss_type", "default", _LOSSES)
        result["loss.average"] = self.choose(
            "worker.actor.loss_avg_mode", "token", {"token": "token", "seq": "sequence"}
        )
        self.drop_unread_loss_keys()
        kl = {
            "kl.coefficient": self.take("algorithm.kl_coef", 1e-3),
            "kl.into": "loss" if self.take("algorithm.use_kl_loss") else "reward",
        }
        adaptive = {
            "kl.target": self.take("algorithm.kl_target", 0.1),
            "kl.horizon": self.take("algorithm.kl_horizon", 1e4),
        }
        kl |= adaptive if self.take("algorithm.kl_type") == "adaptive" else {}
        if not self.take("algorithm.disable_kl"):
            result |= kl | {"kl.estimator": self.choose("algorithm.kl_penalty", "kl", KL_ESTIMATORS)}
        defaults = {"key": "overall", "low": 0.01, "high": 0.99}
        bounds = {f"filter.{name}": self.take(f"algorithm.filter_{name}", value) for name, value in defaults.items()}
        result |= bounds if self.take("algorithm.online_filtering") else {}

    def _data_and_reward(self) -> None:
        result = self.result
        result["data.overlong"] = "drop" if self.take("data.filter_overlong_prompts", True) else "error"
        image_key = self.take("data.image_key", "images")
        self.remarks.append(f"if the rows have images, add data.image_key={image_key}")
        function = self.take("worker.reward.reward_function") or self.take("worker.reward.score_function")
        if function:
            result["reward.function"] = function if ":" in function else f"{function}:main"
            result["reward.batch"] = self.take("worker.reward.reward_type", "batch") == "batch"
        targets = self.take("worker.actor.model.lora.target_modules", "all-linear")
        if targets != "all-linear":
            result["trainer.lora.targets"] = re.findall(r"[^,\s]+", targets) if isinstance(targets, str) else targets

    def _sampling(self) -> None:
        """Validation inherits the sampling settings that it does not override."""
        result = self.result
        top_p = self.take("worker.rollout.top_p", 1.0)
        inherited = {
            "temperature": result["sampling.temperature"],
            "top_p": top_p,
            "samples": result["batch.group_size"],
        }
        for name, value in inherited.items():
            if result[f"validation.{name}"] is None:
                result[f"validation.{name}"] = value
        self.set_truncation(top_p, self.take("worker.rollout.top_k", -1))
        result["rollout.max_model_len"] = self.take(
            "worker.rollout.max_model_len", result["data.max_prompt_tokens"] + result["sampling.max_tokens"]
        )

    def _cluster(self) -> None:
        """Splits the GPUs evenly between replicas and trainer, so that generation and training overlap."""
        nodes = self.take("trainer.nnodes", 1)
        gpus = nodes * self.take("trainer.n_gpus_per_node", 8)
        width = self.result["rollout.tensor_parallel_size"] = min(self.result["rollout.tensor_parallel_size"], gpus)
        replicas = self.result["rollout.replicas"] = max(gpus // 2 // width, 1)
        ranks = self.result["trainer.ranks"] = gpus - replicas * width or gpus
        self.remarks.append(f"the {gpus} GPUs become {replicas} replicas of {width} and {ranks} trainer ranks")
        self.offer_automatic_layout(nodes)

    def _schedule_and_logs(self) -> None:
        result = self.result
        epochs = self.take("trainer.total_epochs") or self.take("trainer.total_episodes", 15)
        result["epochs"] = None if result["steps"] else epochs
        self.take_schedule("trainer.val_freq", "trainer.save_limit")
        project = self.take("trainer.project_name", "easy_r1")
        name = self.take("trainer.experiment_name", "demo")
        result["run_dir"] = self.take("trainer.save_checkpoint_path", f"checkpoints/{project}/{name}")
        self.take_loggers(project)


def read(path: Path, overrides: Sequence[str]) -> Conversion:
    source = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(source, dict) or "worker" not in source:
        raise ValueError(f"{path} is not an EasyR1 config: it has no `worker` section")
    settings = plain(merged(source, parse_overrides(overrides)))
    return _EasyR1Conversion(dict(flattened(settings, whole=("worker.reward.reward_function_kwargs",))))
