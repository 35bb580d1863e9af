"""What a command wants to run, and the sizes of its models."""

import functools
from dataclasses import dataclass
from typing import Any, Self

from baton.model import pretrained
from baton_launcher.config.run_config import RunConfig
from baton_rollout.memory import ServedSizes
from baton_rollout.served_model import served_length
from baton_trainer.backend.memory import Samples
from baton_trainer.backend.sizes import ModelSize
from baton_trainer.backend.spec import BackendSpec


@dataclass(frozen=True)
class Workload:
    """Which services to start, and what they must hold. Only an estimate of memory reads the models' configs."""

    spec: BackendSpec
    longest_prompt: int  # This token count is 0 if no dataset was read, as under `baton up`.
    replicas: bool
    trainer: bool
    is_run: bool  # True if the services serve only a run in the launcher's process, and False if they serve others.
    joins_a_fleet: bool = False

    @classmethod
    def of(cls, config: RunConfig, longest_prompt: int = 0, trainer: bool = True, is_run: bool = True) -> Self:
        joins_a_fleet = config.coordinator is not None
        return cls(config.backend_spec(), longest_prompt, config.starts_replicas, trainer, is_run, joins_a_fleet)

    @functools.cached_property
    def model(self) -> Any:
        """The policy's transformers config."""
        return pretrained.load_config(self.spec.source_of("policy"))

    @functools.cached_property
    def served_sizes(self) -> ServedSizes:
        return ServedSizes.of(self.model)

    @functools.cached_property
    def sizes(self) -> dict[str, ModelSize]:
        roles = list(self.spec.roles) if self.trainer else ["policy"]
        return {role: ModelSize.of(pretrained.load_config(self.spec.source_of(role))) for role in roles}

    @property
    def needs_machines(self) -> bool:
        return self.replicas or self.trainer

    @property
    def trains(self) -> bool:
        """Whether this is a training run that starts its own trainer and, if it needs any, its own replicas."""
        return self.is_run and self.trainer and not self.joins_a_fleet

    def context(self, config: RunConfig) -> int:
        return served_length(config.model, self.model, config.rollout)

    def samples(self, config: RunConfig) -> Samples:
        prompts = config.batch.mini_batch_prompts or config.batch.prompts
        if not config.generates:  # Under SFT, `longest_prompt` is a whole conversation.
            return Samples(1, max(self.longest_prompt - 1, 1), 1, prompts)
        response = self.context(config) - self.longest_prompt if config.has_episodes else config.sampling.max_tokens
        return Samples(self.longest_prompt, response, config.batch.group_size, prompts)
