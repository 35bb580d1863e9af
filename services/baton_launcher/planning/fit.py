"""Whether a run fits its GPUs and its hosts' memory, by adding up estimates for the replicas and the trainer."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from baton.types import GB
from baton_launcher.config.run_config import RunConfig
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.placement import place
from baton_launcher.planning.workload import Workload
from baton_rollout.config import LORA_RANKS
from baton_rollout.engines.vllm_start import batch_for_states
from baton_rollout.memory import DEFAULT_SHARE, Card, ReplicaMemory
from baton_trainer.backend.headroom import RESERVE
from baton_trainer.backend.memory import SAVED_BYTES, PassMemory
from baton_trainer.backend.sizes import ModelSize
from baton_trainer.config import EXPERTS

# These allowances are for a CUDA context with NCCL's buffers, a sleeping vLLM's CUDA graphs, and one process's host
# RAM.
_PROCESS = 1 * GB
_SLEEPING_REPLICA = 2 * GB
_HOST_PROCESS = 2 * GB


@dataclass(frozen=True)
class Hardware:
    """Memory sizes are the bytes of the smallest GPU and of the smallest host."""

    gpus_per_node: Sequence[int]
    gpu_memory: float
    host_memory: float = math.inf
    has_vllm: bool = True
    gpu_name: str = ""

    @classmethod
    def of(cls, machines: Sequence[Machine]) -> Self | None:
        """Returns None if no GPU's size is known."""
        usable = [machine for machine in machines if machine.gpus and machine.gpu_memory]
        if not usable:
            return None
        smallest = min(usable, key=lambda machine: machine.gpu_memory)
        return cls(
            gpus_per_node=[machine.gpus for machine in machines if machine.gpus],
            gpu_memory=smallest.gpu_memory,
            gpu_name=smallest.gpu_name,
            host_memory=min(machine.host_memory for machine in usable),
            has_vllm=all(machine.has_vllm for machine in usable),
        )

    def __str__(self) -> str:
        count = sum(self.gpus_per_node)
        nodes = f" on {len(self.gpus_per_node)} nodes" if len(self.gpus_per_node) > 1 else ""
        return f"{count} GPU{'s' if count > 1 else ''} of {self.gpu_memory / GB:.0f} GB{nodes}"


@dataclass(frozen=True)
class Shortage:
    """One kind of memory that a run lacks, and by how many bytes."""

    finding: str
    missing: float
    is_certain: bool  # True if memory is short even without the estimated activations and overheads.


