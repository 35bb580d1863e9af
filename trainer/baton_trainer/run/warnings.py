"""Signs in a run's metrics that it learns little or wastes its GPUs. Each is told once, with the key to change."""

import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from baton_trainer.config import GROUP_ADVANTAGES, TrainingConfig
from baton_trainer.types import Metrics

_STEPS = 3  # A sign must hold on average over this many steps, or over all of a shorter run.


@dataclass(frozen=True)
class _Warning:
    metric: str
    holds: Callable[[float], bool]
    advice: str  # A format, which gets the metric's mean.


class RunWarnings:
    def __init__(self, config: TrainingConfig, takes_turns: bool, say: Callable[[str], None]) -> None:
        self._say, self._signs = say, _signs(config, takes_turns)
        self._rows: deque[Metrics] = deque(maxlen=_STEPS)

    def observe(self, row: Metrics) -> None:
        self._rows.append(row)
        if len(self._rows) == _STEPS:
            self.tell()

    def tell(self) -> None:
        for sign in list(self._signs):
            values = [row[sign.metric] for row in self._rows if sign.metric in row]
            # The first step always waits, so times say nothing before the window is full.
            is_early = sign.metric.startswith("time/") and len(values) < _STEPS
            if values and not is_early and sign.holds(mean := statistics.fmean(values)):
                self._signs.remove(sign)
                self._say(f"warning: {sign.advice.format(mean)} ({sign.metric})")


def _signs(config: TrainingConfig, takes_turns: bool) -> list[_Warning]:
    signs = [
        _Warning(
            "response/truncated",
            lambda share: share > 0.5,
            f"{{:.0%}} of responses are cut off at {config.sampling.max_tokens} tokens; raise sampling.max_tokens",
        ),
        _Warning(
            "reward/failed",
            lambda count: count > 0,
            "the reward fails on {:.1f} samples a step, which give no gradient; mend reward.function, "
            "or raise reward.timeout",
        ),
        _Warning(
            "tools/used",
            lambda share: share == 0,
            "tools are offered, but no response calls one; see in `baton report` whether the model writes calls "
            "that another tool_parser reads",
        ),
    ]
    if config.method == "rl" and config.advantage.function in GROUP_ADVANTAGES:
        remedy = "raise batch.group_size, or give reward.function partial credit"
        remedy += "" if config.filter.equal_rewards else "; filter.equal_rewards replaces such groups"
        advice = f"{{:.0%}} of groups have equal rewards, and so teach nothing; {remedy}"
        signs.append(_Warning("groups/equal_rewards", lambda share: share > 0.5, advice))
    if not takes_turns:
        overlap = "" if config.max_staleness else "max_staleness or "
        trainer = "the trainer waits for rollouts {:.0%} of the time; raise max_staleness or rollout.replicas"
        replicas = (
            f"the replicas have nothing to do {{:.0%}} of the time; raise {overlap}trainer.ranks, or set colocate"
        )
        signs.append(_Warning("time/trainer_wait_share", lambda share: share > 0.6, trainer))
        signs.append(_Warning("time/replica_wait_share", lambda share: share > 0.6, replicas))
    return signs
