"""Whether a run fits its GPUs and its hosts' memory, by adding up the estimates of its roles."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from baton.model import pretrained
from baton.types import GB
from baton_launcher.config.run_config import RunConfig
from baton_launcher.doctor.machine import Machine
from baton_launcher.planning.placement import place
from baton_rollout.memory import DEFAULT_SHARE, ReplicaMemory
from baton_rollout.served_model import served_length
from baton_trainer.backend.memory import SAVED_BYTES, ModelSize, Samples, rank_memory

# Allowances for what is not a tensor. A process has a CUDA context and NCCL's buffers, and a sleeping vLLM its graphs.
_PROCESS, _SLEEPING_REPLICA, _HOST_PROCESS = 1 * GB, 2 * GB, 2 * GB


@dataclass(frozen=True)
class Hardware:
    """Memory is in bytes, and is that of the smallest GPU and the smallest host."""

    gpus_per_node: Sequence[int]
    gpu_memory: float
    host_memory: float = math.inf
    has_vllm: bool = True

    @classmethod
    def of(cls, machines: Sequence[Machine], gpus_per_node: Sequence[int]) -> Self | None:
        """None if the machines have no GPU."""
        if not (cards := [each.gpu_memory for each in machines if each.gpu_memory]):
            return None
        host_memory = min(each.host_memory for each in machines)
        return cls(gpus_per_node, min(cards), host_memory, all(each.has_vllm for each in machines))

    @classmethod
    def described(cls, gpus: int, gigabytes: float, is_cluster: bool) -> Self:
        """A cluster is taken to have nodes of eight GPUs. A run without one has a single machine."""
        per_node = 8 if is_cluster else gpus
        return cls([min(gpus - first, per_node) for first in range(0, gpus, per_node)], gigabytes * GB)

    def __str__(self) -> str:
        count = sum(self.gpus_per_node)
        nodes = f" on {len(self.gpus_per_node)} nodes" * (len(self.gpus_per_node) > 1)
        return f"{count} GPU{'s' * (count > 1)} of {self.gpu_memory / GB:.0f} GB{nodes}"


@dataclass(frozen=True)
class Workload:
    """What the estimate needs beyond the config. It holds while a change to the config is tried."""

    model: Any  # The policy's transformers config.
    sizes: dict[str, ModelSize]  # By role.
    longest_prompt: int  # 0 for services that have no data of their own.
    replicas: bool
    trainer: bool

    @classmethod
    def of(cls, config: RunConfig, longest_prompt: int, trainer: bool) -> Self:
        spec = config.backend_spec()
        configs = {role: pretrained.load_config(spec.source_of(role)) for role in spec.roles}
        sizes = {role: ModelSize.of(each) for role, each in configs.items()}
        return cls(configs["policy"], sizes, longest_prompt, config.starts_replicas, trainer)

    def context(self, config: RunConfig) -> int:
        return served_length(config.model, self.model, config.rollout)

    def samples(self, config: RunConfig) -> Samples:
        """A conversation can grow until it fills the context."""
        if config.method == "sft":  # Here the longest prompt is a whole conversation.
            return Samples(
                1, max(self.longest_prompt - 1, 1), 1, config.batch.mini_batch_prompts or config.batch.prompts
            )
        has_turns = any(each.environment.function != "single_turn" for each in config.sources.values())
        response = self.context(config) - self.longest_prompt if has_turns else config.sampling.max_tokens
        batch = config.batch
        return Samples(self.longest_prompt, response, batch.group_size, batch.mini_batch_prompts or batch.prompts)


@dataclass(frozen=True)
class Shortage:
    finding: str
    missing: float  # Bytes.
    is_certain: bool  # It is short even without activations and allowances, which are the uncertain parts.


class Fit:
    def __init__(self, config: RunConfig, work: Workload, hardware: Hardware | None) -> None:
        """Without hardware it only estimates. Raises ValueError if the roles cannot be placed on the hardware."""
        self._config, self._work, self._hardware = config, work, hardware
        self._spec, self._samples = config.backend_spec(), work.samples(config)
        self._placement = place(config, hardware.gpus_per_node if hardware else [], work.replicas, work.trainer)
        itemsize = 4 if config.trainer.dtype == "float32" else 2
        self._ranks = {
            role: rank_memory(work.sizes[role], role, self._spec, self._samples, itemsize)
            for role in self._placement.roles
        }
        self._weights = work.sizes["policy"].weights
        self._replica = ReplicaMemory.of(work.model, config.rollout, self._weights)
        self._card = hardware.gpu_memory if hardware else 0
        self._share = config.rollout.vllm.get("gpu_memory_utilization") or self._placement.vllm_budget or DEFAULT_SHARE
        # The embedded engine takes no fixed share: its cache grows with its requests.
        self._takes_share = config.rollout.engine != "transformers" and (not hardware or hardware.has_vllm)
        self._replica_places = [gpu for places in self._placement.replicas for gpu in places]

    @property
    def shortages(self) -> list[Shortage]:
        if self._hardware is None:
            return []
        found = []
        if peaks := self._gpu_peaks(certain=False):
            [(fullest, peak)], least = peaks.most_common(1), max(self._gpu_peaks(certain=True).values())
            finding = f"GPU {fullest} needs {_gb(peak)} for {self._users_of(fullest)}"
            found.append(Shortage(finding, peak - self._card, least > self._card))
        if self._replica_places and self._takes_share and not self._replica.is_set_by_hand:
            context, given = self._work.context(self._config), self._share * self._card
            bare = self._replica.weights + self._replica.cache_for(context)
            needed = bare + self._replica.working(self._card)
            finding = (
                f"a replica needs {_gb(needed)} of each of its GPUs to hold a context of {context} tokens, "
                f"and gets {_gb(given)}"
            )
            found.append(Shortage(finding, needed - given, bare > given))
        host, available = self._host_peak(), self._hardware.host_memory
        found.append(Shortage(f"a host needs {_gb(host)} of memory, and has {_gb(available)}", host - available, False))
        return [each for each in found if each.missing > 0]

    def describe(self) -> Iterator[str]:
        length = self._samples.prompt + self._samples.response
        yield f"estimate, for {self._weights / 1e9:.2f} billion weights and samples of up to {length} tokens:"
        for role, memory in self._ranks.items():
            parts = {} if self._is_offloaded(role) else {"weights": memory.weights, "optimizer": memory.optimizer}
            parts |= {"layers in use": memory.gathered, "activations": memory.activations, "logits": memory.logits}
            yield f"  GPU memory, {role}: {_itemized(parts | {'CUDA': _PROCESS}, len(self._placement.roles[role]))}"
        if self._replica_places:
            yield from self._describe_replica(length)
        if peaks := self._hardware and self._gpu_peaks(certain=False):
            yield f"  the fullest GPU: {_gb(max(peaks.values()))} of {_gb(self._card)}"
        yield f"  host memory: {_gb(self._host_peak())} on the fullest node"
        checkpoint = self._checkpoint_bytes()
        saves = self._config.checkpoint.every or self._config.checkpoint.minutes
        kept = self._config.checkpoint.keep + 2 if saves else 1  # The best is kept too, and one may be being written.
        yield f"  disk: {_gb(checkpoint)} a checkpoint, {_gb(kept * checkpoint + 2 * self._weights)} at most"

    def _describe_replica(self, length: int) -> Iterator[str]:
        replica, width = self._replica, self._config.rollout.gpus
        parts = {"weights": replica.weights, "working": replica.working(self._card)}
        if self._hardware is None:
            yield f"  GPU memory, replica: {_itemized(parts, width)}, and {_gb(replica.cache_for(length))} a sample"
            return
        cache = max(self._share * self._card - sum(parts.values()), 0)
        yield f"  GPU memory, replica: {_itemized(parts | {'KV cache': cache}, width)}"
        held = min(int(cache / (replica.cache_for(length) or 1)), replica.batch_size(self._card))
        held *= self._config.rollout.vllm.get("data_parallel_size", 1)
        yield f"  a replica holds {held} response{'s' * (held != 1)} of full length at once"

    def _is_offloaded(self, role: str) -> bool:
        return self._spec.roles[role].cpu_offload

    def _users_of(self, gpu: int) -> str:
        roles = [f"the {role}" for role, places in self._placement.roles.items() if gpu in places]
        return " and ".join(roles + ["a replica"] * (gpu in self._replica_places))

    def _gpu_peaks(self, certain: bool) -> Counter[int]:
        """Each role is a process whose allocator keeps what it has used, so the peaks of a GPU's roles add up."""
        training, idle = Counter[int](), Counter[int]()
        for role, memory in self._ranks.items():
            state = 0 if self._is_offloaded(role) else memory.state
            for gpu in self._placement.roles[role]:
                training[gpu] += int(state if certain else state + memory.working + _PROCESS)
                idle[gpu] += 0 if certain else _PROCESS
        serving = int(self._share * self._card if self._takes_share else self._replica.weights)
        generating = Counter(dict.fromkeys(self._replica_places, serving))
        if not self._placement.takes_turns:
            return training + generating
        asleep = Counter(dict.fromkeys(self._replica_places, 0 if certain else _SLEEPING_REPLICA))
        return (training + asleep) | (generating + idle)

    def _checkpoint_bytes(self) -> float:
        return SAVED_BYTES * sum(each.trained_weights for each in self._ranks.values())

    def _host_peak(self) -> float:
        """That of the node whose GPUs' processes need most, while a checkpoint is being written."""
        config, placement, by_place = self._config, self._placement, Counter[int]()
        for role, memory in self._ranks.items():
            # Between turns the gradients are gone, and they are a third of the optimizer's part.
            parked = memory.weights + memory.optimizer * 2 / 3 if placement.takes_turns else 0
            saving = SAVED_BYTES * memory.trained_weights / len(placement.roles[role])
            own = _HOST_PROCESS + saving + (memory.state if self._is_offloaded(role) else parked)
            by_place.update(dict.fromkeys(placement.roles[role], int(own)))
        # vLLM's first sleep, and every sleep under LoRA, copies its weights to the host.
        of_replica = 2 * _HOST_PROCESS + self._replica.weights * placement.takes_turns
        by_place.update(dict.fromkeys(self._replica_places, int(of_replica)))
        per_node = max(self._hardware.gpus_per_node) if self._hardware else len(by_place)
        by_node = Counter[int]()
        for gpu, size in by_place.items():
            by_node[gpu // per_node] += size
        # A node's replicas share two slots. The trainer has slots of its own too, except under `shared`.
        in_memory = not config.rollout.store_dir
        is_shared = in_memory and config.update.transport in ("auto", "shared") and len(by_node) == 1
        slots = 2 * in_memory + (0 if is_shared else 1 + config.update.delta)
        snapshot = 2 * (self._work.sizes["policy"].adapter(config.trainer.lora) or self._weights)
        return max(by_node.values(), default=0) + slots * snapshot


def _itemized(parts: dict[str, float], gpus: int) -> str:
    listed = ", ".join(f"{name} {size / GB:.1f}" for name, size in parts.items() if size >= 0.05 * GB)
    return f"{_gb(sum(parts.values()))} on each of {gpus} ({listed})"


def _gb(size: float) -> str:
    return f"{size / GB:.1f} GB"
