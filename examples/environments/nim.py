"""Nim with one pile: take one stone or two, and whoever takes the last wins. Any other move loses."""

import random
import re
from typing import Any


class Nim:
    """The game of Nim, for two roles that take turns."""

    roles = ("first", "second")

    def __init__(self, prompt: str = "You may take 1 or 2. You take 1. You take 2. Left: {}. You take") -> None:
        self.prompt = prompt

    def reset(self, task: Any) -> None:
        self.stones = int(task.row["stones"])
        self.winner: str | None = None

    def observe(self, role: str) -> str:
        return self.prompt.format(self.stones)

    def act(self, role: str, move: str) -> None:
        number = re.search(r"\d+", move)
        taken = int(number[0]) if number else 0
        if taken not in (1, 2):
            self.winner = next(other for other in self.roles if other != role)
        elif taken >= self.stones:
            self.winner = role
        self.stones -= taken

    def should_stop(self) -> bool:
        return self.winner is not None

    def rewards(self) -> dict[str, float]:
        return {role: float(role == self.winner) for role in self.roles}

    def opponent(self, role: str, chance: random.Random) -> str:
        """Validation plays against this, so its reward is the win rate against a random player."""
        return chance.choice("12")
