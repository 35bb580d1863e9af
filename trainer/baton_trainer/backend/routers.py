"""Makes a mixture's routers do what the sampler's did: they are as precise as vLLM's, and can replay its choices.

vLLM always turns a router's logits into weights in float32. For some families it computes the logits in float32 too.
Routing replay (arXiv:2510.11370) replaces only the choice of experts. The router's own code then weighs them.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from baton.model.mixtures import experts_by_layer, experts_of
from baton_trainer.backend.compiling import uncompiled

# For these, vLLM has float32 logits and transformers has not. Where both have, as for GLM, nothing needs to change.
_FLOAT32_LOGITS = ("afmoe", "gemma4", "minimax_m2", "step3p")


@dataclass(frozen=True)
class GivenRoutes:
    """The experts for the tokens of one forward pass. A token that is not `known` goes where the router sends it."""

    experts: torch.Tensor  # [tokens, layers, choices]
    known: torch.Tensor  # [tokens]


class Routers:
    """Takes over a model's routers. They follow `given` until it is set again, so also when they are recomputed."""

    def __init__(self, model: Any) -> None:
        self.given: GivenRoutes | None = None
        float32_logits = model.config.get_text_config().model_type.startswith(_FLOAT32_LOGITS)
        layer_of = {stack: layer for layer, stack in experts_by_layer(model).items()}
        for router, stack in routers_of(model).items():
            plain: Any = type(router)
            router.__class__ = _precise_class(plain, float32_logits)
            router.replaying = functools.partial(self._replaying, layer_of.get(stack), stack.num_experts)

    def _replaying(self, layer: int | None, experts: int) -> contextlib.AbstractContextManager[Any]:
        if self.given is None or layer is None:
            return contextlib.nullcontext()
        return _GivenChoices(self.given.experts[:, layer], self.given.known, experts)


def routers_of(model: nn.Module) -> dict[Any, Any]:
    """Maps each router to the experts beside it."""
    stacks = set(experts_of(model))
    found = {}
    for parent in model.modules():
        for stack in stacks.intersection(parent.children()):
            for child in parent.children():
                if type(child).__name__.endswith("Router"):
                    found[child] = stack
    return found


@functools.cache
def _precise_class(plain: Any, float32_logits: bool) -> Any:
    """All layers share this subclass. With a `forward` set on each router, torch would compile each layer anew."""

    @uncompiled  # A block's graphs are then the same with and without given routes.
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with _Float32Linear(float32_logits), self.replaying():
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


class _GivenChoices(TorchFunctionMode):
    """A `topk` over the experts returns the given ones, with the scores that this router has for them."""

    def __init__(self, choices: torch.Tensor, known: torch.Tensor, experts: int) -> None:
        super().__init__()
        self._choices = choices
        self._known = known
        self._scores_shape = (len(choices), experts)
        # DeepSeek-V2 zeroes the scores outside its best groups of experts, where a given expert may lie.
        self._before_masking: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if function in (torch.masked_fill, torch.Tensor.masked_fill):
            self._before_masking[result] = arguments[0]
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores = self._before_masking.get(arguments[0], arguments[0])
        if scores.shape != self._scores_shape or result.indices.shape != self._choices.shape:
            return result
        indices = torch.where(self._known[:, None], self._choices.long(), result.indices)
        return torch.return_types.topk((scores.gather(1, indices), indices))
