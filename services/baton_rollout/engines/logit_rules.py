"""Penalties, grammars and forced tokens: the changes to a request's logits that depend on its earlier tokens.

An engine sees a resumed response as a longer prompt. These rules know where the response began, so resuming changes
nothing. Both engines apply them, before the temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton_rollout.grammars import Grammars

# A forced token's logit is above the runner-up's by this much at least.
_FORCING_MARGIN = 1.0
_LOWEST_LOG_PROB = -1e4


@dataclass(frozen=True)
class LogitRules:
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    grammar: str | None
    earlier: int  # When a response is resumed, this many of its tokens are at the end of the engine's prompt.
    forced_ids: Sequence[int] = ()  # The tokens that a greedy request must decode.

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class RuleState:
    def __init__(self, rules: LogitRules, prompt_ids: Sequence[int], grammars: Grammars | None) -> None:
        self.sampled = 0
        self._rules = rules
        self._matcher = grammars.matcher(rules.grammar) if grammars and rules.grammar else None
        start = len(prompt_ids) - rules.earlier
        self._prompt_ids = list(prompt_ids[:start])
        self._unread = list(prompt_ids[start:])
        self._history: tuple[torch.Tensor, torch.Tensor] | None = None

    def apply(self, logits: torch.Tensor, new_ids: Sequence[int]) -> None:
        """Changes one row of logits in place. `new_ids` are the tokens that were sampled since the last call."""
        self.sampled += len(new_ids)
        unread = [*self._unread, *new_ids]
        self._unread = []
        if self.sampled < len(self._rules.forced_ids):
            _force(logits, self._rules.forced_ids[self.sampled])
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
        rules = self._rules
        (in_prompt, counts) = self._history
        counts.index_add_(0, logits.new_tensor(unread, dtype=torch.long), logits.new_ones(len(unread)))
        scaled = torch.where(logits > 0, logits / rules.repetition_penalty, logits * rules.repetition_penalty)
        logits.copy_(scaled.where(in_prompt | (counts > 0), logits))
        logits -= rules.frequency_penalty * counts + rules.presence_penalty * (counts > 0)


def _force(logits: torch.Tensor, token: int) -> None:
    """Makes `token` the likeliest, and leaves one other token, whose distance from it tells the model's log-prob.

    An engine reports log-probs only after these rules, so the model's own has no other way out.
    """
    log_prob = logits.log_softmax(-1)[token].nan_to_num(_LOWEST_LOG_PROB, neginf=_LOWEST_LOG_PROB)
    logits.fill_(-torch.inf)
    logits[token] = 0.0
    logits[0 if token else 1] = log_prob - _FORCING_MARGIN


def forced_log_prob(likeliest: float, runner_up: float) -> float:
    """Returns the model's log-prob of a forced token, given the two highest that the engine reported for it."""
    return runner_up - likeliest + _FORCING_MARGIN
