"""The default environment."""

from baton_trainer.data.tasks import Task
from baton_trainer.environments.policy import Policy


async def single_turn(task: Task, policy: Policy) -> None:
    """One reply to the task's prompt. Returning nothing leaves its score to the reward function."""
    await policy.generate()
