"""The training backend: it starts each model's ranks, passes calls to them, and restarts them if one fails.

Calls run one at a time, and to their end even if the caller is cancelled.
"""

import asyncio
import dataclasses
import io
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import PIL.Image

from baton.cluster.group import WorkerFailure
from baton.errors import BatonError, Code, invalid
from baton.model.prompts import PromptEncoder
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton.types import UpdateReport
from baton_trainer.algorithms import skipping
from baton_trainer.backend import bases
from baton_trainer.backend.checkpoint import Checkpoint, CheckpointFiles
from baton_trainer.backend.lora import targets_for
from baton_trainer.backend.role import RESTARTS, Launcher, RoleRanks, record_metrics
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.types import Array, Loss, Metrics, Role, SegmentTokens, TokenBatch

log = logging.getLogger(__name__)
T = TypeVar("T")

# These metrics are summed over the ranks. All others are averaged over the tokens that were computed.
_SUMS = ("loss", "tokens/total", "tokens/computed")
_POLL_SECONDS = 0.1


class RankBackend:
    """A `Backend` on FSDP ranks. It runs one call at a time, and restarts the ranks from a checkpoint if one dies."""

    def __init__(self, spec: BackendSpec, launch: Launcher, clock: Callable[[], float] = time.perf_counter) -> None:
        self.spec = spec
        self.bases: dict[str, bases.Base] = {}  # This names the content that each role's ranks loaded.
        self.optimizer_steps = 0
        self.is_fresh = True  # True until the first backward pass or checkpoint load.
        self._roles: dict[str, RoleRanks] = {}
        self._prompts: dict[str, PromptEncoder] = {}
        self._launch = launch
        self._clock = clock
        self._is_offloaded = False
        self._failed_while_offloaded: WorkerFailure | None = None
        self._one_at_a_time = asyncio.Lock()
        self._tokens: Counter[str] = Counter()  # How many tokens each model's accumulated gradient covers.
        self._last_checkpoint: Path | None = None
        self._last_version: int | None = None
        self._captured_steps: int | None = None
        self._one_update_at_a_time = asyncio.Lock()
        self._lora_targets: list[str] = []
        self._one_save_at_a_time = asyncio.Lock()
        # When a rank fails in the background, all ranks restart. The next call raises this error to say so.
        self._unreported: BatonError | None = None

    async def start(self) -> None:
        self.close()
        await tasks.in_daemon_thread(self._name_bases)
        await self._require_bases_unchanged(self.bases)
        spec = self.spec
        self._is_offloaded = False
        self._failed_while_offloaded = None
        sources = {spec.model_of(role): spec.source_of(role) for role in spec.roles}
        self._prompts = await tasks.in_daemon_thread(
            lambda: {name: PromptEncoder(source, spec.image_options) for name, source in sources.items()}
        )
        policy = spec.source_of("policy")
        self._lora_targets = await tasks.in_daemon_thread(lambda: targets_for(policy, spec.trainer.lora))
        self._roles = {
            role: RoleRanks(role, self._launch(role, spec), self._prompts[spec.model_of(role)], spec)
            for role in spec.roles
        }
        await tasks.all_of(ranks.start() for ranks in self._roles.values())
        try:  # A folder may also be replaced while the ranks read it.
            await self._require_bases_unchanged(self.bases)
        except BatonError:
            self.close()  # No later call may train or save what these ranks loaded.
            raise
        self.optimizer_steps = 0
        self._last_version = None
        self._tokens.clear()

    async def start_from_scratch(self, spec: BackendSpec) -> None:
        """Restarts the ranks with `spec` and the untrained model, or with the old spec if that fails."""
        async with self._one_at_a_time:
            if self.is_fresh and spec == self.spec and self.bases == await asyncio.to_thread(bases.identify_all, spec):
                return
            earlier = self.spec
            self.spec = spec
            self.is_fresh = True
            self._last_checkpoint = self._unreported = None
            try:
                self.bases = {}
                await self.start()
            except (BatonError, ValueError) as failure:
                self.spec = earlier
                self.bases = {}
                await self.start()
                raise BatonError(f"the trainer cannot run this config: {failure}", Code.REFUSED) from failure

    def close(self) -> None:
        for ranks in self._roles.values():
            ranks.group.kill()

    async def forward(self, batch: TokenBatch, role: Role = "policy", temperature: float = 1.0) -> Array:
        adapter_off = role == "reference" and role not in self._roles and bool(self.spec.trainer.lora.rank)

        if adapter_off:  # The routes are the policy's, and the reference has its own.
            batch = batch.without("routes")

        async def work() -> Array:
            ranks = self._roles["policy" if adapter_off else role]
            column = np.zeros(batch.offsets[-1], np.float32)
            for segments, values in await ranks.on_shares(
                "forward", TokenBatch(batch.segments), temperature, adapter_off
            ):
                column[batch.token_indices(segments)] = values
            return column

        return await self._run(work)

    async def forward_backward(self, batch: TokenBatch, loss: Loss) -> Metrics:
        return await self._run(lambda: self._forward_backward(batch, loss))

    async def optim_step(self, learning_rate: float, role: Role = "policy", divisor: float = 1.0) -> Metrics:
        async def work() -> Metrics:
            has_gradient = self._tokens.pop(role, 0) > 0
            norm = (await self._roles[role].on_all("optim_step", learning_rate, has_gradient, divisor))[0]
            skipped = not (math.isfinite(norm) and has_gradient)
            if role == "policy" and not skipped:
                self.optimizer_steps += 1
            return record_metrics(role, {"grad_norm": norm, "skipped": float(skipped)})

        return await self._run(work)

    async def discard_gradient(self) -> None:
        async def work() -> None:
            self._tokens.pop("policy", 0)
            await self._roles["policy"].on_all("optim_step", 0.0, False)

        if "policy" in self._tokens:
            await self._run(work)

    async def publish(
        self, global_steps: int | None, interrupt: str, again: bool = False, begin_first: bool = False
    ) -> Awaitable[UpdateReport]:
        """With `begin_first`, the replicas are asked before the capture, so a refused update costs none."""
        captured = asyncio.Event()

        async def capture() -> RoleRanks:
            if not (again and await self._has_capture()):
                _rank0_result(await self._on_policy("capture", begin_first))
            self._captured_steps = global_steps
            return self._roles["policy"]

        async def update() -> UpdateReport:
            async with self._one_update_at_a_time:
                policy = await self._run(capture)
                captured.set()
                return await self._send(policy, interrupt)

        return await tasks.detached_after(captured, update())

    async def wait_for(self, background_work: Awaitable[T]) -> T:
        """If the ranks restart during the work, this raises, and so the next call does not report it again."""
        try:
            return await background_work
        except BatonError as error:
            if error is self._unreported:
                self._unreported = None
            raise

    async def republish(self, lost_version: int) -> None:
        """Sends the latest weight snapshot again, after every replica that had it was lost."""
        async with self._one_update_at_a_time:
            try:
                if self._last_version is not None and self._last_version <= lost_version:
                    policy = self._roles["policy"]
                    if await self._run_background(self._has_capture):
                        log.warning("no replica holds version %d any more; publishing again", lost_version)
                        await self._send(policy, "abort")
            except BatonError as error:
                log.warning("could not publish again: %s", error)

    async def save(self, folder: os.PathLike[str], notes: Mapping[str, Any]) -> Awaitable[None]:
        copied = asyncio.Event()
        return await tasks.detached_after(copied, self._save(Path(folder), notes, copied))

    async def load(self, folder: os.PathLike[str]) -> None:
        await self._run(lambda: self._load(Path(folder)))

    async def save_model(self, folder: os.PathLike[str]) -> None:
        await self._require_bases_unchanged(["policy"])
        _check_written(Path(folder), await self._run(lambda: self._on_policy("save_model", Path(folder))))

    async def offload(self) -> None:
        async def work() -> None:
            await tasks.all_of(ranks.on_all("offload") for ranks in self._roles.values())
            self._is_offloaded = True

        await self._run(work)

    def prompts_of(self, role: Role) -> PromptEncoder:
        return self._prompts[self.spec.model_of(role)]

    async def count_optimizer_steps(self) -> int:
        return self.optimizer_steps

    def _name_bases(self) -> None:
        """Ranks that start again must load what they loaded at first, so a base is named only once."""
        self.spec = dataclasses.replace(self.spec, commits=bases.hub_commits(self.spec))
        self.bases = self.bases or bases.identify_all(self.spec)

    async def _require_bases_unchanged(self, roles: Iterable[str]) -> None:
        for role in roles:
            found = await asyncio.to_thread(bases.identify, self.spec.source_of(role))
            try:
                self.bases[role].require_same(found, f"the {role}")
            except ValueError as error:
                raise BatonError(str(error), Code.REFUSED) from None

    async def _forward_backward(self, batch: TokenBatch, loss: Loss) -> Metrics:
        self.is_fresh = False
        ranks = self._roles[loss.role]
        began = self._clock()
        computed, skipped = await asyncio.to_thread(_without_skipped, batch, loss)
        skipped_tokens = await asyncio.to_thread(_count_tokens, skipped, self.prompts_of(loss.role))
        sums: Counter[str] = Counter()
        for _, part in await ranks.on_shares("forward_backward", computed, loss):
            sums.update(part)
        seconds = self._clock() - began

        metrics: Metrics = {}
        # This is how long one card would take for the model's FLOPs. Only ranks on a known GPU report it.
        if "seconds_at_peak" in sums:
            metrics["trainer/mfu"] = sums.pop("seconds_at_peak") / len(ranks.group) / seconds
            metrics["trainer/seconds"] = seconds
        averaged_tokens = max(int(computed.columns["loss_mask"].sum()), 1)
        for name, value in sums.items():
            metrics[name] = value if name in _SUMS else value / averaged_tokens
        metrics["tokens/total"] += skipped_tokens
        metrics["samples/skipped"] = len(skipped)
        tokens = int(batch.columns["loss_mask"].sum())
        self._tokens[loss.role] += tokens
        return record_metrics(loss.role, metrics | {"tokens": tokens})

    async def _on_policy(self, method: str, *args: Any) -> list[Any]:
        outcomes = await self._roles["policy"].on_all(method, *args)
        if self.spec.trainer.lora.rank:
            for warning in (await self._roles["policy"].group.on_all("take_warnings"))[0]:
                log.warning("%s", warning)
        return outcomes

    async def _has_capture(self) -> bool:
        return all(await self._roles["policy"].on_all("has_capture"))

    async def _send(self, policy: RoleRanks, interrupt: str) -> UpdateReport:
        """The ranks send their weight snapshot on background threads, so that training can continue."""
        sent = asyncio.ensure_future(policy.group.in_background("send", self._captured_steps, interrupt))

        async def outcome() -> UpdateReport:
            if policy is not self._roles["policy"]:
                raise BatonError("the trainer restarted before its update was committed", Code.TRAINER_RESTARTED)
            report: UpdateReport = _rank0_result(sent.result())
            self._last_version = report.version
            return report

        await asyncio.wait([sent])
        return await (self._run_background(outcome) if sent.exception() else outcome())

    async def _save(self, folder: Path, notes: Mapping[str, Any], copied: asyncio.Event) -> None:
        """The ranks write on background threads. The checkpoint is renamed into place when all have finished."""
        writers: list[RoleRanks] = []

        async def start(contents: CheckpointFiles) -> None:
            contents.bases = self.bases
            contents.lora_targets = self._lora_targets
            contents.dtype = (await self._roles["policy"].group.on_all("served_dtype"))[0]
            for role in self.spec.trained_roles:
                writers.append(self._roles[role])
                await self._roles[role].on_all("start_saving", contents.folder / role)

        async def outcomes() -> list[Any]:
            if writers[0] is not self._roles["policy"]:
                raise BatonError(f"the trainer restarted before {folder} was written", Code.TRAINER_RESTARTED)
            return [outcome for ranks in writers for outcome in await ranks.group.on_all("saving_outcome")]

        async with self._one_save_at_a_time:
            try:
                with Checkpoint.writing(folder, self.spec, dict(notes)) as contents:
                    await self._run(lambda: start(contents))
                    copied.set()
                    deadline = time.monotonic() + timeouts().trainer
                    found = await self._run_background(outcomes)
                    while None in found:
                        if time.monotonic() > deadline:
                            raise BatonError(f"{folder} was not written within {timeouts().trainer:g} s")
                        await asyncio.sleep(_POLL_SECONDS)
                        found = await self._run_background(outcomes)
                    _check_written(folder, found)
                    contents.files = {name: file for of_rank in found for name, file in of_rank.items()}
            except OSError as error:
                raise invalid(_cannot_write(folder, error)) from None
            self._last_checkpoint = folder

    async def _load(self, folder: Path) -> None:
        self.is_fresh = False
        self._tokens.clear()
        steps = {role: await self._roles[role].on_all("load_state", folder / role) for role in self.spec.trained_roles}
        self.optimizer_steps = steps["policy"][0]
        self._last_checkpoint = folder

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def on_loaded_ranks() -> T:
            unreported = self._unreported
            self._unreported = None
            if unreported:
                raise unreported
            try:
                failed = self._failed_while_offloaded
                if failed:
                    raise failed
                if self._is_offloaded:
                    await tasks.all_of(ranks.on_all("onload") for ranks in self._roles.values())
                    self._is_offloaded = False
                return await work()
            except WorkerFailure as failure:
                raise await self._restart(failure) from failure

        return await tasks.in_turn(self._one_at_a_time, on_loaded_ranks)

    async def _run_background(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs background `work`. If a rank fails, the next foreground call also raises, to report the restart."""
        async with self._one_at_a_time:
            try:
                return await work()
            except WorkerFailure as failure:
                # The ranks cannot restart while colocated replicas use the GPUs, so the next call restarts them.
                if self._is_offloaded:
                    self._failed_while_offloaded = failure
                    raise BatonError(f"{failure}; the trainer will start again", Code.TRAINER_RESTARTED) from failure
                self._unreported = await self._restart(failure)
                raise self._unreported from failure

    async def _restart(self, failure: WorkerFailure) -> BatonError:
        """Restarts from the last checkpoint, if any, and returns the error to raise to the caller."""
        log.warning("restarting the trainer: %s", failure, exc_info=None if failure.died else failure)
        RESTARTS.inc()
        checkpoint = self._last_checkpoint if self._last_checkpoint and self._last_checkpoint.is_dir() else None
        await self.start()
        if checkpoint:
            await self._load(checkpoint)
        message = f"{failure}; the trainer started again from {checkpoint or self.spec.model}"
        return BatonError(message, Code.TRAINER_RESTARTED if failure.died else Code.INTERNAL)


def _without_skipped(batch: TokenBatch, loss: Loss) -> tuple[TokenBatch, list[SegmentTokens]]:
    """Returns the batch to compute, and the sequences left out of it because they give no gradient."""
    needed = skipping.needed_sequences(batch, loss)
    if len(needed) == len(batch):
        return batch, []
    skipped = set(range(len(batch))).difference(needed)
    return batch.select(needed), [batch.segments[index] for index in skipped]


def _count_tokens(segments: Iterable[SegmentTokens], prompts: PromptEncoder) -> int:
    """Counts prompts and responses in full, as the ranks do, with every token of their images."""
    total = 0
    # Processing images is slow, and the tokens that they add to a prompt depend only on their sizes.
    added_by_sizes: dict[tuple[tuple[int, int], ...], int] = {(): 0}
    for segment in segments:
        sizes = tuple(PIL.Image.open(io.BytesIO(image)).size for image in segment.images)
        if sizes not in added_by_sizes:
            expanded = prompts.expand(segment.prompt_ids.tolist(), segment.images)
            added_by_sizes[sizes] = len(expanded.token_ids) - len(segment.prompt_ids)
        total += len(segment.prompt_ids) + added_by_sizes[sizes] + len(segment.response_ids)
    return total


def _rank0_result(outcomes: list[Any]) -> Any:
    if isinstance(outcomes[0], BatonError):
        raise outcomes[0]
    return outcomes[0]


def _check_written(folder: Path, outcomes: list[Any]) -> None:
    failure = next((outcome for outcome in outcomes if isinstance(outcome, OSError)), None)
    if failure:
        raise BatonError(_cannot_write(folder, failure), Code.REFUSED)


def _cannot_write(folder: Path, error: OSError) -> str:
    return str(error) if str(error).startswith("cannot write") else f"cannot write {folder}: {error}"
