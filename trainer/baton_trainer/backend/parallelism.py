"""The device mesh of one model's ranks, and the functions that shard the model over it. Its axes are:

    replicate x shard   `shard` ranks split every weight (FSDP2), and there are `replicate` such copies (HSDP).
    context             Neighbouring ranks split the tokens of a micro-batch. They still shard the weights too.
    expert              Neighbouring shard ranks each own some of a layer's experts, and tokens travel to them.

Gradients are summed over the ranks, never averaged: the per-token loss weights already average the loss.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ExpertsInterface

from baton_trainer.config import TrainerConfig


class Mesh:
    def __init__(self, config: TrainerConfig, device: torch.device, has_experts: bool) -> None:
        self.device, self.ranks = device, dist.get_world_size()
        self.shard, self.context, expert = config.mesh_sizes(self.ranks)
        self.replicate = self.ranks // self.shard
        self.expert = expert if has_experts else 1
        self.weights = self._build(shard=self.shard)
        # Experts are split along the `expert` axis, and FSDP shards each expert's weights along `shard`.
        self.experts = self._build(shard=self.shard // self.expert, expert=self.expert) if self.expert > 1 else None
        self.context_group: dist.ProcessGroup | None = None
        if self.context > 1:
            self.context_group = init_device_mesh(device.type, (self.ranks // self.context, self.context)).get_group(1)

    def _build(self, **sizes: int) -> DeviceMesh:
        if self.replicate > 1:
            sizes = {"replicate": self.replicate} | sizes
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def experts_of(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "num_experts") and hasattr(each, "has_gate")]


def parallelize(
    root: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh, dtype: torch.dtype, cpu_offload: bool, recompute: bool
) -> None:
    """Shards a model on the meta device. Trained weights become float32, and frozen ones stay in the compute dtype."""
    for parameter in root.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
    # A single rank sums no gradients with others, so it needs no float32 copy of them.
    reduce_dtype = torch.float32 if mesh.ranks > 1 else dtype
    options: dict[str, Any] = {
        # Inputs are not cast: rounded rotary tables would make log-probs differ from the rollout engine's.
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if cpu_offload else OffloadPolicy(),
    }
    for block in blocks:
        if recompute:  # Wrapping `forward`, and not the module, keeps the weights' names.
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if mesh.experts is not None:
            for experts in experts_of(block):
                _spread_experts(experts, mesh.experts["expert"], mesh.shard)
                fully_shard(experts, mesh=mesh.experts[tuple(mesh.experts.mesh_dim_names or ())[:-1]], **options)
        fully_shard(block, mesh=mesh.weights, **options)
    fully_shard(root, mesh=mesh.weights, **options)
    for module in root.modules():
        if isinstance(module, FSDPModule) and mesh.ranks > 1:
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)


def all_to_all(
    rows: torch.Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> torch.Tensor:
    """A differentiable all-to-all. `sent` and `received` are row counts by rank, equal by default."""
    exchanged: torch.Tensor = _AllToAll.apply(rows, group, sent, received)  # type: ignore[no-untyped-call]
    return exchanged


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: Any, sent: Any, received: Any) -> torch.Tensor:
        ctx.reverse = group, received, sent
        output = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return all_to_all(gradient, *ctx.reverse), None, None, None


def _spread_experts(experts: Any, owners: DeviceMesh, shard_size: int) -> None:
    if experts.num_experts % shard_size:
        raise ValueError(
            f"trainer.expert_parallel: the model's {experts.num_experts} experts do not divide among {shard_size} "
            "ranks; set trainer.shard_size to a number that divides them"
        )
    for name, weight in list(experts.named_parameters(recurse=False)):
        spread = distribute_tensor(weight.detach(), owners, [Shard(0)], src_data_rank=None)
        experts.register_parameter(name, nn.Parameter(spread, weight.requires_grad))
    experts.forward = functools.partial(_route_to_experts, _LocalExperts(experts, owners.size()), owners.get_group())


class _LocalExperts:
    """A proxy for a mixture-of-experts module that exposes only the experts on this rank."""

    def __init__(self, experts: Any, owners: int) -> None:
        self._experts = experts
        self.num_experts: int = experts.num_experts // owners

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to_local() if isinstance(value, DTensor) else value


def _route_to_experts(
    local: _LocalExperts,
    group: dist.ProcessGroup,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Sends each token to the ranks that own its experts, and returns the weighted sum of the experts' outputs."""
    choices, order = top_k_index.flatten().sort(stable=True)
    outgoing = choices.new_zeros(group.size() * local.num_experts).scatter_add_(0, choices, torch.ones_like(choices))
    incoming = all_to_all(outgoing, group)
    # An uneven all-to-all needs its sizes on the host. This is the layer's only host synchronization.
    sent, received = torch.stack([outgoing, incoming]).view(2, group.size(), -1).sum(2).tolist()
    tokens = all_to_all(hidden_states[order // top_k_index.shape[1]], group, sent, received)
    expert_ids = torch.arange(local.num_experts, device=choices.device).repeat(group.size())
    expert_ids = expert_ids.repeat_interleave(incoming, output_size=len(tokens))
    # A dummy token ensures that the experts get gradients even on a rank that received no token.
    tokens, expert_ids = nn.functional.pad(tokens, (0, 0, 0, 1)), nn.functional.pad(expert_ids, (0, 1))
    outputs = ExpertsInterface()["grouped_mm"](local, tokens, expert_ids[:, None], tokens.new_ones(len(tokens), 1))
    returned = all_to_all(outputs[:-1], group, received, sent)[order.argsort()]
    return (returned.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
