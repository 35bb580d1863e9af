"""Converts verl's `key=value` overrides to a Baton config, with verl's defaults set explicitly."""

import re
from collections.abc import Sequence
from typing import Any

from baton_launcher.config.overrides import merged, parse_overrides, plain
from baton_launcher.importers import verl_keys as keys
from baton_launcher.importers.conversion import KL_ESTIMATORS, Conversion
from baton_launcher.importers.script import UNKNOWN
from baton_trainer.config import flattened
from baton_trainer.parts import ADVANTAGES

_REFERENCE = re.compile(r"\$\{([\w.]+)\}")  # Hydra puts another key's value in its place.


def read_overrides(overrides: Sequence[str]) -> Conversion:
    settings: dict[str, Any] = {}
    for word in _with_references_filled(overrides):
        key, equals, text = word.lstrip("+").removeprefix(keys.ROLE).partition("=")
        # verl has moved its reward function under `reward`, and still takes the old keys.
        key = key.replace("reward.custom_reward_function", "custom_reward_function")
        given = flattened(plain(parse_overrides([key + equals + text])), whole=keys.MAPPINGS)
        settings = merged(settings, dict(given))
    return _VerlConversion(settings)


def _with_references_filled(overrides: Sequence[str]) -> list[str]:
    """A reference to a key that the overrides do not set, or that has a reference itself, stays as it is."""
    texts = {}
    for word in overrides:
        key, _, text = word.lstrip("+").partition("=")
        texts[key] = text
    return [_REFERENCE.sub(lambda match: texts.get(match[1], match[0]), word) for word in overrides]


def _program_behind(text: str) -> str:
    return re.split(r"[^\w .-]", text.partition(UNKNOWN)[2])[0]


class _VerlConversion(Conversion):
    """Accounts for each of verl's keys: it is converted, listed as having no effect, or refused."""

    def take(self, key: str, default: Any = None) -> Any:
        value = super().take(key, default)
        if isinstance(value, str) and _REFERENCE.search(value):
            self.refusals.append(f"{key} = {value}: it refers to a key whose value is not given; write the value out")
            return default
        if UNKNOWN in str(value):
            cause = f"the output of {_program_behind(str(value))}"
            if key in keys.NAMES:
                self.remarks.append(f"left at its default, since it depends on {cause}: {key}")
            else:
                self.refusals.append(f"{key}: it depends on {cause}; give it after the script's name, as key=value")
            return default
        return value

    def run(self) -> None:
        self.rename(keys.RENAMED)
        self._algorithm()
        self._model()
        self._kl()
        self._data()
        self._reward()
        self._cluster()
        self._schedule()
        for key, value in self.unread.items():
            self._account_for(key, value)

    def _account_for(self, key: str, value: Any) -> None:
        rule = next((rule for pattern, rule in keys.REFUSED.items() if re.fullmatch(pattern, key)), None)
        reason = next((reason for pattern, reason in keys.NO_EFFECT.items() if re.fullmatch(pattern, key)), None)
        name = keys.ROLE + key if key.startswith(("actor.", "rollout.", "ref.", "model.")) else key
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
        result["loss.function"] = self.choose("actor.policy_loss.loss_mode", "vanilla", keys.LOSSES)
        # verl's GSPO and SAPO are means over sequences, as in their papers.
        average = "seq-mean-token-mean" if result["loss.function"] in ("gspo", "sapo") else "token-mean"
        result["loss.average"] = self.choose("actor.loss_agg_mode", average, keys.AVERAGES)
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

    def _model(self) -> None:
        overrides = self.take("model.override_config", {})
        for name in ("attn_implementation", "_attn_implementation"):
            if name in overrides:
                self.remarks.append(f"no effect: {keys.ROLE}model.override_config.{name} = {overrides.pop(name)}")
        if any(overrides.pop("moe_config", {}).values()):
            self.refusals.append("model.override_config.moe_config: Baton has no counterpart")
        self.result["rollout.vllm.hf_overrides"] = overrides.get("model_config", overrides)  # Megatron nests them.

        rank = self.take("model.lora_rank")
        alpha = self.take("model.lora_alpha", 16)
        targets = self.take("model.target_modules", "all-linear")
        megatron_rank = self.take("model.lora.rank")
        if megatron_rank and not rank:
            rank = megatron_rank
            alpha = self.take("model.lora.alpha", 32)
            named = self.take("model.lora.target_modules", keys.MEGATRON_LORA_TARGETS)
            if set(named) != set(keys.MEGATRON_LORA_TARGETS):
                self.refusals.append(
                    "model.lora.target_modules: use model.lora_rank, and name transformers' layers in "
                    "model.target_modules"
                )
        if rank:
            self.result["trainer.lora.rank"] = rank
            self.result["trainer.lora.alpha"] = alpha
            self.result["trainer.lora.targets"] = None if targets == "all-linear" else targets

    def _optimizer(self, role: str, section: str) -> None:
        self.rename(keys.OPTIMIZER, f"{role}.optim.", f"{section}.")
        schedule = None
        for name in ("lr_decay_style", "warmup_style", "lr_scheduler_type"):  # Megatron's, the old and the new name.
            schedule = self.take(f"{role}.optim.{name}", schedule)
        self.result |= {
            f"{section}.warmup_steps": max(self.take(f"{role}.optim.lr_warmup_steps", -1), 0) or None,
            f"{section}.schedule": schedule,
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
            if result[key] == "" or (isinstance(result[key], list) and "" in result[key]):
                self.refusals.append(f"{key}: a file's name is empty; the script may use a variable that is not set")
        result["data.answer_key"] = "reward_model.ground_truth"
        result["data.overlong"] = "drop" if self.take("data.filter_overlong_prompts") else "error"
        truncation = self.take("data.truncation", "error")
        if truncation != "error" and result["data.overlong"] == "error":
            self.remarks.append(
                f"data.truncation = {truncation}: Baton never cuts a prompt, so the run is refused if one is too long; "
                "data.overlong=drop leaves those out"
            )
        result["sampling.max_tokens"] = self.take("rollout.response_length", result["sampling.max_tokens"])
        context = result["data.max_prompt_tokens"] + result["sampling.max_tokens"]
        result["rollout.max_model_len"] = self.take("rollout.max_model_len", context)
        self.set_truncation(self.take("rollout.top_p", 1), self.take("rollout.top_k", -1))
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
        context_parallel = self.take("actor.fsdp_config.ulysses_sequence_parallel_size")
        self.result |= {
            "trainer.context_parallel": self.take("actor.ulysses_sequence_parallel_size", context_parallel),
            "colocate": True,
            "trainer.ranks": gpus,
            "trainer.shard_size": max(self.take("actor.fsdp_config.fsdp_size", -1), 0) or None,
            "rollout.replicas": gpus // width,
            "rollout.tensor_parallel_size": width,
            "ray.address": "auto" if nodes > 1 else None,
        }
        self.offer_automatic_layout(nodes)

    def _schedule(self) -> None:
        result = self.result
        result["epochs"] = self.take("trainer.total_epochs", 30)
        self.take_schedule("trainer.test_freq", "trainer.max_actor_ckpt_to_keep")
        project = self.take("trainer.project_name", "verl_examples")
        name = self.take("trainer.experiment_name", "gsm8k")
        result["run_dir"] = self.take("trainer.default_local_dir", f"checkpoints/{project}/{name}")
        self.take_loggers(project)
