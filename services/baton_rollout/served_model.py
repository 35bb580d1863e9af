"""What a replica knows of its model without loading the weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from baton import models
from baton.prompts import PromptEncoder
from baton.types import ModelSource
from baton.weights.layout import Layout
from baton.weights.saved_names import SavedNames
from baton_rollout.config import ReplicaConfig
from baton_rollout.grammars import Grammars
from baton_rollout.own_weights import OwnWeights
from baton_rollout.text import TokenBytes


@dataclass(frozen=True)
class ServedModel:
    source: ModelSource
    config: Any
    tokenizer: Any
    token_bytes: TokenBytes
    grammars: Grammars
    prompts: PromptEncoder
    dtype: torch.dtype
    layout: Layout
    linear_layers: dict[str, str]  # By saved name, each one's path in a transformers model.
    vocab_size: int
    eos_ids: frozenset[int]
    unmarked_ids: frozenset[int]  # The special tokens that even a text with the chat format's markup leaves out.
    max_len: int
    default_max_tokens: int | None

    @classmethod
    def read(cls, model: str | ModelSource, settings: ReplicaConfig) -> Self:
        source = settings.model_source(model)
        prompts = PromptEncoder(source, settings.image_options)
        config, tokenizer = prompts.config, prompts.tokenizer
        dtype = models.compute_dtype(settings.dtype, config)
        max_len = served_length(source.name, config, settings)
        names = SavedNames(config)
        return cls(
            source=source,
            config=config,
            tokenizer=tokenizer,
            token_bytes=TokenBytes(tokenizer),
            grammars=Grammars(tokenizer, config.get_text_config().vocab_size, prompts.end_ids),
            prompts=prompts,
            dtype=dtype,
            layout=names.layout(dtype),
            linear_layers=names.linear_layers(),
            vocab_size=config.get_text_config().vocab_size,
            eos_ids=prompts.end_ids,
            unmarked_ids=prompts.unmarked_ids(prompts.chat_format),
            max_len=max_len,
            default_max_tokens=settings.default_max_tokens,
        )

    def open_own_weights(self) -> OwnWeights:
        """Only the files that an engine has already downloaded are looked for."""
        is_quantized = getattr(self.config, "quantization_config", None)
        return OwnWeights(self.layout, {} if is_quantized else models.safetensors_files(self.source, download=False))


def served_length(name: str, config: Any, settings: ReplicaConfig) -> int:
    """The most tokens that a prompt and its response may have. Raises ValueError if the model cannot take them."""
    limit = models.context_length(config)
    max_len = settings.max_model_len or limit
    if max_len is None:
        raise ValueError(f"model {name!r} does not state its context length; set max_model_len")
    if limit and max_len > limit and "hf_overrides" not in settings.vllm:
        raise ValueError(f"max_model_len is {max_len}, but model {name!r} has a context of {limit}")
    return max_len
