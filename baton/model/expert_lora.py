"""LoRA on a mixture's experts. transformers holds a layer's experts in one module, a stack, with two matrices each.

Every expert has its own two factors for each matrix. They are stacked like the experts, `down` as
[experts, rank, inputs] and `up` as [experts, outputs, rank], however the model holds the matrix itself.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import grouped_mm, pad

Factors = tuple[torch.Tensor, torch.Tensor]  # `down` and `up`.

_ALIGNMENT = 8  # A grouped product needs rows of a multiple of 16 bytes.


class ExpertMatrix(NamedTuple):
    """The form of one matrix of a stack."""

    experts: int
    outputs: int
    inputs: int
    is_interleaved: bool  # The outputs of the gate and of the up projection take turns, and are not two halves.

    def fits(self, down: tuple[int, ...], up: tuple[int, ...]) -> bool:
        """Returns whether factors of these shapes adapt this matrix."""
        rank = up[-1] if up else 0
        return down == (self.experts, rank, self.inputs) and up == (self.experts, self.outputs, rank)


def matrix_names(stack: Any) -> tuple[str, str]:
    """Returns the names of the matrices before and after the activation."""
    return "gate_up_proj" if stack.has_gate else "up_proj", "down_proj"


def factor_names(matrix: str) -> tuple[str, str]:
    """Returns the names under which a stack holds trained factors. Checkpoints store them."""
    return f"lora_A_{matrix}", f"lora_B_{matrix}"


def scales_of(module: nn.Module) -> dict[str, float]:
    """Returns the LoRA scale of each matrix that the module holds trained factors for."""
    return getattr(module, "lora_scales", {})


def add_factors(stack: Any, matrix: str, rank: int, scale: float) -> None:
    """Gives the stack factors to train. As its own parameters, they are sharded and spread like the experts."""
    weight = stack.get_parameter(matrix)
    experts, outputs, inputs = (weight.mT if stack.is_transposed else weight).shape
    down, up = factor_names(matrix)
    stack.register_parameter(down, nn.Parameter(weight.new_zeros(experts, rank, inputs)))
    stack.register_parameter(up, nn.Parameter(weight.new_zeros(experts, outputs, rank)))
    stack.lora_scales = scales_of(stack) | {matrix: scale}


def from_peft(down: torch.Tensor, up: torch.Tensor, experts: int) -> Factors:
    """peft holds the factors as two matrices, [experts * rank, inputs] and [outputs, rank * experts]."""
    return down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)


def to_peft(down: torch.Tensor, up: torch.Tensor) -> Factors:
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1, 2)


def peft_layers(matrices: list[str]) -> dict[str, str]:
    """Maps the paths of adapted matrices, given in the model's order, to the layers that peft saves their factors in.

    peft wraps a stack once for each adapted matrix, so the first one's factors lie in the innermost wrapper.
    """
    layers: dict[str, str] = {}
    outer_wrappers: dict[str, int] = {}
    for matrix in reversed(matrices):
        stack = matrix.rpartition(".")[0]
        depth = outer_wrappers.get(stack, 0)
        layers[matrix] = stack + ".base_layer" * depth
        outer_wrappers[stack] = depth + 1
    return layers


def can_group(device: torch.device) -> bool:
    """Grouped products need Ampere or later on a GPU."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def grouped_product(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies rows, sorted by expert, by [experts, inputs, outputs]. `ends` says where each expert's rows end."""
    if can_group(rows.device):
        return grouped_mm(rows, matrices, offs=ends)
    by_expert = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([own @ matrix for own, matrix in zip(by_expert, matrices, strict=True)])


def low_rank_product(rows: torch.Tensor, factors: Factors, ends: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """Returns what the factors add to `grouped_product`. No matrix of an expert's full size is made."""
    down, up = factors
    missing = -up.shape[-1] % _ALIGNMENT
    if missing:
        down = pad(down, (0, 0, 0, missing))
        up = pad(up, (0, missing))
    return grouped_product(grouped_product(rows, down.mT, ends) * scale, up.mT, ends)


class AdaptedStack:
    """Stands in for the `forward` of a stack that is served with an adapter. The stack's weights stay as they are."""

    def __init__(self, stack: Any, factors: Mapping[str, Factors]) -> None:
        """`factors` are by matrix name, and `up` includes the scale."""
        self._stack = stack
        self._factors = {}
        for matrix, (down, up) in factors.items():
            self._factors[matrix] = self._own_copy(down), self._own_copy(up)
        stack.forward = self._forward

    def remove(self) -> None:
        del self._stack.forward

    def _own_copy(self, factor: torch.Tensor) -> torch.Tensor:
        weight = self._stack.down_proj
        return factor.to(weight.device, weight.dtype, copy=True, memory_format=torch.contiguous_format)

    def _forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        stack = self._stack
        tokens, choices = top_k_index.shape
        owners, order = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(owners, torch.arange(stack.num_experts, device=owners.device), right=True).int()
        first, last = matrix_names(stack)
        rows = hidden_states.to(stack.down_proj.dtype)[order // choices]
        inner = self._project(first, rows, owners, ends)
        inner = stack._apply_gate(inner) if stack.has_gate else stack.act_fn(inner)
        outputs = self._project(last, inner, owners, ends)[order.argsort()].view(tokens, choices, -1)
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, matrix: str, rows: torch.Tensor, owners: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        weight = self._stack.get_parameter(matrix)
        result = grouped_product(rows, weight if self._stack.is_transposed else weight.mT, ends)
        if matrix in self._factors:
            result += low_rank_product(rows, self._factors[matrix], ends)
        if self._stack.has_bias:
            result += self._stack.get_parameter(f"{matrix}_bias")[owners]
        return result
