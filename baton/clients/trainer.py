"""The client of the trainer service."""

import asyncio
import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import grpc

from baton import addresses, rpc, wire
from baton.access import Keys
from baton.errors import BatonError, Code
from baton.timeouts import timeouts
from baton.types import Sample, UpdateReport
from baton.v1 import common_pb2, trainer_pb2, trainer_pb2_grpc

Request = TypeVar("Request")
Response = TypeVar("Response")


class TrainerClient:
    """`key` is the control key; by default, `BATON_CONTROL_KEY`."""

    def __init__(self, address: str, *, key: str | None = None) -> None:
        self._keys = Keys.of_caller(key)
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
        loss: Mapping[str, Any] | None = None,
        kl_coefficient: float = 0.0,
        kl_estimator: str = "k3",
    ) -> dict[str, float]:
        """Takes one optimizer step and returns its metrics. `loss` overrides keys of the trainer's `loss`."""
        request = trainer_pb2.TrainStepRequest(
            samples=_encode(samples),
            temperature=temperature,
            learning_rate=learning_rate,
            loss=_encode_loss(loss),
            kl_coefficient=kl_coefficient,
            kl_estimator=kl_estimator,
        )
        return dict((await self._call(self._stub.TrainStep, request)).metrics)

    async def compute_log_probs(
        self, samples: Sequence[Sample], *, temperature: float = 1.0, reference: bool = False
    ) -> list[list[float]]:
        """For each sample, the log-probabilities of its response tokens under the policy or the reference."""
        request = trainer_pb2.ComputeLogProbsRequest(
            samples=_encode(samples), temperature=temperature, reference=reference
        )
        return [list(row.values) for row in (await self._call(self._stub.ComputeLogProbs, request)).rows]

    async def train_critic(
        self, samples: Sequence[Sample], *, learning_rate: float | None = None, loss: Mapping[str, Any] | None = None
    ) -> dict[str, float]:
        """Takes one optimizer step toward the samples' `returns`."""
        request = trainer_pb2.TrainCriticRequest(
            samples=_encode(samples), learning_rate=learning_rate, loss=_encode_loss(loss)
        )
        return dict((await self._call(self._stub.TrainCritic, request)).metrics)

    async def compute_values(self, samples: Sequence[Sample]) -> list[list[float]]:
        """For each sample, the critic's value of the state before each response token."""
        request = trainer_pb2.ComputeValuesRequest(samples=_encode(samples))
        return [list(row.values) for row in (await self._call(self._stub.ComputeValues, request)).rows]

    async def save_model(self, path: str | os.PathLike[str]) -> None:
        """Writes weights and tokenizer to a new folder on the trainer's machine."""
        await self._call(self._stub.SaveModel, trainer_pb2.Folder(path=os.fspath(path)))

    async def save_checkpoint(self, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
        """Writes trained weights, optimizer state and your JSON `notes` to a new folder, all or nothing."""
        request = trainer_pb2.SaveCheckpointRequest(path=os.fspath(path), notes=json.dumps(notes or {}))
        await self._call(self._stub.SaveCheckpoint, request)

    async def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        await self._call(self._stub.LoadCheckpoint, trainer_pb2.Folder(path=os.fspath(path)))

    async def describe(self) -> dict[str, Any]:
        """The trainer's `model`, `ranks`, `roles`, `lora_rank` and `optimizer_steps`."""
        return wire.to_dict(await self._call(self._stub.Describe, common_pb2.Empty()))

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return rpc.channel(self._address)

    @functools.cached_property
    def _stub(self) -> "trainer_pb2_grpc.TrainerAsyncStub":
        return trainer_pb2_grpc.TrainerStub(rpc.keyed(self._channel, self._keys))

    async def _call(self, method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]", request: Request) -> Response:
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


def _encode_loss(settings: Mapping[str, Any] | None) -> trainer_pb2.LossSettings:
    try:
        return trainer_pb2.LossSettings(**settings or {})
    except (TypeError, ValueError) as error:
        raise BatonError(f"loss: {error}", Code.INVALID_REQUEST) from None
