"""The client of the trainer service."""

import asyncio
import contextlib
import functools
import json
import os
import struct
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import grpc

from baton import wire
from baton.errors import BatonError, Code, invalid
from baton.replay import KeptSets, Routes
from baton.runtime import addresses, paths, rpc, tasks
from baton.runtime.access import Keys
from baton.runtime.limits import timeouts
from baton.types import Sample, UpdateReport
from baton.v1 import common_pb2, trainer_pb2, trainer_pb2_grpc

Request = TypeVar("Request")
Response = TypeVar("Response")

_PART_BYTES = 4 << 20


@dataclass(frozen=True)
class EncodedSample:
    """A sample whose per-token values are little-endian float32, as they travel."""

    prompt_ids: Sequence[int]
    response_ids: Sequence[int]
    images: Sequence[bytes]
    columns: Mapping[str, bytes]
    routes: Routes | None
    kept_sets: KeptSets | None


class TrainerClient:
    """`key` is the secret that authorizes training and weight updates; by default, `BATON_CONTROL_KEY`."""

    def __init__(self, address: str, *, key: str | None = None) -> None:
        self._trainer = TrainerConnection(address, key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._trainer.close()

    async def update_weights(self, global_steps: int | None = None, interrupt: str = "abort") -> UpdateReport:
        """Publishes the trainer's weights. After the call returns, no new request sees older weights."""
        wire.check_global_steps(global_steps)
        request = _message(trainer_pb2.UpdateWeightsRequest, global_steps=global_steps, interrupt=interrupt)
        return wire.decode_report(await self._trainer.call(self._trainer.stub.UpdateWeights, request))

    async def forward_backward(
        self,
        samples: Sequence[Sample],
        *,
        temperature: float = 1.0,
        loss: Mapping[str, Any] | None = None,
        kl_coefficient: float = 0.0,
        kl_estimator: str = "k3",
        role: str = "policy",
    ) -> dict[str, float]:
        """Accumulates the gradient of these samples' loss, and returns the loss and its metrics."""
        settings = {"temperature": temperature, "kl_coefficient": kl_coefficient, "kl_estimator": kl_estimator}
        return await self._trainer.forward_backward(_encoded(samples), loss, role=role, **settings)

    async def optim_step(
        self, learning_rate: float | None = None, *, role: str = "policy", divisor: float = 1.0
    ) -> dict[str, float]:
        """Divides, applies and clears the gradient. Returns `grad_norm`, and `skipped`: 1 if no step was taken."""
        request = _message(trainer_pb2.OptimStepRequest, role=role, learning_rate=learning_rate, divisor=divisor)
        return dict((await self._trainer.call(self._trainer.stub.OptimStep, request)).metrics)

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
        """Runs `forward_backward`, then `optim_step`. `loss` overrides the trainer's configured loss settings."""
        settings = {"temperature": temperature, "kl_coefficient": kl_coefficient, "kl_estimator": kl_estimator}
        step = _message(trainer_pb2.OptimStepRequest, learning_rate=learning_rate)
        return await self._trainer.forward_backward(_encoded(samples), loss, then_step=step, **settings)

    async def compute_log_probs(
        self, samples: Sequence[Sample], *, temperature: float = 1.0, reference: bool = False
    ) -> list[list[float]]:
        """Returns the log-probs of each sample's response tokens under the policy or the reference."""
        rows = await self._trainer.forward(_encoded(samples), "reference" if reference else "policy", temperature)
        return [list(row) for row in rows]

    async def train_critic(
        self, samples: Sequence[Sample], *, learning_rate: float | None = None, loss: Mapping[str, Any] | None = None
    ) -> dict[str, float]:
        """Takes one optimizer step that fits the critic's values to the samples' `returns`."""
        step = _message(trainer_pb2.OptimStepRequest, learning_rate=learning_rate)
        return await self._trainer.forward_backward(_encoded(samples), loss, role="critic", then_step=step)

    async def compute_values(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Returns, for each sample, the critic's value of the state before each response token."""
        return [list(row) for row in await self._trainer.forward(_encoded(samples), "critic", 1.0)]

    async def save_model(self, path: str | os.PathLike[str]) -> None:
        """Writes weights and tokenizer to a new folder on the trainer's machine."""
        await self._trainer.call(self._trainer.stub.SaveModel, trainer_pb2.Folder(path=_path(path)))

    async def save_checkpoint(self, path: str | os.PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
        """Writes trained weights, optimizer state and your JSON `notes` to a new folder, all or nothing."""
        request = trainer_pb2.SaveCheckpointRequest(path=_path(path), notes=_encode_notes(notes))
        await self._trainer.call(self._trainer.stub.SaveCheckpoint, request)

    async def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        await self._trainer.call(self._trainer.stub.LoadCheckpoint, trainer_pb2.Folder(path=_path(path)))

    async def describe(self) -> dict[str, Any]:
        """Returns the trainer's `model`, `ranks`, `roles`, `lora_rank` and `optimizer_steps`."""
        return wire.to_dict(await self._trainer.call(self._trainer.stub.Describe, common_pb2.Empty()))


class TrainerConnection:
    """The gRPC layer under `TrainerClient`. A batch is sent in parts, and each image only once."""

    def __init__(self, address: str, key: str | None = None) -> None:
        self._keys = Keys.of_caller(key)
        addresses.split(address)
        self._address = address

    async def close(self) -> None:
        await self._channel.close()

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return rpc.channel(self._address)

    @functools.cached_property
    def stub(self) -> "trainer_pb2_grpc.TrainerAsyncStub":
        return trainer_pb2_grpc.TrainerStub(rpc.keyed(self._channel, self._keys))

    async def forward(self, samples: Iterable[EncodedSample], role: str, temperature: float) -> list[Sequence[float]]:
        first = _message(trainer_pb2.ForwardRequest, role=role, temperature=temperature)
        messages = await self._send("Forward", first, samples, list)
        return [row.values for message in messages for row in message.rows]

    async def forward_backward(
        self, samples: Iterable[EncodedSample], loss: Mapping[str, Any] | None, **settings: Any
    ) -> dict[str, float]:
        first = _message(trainer_pb2.ForwardBackwardRequest, loss=_encode_loss(loss), **settings)
        return await self._send("ForwardBackward", first, samples, lambda reply: dict(reply.metrics))

    async def call(self, method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]", request: Request) -> Response:
        async with self.connected():
            return await method(request, timeout=timeouts().trainer)

    async def _send(
        self, name: str, first: Any, samples: Iterable[EncodedSample], read: Callable[[Any], Response]
    ) -> Response:
        """Uses blocking gRPC, since grpc.aio loses the details of an error that arrives during a write."""
        errors: list[Exception] = []

        def requests() -> Iterator[Any]:
            try:
                for part in _parts(samples):
                    first.part.CopyFrom(part)
                    yield first
                    first.Clear()
            except Exception as error:  # gRPC would only log this error, so it is kept and raised below.
                errors.append(error)

        async with self.connected():
            with rpc.blocking_channel(self._address) as channel:  # Closing the channel cancels the call.
                method = getattr(trainer_pb2_grpc.TrainerStub(rpc.keyed(channel, self._keys)), name)
                try:
                    return await tasks.in_daemon_thread(lambda: read(method(requests(), timeout=timeouts().trainer)))
                except grpc.RpcError as error:
                    raise (errors[0] if errors else error) from None

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._channel.channel_ready(), timeouts().reconnect)
        except TimeoutError:
            message = f"no trainer answered at {self._address} within {timeouts().reconnect:g} s"
            raise BatonError(message, Code.UNREACHABLE) from None
        with rpc.calling(f"trainer {self._address}"):
            yield


def _parts(samples: Iterable[EncodedSample]) -> Iterator[trainer_pb2.BatchPart]:
    part = trainer_pb2.BatchPart()
    size = 0
    sent_images: dict[bytes, int] = {}
    for index, sample in enumerate(samples):
        try:
            message = part.samples.add(
                prompt_ids=sample.prompt_ids, response_ids=sample.response_ids, columns=sample.columns
            )
            if sample.routes is not None:
                message.routes.CopyFrom(sample.routes.to_message())
            if sample.kept_sets is not None:
                message.kept_sets.CopyFrom(sample.kept_sets.to_message())
            for image in sample.images:
                if image not in sent_images:
                    part.images.append(image)
                    sent_images[image] = len(sent_images)
                    size += len(image)
                message.image_indices.append(sent_images[image])
        except (TypeError, ValueError) as error:
            raise invalid(f"sample {index}: {error}") from None
        size += message.ByteSize()
        if size >= _PART_BYTES:
            yield part
            part = trainer_pb2.BatchPart()
            size = 0
    part.last = True
    yield part


def _encoded(samples: Iterable[Sample]) -> Iterator[EncodedSample]:
    """Checks the samples' type at once, and encodes each one when it is sent."""
    if not isinstance(samples, Iterable):
        raise invalid(f"samples must be a list of Sample, not {type(samples).__name__}")
    listed = list(samples)
    for index, sample in enumerate(listed):
        if not hasattr(sample, "kept_sets"):
            raise invalid(f"sample {index}: it must be a Sample, not {type(sample).__name__}")
    return (_encode_sample(sample, index) for index, sample in enumerate(listed))


def _encode_sample(sample: Sample, index: int) -> EncodedSample:
    columns = {}
    for name, values in vars(sample).items():
        if name in ("prompt_ids", "response_ids", "images", "routes", "kept_sets") or values is None:
            continue
        try:
            numbers = list(values)
            if numbers:
                columns[name] = struct.pack(f"<{len(numbers)}f", *numbers)
        except (TypeError, OverflowError, struct.error) as error:
            raise invalid(f"sample {index}: {name} must be numbers that float32 holds: {error}") from None
    if not isinstance(sample.routes, Routes | None) or not isinstance(sample.kept_sets, KeptSets | None):
        raise invalid(f"sample {index}: routes and kept_sets must be those of a Generation")
    return EncodedSample(
        sample.prompt_ids, sample.response_ids, sample.images, columns, sample.routes, sample.kept_sets
    )


def _message(kind: Callable[..., Request], within: str = "", /, **arguments: Any) -> Request:
    """Builds a protobuf message, trying each argument alone first so that an error can name the bad one."""
    for name, value in arguments.items():
        try:
            kind(**{name: value})
        except (TypeError, ValueError, OverflowError):
            raise invalid(f"{within}{name} cannot be {value!r:.100}") from None
    return kind(**arguments)


def _encode_loss(settings: Mapping[str, Any] | None) -> trainer_pb2.LossSettings:
    if not isinstance(settings, Mapping | None):
        raise invalid(
            f"loss must be a dict of the config's loss keys, as in {{'function': 'gspo'}}, not {settings!r:.100}"
        )
    fields = {}
    more = {}
    for name, value in (settings or {}).items():
        if name in trainer_pb2.LossSettings.DESCRIPTOR.fields_by_name:
            fields[name] = value
        else:
            more[name] = value
    try:
        fields["more_json"] = json.dumps(more)
    except (TypeError, ValueError) as error:
        raise invalid(f"loss must be JSON: {error}") from None
    return _message(trainer_pb2.LossSettings, "loss.", **fields)


def _encode_notes(notes: Mapping[str, Any] | None) -> str:
    try:
        return json.dumps(notes or {})
    except (TypeError, ValueError) as error:
        raise invalid(f"notes must be JSON: {error}") from None


def _path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise invalid(f"path must be text or a Path, not {path!r:.100}")
    if paths.is_url(path):
        raise invalid("path must be a folder on the trainer's machine, not a URL")
    return os.fspath(path)
