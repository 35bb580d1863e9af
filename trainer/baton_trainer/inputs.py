"""What a run reads and checks before any weights load."""

from dataclasses import dataclass
from typing import Any, Self

from baton import models
from baton.prompts import PromptEncoder
from baton_trainer.algorithms.advantages import estimator
from baton_trainer.algorithms.losses import policy_loss
from baton_trainer.config import TrainingConfig
from baton_trainer.data.tasks import Tasks
from baton_trainer.service.micro_batch import can_pack
from baton_trainer.trackers import require_installed


@dataclass(frozen=True)
class Inputs:
    model_config: Any
    train: Tasks | None
    held_out: Tasks | None

    @classmethod
    def read(cls, config: TrainingConfig, max_model_len: int | None, training: bool) -> Self:
        needed = "train" if training else "validation"
        if getattr(config.data, needed) is None:
            raise ValueError(f"data.{needed}: it is not set")
        require_installed(config.logging)
        estimator(config.advantage.function)
        policy_loss(config.loss.function)
        encoder = PromptEncoder(config.model, config.image_options)
        if config.trainer.critic.model:
            models.load_config(config.trainer.critic.model)
        if config.trainer.packing and not can_pack(encoder.config):
            raise ValueError("trainer.packing: this model's packed samples would attend to each other")
        data = config.data
        if config.reward.function == "math":  # It cannot do without an answer.
            data = data.model_copy(update={"answer_key": data.answer_key or "answer"})
        context = max_model_len or models.context_length(encoder.config) or 2**31

        def open_tasks(source: str | None, split: str, response_tokens: int) -> Tasks | None:
            if source is None:
                return None
            if response_tokens >= context:
                raise ValueError(f"max_tokens is {response_tokens}, which leaves no prompt in a context of {context}")
            limit = min(config.data.max_prompt_tokens or context, context - response_tokens)
            return Tasks(source, split, data, encoder, limit)

        return cls(
            encoder.config,
            open_tasks(config.data.train if training else None, "train", config.sampling.max_tokens),
            open_tasks(
                config.data.validation, "validation", config.validation.max_tokens or config.sampling.max_tokens
            ),
        )
