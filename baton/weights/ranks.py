"""Shares results and errors between ranks, as JSON. Without `torch.distributed` there is a single rank."""

import contextlib
import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from baton.errors import BatonError, Code, one_line

# If a gloo thread is the last to hold a collective, it takes the GIL to free the tensors, and that
# aborts a program which has begun to exit. So the latest collectives are kept alive here.
_latest: deque[Any] = deque(maxlen=8)

T = TypeVar("T")
# A process group that is passed in must contain every rank. None means the default group.
Group = dist.ProcessGroup | None


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_leader() -> bool:
    return rank() == 0


def all_gather(value: Any, group: Group = None) -> list[Any]:
    if world_size() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = max(int(size) for size in _gather(torch.tensor([len(text)]), group))
    texts = _gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8), group)
    return [json.loads(padded.cpu().numpy().tobytes()) for padded in texts]


def on_each(work: Callable[[], Any], group: Group = None) -> list[Any]:
    """Returns each rank's result of `work`. If any rank fails, all raise the lowest failing rank's error."""
    failure: Exception | None = None
    try:
        outcome = {"result": work()}
    except BatonError as error:
        failure = error
        outcome = {"error": str(error), "code": error.code}
    except Exception as error:
        failure = error
        outcome = {"error": f"rank {rank()} failed: {one_line(error)}", "code": Code.REFUSED}
    outcomes = all_gather(outcome, group)
    if failure and is_leader():
        raise failure
    for rank_outcome in outcomes:
        if "error" in rank_outcome:
            raise BatonError(rank_outcome["error"], Code(rank_outcome["code"])) from failure
    return [rank_outcome["result"] for rank_outcome in outcomes]


def on_leader(work: Callable[[], Any], group: Group = None) -> Any:
    return on_each(work if is_leader() else lambda: None, group)[0]


@contextlib.contextmanager
def reading(items: Iterator[T], note_progress: Callable[[], None]) -> Iterator[Iterator[T]]:
    """Reads `items` to the end even after a failure, since the other ranks may be waiting in a gather."""

    def noted() -> Iterator[T]:
        for item in items:
            note_progress()
            yield item

    try:
        yield noted()
    finally:
        if world_size() > 1:
            deque(items, maxlen=0)


def _gather(tensor: torch.Tensor, group: Group) -> list[torch.Tensor]:
    tensor = tensor if "cpu:" in dist.get_backend_config(group) else tensor.cuda()
    parts = [torch.empty_like(tensor) for _ in range(world_size())]
    work = dist.all_gather(parts, tensor, group, async_op=True)
    _latest.append(work)
    work.wait()
    return parts