class Fit:
    """The memory that a run needs on each GPU and host. Without `hardware`, it is compared with nothing."""

    def __init__(self, config: RunConfig, work: Workload, hardware: Hardware | None) -> None:
        self._config = config
        self._work = work
        self._hardware = hardware
        self._spec = config.backend_spec()
        self._samples = work.samples(config)
        self.placement = place(config, hardware.gpus_per_node if hardware else [], work.replicas, work.trainer)
        itemsize = 4 if config.trainer.dtype == "float32" else 2
        self._passes = {
            role: PassMemory.of_samples(work.sizes[role], role, self._spec, self._samples, itemsize)
            for role in self.placement.roles
        }
        # A rank recomputes less where it finds room, so it is the least that it can do with that must fit.
        self._ranks = {role: memory.least() for role, memory in self._passes.items()}
        self._weights = work.sizes["policy"].weights
        replica = ReplicaMemory.of(work.served_sizes, config.rollout)
        self._replica = replace(replica, adapter=_room_for_adapter(config, work.sizes["policy"]))
        self._capacity = hardware.gpu_memory if hardware else 0
        self.card = Card(self._capacity, hardware.gpu_name if hardware else "")
        self._share = config.rollout.vllm.get("gpu_memory_utilization") or self.placement.vllm_budget or DEFAULT_SHARE
        # Only vLLM reserves a fixed share of GPU memory; the transformers engine allocates as it goes.
        self._takes_share = config.rollout.engine != "transformers" and (not hardware or hardware.has_vllm)
        self._replica_gpus = [gpu for places in self.placement.replicas for gpu in places]

    @property
    def shortages(self) -> list[Shortage]:
        if self._hardware is None:
            return []
        found = []
        peaks = self._gpu_peaks(certain=False)
        if peaks:
            [(fullest, peak)] = peaks.most_common(1)
            least = max(self._gpu_peaks(certain=True).values())
            finding = f"GPU {fullest} needs {_gb(peak)} for {self._users_of(fullest)}"
            found.append(Shortage(finding, peak - self._capacity, least > self._capacity))
        if self._replica_gpus and self._takes_share and not self._replica.is_manual:
            found.append(self._replica_shortage())
        host = self.host_peak()
        available = self._hardware.host_memory
        found.append(Shortage(f"a host needs {_gb(host)} of memory, and has {_gb(available)}", host - available, False))
        return [shortage for shortage in found if shortage.missing > 0]

    @property
    def used_gpus(self) -> set[int]:
        return set(self._replica_gpus).union(*self.placement.roles.values())

    @property
    def spare_in_training(self) -> float:
        """The share of the trainer's fullest GPU that stays free, if it recomputes all that it may."""
        beside = self._replicas_beside_training(certain=False)
        peaks = [peak + beside[gpu] for gpu, peak in self._training_peaks(certain=False).items()]
        return 1 - max(peaks, default=0) / self._capacity

    @property
    def replica(self) -> ReplicaMemory:
        return self._replica

    def requests_held(self, length: float) -> list[float]:
        """Returns how many requests of so many tokens each replica's engine runs at once."""
        shares = [self._share_of(index) for index in range(len(self.placement.replicas))]
        by_share = {share: self._held(int(length), share) for share in set(shares)}
        return [by_share[share] for share in shares]

    def describe(self) -> Iterator[str]:
        length = self._samples.prompt + self._samples.response
        yield f"estimate, for {self._weights / 1e9:.2f} billion weights and samples of up to {length} tokens:"
        for role, memory in self._ranks.items():
            parts = {} if self._is_offloaded(role) else {"weights": memory.weights, "optimizer": memory.optimizer}
            parts |= {"layers in use": memory.gathered, "activations": memory.activations, "logits": memory.logits}
            yield f"  GPU memory, {role}: {_itemized(parts | {'CUDA': _PROCESS}, len(self.placement.roles[role]))}"
            if self._hardware and self._config.trainer.gradient_checkpointing == "auto" and memory.trained_weights:
                layers = len(self._work.sizes[role].blocks)
                recomputed = self.recomputed(role)
                yield f"    it uses spare memory too, and then recomputes about {recomputed} of {layers} layers"
        if self._replica_gpus:
            yield from self._describe_replica(length)
        peaks = self._hardware and self._gpu_peaks(certain=False)
        if peaks:
            yield f"  the fullest GPU: {_gb(max(peaks.values()))} of {_gb(self._capacity)}"
        yield f"  host memory: {_gb(self.host_peak())} on the fullest node"
        checkpoint = self._checkpoint_bytes()
        saving = self._config.checkpoint
        # Besides the latest `keep` checkpoints, the disk holds the best one and the one being written.
        kept = saving.keep + 2 if saving.every or saving.minutes else 1
        # The weights that an adapter is merged into are saved in float32.
        model = (4 if self._config.trainer.lora.rank else 2) * self._weights
        yield f"  disk: {_gb(checkpoint)} a checkpoint, {_gb(kept * checkpoint + model)} at most"

    def _replica_shortage(self) -> Shortage:
        """vLLM starts only if one context fits beside the batch that it is first asked for."""
        context = self._work.context(self._config)
        given = self._share * self._capacity
        minimum = self._replica.minimum(context)
        needed = minimum + self._replica.working(self.card)
        finding = f"a replica needs {_gb(needed)} of each of its GPUs to hold a context of {context} tokens"
        return Shortage(f"{finding}, and gets {_gb(given)}", needed - given, is_certain=minimum > given)

    def _cache(self, replica: ReplicaMemory, share: float) -> float:
        return max(share * self._capacity - replica.weights - replica.working(self.card), 0)

    def _started_replica(self, share: float) -> ReplicaMemory:
        """Returns the replica as it runs. It lowers a hybrid's batch by itself if the recurrent states do not fit."""
        replica = self._replica
        cache = self._cache(replica, share)
        if replica.states is None or not cache or replica.states_for(replica.batch_size(self.card)) <= cache:
            return replica
        return replace(replica, batch_limit=batch_for_states(int(cache / replica.states.size)))

    def _held(self, length: int, share: float) -> float:
        replica = self._started_replica(share)
        return min(self._cache(replica, share) / (replica.cache_for(length) or 1), replica.batch_size(self.card))

    def _describe_replica(self, length: int) -> Iterator[str]:
        replica = self._started_replica(self._share)
        width = self._config.rollout.gpus
        parts = {"weights": replica.weights, "working": replica.working(self.card)}
        if self._hardware is None:
            parts["an update"] = replica.reload
            yield f"  GPU memory, replica: {_itemized(parts, width)}, and {_gb(replica.cache_for(length))} a sample"
            return
        cache = self._cache(replica, self._share)
        yield f"  GPU memory, replica: {_itemized(parts | {'KV cache': cache, 'an update': replica.reload}, width)}"
        held = int(self._held(length, self._share)) * self._config.rollout.vllm.get("data_parallel_size", 1)
        yield f"  a replica holds {held} response{'' if held == 1 else 's'} of full length at once"
        if replica != self._replica:
            yield f"    its recurrent states leave room for a batch of about {replica.batch_limit}, so it starts twice"

    def recomputed(self, role: str) -> int:
        """Returns how many layers the role would recompute for its largest micro-batch."""
        training = self._training_peaks(certain=False)
        beside = self._replicas_beside_training(certain=False)
        used = max(training[gpu] + beside[gpu] for gpu in self.placement.roles[role])
        room = (1 - RESERVE) * self._capacity - used + self._ranks[role].working
        return self._passes[role].fastest_within(room).layers

    def _is_offloaded(self, role: str) -> bool:
        return self._spec.roles[role].cpu_offload

    def _users_of(self, gpu: int) -> str:
        roles = [f"the {role}" for role, places in self.placement.roles.items() if gpu in places]
        return " and ".join([*roles, "a replica"] if gpu in self._replica_gpus else roles)

    def _gpu_peaks(self, certain: bool) -> Counter[int]:
        """Returns each GPU's peak bytes. With `certain`, activations and process overheads are left out."""
        while_training = self._training_peaks(certain) + self._replicas_beside_training(certain)
        if not self.placement.colocated:
            return while_training
        idle = Counter[int]()
        for gpus in self.placement.roles.values():
            idle.update(dict.fromkeys(gpus, 0 if certain else _PROCESS))
        return while_training | (self._generating_peaks(certain) + idle)

    def _training_peaks(self, certain: bool) -> Counter[int]:
        peaks = Counter[int]()
        for role, memory in self._ranks.items():
            state = 0 if self._is_offloaded(role) else memory.state
            for gpu in self.placement.roles[role]:
                peaks[gpu] += int(state if certain else state + memory.working + _PROCESS)
        return peaks

    def _generating_peaks(self, certain: bool) -> Counter[int]:
        peaks = Counter[int]()
        for index, gpus in enumerate(self.placement.replicas):
            serving = self._replica.weights
            if self._takes_share:
                serving = self._share_of(index) * self._capacity + (0 if certain else self._replica.reload)
            peaks.update(dict.fromkeys(gpus, int(serving)))
        return peaks

    def _share_of(self, replica: int) -> float:
        """`_share` is that of a replica on the trainer's GPUs, if there is one. The others get more."""
        chosen: float | None = self._config.rollout.vllm.get("gpu_memory_utilization")
        return chosen or self.placement.vllm_budget_of(replica) or DEFAULT_SHARE

    def _replicas_beside_training(self, certain: bool) -> Counter[int]:
        if not self.placement.colocated:
            return self._generating_peaks(certain)
        return Counter(dict.fromkeys(self._replica_gpus, 0 if certain else _SLEEPING_REPLICA))

    def _checkpoint_bytes(self) -> float:
        return SAVED_BYTES * sum(memory.trained_weights for memory in self._ranks.values())

    def host_peak(self) -> float:
        """Returns the fullest node's host memory while a checkpoint is being written."""
        config = self._config
        placement = self.placement
        by_gpu = Counter[int]()
        # Two thirds of `memory.optimizer` are Adam's moments. The rest is the gradient, which is offloaded only if the
        # trainer starts on a step while some replicas still generate for it.
        leaves_in_mid_step = config.trains_on_arrival and len(placement.sleepers) < len(placement.replicas)
        moved_share = 1 if leaves_in_mid_step else 2 / 3
        for role, memory in self._ranks.items():
            offloaded = memory.weights + moved_share * memory.optimizer if placement.colocated else 0
            saving = SAVED_BYTES * memory.trained_weights / len(placement.roles[role])
            own = _HOST_PROCESS + saving + (memory.state if self._is_offloaded(role) else offloaded)
            by_gpu.update(dict.fromkeys(placement.roles[role], int(own)))
        # vLLM copies its weights to host memory on its first sleep (with LoRA, on every sleep), so they count here.
        sleepers = placement.sleepers
        for index, gpus in enumerate(placement.replicas):
            sleeps = index in sleepers or config.rollout.sleep_mode
            of_replica = 2 * _HOST_PROCESS + (self._replica.asleep if sleeps else 0)
            by_gpu.update(dict.fromkeys(gpus, int(of_replica)))
        per_node = max(self._hardware.gpus_per_node) if self._hardware else len(by_gpu)
        by_node = Counter[int]()
        for gpu, size in by_gpu.items():
            by_node[gpu // per_node] += size
        # A node's replicas keep two copies of the weights in host memory. With the shared-memory transport the trainer
        # writes into those; otherwise it needs its own copies.
        in_memory = not config.rollout.store_dir
        is_shared = in_memory and config.update.transport in ("auto", "shared") and len(by_node) == 1
        slots = 2 if in_memory else 0
        if not is_shared:
            slots += 2 if config.update.delta else 1
        snapshot = 2 * (self._work.sizes["policy"].adapter(config.trainer.lora) or self._weights)
        return max(by_node.values(), default=0) + slots * snapshot


def _room_for_adapter(config: RunConfig, size: ModelSize) -> float:
    """Returns the most bytes on each of a replica's GPUs. vLLM rounds the rank up, and splits little of the adapter."""
    lora = config.trainer.lora
    if not lora.rank:
        return 0
    rank = next((rank for rank in LORA_RANKS if rank >= lora.rank), 0)
    weights = size.adapter(lora.model_copy(update={"rank": rank}))
    if lora.adapts(EXPERTS):  # It holds the factor that an expert's gate and up projection share once for each.
        weights += rank * size.experts * size.hidden * sum(block.in_experts > 0 for block in size.blocks)
    return (4 if config.rollout.dtype == "float32" else 2) * weights


def _itemized(parts: dict[str, float], gpus: int) -> str:
    listed = ", ".join(f"{name} {size / GB:.1f}" for name, size in parts.items() if size >= 0.05 * GB)
    return f"{_gb(sum(parts.values()))} on each of {gpus} ({listed})"


def _gb(size: float) -> str:
    return f"{size / GB:.1f} GB"
