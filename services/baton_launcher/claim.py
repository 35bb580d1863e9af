"""A run's hold on the fleet's trainer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc
from pydantic import TypeAdapter

from baton import rpc
from baton.errors import BatonError, Code
from baton.timeouts import timeouts
from baton.v1 import trainer_pb2, trainer_pb2_grpc
from baton_trainer.service.config import ServiceSpec


@contextlib.asynccontextmanager
async def claim(address: str, spec: ServiceSpec) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Yields a watch that raises if the trainer goes away: one that came back would have the wrong weights."""
    request = trainer_pb2.ClaimRequest(settings_json=TypeAdapter(ServiceSpec).dump_json(spec).decode())
    async with rpc.channel(address) as channel:
        call = trainer_pb2_grpc.TrainerStub(rpc.keyed(channel)).Claim(request)

        async def watch() -> None:
            with contextlib.suppress(grpc.RpcError):
                await call.read()
            raise BatonError(f"the trainer at {address} went away; with the same run_dir, the run resumes")

        try:
            with rpc.calling(f"trainer {address}"):
                await asyncio.wait_for(call.read(), timeouts().startup)
        except TimeoutError:
            raise BatonError(f"the trainer was not ready within {timeouts().startup:g} s", Code.UNREACHABLE) from None
        try:
            yield watch
        finally:
            call.cancel()
