"""Keeps a resumed run on its checkpoint's objective and adapter, where the config leaves a key to its default."""

from collections.abc import Mapping
from typing import Any

from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.config import LossConfig, Section, TrainingConfig


def keep_saved_defaults(config: TrainingConfig, saved: Mapping[str, Any]) -> list[str]:
    """Changes `config` in place, given the config in its checkpoint. Returns a line for each value that it kept."""
    remarks = []
    if saved.get("kl", {}).get("into") == config.kl.into == "reward":
        remarks += _keep(config, saved, "kl", "estimator")
    if not config.loss.is_built_in or saved.get("loss", {}).get("function") != config.loss.function:
        return remarks
    for key in _own_defaults(config.loss):
        remarks += _keep(config, saved, "loss", key)
    # A clip that rounding alone exceeds is no objective to keep, so such a run takes the trainer's anchor.
    if config.loss.part_class.anchor == "trainer" and not config.loss.build().needs_trainer_anchor:
        remarks += _keep(config, saved, "batch", "anchor")
    return remarks


def keep_adapted_layers(config: TrainingConfig, checkpoint: Checkpoint) -> None:
    """Changes `config` in place. The default layers depend on the engine and on the release, and these may differ."""
    lora = config.trainer.lora
    if lora.rank and checkpoint.lora.rank and not lora.targets:
        lora.targets = checkpoint.lora_targets()


def _own_defaults(loss: LossConfig) -> list[str]:
    """Returns the keys whose default under this loss is not PPO's. Runs of formats 1 and 2 took PPO's."""
    of_ppo = LossConfig().model_dump(exclude={"function"})
    own = LossConfig(function=loss.function).model_dump()
    return [key for key, value in own.items() if of_ppo.get(key, value) != value]


def _keep(config: TrainingConfig, saved: Mapping[str, Any], section_name: str, key: str) -> list[str]:
    section: Section = getattr(config, section_name)
    default = getattr(section, key)
    value = saved.get(section_name, {}).get(key, default)
    if key in section.model_fields_set or value == default:
        return []
    # The key now counts as set, so that no later validation puts the default back.
    section.set_default(key, value)
    section.model_fields_set.add(key)
    return [f"{section_name}.{key} stays {value}, as in the checkpoint; a new run would take {default}"]
