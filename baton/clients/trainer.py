"""The client of the trainer service."""

import asyncio
import functools
import os
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import grpc

from baton import addresses, rpc, wire
from baton.errors import BatonError, Code
from baton.timeouts import timeouts
from baton.types import Sample, UpdateReport
from baton.v1 import common_pb2, trainer_pb2, trainer_pb2_grpc

Request = TypeVar("Request")
Response = TypeVar("Response")


class TrainerClient:
    def __init__(self, address: str) -> None:
        addresses.split(address)
        self._address = address

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def update_weights(self, global_steps: int | None = None, interrupt: str = "abort") -> UpdateReport:
        """Publishes the trainer's weights. Once it returns, no new request sees older ones."""
        wire.check_label(global_steps)
        request = trainer_pb2.UpdateWeightsRequest(global_steps=global_steps, interrupt=interrupt)
        return wire.decode_report(await self._call(self._stub.UpdateWeights, request))

    async def train_step(
        self,
        samples: Sequence[Sample],
        *,
        temperature: float = 1.0,
        learning_rate: float | None = None,
        clip_low: float | None = None,
        clip_high: float | None = None,
    ) -> dict[str, float]:
        """Takes one optimizer step and returns its metrics. A setting left None is the trainer's own."""
        request = trainer_pb2.TrainStepRequest(
            samples=_encode(samples),
            temperature=temperature,
            learning_rate=learning_rate,
            clip_low=clip_low,
            clip_high=clip_high,
        )
        return dict((await self._call(self._stub.TrainStep, request)).metrics)

    async def compute_log_probs(
        self, samples: Sequence[Sample], *, temperature: float = 1.0
    ) -> list[list[float]]:
        """For each sample, the log-probabilities of its response tokens under the current weights."""
        request = trainer_pb2.ComputeLogProbsRequest(samples=_encode(samples), temperature=temperature)
        response = await self._call(self._stub.ComputeLogProbs, request)
        return [list(row.values) for row in response.log_probs]

    async def save_model(self, path: str | os.PathLike[str]) -> None:
        """Writes weights and tokenizer to a new folder on the trainer's machine."""
        await self._call(self._stub.SaveModel, trainer_pb2.SaveModelRequest(path=os.fspath(path)))

    async def describe(self) -> dict[str, Any]:
        """The trainer's `model`, `ranks` and `optimizer_steps`."""
        return wire.to_dict(await self._call(self._stub.Describe, common_pb2.Empty()))

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return rpc.channel(self._address)

    @functools.cached_property
    def _stub(self) -> "trainer_pb2_grpc.TrainerAsyncStub":
        return trainer_pb2_grpc.TrainerStub(self._channel)

    async def _call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        try:
            await asyncio.wait_for(self._channel.channel_ready(), timeouts().reconnect)
        except TimeoutError:
            message = f"no trainer answered at {self._address} within {timeouts().reconnect:g} s"
            raise BatonError(message, Code.UNREACHABLE) from None
        with rpc.calling(f"trainer {self._address}"):
            return await method(request, timeout=timeouts().trainer)


def _encode(samples: Sequence[Sample]) -> list[trainer_pb2.Sample]:
    messages = []
    for index, sample in enumerate(samples):
        try:
            messages.append(trainer_pb2.Sample(**vars(sample)))
        except (TypeError, ValueError) as error:
            raise BatonError(f"sample {index}: {error}", Code.INVALID_REQUEST) from None
    return messages
