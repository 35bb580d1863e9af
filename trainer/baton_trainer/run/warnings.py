"""Warnings that a run learns little or wastes its GPUs. Each is shown once, with the config key to change."""

import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from baton_trainer.config import TrainingConfig
from baton_trainer.types import Metrics

_STEPS = 3  # Warnings test a metric's mean over this many steps, or over all steps of a shorter run.


@dataclass(frozen=True)
class _Rule:
    """Advice to give if a metric's mean over the last steps meets a condition."""

    metric: str
    holds: Callable[[float], bool]
    advice: str


class RunWarnings:
    """Watches the steps' metrics, and gives each rule's advice at most once."""

    def __init__(self, config: TrainingConfig, colocated: bool, say: Callable[[str], None]) -> None:
        self._say = say
        self._rules = _rules(config, colocated)
        self._rows: deque[Metrics] = deque(maxlen=_STEPS)

    def observe(self, row: Metrics) -> None:
        self._rows.append(row)
        if len(self._rows) == _STEPS:
            self.tell()

    def tell(self) -> None:
        for rule in list(self._rules):
            values = [row[rule.metric] for row in self._rows if rule.metric in row]
            # The first step always waits for rollouts, so timings are judged only after `_STEPS` steps.
            is_early = rule.metric.startswith("time/") and len(values) < _STEPS
            if not values or is_early:
                continue
            mean = statistics.fmean(values)
            if rule.holds(mean):
                self._rules.remove(rule)
                self._say(f"warning: {rule.advice.format(mean)} ({rule.metric})")


def _rules(config: TrainingConfig, colocated: bool) -> list[_Rule]:
    rules = [
        _Rule(
            "response/truncated",
            lambda share: share > 0.5,
            f"{{:.0%}} of responses are cut off at {config.sampling.max_tokens} tokens; raise sampling.max_tokens",
        ),
        _Rule(
            "reward/failed",
            lambda count: count > 0,
            "the reward fails on {:.1f} samples a step, which reward.on_timeout and reward.on_error then score or "
            "skip; mend reward.function, or raise reward.timeout",
        ),
        _Rule(
            "tools/used",
            lambda share: share == 0,
            "tools are offered, but no response calls one; see in `baton report` whether the model writes calls "
            "in another form than data.chat_template teaches and tool_parser reads",
        ),
    ]
    if config.method_class.needs_reward and config.advantage.part_class.compares_samples:
        remedy = "raise batch.group_size, or give reward.function partial credit"
        remedy += "" if config.filter.equal_rewards else "; filter.equal_rewards replaces such groups"
        advice = f"{{:.0%}} of groups have equal rewards, and so teach nothing; {remedy}"
        rules.append(_Rule("groups/equal_rewards", lambda share: share > 0.5, advice))
    if not colocated:
        overlap = "" if config.max_staleness else "max_staleness or "
        trainer = "the trainer waits for rollouts {:.0%} of the time; raise max_staleness or rollout.replicas"
        replicas = (
            f"the replicas have nothing to do {{:.0%}} of the time; raise {overlap}trainer.ranks, or set colocate"
        )
        rules.append(_Rule("time/trainer_wait_share", lambda share: share > 0.6, trainer))
        rules.append(_Rule("time/replica_wait_share", lambda share: share > 0.6, replicas))
    return rules
