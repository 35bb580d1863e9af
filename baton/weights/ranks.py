"""Agreement between the ranks of the caller's default process group, in JSON. Without a group, a single rank."""

import json
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

# If a gloo thread is the last to hold a collective, it takes the GIL to free the tensors, and that
# aborts a program which has begun to exit. So the latest ones stay ours.
_latest: deque[Any] = deque(maxlen=8)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_leader() -> bool:
    return own() == 0


def from_leader(value: Any = None) -> Any:
    return from_all(value)[0]


def from_all(value: Any) -> list[Any]:
    if count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = max(int(size) for size in _gather(torch.tensor([len(text)])))
    texts = _gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
    return [json.loads(each.cpu().numpy().tobytes()) for each in texts]


def _gather(tensor: torch.Tensor) -> list[torch.Tensor]:
    tensor = tensor if "cpu:" in dist.get_backend_config() else tensor.cuda()
    parts = [torch.empty_like(tensor) for _ in range(count())]
    _latest.append(dist.all_gather(parts, tensor, async_op=True))
    _latest[-1].wait()
    return parts
