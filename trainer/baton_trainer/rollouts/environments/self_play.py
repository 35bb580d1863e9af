"""The policy plays every role of a game. Each role's moves are one trajectory, with a reward and a baseline of its own.

In validation it plays one role, drawn by chance, against the game's `opponent`, if the game has one.
"""

from collections import defaultdict
from typing import Any

from pydantic import Field, PositiveInt

from baton import Generation
from baton.runtime.tasks import resolved
from baton.runtime.user_code import load_function
from baton_trainer.config import Arguments
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task, Trajectory

_GAME = ("roles", "reset", "observe", "act", "should_stop", "rewards")


class _Settings(Arguments):
    """The arguments of the `self_play` environment."""

    game: str
    game_arguments: dict[str, Any] = Field(default_factory=dict)
    max_turns: PositiveInt = 64


class SelfPlay:
    """The environment in which the policy takes turns against itself in a user's game."""

    def __init__(self, **arguments: Any) -> None:
        self._settings = settings = _Settings.of(arguments)
        self._game = load_function(settings.game)
        game = self._game(**settings.game_arguments)
        missing = [name for name in _GAME if not hasattr(game, name)]
        if missing:
            raise ValueError(f"the game {settings.game} lacks {', '.join(missing)}")

    async def __call__(self, task: Task, policy: Policy) -> list[Trajectory]:
        game = self._game(**self._settings.game_arguments)
        moves = defaultdict[str, list[Generation]](list)
        await resolved(game.reset(task))
        own = game.roles if policy.training or not hasattr(game, "opponent") else [policy.random.choice(game.roles)]
        for turn in range(self._settings.max_turns):
            if await resolved(game.should_stop()):
                break
            role = getattr(game, "next_role", None) or game.roles[turn % len(game.roles)]
            if role in own:
                moves[role].append(await policy.generate(await resolved(game.observe(role))))
                move = moves[role][-1].text
            else:
                move = await resolved(game.opponent(role, policy.random))
            await resolved(game.act(role, move))
        rewards = await resolved(game.rewards())
        return [
            policy.trajectory(moves[role], rewards[role], role=role)
            for role in own
            if moves[role] or not policy.training
        ]
