"""Describes a replica's model without loading it, and reads the base weights from the model's files."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from safetensors import safe_open

from baton.model import adapter, pretrained
from baton.model.expert_lora import ExpertMatrix
from baton.model.prompts import PromptEncoder
from baton.model.stored import StoredTensors
from baton.runtime import phases, tasks
from baton.types import ModelSource
from baton.weights.capturing import lora
from baton.weights.capturing.checksum import bit_sums, checksum
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import Shard
from baton.weights.snapshot.layout import Layout
from baton_rollout.config import ReplicaConfig
from baton_rollout.grammars import Grammars
from baton_rollout.text import TokenBytes

# With these values of `load_format`, the engine would download the weight files anyway.
_FROM_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors")


class BaseWeights:
    """The model's weight files. They stay mapped, so replacing or removing their folder changes nothing."""

    def __init__(self, layout: Layout, files: Mapping[str, str]) -> None:
        self.files = dict(files)
        self._layout = layout
        self._opened: dict[str, Any] = {path: safe_open(path, "pt") for path in set(files.values())}
        self._names = []  # The name under which the files hold each tensor of the layout, or "".
        for spec in layout.specs:
            stored = [name for name in (spec.name, *spec.aliases) if name in files]
            self._names.append(stored[0] if stored else "")

    @functools.cached_property
    def why_unreadable(self) -> str | None:
        for spec, name in zip(self._layout.specs, self._names, strict=True):
            if not name or tuple(self._opened[self.files[name]].get_slice(name).get_shape()) != spec.shape:
                return f"the model's own files do not hold {spec.name} as safetensors, under that name and shape"
        return None

    def tensors(self, aliases: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each tensor in its file's dtype, since an engine may keep some above the serving precision."""
        names = phases.altered("base tensor names", self._names)
        for spec, name in zip(self._layout.specs, names, strict=True):
            tensor = self._opened[self.files[name]].get_tensor(name)
            yield spec.name, tensor
            if aliases:
                for alias in spec.aliases:
                    yield alias, tensor

    @functools.cached_property
    def checksum(self) -> tasks.Pending[str]:
        """A checksum of the model's files, to check that a LoRA adapter was trained on these base weights."""
        shards = (Shard.whole(name, tensor) for name, tensor in self.tensors(aliases=False))
        return tasks.in_daemon_thread(lambda: checksum(self._layout, [bit_sums(self._layout, shards)]))


@dataclass(frozen=True)
class ServedModel:
    """All that a replica knows of its model without loading the weights."""

    source: ModelSource
    config: Any
    tokenizer: Any
    token_bytes: TokenBytes
    grammars: Grammars
    prompts: PromptEncoder
    dtype: torch.dtype
    layout: Layout
    linear_layers: dict[str, str]  # Maps a layer's saved name to its path in a transformers model.
    expert_matrices: dict[str, ExpertMatrix]  # By their paths in a transformers model.
    float32_constants: dict[str, str]  # Such as a router's bias. Maps a transformers model's names to saved ones.
    vocab_size: int
    eos_ids: frozenset[int]
    # These special tokens are always dropped from decoded text. Tool-call and reasoning markers are not among them.
    unmarked_ids: frozenset[int]
    max_len: int
    default_max_tokens: int | None

    @classmethod
    def read(cls, model: str | ModelSource, settings: ReplicaConfig) -> Self:
        source = settings.model_source(model)
        prompts = PromptEncoder(source, settings.image_options)
        config = prompts.config
        tokenizer = prompts.tokenizer
        dtype = pretrained.compute_dtype(settings.dtype, config)
        max_len = served_length(source.name, config, settings)
        stored = StoredTensors.of(source, download=settings.vllm.get("load_format", "auto") in _FROM_SAFETENSORS)
        names = SavedNames(config, stored.shapes)
        return cls(
            source=source,
            config=config,
            tokenizer=tokenizer,
            token_bytes=TokenBytes(tokenizer),
            grammars=Grammars(tokenizer, config.get_text_config().vocab_size, prompts.end_ids),
            prompts=prompts,
            dtype=dtype,
            layout=names.layout(dtype, stored.precise),
            linear_layers=names.linear_layers(),
            expert_matrices=names.expert_matrices(),
            float32_constants=names.float32_constants(stored.precise),
            vocab_size=config.get_text_config().vocab_size,
            eos_ids=prompts.end_ids,
            unmarked_ids=prompts.unmarked_ids(prompts.chat_format),
            max_len=max_len,
            default_max_tokens=settings.default_max_tokens,
        )

    def own_adapter(self) -> dict[str, torch.Tensor]:
        """If the model is a peft adapter's folder, returns what version 0 applies, in the form of a snapshot."""
        return lora.snapshot_of(adapter.read_layers(self.source, self.linear_layers, self.expert_matrices).values())

    def open_base_weights(self) -> BaseWeights:
        is_quantized = getattr(self.config, "quantization_config", None)
        return BaseWeights(
            self.layout, {} if is_quantized else pretrained.safetensors_files(self.source, download=False)
        )


def served_length(name: str, config: Any, settings: ReplicaConfig) -> int:
    limit = pretrained.context_length(config)
    max_len = settings.max_model_len or limit
    if max_len is None:
        raise ValueError(f"model {name!r} does not state its context length; set max_model_len")
    if limit and max_len > limit and "hf_overrides" not in settings.vllm:
        raise ValueError(f"max_model_len is {max_len}, but model {name!r} has a context of {limit}")
    return max_len
