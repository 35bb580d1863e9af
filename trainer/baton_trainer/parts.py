"""The registries of the parts that a config names, and what losses and advantage estimators have in common.

A built-in name stands for a reference such as a user would write. So a part is imported only when it is used.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from baton.runtime.user_code import load_function

LOSSES = {
    "ppo": "baton_trainer.algorithms.losses.ppo:Ppo",
    "gspo": "baton_trainer.algorithms.losses.gspo:Gspo",
    "cispo": "baton_trainer.algorithms.losses.cispo:Cispo",
    "sapo": "baton_trainer.algorithms.losses.sapo:Sapo",
    "cross_entropy": "baton_trainer.algorithms.losses.cross_entropy:CrossEntropy",
}
ADVANTAGES = {
    "grpo": "baton_trainer.algorithms.advantages.grpo:Grpo",
    "grpo_passk": "baton_trainer.algorithms.advantages.grpo_passk:GrpoPassK",
    "rloo": "baton_trainer.algorithms.advantages.rloo:Rloo",
    "reinforce_plus_plus": "baton_trainer.algorithms.advantages.reinforce_plus_plus:ReinforcePlusPlus",
    "remax": "baton_trainer.algorithms.advantages.remax:ReMax",
    "gae": "baton_trainer.algorithms.advantages.gae:Gae",
}
METHODS = {
    "rl": "baton_trainer.algorithms.policy_gradient:PolicyGradient",
    "sft": "baton_trainer.algorithms.supervised:Supervised",
    "distill": "baton_trainer.algorithms.distillation:Distillation",
}
ENVIRONMENTS = {
    "single_turn": "baton_trainer.rollouts.environments.single_turn:SingleTurn",
    "tools": "baton_trainer.rollouts.environments.tools:Tools",
    "terminal": "baton_trainer.rollouts.environments.terminal:Terminal",
    "agent": "baton_trainer.rollouts.environments.agent:Agent",
    "tree_search": "baton_trainer.rollouts.environments.tree_search:TreeSearch",
    "self_play": "baton_trainer.rollouts.environments.self_play:SelfPlay",
    "openenv": "baton_trainer.rollouts.environments.openenv:OpenEnv",
    "verifiers": "baton_trainer.rollouts.environments.verifiers:Verifiers",
}
REWARDS = {
    "math": "baton_trainer.rollouts.rewards.maths:score",
    "code": "baton_trainer.rollouts.rewards.code.scoring:score",
    "reasoning_gym": "baton_trainer.rollouts.rewards.gym:score",
}
SANDBOXES = {
    "bubblewrap": "baton_trainer.rollouts.sandboxes.bubblewrap:Bubblewrap",
    "docker": "baton_trainer.rollouts.sandboxes.docker:Docker",
}
METHOD_BASE_CLASS = "baton_trainer.algorithms.method:Method"
CROSS_ENTROPY = "cross_entropy"  # The loss of supervised fine-tuning.


class Part(BaseModel):
    """A loss or an estimator. Its fields are its settings, and its class variables say what it needs."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, use_attribute_docstrings=True)

    # With a critic, the part's inputs have `values`. With a reference, they have `reference_log_probs`.
    needs_critic: ClassVar[bool] = False
    needs_reference: ClassVar[bool] = False


@functools.cache
def load_part(reference: str) -> Callable[..., Any]:
    """Returns a class or a function. A process keeps the code that it first loaded, even if the file changes."""
    return load_function(reference)
