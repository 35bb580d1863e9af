"""A gRPC client that lets a training run use an already running trainer as its backend."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from pydantic import TypeAdapter

from baton import TrainerClient, UpdateReport, wire
from baton.clients.trainer import EncodedSample, TrainerConnection
from baton.errors import BatonError, Code
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton.v1 import common_pb2, trainer_pb2
from baton_trainer.algorithms.objectives import anchor_of
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.types import Array, Loss, Metrics, Role, TokenBatch


class RemoteBackend:
    """A `Backend` whose every call is an RPC to a trainer service."""

    def __init__(self, address: str) -> None:
        self._client = TrainerClient(address)
        self._trainer = TrainerConnection(address)

    async def aclose(self) -> None:
        await self._client.close()
        await self._trainer.close()

    @contextlib.asynccontextmanager
    async def claimed(self, spec: BackendSpec, shared_file: Path) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Reserves the trainer for this run. Yields a function that runs until the trainer is lost, and then raises."""
        settings = TypeAdapter(BackendSpec).dump_json(spec).decode()

        async def until_it_ends() -> None:
            with contextlib.suppress(grpc.RpcError):
                await call.read()

        async def watch() -> None:
            # Cancelling `held` would end the RPC that reserves the trainer, while the run may still be saving.
            await asyncio.shield(held)
            raise BatonError("the fleet's trainer went away; with the same run_dir, the run resumes")

        try:
            async with self._trainer.connected():
                call = self._trainer.stub.Claim(
                    trainer_pb2.ClaimRequest(settings_json=settings, shared_file=str(shared_file))
                )
                await asyncio.wait_for(call.read(), timeouts().startup)
        except TimeoutError:
            raise BatonError(f"the trainer was not ready within {timeouts().startup:g} s", Code.UNREACHABLE) from None
        async with tasks.background(until_it_ends()) as held:
            yield watch

    async def forward(self, batch: TokenBatch, role: Role = "policy", temperature: float = 1.0) -> Array:
        rows = await self._trainer.forward(_samples(TokenBatch(batch.segments)), role, temperature)
        return np.concatenate([np.array(row[:], np.float32) for row in rows])

    async def forward_backward(self, batch: TokenBatch, loss: Loss) -> Metrics:
        settings = {name: value for name, value in vars(loss).items() if name != "config"}
        if loss.needs_trainer_anchor:
            # The run has chosen its anchor. Without this column, the service would take its own.
            batch = batch.with_columns(anchor_log_probs=anchor_of(batch.columns))
        return await self._trainer.forward_backward(_samples(batch), loss.config.read_settings(), **settings)

    async def optim_step(self, learning_rate: float, role: Role = "policy", divisor: float = 1.0) -> Metrics:
        return await self._client.optim_step(learning_rate, role=role, divisor=divisor)

    async def discard_gradient(self) -> None:
        await self._trainer.call(self._trainer.stub.DiscardGradient, common_pb2.Empty())

    async def publish(self, global_steps: int | None, interrupt: str, again: bool = False) -> Awaitable[UpdateReport]:
        request = trainer_pb2.UpdateWeightsRequest(global_steps=global_steps, interrupt=interrupt, again=again)
        call = self._trainer.stub.StartUpdate(request, timeout=2 * timeouts().trainer)

        async def report() -> UpdateReport:
            return wire.decode_report(await self._next_message(call))

        await self._next_message(call)
        return tasks.detached(report())

    async def save(self, folder: os.PathLike[str], notes: Mapping[str, Any]) -> Awaitable[None]:
        request = trainer_pb2.SaveCheckpointRequest(path=os.fspath(folder), notes=json.dumps(notes))
        call = self._trainer.stub.StartCheckpoint(request, timeout=2 * timeouts().trainer)
        await self._next_message(call)
        return tasks.detached(self._next_message(call))

    async def load(self, folder: os.PathLike[str]) -> None:
        await self._client.load_checkpoint(folder)

    async def save_model(self, folder: os.PathLike[str]) -> None:
        await self._client.save_model(folder)

    async def offload(self) -> None:
        raise BatonError("colocate: a run cannot take turns on the GPUs of a running fleet's trainer", Code.REFUSED)

    async def count_optimizer_steps(self) -> int:
        return int((await self._client.describe())["optimizer_steps"])

    async def _next_message(self, call: Any) -> Any:
        async with self._trainer.connected():
            return await call.read()


def _samples(batch: TokenBatch) -> Iterator[EncodedSample]:
    for segment, start, end in zip(batch.segments, batch.offsets, batch.offsets[1:], strict=False):
        columns = {name: column[start:end].astype("<f4").tobytes() for name, column in batch.columns.items()}
        yield EncodedSample(
            segment.prompt_ids.tolist(),
            segment.response_ids.tolist(),
            segment.images,
            columns,
            segment.routes,
            segment.kept_sets,
        )
