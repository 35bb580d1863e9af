"""The device mesh of one model's ranks, and the functions that shard the model over it. Its axes are:

    replicate x shard   `shard` ranks split every weight (FSDP2), and there are `replicate` such copies (HSDP).
    context             Neighbouring ranks split the tokens of a micro-batch. They still shard the weights too.
    expert              Neighbouring shard ranks each own some of a layer's experts, and tokens travel to them.

Gradients are summed over the ranks, never averaged: the per-token loss weights already average the loss.
"""

import itertools
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from baton.model.expert_lora import can_group, scales_of
from baton.model.mixtures import experts_of
from baton.runtime.limits import timeouts
from baton_trainer.backend.blocks import Blocks
from baton_trainer.backend.experts import GroupedExperts
from baton_trainer.config import TrainerConfig


class Mesh:
    """Arranges one model's ranks for sharding, replication, and context and expert parallelism."""

    def __init__(self, config: TrainerConfig, device: torch.device, has_experts: bool) -> None:
        self.device = device
        self.ranks = dist.get_world_size()
        self.shard, self.context, expert = config.mesh_sizes(self.ranks)
        self.replicate = self.ranks // self.shard
        self.expert = expert if has_experts else 1
        self.weights = self._build(shard=self.shard)
        # Experts are split along the `expert` axis, and FSDP shards each expert's weights along `shard`.
        self.experts = self._build(shard=self.shard // self.expert, expert=self.expert) if self.expert > 1 else None
        self.context_group: dist.ProcessGroup | None = None
        if self.context > 1:
            self.context_group = self._mesh(data=self.ranks // self.context, context=self.context).get_group(1)

    def _build(self, **sizes: int) -> DeviceMesh:
        if self.replicate > 1:
            sizes = {"replicate": self.replicate} | sizes
        return self._mesh(**sizes)

    def _mesh(self, **sizes: int) -> DeviceMesh:
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():  # A subgroup does not inherit the timeout of the default group.
            group.set_timeout(timedelta(seconds=timeouts().trainer))
        return mesh


def parallelize(
    root: nn.Module,
    blocks: Blocks,
    mesh: Mesh,
    dtype: torch.dtype,
    cpu_offload: bool,
    precise: Iterable[nn.Parameter] = (),
) -> None:
    """Shards a model on the meta device. Trained and `precise` weights become float32, and the others `dtype`."""
    precise_ids = {id(parameter) for parameter in precise}
    for parameter in root.parameters():
        in_float32 = parameter.requires_grad or id(parameter) in precise_ids
        parameter.data = parameter.data.to(torch.float32 if in_float32 else dtype)
    # A single rank sums no gradients with others, so it needs no float32 copy of them.
    reduce_dtype = torch.float32 if mesh.ranks > 1 else dtype
    options: dict[str, Any] = {
        # Inputs are not cast: rounded rotary tables would make log-probs differ from the rollout engine's.
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if cpu_offload else OffloadPolicy(),
    }
    for block in blocks.modules:
        for experts in experts_of(block):
            if mesh.experts is not None:
                owners = mesh.experts["expert"]
                _spread_experts(experts, owners, mesh.shard)
                experts.forward = GroupedExperts(experts, owners.get_group(), blocks).forward
                fully_shard(experts, mesh=mesh.experts[tuple(mesh.experts.mesh_dim_names or ())[:-1]], **options)
            elif can_group(mesh.device) or scales_of(experts):
                experts.forward = GroupedExperts(experts, None, blocks).forward
        fully_shard(block, mesh=mesh.weights, **options)
    fully_shard(root, mesh=mesh.weights, **options)
    for module in root.modules():
        if isinstance(module, FSDPModule) and mesh.ranks > 1:
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
    if mesh.experts is not None:
        _prefetch(root, blocks)


def _prefetch(root: Any, blocks: Blocks) -> None:
    """Starts each block's gathers a block early.

    By itself FSDP overlaps a gather only while the host runs ahead of the GPU, and an exchange of tokens stops that.
    """
    units: list[list[Any]] = [[block, *experts_of(block)] for block in blocks.modules]
    root.set_modules_to_forward_prefetch(units[0])
    root.set_modules_to_backward_prefetch(units[-1])
    for earlier, later in itertools.pairwise(units):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)


def _spread_experts(experts: Any, owners: DeviceMesh, shard_size: int) -> None:
    if experts.num_experts % shard_size:
        raise ValueError(
            f"trainer.expert_parallel: the model's {experts.num_experts} experts do not divide among {shard_size} "
            "ranks; set trainer.shard_size to a number that divides them"
        )
    for name, weight in list(experts.named_parameters(recurse=False)):
        spread = distribute_tensor(weight.detach(), owners, [Shard(0)], src_data_rank=None)
        experts.register_parameter(name, nn.Parameter(spread, weight.requires_grad))
