"""The ranks of one model (policy, critic, reference or teacher): starts them, and gives each its part of a batch."""

import asyncio
import io
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
from prometheus_client import Counter, Gauge, Histogram

from baton.cluster.group import WorkerGroup
from baton.cluster.pool import ResourcePool
from baton.errors import invalid
from baton.model import pretrained
from baton.model.prompts import PromptEncoder
from baton.runtime.device import has_gpu
from baton.serving.metrics import REGISTRY, SECONDS
from baton_trainer.backend import packing, routes
from baton_trainer.backend.device import keep_freed_memory
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.worker import Capabilities, RankWorker
from baton_trainer.types import SegmentTokens, TokenBatch

log = logging.getLogger(__name__)

# A larger batch goes to the ranks in several calls, so that it is never in Ray's object store all at once.
_BYTES_PER_CALL = 256 << 20
Launcher = Callable[[str, BackendSpec], WorkerGroup]


def on_ray(pools: Mapping[str, ResourcePool], coordinator: str, env: Mapping[str, str]) -> Launcher:
    def launch(role: str, spec: BackendSpec) -> WorkerGroup:
        pool = pools.get(role, pools["policy"])
        worker = f"{__name__}:start_worker"
        return WorkerGroup(pool, worker, role, spec, coordinator, name=role, env=env, background=True)

    return launch


def start_worker(role: str, spec: BackendSpec, coordinator: str) -> RankWorker:
    worker = RankWorker(role, spec, coordinator)
    # This call comes after the model has loaded, so that memory freed during loading still goes back to the OS.
    if not has_gpu():
        keep_freed_memory()
    return worker


