"""The one interface that every engine offers, and the choice between them.

An engine samples tokens and names the version that made them. Text, stop strings and
resumption are the replica's work, so they are the same on every engine.
"""

import importlib.metadata
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import xxhash
from numpy.typing import NDArray

from baton.errors import BatonError, Code
from baton.replay import KeptSets
from baton.runtime.device import has_gpu
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines.logit_rules import LogitRules

if TYPE_CHECKING:
    from baton.model.prompts import Expanded
    from baton_rollout.served_model import BaseWeights, ServedModel
    from baton_rollout.snapshot import Snapshot
    from baton_rollout.weight_files import WeightFiles

log = logging.getLogger(__name__)

# For each token, the top (id, log-prob) pairs at its position. Empty unless requested.
TopLogprobs = Sequence[Sequence[tuple[int, float]]]


@dataclass(frozen=True)
class EngineRequest:
    """What an engine needs to sample one attempt at a response."""

    id: int
    token_ids: list[int]
    # For a prompt with images, this is the prompt with each image placeholder expanded to the image's tokens.
    with_images: "Expanded | None"
    max_tokens: int
    # Before this many tokens, neither `stop_ids` nor EOS can be sampled.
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
    # If set, the prompt is scored too, with this many top tokens at each position.
    prompt_logprobs: int | None = None
    # If set, an engine that records a mixture's routes reports them, and may leave out those before this position.
    routes_from: int | None = None
    returns_kept_sets: bool = False


class Recorded(NamedTuple):
    """What an engine reports beside new tokens, for the trainer to replay."""

    # [positions, layers, choices], up to the position that gave the last of the tokens.
    experts: NDArray[Any] | None = None
    kept_sets: KeptSets | None = None


class PromptScore(NamedTuple):
    """One prompt token's log-prob and rank, before temperature or any other sampling setting is applied."""

    log_prob: float
    rank: int
    likeliest: Sequence[tuple[int, float]]


class EngineListener(Protocol):
    """Engines call these methods on the event loop, possibly even for a cancelled request."""

    def on_tokens(
        self,
        request_id: int,
        token_ids: list[int],
        log_probs: list[float],
        version: int,
        likeliest: TopLogprobs,
        recorded: Recorded,
    ) -> None: ...

    def on_prompt_scored(self, request_id: int, scores: Sequence[PromptScore]) -> None:
        """Called before the request's first tokens, with a score for each prompt token but the first."""

    def on_request_failed(self, request_id: int, cause: str, invalid: bool) -> None:
        """Reports a request that the engine could not run. If it is `invalid`, it would fail on any replica."""


class Engine(Protocol):
    """Samples tokens from one model, whose weights can be replaced while it is paused."""

    base_weights: "BaseWeights"
    weight_files: "WeightFiles"

    @property
    def failure(self) -> str | None:
        """Why the engine died, if it did."""

    @property
    def batch_size(self) -> int:
        """How many requests the started engine runs at once."""

    @property
    def can_force_tokens(self) -> bool:
        """Whether the started engine follows `LogitRules.forced_ids`."""

    async def start(self) -> None:
        """Loads the model's own weights, as version 0."""

    async def check_reload(self) -> list[str]:
        """Tests reloading: corrupts the parameters, loads `base_weights`, and names those not restored."""

    def why_adapter_is_refused(self, ranks: Mapping[str, int]) -> str | None:
        """Returns why the engine cannot apply a LoRA adapter, or None. `ranks` maps each layer to its LoRA rank."""

    def submit(self, request: EngineRequest) -> None:
        """Starts a request, which must not reuse a prefix that was cached under older weights."""

    def cancel(self, request_id: int) -> None: ...

    async def has_mapped(self, snapshot: "Snapshot") -> bool:
        """Begins to map and page-lock the snapshot's slot while generation goes on. Returns whether that has ended."""

    async def pause(self) -> None:
        """Returns once no forward pass is running. Paused requests keep their KV cache."""

    async def load(self, snapshot: "Snapshot") -> None:
        """Replaces every parameter of the paused engine, or raises, after which only `close` may be called.

        If the snapshot is a LoRA adapter, it is applied on top of the base weights.
        """

    async def resume(self) -> None: ...

    @property
    def can_sleep(self) -> bool: ...

    async def sleep(self) -> None:
        """Frees the weights and the KV cache. No request may be running."""

    async def wake(self, snapshot: "Snapshot | None") -> None:
        """Leaves sleep and loads the published weights `snapshot`, or the base weights if it is None."""

    async def close(self) -> None:
        """Shuts the engine down, even if it has died or hangs."""


