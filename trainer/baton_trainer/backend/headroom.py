"""Decides for each micro-batch how much to recompute, from the memory that the GPU has left."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from baton.model import pretrained
from baton_trainer.backend.memory import PassMemory
from baton_trainer.backend.micro_batch import ModelInput
from baton_trainer.backend.recomputation import Recomputation, plans
from baton_trainer.backend.sizes import ModelSize
from baton_trainer.backend.spec import BackendSpec

# This share of a GPU is never planned with. It is for the estimate's error, uneven routing,
# fragmentation, and the buffers of a weight update.
RESERVE = 0.12


class Headroom:
    """Measures what a pass takes on this GPU, and picks the least recomputation that fits."""

    def __init__(
        self, model: Any, size: ModelSize, role: str, spec: BackendSpec, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._model = model
        self._size = size
        self._role = role
        self._spec = spec
        self._itemsize = dtype.itemsize
        self._device = device
        self._measured: tuple[float, ...] | None = None
        self._capacity = torch.inf
        self._neighbours = {
            other: ModelSize.of(pretrained.load_config(spec.source_of(other)))
            for other in (spec.roles_beside(role) if device.type == "cuda" else ())
        }

    def calibrate(self, trial: Callable[[], str | None]) -> str | None:
        """Runs `trial`, a pass that shares few tokens, in the least memory. Notes what its blocks save for a token."""
        blocks = self._model.blocks
        on_gpu = self._device.type == "cuda"
        choices = self._pass(1, 1).choices()
        blocks.recomputation = Recomputation(len(blocks.modules))
        blocks.saved_per_token = [] if on_gpu and len(choices) > 1 else None
        try:
            return trial()
        finally:
            is_whole = len(blocks.saved_per_token or ()) == len(self._size.blocks)
            self._measured = tuple(blocks.saved_per_token) if is_whole else None
            blocks.saved_per_token = None
            if on_gpu:
                torch.cuda.empty_cache()

    def measure(self) -> float:
        """Returns the bytes that a pass may take, once this rank's gradients and moments exist too."""
        if self._device.type != "cuda":
            return torch.inf
        free, total = torch.cuda.mem_get_info(self._device)
        allocated = torch.cuda.memory_allocated(self._device)
        state = 0 if self._spec.roles[self._role].cpu_offload else self._pass(1, 1).least().state
        # What another process once held stays its own, so that a replica which has died can start again.
        self._capacity = min(self._capacity, free + torch.cuda.memory_reserved(self._device))
        return float(self._capacity - max(state, allocated) - RESERVE * total)

    def plan(self, layout: ModelInput, room: float) -> Recomputation:
        """Returns the fastest plan that fits `room`. All ranks must call this together."""
        packed = layout.inputs.get("packed_layout")
        tokens = len(layout.positions)
        keys = tokens * sum(packed.key_counts) / sum(packed.query_counts) if packed else tokens
        memory = self._pass(tokens, keys)
        choices = memory.choices()
        if len(choices) == 1 or self._device.type != "cuda":
            return choices[0]
        for role, size in self._neighbours.items():  # They compute the same samples, and may not have begun yet.
            theirs = PassMemory(size, role, self._spec, tokens, keys, self._itemsize, memory.compiles).least()
            room -= theirs.working + (0 if self._spec.roles[role].cpu_offload else theirs.optimizer)
        # Nothing was measured on the plain path or for images, which may hold far more than the estimate.
        is_measured = packed is not None and "pixel_values" not in layout.inputs
        plan = memory.fastest_within(room if is_measured else room / 2)
        _, context, expert = self._spec.trainer.mesh_sizes(dist.get_world_size())
        if context == expert == 1:
            return plan
        # Recomputation repeats these ranks' collectives, so all follow the rank with the least room.
        ordered = plans(len(self._size.blocks))
        index = torch.tensor(ordered.index(plan))
        dist.all_reduce(index, dist.ReduceOp.MAX)
        return ordered[int(index)]

    def _pass(self, tokens: float, keys: float) -> PassMemory:
        compiles = self._model.blocks.compiles
        return PassMemory(self._size, self._role, self._spec, tokens, keys, self._itemsize, compiles, self._measured)
