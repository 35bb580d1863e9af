"""Penalties and grammars: the changes to a request's logits that depend on its earlier tokens.

An engine sees a resumed response as a longer prompt. These rules know where the response began, so resuming changes
nothing. Both engines apply them, before the temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton_rollout.grammars import Grammars


@dataclass(frozen=True)
class LogitRules:
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    grammar: str | None
    earlier: int  # When a response is resumed, this many of its tokens are at the end of the engine's prompt.

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class RuleState:
    def __init__(self, rules: LogitRules, prompt_ids: Sequence[int], grammars: Grammars | None) -> None:
        self.sampled = 0
        self._rules = rules
        self._matcher = grammars.matcher(rules.grammar) if grammars and rules.grammar else None
        start = len(prompt_ids) - rules.earlier
        self._prompt_ids, self._unread = list(prompt_ids[:start]), list(prompt_ids[start:])
        self._history: tuple[torch.Tensor, torch.Tensor] | None = None

    def apply(self, logits: torch.Tensor, new_ids: Sequence[int]) -> None:
        """Changes one row of logits in place. `new_ids` are the tokens that were sampled since the last call."""
        self.sampled += len(new_ids)
        unread, self._unread = [*self._unread, *new_ids], []
        if self._rules.penalizes:
            self._penalize(logits, unread)
        if self._matcher is not None:
            self._matcher.consume_tokens(unread)
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits.masked_fill_(allowed[: len(logits)].to(logits.device) == 0, -torch.inf)

    def _penalize(self, logits: torch.Tensor, unread: list[int]) -> None:
        if self._history is None:
            self._history = torch.zeros_like(logits, dtype=torch.bool), torch.zeros_like(logits)
            self._history[0][self._prompt_ids] = True
        rules, (in_prompt, counts) = self._rules, self._history
        counts.index_add_(0, logits.new_tensor(unread, dtype=torch.long), logits.new_ones(len(unread)))
        scaled = torch.where(logits > 0, logits / rules.repetition_penalty, logits * rules.repetition_penalty)
        logits.copy_(scaled.where(in_prompt | (counts > 0), logits))
        logits -= rules.frequency_penalty * counts + rules.presence_penalty * (counts > 0)
