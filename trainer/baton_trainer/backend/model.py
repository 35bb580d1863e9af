"""Wraps a transformers model to compute response tokens' log-probs, or a critic's values."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from baton_trainer.backend import attention, head
from baton_trainer.backend.blocks import Blocks
from baton_trainer.backend.head import Targets
from baton_trainer.backend.routers import GivenRoutes, Routers

T = TypeVar("T")


class TrainedModel(nn.Module):
    """The FSDP root module. Checkpoints store its parameter names, so renaming one breaks old checkpoints."""

    bans: torch.Tensor

    def __init__(self, model: Any, banned_ids: frozenset[int], critic: bool) -> None:
        """The replicas never sample `banned_ids` (such as image placeholders), so they get no probability here."""
        super().__init__()
        self.model = model.base_model if critic else model
        self.text_config = model.config.get_text_config()
        self.value_head = nn.Linear(self.text_config.hidden_size, 1) if critic else None
        self.blocks = Blocks(model)
        self._routers = Routers(model)
        output_layer = model.get_output_embeddings()
        bans = torch.zeros(getattr(output_layer, "out_features", self.text_config.vocab_size))
        bans[[token for token in banned_ids if token < len(bans)]] = head.BANNED_LOGIT
        self.register_buffer("bans", bans, persistent=False)
        # True if a start-up check found that `logits_from()` gives other logits than the model's `forward`.
        self.uses_own_logits = False
        self._own_attention = self.text_config._attn_implementation

    def use_packed_attention(self, packed: bool) -> None:
        """Turns packed attention on or off until the next call.

        The setting must outlast the forward pass, since gradient checkpointing reruns the layers during backward.
        """
        self.text_config._attn_implementation = attention.IMPLEMENTATION if packed else self._own_attention

    def forward(
        self, inputs: dict[str, Any], targets: Targets, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the targets' log-probs and entropies, or for a critic their values and zeros."""
        states = self.own_logits(inputs) if self.uses_own_logits else self.hidden_states(inputs)
        states = states.index_select(0, targets.positions)
        # This zero term gives the vision tower gradients on ranks with no image, since all ranks must reduce them.
        unused = sum(0 * weight.flatten()[0] for weight in self.vision_parameters() if weight.requires_grad)
        if self.value_head is not None:
            values = self.value_head(states)[:, 0].float()[targets.rows[targets.pair_numbers]] + unused
            return values, torch.zeros_like(values)
        if self.uses_own_logits:
            distribution = head.Distribution(1, None, temperature, self.bans)
            log_probs, entropies = head.score(states, None, None, targets, distribution)
        else:
            layer = self.model.get_output_embeddings()
            distribution = head.Distribution(self._logit_scale, self._logit_cap, temperature, self.bans)
            log_probs, entropies = head.score(states, layer.weight, layer.bias, targets, distribution)
        return targets.log_probs_from(log_probs) + unused, entropies[targets.pair_numbers]

    def with_weights(self, function: Callable[[], T]) -> T:
        """Calls `function` while FSDP has gathered the embeddings and the LM head, as it does for `forward`."""
        return function()

    def hidden_states(self, inputs: dict[str, Any]) -> torch.Tensor:
        hidden: torch.Tensor = self._call(self.model.base_model, **inputs).last_hidden_state
        return hidden.flatten(0, 1)

    def own_logits(self, inputs: dict[str, Any]) -> torch.Tensor:
        logits: torch.Tensor = self._call(self.model, **inputs).logits
        return logits.flatten(0, 1)

    def _call(self, module: nn.Module, routes: GivenRoutes | None = None, **inputs: Any) -> Any:
        self._routers.given = routes
        return module(**inputs, use_cache=False)

    def logits_from(self, hidden: torch.Tensor) -> torch.Tensor:
        """Returns the logits that `forward` scores, all at once."""
        layer = self.model.get_output_embeddings()
        raw = nn.functional.linear(hidden, layer.weight, layer.bias)
        return head.final_logits(raw, self._logit_scale, self._logit_cap)

    def vision_parameters(self) -> Iterator[nn.Parameter]:
        base = self.model.base_model
        decoder = self.model.get_decoder()
        if hasattr(self.model.config, "vision_config"):
            for child in base.children():
                if child is not decoder:
                    yield from child.parameters()

    @property
    def _logit_scale(self) -> float:
        config = self.text_config
        return (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    @property
    def _logit_cap(self) -> float | None:
        return getattr(self.text_config, "final_logit_softcapping", None)
