"""The Trainer gRPC service: a thin front that checks each call and hands it to the backend."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from prometheus_client import Metric

from baton import wire
from baton.clients.coordinator import watch_fleet
from baton.errors import BatonError, Code, invalid
from baton.runtime import addresses, rpc, tasks
from baton.runtime.limits import timeouts
from baton.serving.grpc_server import grpc_listener
from baton.serving.http.app import create_app
from baton.serving.http.listener import http_listener
from baton.serving.http.service_routes import SERVICE_ROUTERS, Monitor
from baton.serving.metrics import gauge
from baton.types import Interrupt, UpdateReport
from baton.v1 import common_pb2, coordinator_pb2, trainer_pb2
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.ranks import RankBackend
from baton_trainer.backend.service import checks
from baton_trainer.backend.service.batches import BatchReader, rows_of
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.types import Loss, Metrics, Role, TokenBatch

T = TypeVar("T")

_ROWS_PER_MESSAGE = 64


@dataclasses.dataclass(frozen=True)
class _OptimizerStep:
    """The checked fields of an `OptimStepRequest`."""

    learning_rate: float
    role: Role
    divisor: float


class TrainerService:
    """Answers the trainer's RPCs, one at a time and in the order in which they arrive."""

    def __init__(self, backend: RankBackend, claimed: bool) -> None:
        """If `claimed`, the trainer belongs to a run in this process, and other runs may not take it over."""
        self._backend = backend
        self._claimed = claimed
        # A run that takes over the trainer replaces `backend.spec`, so the settings from start-up are kept here.
        self._own_spec = backend.spec
        # These count the optimizer steps from `TrainerClient`. While some are unsaved, `baton train` may not use this
        # trainer, since it would reset the weights.
        self._user_steps = self._saved_user_steps = 0
        self._one_at_a_time = asyncio.Lock()

    @property
    def _spec(self) -> BackendSpec:
        return self._backend.spec

    async def Forward(self, requests: AsyncIterator[trainer_pb2.ForwardRequest], context: rpc.Context) -> None:
        async with rpc.answering(context):
            first = await _next_part(requests)
            role = checks.checked_role(first.role, self._spec, trained=False)
            batch = (await self._read_parts(role, first, requests)).to_score()
            temperature = checks.checked_number(first, "temperature", 1.0, positive=True)
            column = await self._in_turn(lambda: self._backend.forward(batch, role, temperature))
            for start in range(0, len(batch), _ROWS_PER_MESSAGE):
                await context.write(rows_of(batch, column, range(len(batch))[start : start + _ROWS_PER_MESSAGE]))

    @rpc.unary
    async def ForwardBackward(self, requests: AsyncIterator[trainer_pb2.ForwardBackwardRequest]) -> trainer_pb2.Metrics:
        first = await _next_part(requests)
        loss = self._loss_of(first, checks.checked_role(first.role, self._spec, trained=True))
        step = self._step_of(first.then_step, loss.role) if first.HasField("then_step") else None
        return await self._train(await self._read_parts(loss.role, first, requests), loss, step)

    @rpc.unary
    async def OptimStep(self, request: trainer_pb2.OptimStepRequest) -> trainer_pb2.Metrics:
        role = checks.checked_role(request.role, self._spec, trained=True)
        step = self._step_of(request, role)
        by_user = not self._claimed
        return trainer_pb2.Metrics(metrics=await self._in_turn(lambda: self._step(step, by_user)))

    @rpc.unary
    async def DiscardGradient(self, request: common_pb2.Empty) -> common_pb2.Empty:
        await self._in_turn(self._backend.discard_gradient)
        return common_pb2.Empty()

    @rpc.unary
    async def UpdateWeights(self, request: trainer_pb2.UpdateWeightsRequest) -> common_pb2.UpdateReport:
        interrupt = Interrupt.parse(request.interrupt)

        async def update() -> UpdateReport:
            committed = await self._backend.publish(wire.global_steps_of(request), interrupt.value, begin_first=True)
            return await self._backend.wait_for(committed)

        report = await self._in_turn(update)
        return common_pb2.UpdateReport(**dataclasses.asdict(report))

    async def StartUpdate(self, request: trainer_pb2.UpdateWeightsRequest, context: rpc.Context) -> None:
        async with rpc.answering(context):
            arguments = (wire.global_steps_of(request), Interrupt.parse(request.interrupt).value, request.again)
            committed = await self._in_turn(lambda: self._backend.publish(*arguments))
            await context.write(common_pb2.UpdateReport())
            await context.write(common_pb2.UpdateReport(**dataclasses.asdict(await asyncio.shield(committed))))

    @rpc.unary
    async def SaveModel(self, request: trainer_pb2.Folder) -> common_pb2.Empty:
        await self._in_turn(lambda: self._backend.save_model(checks.new_folder(request.path)))
        self._saved_user_steps = self._user_steps
        return common_pb2.Empty()

    @rpc.unary
    async def SaveCheckpoint(self, request: trainer_pb2.SaveCheckpointRequest) -> common_pb2.Empty:
        async def save() -> None:
            await (await self._start_saving(request))

        await self._in_turn(save)
        return common_pb2.Empty()

    async def StartCheckpoint(self, request: trainer_pb2.SaveCheckpointRequest, context: rpc.Context) -> None:
        async with rpc.answering(context):
            written = await self._in_turn(lambda: self._start_saving(request))
            await context.write(common_pb2.Empty())
            await asyncio.shield(written)

    @rpc.unary
    async def LoadCheckpoint(self, request: trainer_pb2.Folder) -> common_pb2.Empty:
        with checks.refusing():
            checkpoint = Checkpoint.read(Path(request.path))
            checkpoint.require_compatible(self._spec, self._backend.bases)
            await asyncio.to_thread(checkpoint.verify)
        await self._in_turn(lambda: self._backend.load(checkpoint.folder))
        return common_pb2.Empty()

    @rpc.unary
    async def Describe(self, _: common_pb2.Empty) -> trainer_pb2.TrainerInfo:
        return trainer_pb2.TrainerInfo(
            model=self._spec.model,
            ranks=self._spec.trainer.ranks,
            optimizer_steps=self._backend.optimizer_steps,
            roles=self._spec.role_names,
            lora_rank=self._spec.trainer.lora.rank,
        )

    async def Claim(self, request: trainer_pb2.ClaimRequest, context: rpc.Context) -> None:
        async def start_from_scratch() -> None:
            if self._user_steps > self._saved_user_steps:
                message = "the fleet's trainer has steps that are not saved; save them, or restart it"
                raise BatonError(message, Code.REFUSED)
            await self._backend.start_from_scratch(spec)

        async with rpc.answering(context):
            spec = checks.checked_claim(request, self._own_spec)
            if self._claimed:
                raise BatonError("busy: another run is using the fleet's trainer", Code.BUSY)
            self._claimed = True
            try:
                await self._in_turn(start_from_scratch)
                await context.write(await self.Describe(common_pb2.Empty(), context))
                await asyncio.Event().wait()  # The trainer stays reserved until the run's connection ends.
            finally:
                self._claimed = False

    def gauges(self) -> list[Metric]:
        return [gauge("baton_trainer_optimizer_steps", "The policy's.", self._backend.optimizer_steps)]

    async def republish_when_needed(self, coordinator: str, own_address: str) -> None:
        """Registers with the coordinator, and resends the weights whenever no replica has them any more."""
        task: asyncio.Task[None] | None = None
        async for fleet in watch_fleet(coordinator, coordinator_pb2.WatchRequest.TRAINER, own_address):
            waiting = any(replica.state == "catching_up" for replica in fleet.replicas)
            if fleet.needs_publish and waiting and (task is None or task.done()):
                task = asyncio.create_task(self._backend.republish(fleet.version))

    def _loss_of(self, request: trainer_pb2.ForwardBackwardRequest, role: Role) -> Loss:
        return Loss(
            checks.checked_loss(request.loss, self._spec.loss),
            role,
            checks.checked_number(request, "temperature", 1.0, positive=True),
            checks.checked_number(request, "kl_coefficient", 0.0),
            checks.checked_estimator(request.kl_estimator),
        )

    def _step_of(self, request: trainer_pb2.OptimStepRequest, role: Role) -> _OptimizerStep:
        rate = checks.checked_number(request, "learning_rate", self._spec.optimizer_of(role).learning_rate)
        return _OptimizerStep(rate, role, checks.checked_number(request, "divisor", 1.0, positive=True))

    async def _read_parts(self, role: Role, request: Any, requests: AsyncIterator[Any]) -> BatchReader:
        max_model_len = self._spec.max_model_len if self._spec.model_of(role) == self._spec.model else None
        reader = BatchReader(self._backend.prompts_of(role), max_model_len)
        while True:
            await asyncio.to_thread(reader.add_part, request.part)
            if request.part.last:
                return reader
            request = await _next_part(requests)

    async def _train(self, reader: BatchReader, loss: Loss, step: _OptimizerStep | None) -> trainer_pb2.Metrics:
        """Computes the gradient, and takes an optimizer step only if one is given."""
        by_user = not self._claimed
        batch = await asyncio.to_thread(reader.to_train, loss)

        async def train() -> Metrics:
            metrics = await self._backend.forward_backward(await self._anchored(batch, loss), loss)
            return metrics if step is None else metrics | await self._step(step, by_user)

        return trainer_pb2.Metrics(metrics=await self._in_turn(train))

    async def _anchored(self, batch: TokenBatch, loss: Loss) -> TokenBatch:
        """Adds the current weights' log-probs as the anchor, if the loss needs the trainer's and the call gave none."""
        if not loss.needs_trainer_anchor or "anchor_log_probs" in batch.columns:
            return batch
        return batch.with_columns(anchor_log_probs=await self._backend.forward(batch, "policy", loss.temperature))

    async def _step(self, step: _OptimizerStep, by_user: bool) -> Metrics:
        if by_user:
            self._user_steps += 1
        return await self._backend.optim_step(step.learning_rate, step.role, step.divisor)

    async def _start_saving(self, request: trainer_pb2.SaveCheckpointRequest) -> Awaitable[None]:
        written = await self._backend.save(checks.new_folder(request.path), checks.checked_notes(request.notes))

        async def count_as_saved(steps: int) -> None:
            await written
            self._saved_user_steps = max(self._saved_user_steps, steps)

        return tasks.detached(count_as_saved(self._user_steps))

    async def _in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        return await tasks.in_turn(self._one_at_a_time, work)


async def _next_part(requests: AsyncIterator[T]) -> T:
    try:
        return await asyncio.wait_for(anext(requests), timeouts().update_idle)
    except (StopAsyncIteration, TimeoutError):
        raise invalid("the batch ended or stalled before its last part") from None


@contextlib.asynccontextmanager
async def trainer_service(
    backend: RankBackend,
    coordinator: str,
    grpc: str,
    http: str,
    advertise: str | None = None,
    claimed: bool = False,
    insecure: bool = False,
) -> AsyncIterator[dict[str, str]]:
    with contextlib.closing(backend):
        await backend.start()
        service = TrainerService(backend, claimed)
        app = create_app("Baton trainer", SERVICE_ROUTERS, any_host=insecure, monitor=Monitor(service.gauges))
        async with grpc_listener(grpc, {"Trainer": service}) as grpc, http_listener(http, app) as http:
            address = addresses.advertised(grpc, advertise)
            async with tasks.background(service.republish_when_needed(coordinator, address)):
                yield {"grpc": address, "http": addresses.advertised(http, advertise)}
