"""The one interface that every engine offers, and the choice between them.

An engine samples tokens and names the version that made them. Text, stop strings, labels and
resumption are the replica's work, so they are the same on every engine.
"""

import importlib.metadata
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
import xxhash

from baton.errors import BatonError, Code
from baton.runtime.device import has_gpu
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines.logit_rules import LogitRules

if TYPE_CHECKING:
    from baton.model.prompts import Expanded
    from baton_rollout.served_model import BaseWeights, ServedModel
    from baton_rollout.store import Snapshot

log = logging.getLogger(__name__)

# For each token, the ids and log-probabilities of the likeliest ones in its place. Empty unless asked for.
Likeliest = Sequence[Sequence[tuple[int, float]]]


@dataclass(frozen=True)
class EngineRequest:
    id: int
    token_ids: list[int]
    # The same tokens with their placeholders expanded, if there are images.
    with_images: "Expanded | None"
    max_tokens: int
    # Until this many, neither `stop_ids` nor the model's EOS can be sampled.
    min_tokens: int
    stop_ids: frozenset[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    top_logprobs: int
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    rules: LogitRules | None = None
    # If set, the prompt is scored too, with this many of the likeliest tokens in each place.
    prompt_logprobs: int | None = None


class PromptScore(NamedTuple):
    """The score of one token of a prompt, under the model's unscaled distribution."""

    log_prob: float
    rank: int
    likeliest: Sequence[tuple[int, float]]


class EngineListener(Protocol):
    """Called on the event loop. News of a cancelled request may still arrive."""

    def on_tokens(
        self, request_id: int, token_ids: list[int], log_probs: list[float], version: int, likeliest: Likeliest
    ) -> None: ...

    def on_prompt_scored(self, request_id: int, scores: Sequence[PromptScore]) -> None:
        """It comes before the request's first tokens, and has a score for each token of the prompt but the first."""

    def on_request_failed(self, request_id: int, cause: str, invalid: bool) -> None:
        """`invalid`: the request is at fault, and would fail anywhere."""


class Engine(Protocol):
    base_weights: "BaseWeights"  # It has them once it has started.

    @property
    def failure(self) -> str | None:
        """Why the engine died, if it did."""

    @property
    def batch_size(self) -> int:
        """How many requests it runs at once, when it has started."""

    async def start(self) -> None:
        """Loads the model's own weights, as version 0."""

    async def check_reload(self) -> list[str]:
        """Spoils the parameters, loads `base_weights` as a snapshot, and returns those that are not as they were."""

    def adapter_obstacle(self, ranks: Mapping[str, int]) -> str | None:
        """Why it cannot apply a LoRA adapter that has these ranks on these layers."""

    def submit(self, request: EngineRequest) -> None:
        """Never uses cached state of an earlier version than the one loaded now."""

    def cancel(self, request_id: int) -> None: ...

    async def pause(self) -> None:
        """Returns when no step runs. Requests keep their KV cache."""

    async def load(self, snapshot: "Snapshot") -> None:
        """Only while paused. It replaces every parameter or raises, and the engine is then fit only for `close`.

        An adapter is applied beside `base_weights`.
        """

    async def resume(self) -> None: ...

    @property
    def can_sleep(self) -> bool: ...

    async def sleep(self) -> None:
        """Frees its weights and its cache. It has no requests."""

    async def wake(self, snapshot: "Snapshot | None") -> None:
        """Serves this snapshot from now on, or without one the model's own weights."""

    async def close(self) -> None:
        """Works on a dead or frozen engine too."""


def require_all_loaded(served: "ServedModel", unloaded: Collection[str]) -> None:
    """Otherwise spans would name weights that did not make their tokens. Trying again would not help."""
    if unloaded:
        others = f" and {count - 1} more" if (count := len(set(unloaded))) > 1 else ""
        raise BatonError(cannot_update(served, f"it did not load {min(unloaded)}{others}"), Code.REFUSED)


def cannot_update(served: "ServedModel", cause: str) -> str:
    return f"the engine cannot update model {served.source.name!r} ({served.config.model_type}): {cause}"


def vllm_obstacle() -> str | None:
    builds = importlib.metadata.packages_distributions().get("vllm", [])
    if not builds:
        return "vLLM is not installed (it comes with the `vllm` extra)"
    if not has_gpu() and not any("cpu" in b + importlib.metadata.version(b) for b in builds):
        return "this vLLM is built for CUDA, and no GPU is visible"
    return None


def choose_engine(config: ReplicaConfig) -> str:
    obstacle = None if config.engine == "transformers" else vllm_obstacle()
    if config.engine == "vllm" and obstacle:
        raise ValueError(f"engine vllm cannot run: {obstacle}")
    engine = config.engine if config.engine != "auto" else "transformers" if obstacle else "vllm"
    if engine == "transformers" and config.gpus > 1:
        raise ValueError("tensor_parallel_size above 1 needs engine vllm")
    if config.engine == "auto":
        log.info("engine auto picked %s%s", engine, f": {obstacle}" if obstacle else "")
    return engine


def create_engine(name: str, model: "ServedModel", config: ReplicaConfig, listener: EngineListener) -> Engine:
    if name == "vllm":
        from baton_rollout.engines.vllm_engine import VllmEngine

        return VllmEngine(model, config, listener)
    from baton_rollout.engines.embedded import EmbeddedEngine

    return EmbeddedEngine(model, listener)


@torch.no_grad()
def unrestored_parameters(model: torch.nn.Module, load_base_weights: Callable[[], list[str]]) -> list[str]:
    """`load_base_weights` returns the parameters that it knows it missed. If there are any, the model is unfit."""
    before = _digests(model)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan) if parameter.is_floating_point() else parameter.data.bitwise_not_()
    if missed := load_base_weights():
        return missed
    after = _digests(model)
    return [name for name, digest in before.items() if after.get(name) != digest]


def _digests(model: torch.nn.Module) -> dict[str, int]:
    return {
        name: xxhash.xxh3_64_intdigest(each.data.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
        for name, each in model.named_parameters()
        if each.numel()
    }
