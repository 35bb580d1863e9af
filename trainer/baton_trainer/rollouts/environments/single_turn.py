"""The default environment."""

from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task


class SingleTurn:
    """Generates one reply, which the reward function then scores."""

    needs_reward = True

    async def __call__(self, task: Task, policy: Policy) -> None:
        await policy.generate()
