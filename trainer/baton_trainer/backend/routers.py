"""Makes a mixture's routers as precise as vLLM's, so that both send a token to the same experts with the same weights.

vLLM always turns a router's logits into weights in float32. For some families it computes the logits in float32 too.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from baton.model.mixtures import experts_of

# For these, vLLM has float32 logits and transformers has not. Where both have, as for GLM, nothing needs to change.
_FLOAT32_LOGITS = ("afmoe", "gemma4", "minimax_m2", "step3p")


def route_in_float32(model: Any) -> None:
    float32_logits = model.config.get_text_config().model_type.startswith(_FLOAT32_LOGITS)
    for router in routers_of(model):
        plain: Any = type(router)
        router.__class__ = _precise_class(plain, float32_logits)


def routers_of(model: nn.Module) -> list[nn.Module]:
    stacks = set(experts_of(model))
    parents = [module for module in model.modules() if stacks.intersection(module.children())]
    return [child for parent in parents for child in parent.children() if type(child).__name__.endswith("Router")]


@functools.cache
def _precise_class(plain: Any, float32_logits: bool) -> Any:
    """All layers share this subclass. With a `forward` set on each router, torch would compile each layer anew."""

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        with _Float32Linear(float32_logits):
            return plain.forward(self, *arguments, **keywords)

    return type(plain.__name__, (plain,), {"forward": forward})


class _Float32Linear(TorchFunctionMode):
    """A linear layer returns float32, and the router's own code then stays in it."""

    def __init__(self, computes_in_float32: bool) -> None:
        super().__init__()
        self.computes_in_float32 = computes_in_float32

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not linear:
            return function(*arguments, **(keywords or {}))
        if self.computes_in_float32:
            arguments = [part.float() if isinstance(part, torch.Tensor) else part for part in arguments]
        return linear(*arguments, **(keywords or {})).float()
