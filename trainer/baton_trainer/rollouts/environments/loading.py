"""Finding the environment that a config names, and checking it before any model loads."""

import functools
import inspect
import pkgutil
from collections.abc import Awaitable, Callable
from typing import Any, cast

from baton.errors import one_line
from baton.user_code import load_function
from baton_trainer.config import EnvironmentConfig
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task

Play = Callable[[Task, Policy], Awaitable[Any]]

_BUILT_IN = {
    "single_turn": "single_turn:single_turn",
    "tools": "tools:Tools",
    "agent": "agent:Agent",
    "tree_search": "tree_search:TreeSearch",
    "self_play": "self_play:SelfPlay",
    "openenv": "openenv:OpenEnv",
}


def load_environment(config: EnvironmentConfig) -> Play:
    """A class is built once, with the arguments. A function gets them at each call."""
    name, arguments = config.function, config.arguments
    found: Any = pkgutil.resolve_name(f"{__package__}.{_BUILT_IN[name]}") if name in _BUILT_IN else load_function(name)
    try:
        play: Any = found(**arguments) if inspect.isclass(found) else functools.partial(found, **arguments)
        inspect.signature(play).bind("task", "policy")
    except Exception as error:
        raise ValueError(
            f"environment {name} cannot take (task, policy) with its arguments: {one_line(error)}"
        ) from error
    if not inspect.iscoroutinefunction(found.__call__ if inspect.isclass(found) else found):
        raise ValueError(f"environment {name} must be an `async def`, or a class whose `__call__` is one")
    return cast(Play, play)
