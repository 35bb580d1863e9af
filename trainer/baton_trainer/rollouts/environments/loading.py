"""Loads an environment, and reads what it declares about itself."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from baton.errors import one_line
from baton.runtime.user_code import load_function
from baton_trainer.config import EnvironmentConfig
from baton_trainer.data.tables import ListRows
from baton_trainer.data.tasks import Tasks
from baton_trainer.parts import ENVIRONMENTS
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task


@dataclass(frozen=True)
class LoadedEnvironment:
    """An environment's function. The other fields are the attributes of the same names, which it need not have."""

    play: Callable[[Task, Policy], Awaitable[Any]]
    needs_reward: bool = False  # Whether the reward function scores every sample, and so must work from the start.
    needs_sandbox: bool = False
    offers_tools: bool = False
    columns: Collection[str] = ()  # The columns of a row that it reads.
    # It gets each split before the run starts, and raises ValueError if it cannot play its rows.
    check_rows: Callable[[Tasks], None] | None = None
    list_rows: ListRows | None = None  # The environment's own tasks, for the data source `environment`.


def load_environment(config: EnvironmentConfig) -> LoadedEnvironment:
    """`config.arguments` go to a class's constructor or to each call of a function."""
    name = config.function
    arguments = config.arguments
    found: Any = load_function(ENVIRONMENTS.get(name, name))
    try:
        function: Any = found(**arguments) if inspect.isclass(found) else functools.partial(found, **arguments)
        inspect.signature(function).bind("task", "policy")
    except Exception as error:
        raise ValueError(
            f"environment {name} cannot take (task, policy) with its arguments: {one_line(error)}"
        ) from error
    if not inspect.iscoroutinefunction(found.__call__ if inspect.isclass(found) else found):
        raise ValueError(f"environment {name} must be an `async def`, or a class whose `__call__` is one")
    declared: Mapping[str, Any] = {
        attribute: getattr(function, attribute)
        for attribute in ("needs_reward", "needs_sandbox", "offers_tools", "columns", "check_rows", "list_rows")
        if hasattr(function, attribute)
    }
    return LoadedEnvironment(function, **declared)
