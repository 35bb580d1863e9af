"""The ways in which a run's replicas and ranks can divide some GPUs, given the keys that the user has set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from baton_launcher.config.run_config import RunConfig
from baton_launcher.planning.fit import Hardware
from baton_launcher.planning.workload import Workload

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)
# With up to so many GPUs every number of replicas and ranks is tried. Larger ones are for the advice on a cluster.
_EVERY_COUNT = 16
_MOST_GPUS = 256


@dataclass(frozen=True)
class GpuLayout:
    """The values of the four keys that say how a run divides its GPUs."""

    replicas: int
    tensor_parallel_size: int
    ranks: int
    colocate: bool

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        rollout = config.rollout
        return cls(rollout.replicas, rollout.tensor_parallel_size, config.trainer.ranks, config.colocate)

    def applied_to(self, config: RunConfig) -> RunConfig:
        """Returns a copy in which all four keys count as set."""
        rollout = {"replicas": self.replicas, "tensor_parallel_size": self.tensor_parallel_size}
        changes = {
            "rollout": config.rollout.model_copy(update=rollout),
            "trainer": config.trainer.model_copy(update={"ranks": self.ranks}),
            "colocate": self.colocate,
        }
        return config.model_copy(update=changes)

    def settings(self, config: RunConfig, work: Workload) -> dict[str, Any]:
        """Returns the keys with which `config` has this layout on any machine."""
        settings: dict[str, Any] = {}
        if work.replicas:
            settings["rollout.replicas"] = self.replicas
        if self.tensor_parallel_size != config.rollout.tensor_parallel_size:
            settings["rollout.tensor_parallel_size"] = self.tensor_parallel_size
        if work.trainer:
            settings["trainer.ranks"] = self.ranks
        if self.colocate != config.colocate:
            settings["colocate"] = self.colocate
        return settings


@dataclass(frozen=True)
class OpenKeys:
    """Which of a layout's keys may be chosen. The others keep the config's values."""

    replicas: bool = False
    tensor_parallel_size: bool = False
    ranks: bool = False
    colocate: bool = False

    @classmethod
    def unset_in(cls, config: RunConfig, work: Workload) -> Self:
        """A number of replicas that the user has set also fixes their width, and two numbers fix the whole layout."""
        given = config.rollout.model_fields_set
        replicas = work.replicas and "replicas" not in given
        ranks = work.trainer and "ranks" not in config.trainer.model_fields_set
        tensor_parallel_size = replicas and "tensor_parallel_size" not in given
        colocate = (replicas or ranks) and "colocate" not in config.model_fields_set
        return cls(replicas, tensor_parallel_size, ranks, colocate and _can_take_turns(work))

    @classmethod
    def all_of(cls, work: Workload) -> Self:
        return cls(work.replicas, work.replicas, work.trainer, _can_take_turns(work))

    @property
    def has_a_count(self) -> bool:
        return self.replicas or self.ranks


def gpus_for_layout(config: RunConfig, hardware: Hardware) -> int:
    """Helper models, such as reward models, have GPUs of their own."""
    return sum(hardware.gpus_per_node) - sum(model.replicas for model in config.models.values() if model.gpu)


def candidates(config: RunConfig, work: Workload, hardware: Hardware, keys: OpenKeys) -> list[list[GpuLayout]]:
    """Returns the layouts in tiers. A tier is for the case that nothing in those before it fits."""
    gpus = gpus_for_layout(config, hardware)
    of_other_roles = 0
    if work.trainer:
        roles = config.backend_spec().roles
        of_other_roles = sum(settings.ranks or 0 for role, settings in roles.items() if role != "policy")

    apart: dict[GpuLayout, int] = {}  # With the number of GPUs that each leaves idle.
    in_turns: dict[GpuLayout, int] = {}  # With the number of GPUs that its two sides lack of all.
    side_by_side = []
    for size in _tensor_parallel_sizes(config, work, hardware, keys):
        width = config.rollout.model_copy(update={"tensor_parallel_size": size}).gpus
        for replicas in _counts(gpus, width) if keys.replicas else [config.rollout.replicas]:
            for ranks in _rank_counts(config, gpus - of_other_roles) if keys.ranks else [config.trainer.ranks]:
                for_replicas = replicas * width if work.replicas else 0
                for_trainer = ranks + of_other_roles if work.trainer else 0
                if keys.colocate or config.colocate:
                    in_turns[GpuLayout(replicas, size, ranks, colocate=True)] = 2 * gpus - for_replicas - for_trainer
                if keys.colocate or not config.colocate:
                    layout = GpuLayout(replicas, size, ranks, colocate=False)
                    if for_replicas + for_trainer <= gpus:
                        apart[layout] = gpus - for_replicas - for_trainer
                    else:
                        side_by_side.append(layout)

    # Without turns, each side gets only a part of a shared GPU's memory. That is for a machine that cannot be divided.
    sharing = [*in_turns] if apart else [*in_turns, *side_by_side]
    if keys.replicas == keys.ranks or not (work.replicas and work.trainer):
        return [[*apart, *sharing]]
    # With one of the two numbers set, the other fills the rest.
    return [_fullest(apart or (in_turns if config.colocate else {})), [*apart, *sharing]]


def _can_take_turns(work: Workload) -> bool:
    return work.trains and work.replicas


def _fullest(layouts: dict[GpuLayout, int]) -> list[GpuLayout]:
    fewest = min(layouts.values(), default=0)
    return [layout for layout, left in layouts.items() if left == fewest]


def _counts(gpus: int, width: int) -> list[int]:
    """Returns how many parts of `width` GPUs to try."""
    if gpus <= _EVERY_COUNT:
        return list(range(1, gpus // width + 1))
    return sorted({min(gpus, _MOST_GPUS) * eighths // 8 // width for eighths in (1, 2, 4, 6, 8)} - {0})


def _rank_counts(config: RunConfig, gpus: int) -> list[int]:
    multiple = config.trainer.ranks_multiple
    return [multiple * count for count in _counts(gpus, multiple)]


def _tensor_parallel_sizes(config: RunConfig, work: Workload, hardware: Hardware, keys: OpenKeys) -> Iterator[int]:
    rollout = config.rollout
    on_vllm = hardware.has_vllm and rollout.engine != "transformers"
    if not (keys.tensor_parallel_size and on_vllm) or "tensor_parallel_size" in rollout.vllm:
        yield rollout.tensor_parallel_size
        return
    for size in _TENSOR_PARALLEL_SIZES:
        if size == 1 or (size <= max(hardware.gpus_per_node) and _can_be_split(work.model, size)):
            yield size


def _can_be_split(model: Any, size: int) -> bool:
    """vLLM gives each GPU whole heads and an equal part of each MLP. Heads of keys may also be copied to several."""
    # Quantized weights are scaled in blocks, which a cut may not cross.
    alignment = 128 if getattr(model, "quantization_config", None) else 1
    text = model.get_text_config()
    for layer in text.per_layer_config if text.is_heterogeneous else [text]:
        heads = getattr(layer, "num_attention_heads", None) or 1
        key_heads = getattr(layer, "num_key_value_heads", None) or heads
        if heads % size or (key_heads % size and size % key_heads):
            return False
        for name in ("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"):
            if (getattr(layer, name, None) or 0) % size:
                return False
        for name in ("intermediate_size", "moe_intermediate_size"):
            width = getattr(layer, name, None)
            if isinstance(width, int) and width % (size * alignment):
                return False
    return True
