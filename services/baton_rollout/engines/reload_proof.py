"""The proof, at a replica's start, that a load replaces every parameter with the right values.

The engine's own loader has just read the model's files. So the same weights, loaded as a snapshot is, must give the
same bytes again, even after every parameter was spoiled.
"""

from collections.abc import Callable

import torch
import xxhash


@torch.no_grad()
def unrestored_parameters(model: torch.nn.Module, load_own_weights: Callable[[], list[str]]) -> list[str]:
    """`load_own_weights` returns the parameters that it knows it missed. If there are any, the model is unfit."""
    before = _digests(model)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan) if parameter.is_floating_point() else parameter.data.bitwise_not_()
    if missed := load_own_weights():
        return missed
    after = _digests(model)
    return [name for name, digest in before.items() if after.get(name) != digest]


def _digests(model: torch.nn.Module) -> dict[str, int]:
    return {
        name: xxhash.xxh3_64_intdigest(each.data.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
        for name, each in model.named_parameters()
        if each.numel()
    }
