"""Moving a rank's state off its device while the replicas have their turn there."""

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor


class Offload:
    """Storages are emptied and filled again in place, so every view that FSDP or the optimizer holds stays right."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._moved: list[tuple[torch.UntypedStorage, torch.Tensor]] = []

    @torch.no_grad()
    def move_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """torch keeps page-locked memory that is freed, so only the first turn pays for locking it."""
        for tensor in (each.to_local() if isinstance(each, DTensor) else each for each in tensors):
            storage = tensor.untyped_storage()
            if tensor.device.type == self._device.type and storage.nbytes():
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                self._moved.append((storage, copy.copy_(_bytes_of(storage), non_blocking=True)))
                storage.resize_(0)  # The stream's order keeps this memory from reuse until the copy is over.
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def bring_back(self) -> None:
        while self._moved:
            storage, copy = self._moved.pop()
            storage.resize_(len(copy))
            _bytes_of(storage).copy_(copy, non_blocking=True)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
