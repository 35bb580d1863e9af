"""The reward of a sample on which the reward function timed out, failed or returned -inf.

Leaving such a sample out would spare it any penalty, so a policy could learn to hang its grader instead of being wrong.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from baton_trainer.config import FailureRule, RewardConfig
from baton_trainer.types import Score, Trajectory


def for_training(group: Sequence[Trajectory], config: RewardConfig) -> list[Trajectory]:
    """Applies `reward.on_timeout` and `reward.on_error` to one group. Every reward is then finite or None.

    If every sample timed out, the grader is more likely at fault than the responses, so none gets a reward.
    """
    completed = [trajectory for trajectory in group if not trajectory.has_failed]
    if all(trajectory.score and trajectory.score.timed_out for trajectory in completed):
        return list(group)
    worst = _worst_rewards(completed)
    worst_overall = worst.pop("overall")
    settled = []
    for trajectory in group:
        score = trajectory.score
        rule = "skip" if score is None or trajectory.has_failed else _rule_for(score, config)
        if score is None or rule == "skip":
            settled.append(trajectory)
            continue
        overall = worst_overall if rule == "worst" else float(rule)
        # It gets the other keys too, or a filter on `accuracy` would drop a group whose other samples are all right.
        settled.append(replace(trajectory, score=replace(score, overall=overall, others=worst | score.others)))
    return settled


def for_validation(group: Sequence[Trajectory]) -> list[Trajectory]:
    """Turns -inf into no reward, which a validation counts as the worst of all its samples."""
    settled = []
    for trajectory in group:
        if trajectory.score is not None and trajectory.reward == -math.inf:
            settled.append(replace(trajectory, score=replace(trajectory.score, overall=None)))
        else:
            settled.append(trajectory)
    return settled


def _rule_for(score: Score, config: RewardConfig) -> FailureRule:
    """Returns `skip` for a score that stays as it is."""
    if score.failure and score.overall is None:
        return config.rule_for(score.timed_out)
    return "worst" if score.overall == -math.inf else "skip"


def _worst_rewards(group: Sequence[Trajectory]) -> dict[str, float]:
    """Returns, for each key of the rewards, 0 or the group's lowest finite value if that is less."""
    worst = {"overall": 0.0}
    for trajectory in group:
        for key, value in trajectory.rewards.items():
            if math.isfinite(value):
                worst[key] = min(worst.get(key, 0.0), value)
    return worst
