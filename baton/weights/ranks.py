"""Agreement between the ranks of the caller's default process group. Without one, a single rank."""

from typing import Any

import torch.distributed as dist


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_leader() -> bool:
    return count() == 1 or dist.get_rank() == 0


def from_leader(value: Any = None) -> Any:
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def from_all(value: Any) -> list[Any]:
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values
