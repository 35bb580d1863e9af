"""Which layers a run's LoRA adapts where the config leaves that open. It depends on what the engine can apply."""

from baton_launcher.config.run_config import RunConfig
from baton_rollout.config import LORA_RANKS
from baton_trainer.backend.lora import targets_for
from baton_trainer.config import EXPERTS


def why_experts_stay_frozen(config: RunConfig, engine: str | None, on_gpu: bool) -> str | None:
    """Returns why the run's replicas could not apply an adapter to experts, if the default layers are asked for.

    `engine` is None if it is not known. Unless the config names another, it is then taken to be vLLM.
    """
    lora = config.trainer.lora
    rollout = config.rollout
    if not lora.rank or lora.targets or not config.generates or (engine or rollout.engine) == "transformers":
        return None
    room = rollout.lora_rank if "lora_rank" in rollout.model_fields_set else LORA_RANKS[-1]
    if room < lora.rank:
        return f"vLLM makes room for a rank of only {room} (rollout.lora_rank)"
    return rollout.why_vllm_adapts_no_experts(on_gpu)


def with_lora_targets(config: RunConfig, leave_out_experts: bool) -> RunConfig:
    """Returns a config that names the adapted layers, if they are not the trainer's default ones.

    A run that starts from an adapter has that adapter's layers, whatever the engine.
    """
    lora = config.trainer.lora
    source = config.backend_spec().source_of("policy")
    if not lora.rank or lora.targets or not (leave_out_experts or source.is_adapter):
        return config
    targets = targets_for(source, lora)
    if not source.is_adapter:
        targets = [target for target in targets if target != EXPERTS]
    trainer = config.trainer.model_copy(update={"lora": lora.model_copy(update={"targets": targets})})
    return config.model_copy(update={"trainer": trainer})
