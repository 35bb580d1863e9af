"""What a replica knows of its model without loading the weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from baton import models
from baton.weights.layout import Layout
from baton.weights.saved_names import SavedNames
from baton_rollout.config import ReplicaConfig


@dataclass(frozen=True)
class ServedModel:
    name: str
    config: Any
    tokenizer: Any
    dtype: torch.dtype
    layout: Layout
    vocab_size: int
    eos_ids: frozenset[int]
    max_len: int
    default_max_tokens: int | None

    @classmethod
    def read(cls, name: str, settings: ReplicaConfig) -> Self:
        config, tokenizer = models.load_config(name), models.load_tokenizer(name)
        dtype = _served_dtype(settings.dtype, config)
        limit = models.context_length(config)
        max_len = settings.max_model_len or limit
        if max_len is None:
            raise ValueError(f"model {name!r} does not state its context length; set max_model_len")
        if limit and max_len > limit and "hf_overrides" not in settings.vllm:
            raise ValueError(f"max_model_len is {max_len}, but model {name!r} has a context of {limit}")
        return cls(
            name=name,
            config=config,
            tokenizer=tokenizer,
            dtype=dtype,
            layout=SavedNames(config).layout(dtype),
            vocab_size=config.get_text_config().vocab_size,
            eos_ids=models.eos_token_ids(name, config, tokenizer),
            max_len=max_len,
            default_max_tokens=settings.default_max_tokens,
        )


def _served_dtype(setting: str, config: Any) -> torch.dtype:
    if setting != "auto":
        return models.DTYPES[setting]
    saved: torch.dtype = config.dtype or torch.float32
    if saved == torch.bfloat16 and models.bfloat16_is_fast():
        return saved
    return torch.float16 if saved == torch.float16 and torch.cuda.is_available() else torch.float32
