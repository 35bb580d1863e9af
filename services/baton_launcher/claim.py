"""A run's hold on the fleet's trainer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import grpc
from pydantic import TypeAdapter

from baton import rpc, tasks
from baton.errors import BatonError, Code
from baton.timeouts import timeouts
from baton.v1 import trainer_pb2, trainer_pb2_grpc
from baton_trainer.service.config import ServiceSpec


@contextlib.asynccontextmanager
async def claim(address: str, spec: ServiceSpec, shared_file: Path) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Yields a watch that raises if the trainer goes away: one that came back would have the wrong weights."""
    request = trainer_pb2.ClaimRequest(
        settings_json=TypeAdapter(ServiceSpec).dump_json(spec).decode(), shared_file=str(shared_file)
    )
    async with rpc.channel(address) as channel:
        call = trainer_pb2_grpc.TrainerStub(rpc.keyed(channel)).Claim(request)

        async def until_it_ends() -> None:
            with contextlib.suppress(grpc.RpcError):
                await call.read()

        async def watch() -> None:
            await asyncio.shield(held)  # Cancelling the read would end the claim, while the run still saves.
            raise BatonError(f"the trainer at {address} went away; with the same run_dir, the run resumes")

        try:
            with rpc.calling(f"trainer {address}"):
                await asyncio.wait_for(call.read(), timeouts().startup)
        except TimeoutError:
            raise BatonError(f"the trainer was not ready within {timeouts().startup:g} s", Code.UNREACHABLE) from None
        async with tasks.background(until_it_ends()) as held:
            yield watch