class RoleRanks:
    """The ranks of one model. It splits each batch among them in a way that the model supports."""

    def __init__(self, role: str, group: WorkerGroup, prompts: PromptEncoder, spec: BackendSpec) -> None:
        self.group = group
        self._role = role
        self._prompts = prompts
        self._budget = spec.trainer.micro_batch_tokens
        context = spec.max_model_len or pretrained.context_length(prompts.config) or 0
        self._episode_tokens = context if spec.holds_whole_context else 0
        self._route_shape: routes.RouteShape | None = None  # None if the model replays no routes.
        # This caches what the model supports, such as packing. The key is whether the batch has images.
        self._capabilities: dict[bool, Capabilities] = {}
        self._image_lengths: dict[tuple[int, int], int] = {}  # An image's token count, by its width and height.

    async def start(self) -> None:
        await self.group.ready
        found = (await self.group.on_all("route_shape"))[0]
        if isinstance(found, str):
            log.warning("the %s trains without routing replay, because %s", self._role, found)
        else:
            self._route_shape = found
        await self._capabilities_for(images=False)

    async def on_all(self, method: str, *args: Any) -> list[Any]:
        with CALLS.labels(method).time():
            return await self.group.on_all(method, *args)

    async def on_shares(self, method: str, batch: TokenBatch, *args: Any) -> list[tuple[list[int], Any]]:
        """Calls `method` on each rank with its part of the batch. Returns each part's sequence indices and result."""
        images = any(segment.images for segment in batch.segments)
        if images and self._capabilities[False].context_ranks > 1:
            raise invalid("trainer.context_parallel: it cannot be used with images")
        caps = await self._capabilities_for(images)
        batch, plan = await asyncio.to_thread(self._prepare, batch, caps)
        results: list[tuple[list[int], Any]] = []
        with CALLS.labels(method).time():
            for part in _in_calls(plan, batch, caps.context_ranks):
                shares = [[batch.select(segments) for segments in share] for share in part]
                # The ranks of a context-parallel group get the same micro-batches, and return the same results.
                repeated = [share for share in shares for _ in range(caps.context_ranks)]
                answers = (await self.group.on_each(method, repeated, caps.packs, *args))[:: caps.context_ranks]
                for share, answer in zip(part, answers, strict=True):
                    results.append(([index for micro_batch in share for index in micro_batch], answer))
        return results

    async def _capabilities_for(self, images: bool) -> Capabilities:
        if images not in self._capabilities:
            caps = self._capabilities[images] = (await self.group.on_all("capabilities", images))[0]
            for remark in caps.remarks:
                log.warning("the %s %s", self._role, remark)
            if caps.why_not_packed:
                log.warning(
                    "the %s takes the plain path%s, one sample a row and no shared prefixes, because %s",
                    *(self._role, " for images" if images else "", caps.why_not_packed),
                )
        return self._capabilities[images]

    def _prepare(self, batch: TokenBatch, caps: Capabilities) -> tuple[TokenBatch, packing.Plan]:
        """Returns the batch with only the records that this model replays, and its split."""
        sequences = [self._sequence(segment) for segment in batch.segments]
        if self._route_shape is None:
            batch = batch.without("routes")
        else:
            batch = routes.ready_to_replay(batch, sequences, self._route_shape)
        if self._role == "critic":
            batch = batch.without("kept_sets")
        return batch, self._plan(sequences, caps)

    def _plan(self, sequences: list[packing.TokenSequence], caps: Capabilities) -> packing.Plan:
        """Context-parallel ranks split each micro-batch, so its token budget is multiplied by their number."""
        ranks = len(self.group) // caps.context_ranks
        budget = self._budget * caps.context_ranks
        if caps.packs:
            return packing.plan_packed(
                sequences, ranks, budget, caps.hidden_size, caps.keys_per_token, self._episode_tokens
            )
        return packing.plan_rows([len(sequence) for sequence in sequences], ranks, budget)

    def _sequence(self, segment: SegmentTokens) -> packing.TokenSequence:
        """Repeats each image placeholder to the image's token count, so that planning sees the true length."""
        prompt = segment.prompt_ids
        placeholder_id = self._prompts.placeholder_id
        if segment.images:
            lengths = [self._image_length(image) for image in segment.images]
            prompt = np.asarray(prompt)
            repeats = np.ones(len(prompt), int)
            repeats[prompt == placeholder_id] = lengths
            prompt = prompt.repeat(repeats)
        return packing.TokenSequence.of(prompt, segment.response_ids, segment.images, placeholder_id)

    def _image_length(self, image: bytes) -> int:
        size = PIL.Image.open(io.BytesIO(image)).size
        if size not in self._image_lengths:
            self._image_lengths[size] = len(
                self._prompts.expand([self._prompts.placeholder_id or 0], [image]).token_ids
            )
        return self._image_lengths[size]


def _in_calls(plan: packing.Plan, batch: TokenBatch, copies: int) -> Iterator[packing.Plan]:
    """Splits the work into RPCs of about `_BYTES_PER_CALL`. In each, all ranks get equally many micro-batches."""
    token_bytes = sum(column.itemsize for column in batch.columns.values())
    start = size = 0
    for end, together in enumerate(zip(*plan, strict=True), 1):
        segments = [batch.segments[index] for micro_batch in together for index in micro_batch]
        size += sum(segment.nbytes + token_bytes * len(segment.response_ids) for segment in segments)
        size += sum(map(len, {image for segment in segments for image in segment.images}))
        if size * copies >= _BYTES_PER_CALL or end == len(plan[0]):
            yield [share[start:end] for share in plan]
            start = end
            size = 0


CALLS = Histogram("baton_trainer_call_seconds", "Work on the ranks.", ["call"], buckets=SECONDS, registry=REGISTRY)
RESTARTS = Counter("baton_trainer_restarts", "Times that the ranks were started again.", registry=REGISTRY)
_TOKENS = Counter("baton_trainer_tokens", "Response tokens trained on.", ["role"], registry=REGISTRY)
_LAST = Gauge("baton_trainer_last_step", "The last optimizer step's metrics.", ["role", "name"], registry=REGISTRY)


def record_metrics(role: str, metrics: dict[str, float]) -> dict[str, float]:
    _TOKENS.labels(role).inc(metrics.get("tokens", 0))
    for name, value in metrics.items():
        _LAST.labels(role, name).set(value)
    return metrics
