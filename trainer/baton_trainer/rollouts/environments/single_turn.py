"""The default environment."""

from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task


async def single_turn(task: Task, policy: Policy) -> None:
    """One reply to the task's prompt. Returning nothing leaves its score to the reward function."""
    await policy.generate()