def require_all_loaded(served: "ServedModel", unloaded: Collection[str]) -> None:
    """Raises if any parameter was not loaded, since the engine would then serve a mix of two weight versions."""
    if unloaded:
        count = len(set(unloaded))
        others = f" and {count - 1} more" if count > 1 else ""
        raise BatonError(cannot_update(served, f"it did not load {min(unloaded)}{others}"), Code.REFUSED)


def cannot_update(served: "ServedModel", cause: str) -> str:
    return f"the engine cannot update model {served.source.name!r} ({served.config.model_type}): {cause}"


def why_vllm_cannot_run() -> str | None:
    builds = importlib.metadata.packages_distributions().get("vllm", [])
    if not builds:
        return "vLLM is not installed (it comes with the `vllm` extra)"
    if not has_gpu() and not any("cpu" in build + importlib.metadata.version(build) for build in builds):
        return "this vLLM is built for CUDA, and no GPU is visible"
    return None


def choose_engine(config: ReplicaConfig) -> str:
    reason = None if config.engine == "transformers" else why_vllm_cannot_run()
    engine = engine_for(config, reason)
    if config.engine == "auto":
        log.info("engine auto picked %s%s", engine, f": {reason}" if reason else "")
    return engine


def engine_for(config: ReplicaConfig, why_no_vllm: str | None) -> str:
    """Returns the engine for any machine. `why_no_vllm` is None if vLLM can run there."""
    if config.engine == "vllm" and why_no_vllm:
        raise ValueError(f"engine vllm cannot run: {why_no_vllm}")
    engine = "transformers" if why_no_vllm or config.engine == "transformers" else "vllm"
    if engine == "transformers" and config.gpus > 1:
        raise ValueError("tensor_parallel_size above 1 needs engine vllm")
    if engine == "transformers" and config.quantization:
        cause = why_no_vllm or "engine is transformers"
        raise ValueError(f"rollout.quantization: fp8 needs vLLM on a GPU, but {cause}")
    return engine


def create_engine(name: str, model: "ServedModel", config: ReplicaConfig, listener: EngineListener) -> Engine:
    if name == "vllm":
        from baton_rollout.engines.vllm_engine import VllmEngine

        return VllmEngine(model, config, listener)
    from baton_rollout.engines.embedded import EmbeddedEngine

    return EmbeddedEngine(model, listener)


@torch.no_grad()
def unrestored_parameters(model: torch.nn.Module, load_base_weights: Callable[[], list[str]]) -> list[str]:
    """Corrupts every parameter, calls `load_base_weights`, and returns the names of those it did not restore."""
    before = _digests(model)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.fill_(torch.nan)
        else:
            parameter.data.bitwise_not_()
    missed = load_base_weights()
    if missed:
        return missed
    after = _digests(model)
    return [name for name, digest in before.items() if after.get(name) != digest]


def _digests(model: torch.nn.Module) -> dict[str, int]:
    digests = {}
    for name, parameter in model.named_parameters():
        if parameter.numel():
            raw_bytes = parameter.data.contiguous().view(-1).view(torch.uint8)
            digests[name] = xxhash.xxh3_64_intdigest(raw_bytes.cpu().numpy().data)
    return digests
