"""Wraps a transformers model to compute response tokens' log-probs or values, with logits made in chunks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from baton_trainer.backend import attention
from baton_trainer.backend.device import to_device
from baton_trainer.config import LoraConfig
from baton_trainer.types import Array

# Logits exist for this many (token, vocabulary entry) pairs at a time: 256 MB in float32.
LOGITS_PER_CHUNK = 1 << 26

T = TypeVar("T")


class Targets:
    """The tokens whose log-probs are needed.

    A shared prompt's last position predicts the first token of each of its responses.
    """

    def __init__(self, positions: Array, token_ids: Array, chunk_size: int, device: torch.device) -> None:
        """`positions` is sorted, and `positions[i]` is the position that predicts `token_ids[i]`."""
        distinct, rows = np.unique(positions, return_inverse=True)
        counts = np.bincount(rows // chunk_size, minlength=1).tolist()
        self.chunk_size = chunk_size
        self.positions, self.rows = to_device(distinct, device), to_device(rows, device)
        self.rows_in_chunk = to_device(rows % chunk_size, device).split(counts)
        self.token_ids = to_device(token_ids.astype(np.int64), device).split(counts)


class TrainedModel(nn.Module):
    """The FSDP root module. Checkpoints store its parameter names, so renaming one breaks old checkpoints."""

    banned_ids: torch.Tensor

    def __init__(self, model: Any, banned_ids: frozenset[int], critic: bool) -> None:
        """The replicas never sample `banned_ids` (such as image placeholders), so they get no probability here."""
        super().__init__()
        self.model = model.base_model if critic else model
        self.text_config = model.config.get_text_config()
        self.value_head = nn.Linear(self.text_config.hidden_size, 1) if critic else None
        self.register_buffer("banned_ids", torch.tensor(sorted(banned_ids), dtype=torch.long), persistent=False)
        self.chunk_size = max(LOGITS_PER_CHUNK // self.text_config.vocab_size, 1)
        # True if a start-up check found that `head()` gives other logits than the model's `forward`.
        self.uses_own_logits = False
        self._own_attention = self.text_config._attn_implementation

    def use_packed_attention(self, packed: bool) -> None:
        """Turns packed attention on or off until the next call.

        The setting must outlast the forward pass, since gradient checkpointing reruns the layers during backward.
        """
        self.text_config._attn_implementation = attention.IMPLEMENTATION if packed else self._own_attention

    def forward(
        self, inputs: dict[str, Any], targets: Targets, temperature: float, entropy_grad: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the targets' log-probs and entropies, or for a critic their values and zeros."""
        states = self.own_logits(inputs) if self.uses_own_logits else self.hidden_states(inputs)
        states = states.index_select(0, targets.positions)
        # This zero term gives the vision tower gradients on ranks with no image, since all ranks must reduce them.
        unused = sum(0 * each.flatten()[0] for each in self.vision_parameters() if each.requires_grad)
        if self.value_head is not None:
            values = self.value_head(states)[:, 0].float()[targets.rows] + unused
            return values, torch.zeros_like(values)
        score = functools.partial(self._score, temperature=temperature, entropy_grad=entropy_grad)
        first, *others = zip(states.split(targets.chunk_size), targets.rows_in_chunk, targets.token_ids, strict=True)
        recomputed = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in others]
        # `first` is scored last and keeps its logits. The backward pass needs them first, so they add no peak memory.
        log_probs, entropies = zip(score(*first), *recomputed, strict=True)
        return torch.cat(log_probs) + unused, torch.cat(entropies)

    def with_weights(self, function: Callable[[], T]) -> T:
        """Calls `function` while FSDP has gathered the embeddings and the LM head, as it does for `forward`."""
        return function()

    def hidden_states(self, inputs: dict[str, Any]) -> torch.Tensor:
        hidden: torch.Tensor = self.model.base_model(**inputs, use_cache=False).last_hidden_state
        return hidden.flatten(0, 1)

    def own_logits(self, inputs: dict[str, Any]) -> torch.Tensor:
        logits: torch.Tensor = self.model(**inputs, use_cache=False).logits
        return logits.flatten(0, 1)

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        config = self.text_config
        logits: torch.Tensor = self.model.get_output_embeddings()(hidden).float()
        if (scale := (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)) != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def vision_parameters(self) -> Iterator[nn.Parameter]:
        base, decoder = self.model.base_model, self.model.get_decoder()
        if hasattr(self.model.config, "vision_config"):
            for child in base.children():
                if child is not decoder:
                    yield from child.parameters()

    def _score(
        self, states: torch.Tensor, rows: torch.Tensor, token_ids: torch.Tensor, temperature: float, entropy_grad: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = states.float() if self.uses_own_logits else self.head(states)
        if temperature != 1:
            logits = logits / temperature
        if len(self.banned_ids):
            logits = logits.index_fill(1, self.banned_ids, -1e9)
        log_probs = logits.log_softmax(-1)
        chosen = log_probs[rows, token_ids]
        # Recomputation stops at the last operation that needs a gradient, so the entropy comes after that.
        with torch.set_grad_enabled(entropy_grad and torch.is_grad_enabled()):
            return chosen, -torch.linalg.vecdot(logits.softmax(-1), log_probs)[rows]


def blocks_of(model: Any) -> list[nn.Module]:
    stacks = [each for each in model.get_decoder().children() if isinstance(each, nn.ModuleList)]
    return list(max(stacks, key=len, default=()))


def add_lora(model: Any, config: LoraConfig) -> Any:
    """Adapts the model in place, freezes the rest of it, and returns peft's config."""
    import peft

    in_blocks = {id(module) for block in blocks_of(model) for module in block.modules()}
    linear = [name for name, each in model.named_modules() if isinstance(each, nn.Linear) and id(each) in in_blocks]
    for target in config.targets or ():
        if not any(name.endswith(f".{target}") for name in linear):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
            raise ValueError(f"trainer.lora.targets: the model has no {target!r}; it has {known}")
    chosen = [name for name in linear if config.adapts(name)]
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha or 2 * config.rank, target_modules=chosen, task_type="CAUSAL_LM"
    )
    peft.inject_adapter_in_model(settings, model)
    return settings
