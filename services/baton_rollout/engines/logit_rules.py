"""Penalties, grammars and forced tokens: the changes to a request's logits that depend on its earlier tokens.

An engine sees a resumed response as a longer prompt. These rules know where the response began, so resuming changes
nothing. Both engines apply them, before the temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton_rollout.grammars import Grammars

TokenIds = Sequence[int] | torch.Tensor

# A forced token's logit is above the runner-up's by this much at least.
_FORCING_MARGIN = 1.0
_LOWEST_LOG_PROB = -1e4


@dataclass(frozen=True)
class LogitRules:
    """The rules of one attempt."""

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
    """Applies one attempt's rules, step by step. Without a grammar, it never makes the host wait for the device."""

    def __init__(self, rules: LogitRules, prompt_ids: TokenIds, grammars: Grammars | None = None) -> None:
        """Without `grammars`, the rules' grammar is left to the engine."""
        self.sampled = 0
        self._rules = rules
        start = len(prompt_ids) - rules.earlier
        self._prompt_ids = prompt_ids[:start]
        self._earlier_ids = prompt_ids[start:]
        self._penalties: _Penalties | None = None
        self._matcher = None
        if grammars and rules.grammar:
            self._matcher = grammars.matcher(rules.grammar)
            self._matcher.consume_tokens(list(self._earlier_ids))

    def apply(self, logits: torch.Tensor, new_ids: TokenIds) -> None:
        """Changes one row of logits in place. `new_ids` are the tokens that were sampled since the last call."""
        self.sampled += len(new_ids)
        if self.sampled < len(self._rules.forced_ids):
            _force(logits, self._rules.forced_ids[self.sampled])
        if self._rules.penalizes:
            if self._penalties is None:
                self._penalties = _Penalties(self._rules, self._prompt_ids, logits)
                self._penalties.count(self._earlier_ids)
            self._penalties.count(new_ids)
            self._penalties.apply(logits)
        if self._matcher is not None:
            self._matcher.consume_tokens(list(new_ids))
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits.masked_fill_(allowed[: len(logits)].to(logits.device) == 0, -torch.inf)


class _Penalties:
    """Which tokens a prompt has and how often its response has each, kept on the device of the logits."""

    def __init__(self, rules: LogitRules, prompt_ids: TokenIds, logits: torch.Tensor) -> None:
        self._rules = rules
        self._counts = torch.zeros_like(logits)
        self._in_prompt = torch.zeros_like(logits, dtype=torch.bool)
        self._in_prompt.index_fill_(0, self._as_index(prompt_ids), True)

    def count(self, token_ids: TokenIds) -> None:
        self._counts.index_add_(0, self._as_index(token_ids), self._counts.new_ones(len(token_ids)))

    def apply(self, logits: torch.Tensor) -> None:
        rules = self._rules
        in_response = self._counts > 0
        scaled = torch.where(logits > 0, logits / rules.repetition_penalty, logits * rules.repetition_penalty)
        logits.copy_(scaled.where(self._in_prompt | in_response, logits))
        logits -= rules.frequency_penalty * self._counts + rules.presence_penalty * in_response

    def _as_index(self, token_ids: TokenIds) -> torch.Tensor:
        return torch.as_tensor(token_ids, dtype=torch.long, device=self._counts.device)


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
