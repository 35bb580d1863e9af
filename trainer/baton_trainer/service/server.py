"""The Trainer gRPC service. Calls run one at a time, and to their end even if the caller leaves."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from prometheus_client import Metric

from baton import rpc, tasks, wire
from baton.clients.coordinator import watch_fleet
from baton.cluster.group import WorkerFailure
from baton.errors import BatonError, Code
from baton.prompts import PromptEncoder
from baton.serving.metrics import gauge
from baton.types import Interrupt, Sample
from baton.v1 import common_pb2, coordinator_pb2, trainer_pb2
from baton_trainer.checkpoints import Checkpoint
from baton_trainer.service import checks, monitoring
from baton_trainer.service.config import ServiceSpec
from baton_trainer.service.objectives import Objective
from baton_trainer.service.roles import Roles

log = logging.getLogger(__name__)
T = TypeVar("T")


class TrainerService:
    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._prompts = PromptEncoder(roles.spec.model, roles.spec.image_options)
        self._claimed = False
        self._is_fresh = True  # It has the model's own weights.
        self._has_unsaved_steps = False  # Taken outside any claim, so a claim must not discard them.
        self._one_at_a_time = asyncio.Lock()
        self._last_checkpoint: Path | None = None
        self._last_update: common_pb2.UpdateReport | None = None
        self._untold: BatonError | None = None

    @property
    def _spec(self) -> ServiceSpec:
        return self._roles.spec

    @rpc.unary
    async def UpdateWeights(self, request: trainer_pb2.UpdateWeightsRequest) -> common_pb2.UpdateReport:
        interrupt = Interrupt.parse(request.interrupt)
        return await self._run(lambda: self._publish(wire.label_of(request), interrupt))

    @rpc.unary
    async def TrainStep(self, request: trainer_pb2.TrainStepRequest) -> trainer_pb2.Metrics:
        required = ["log_probs", "advantages"] + ["reference_log_probs"] * bool(request.kl_coefficient)
        samples = checks.checked_samples(request.samples, self._prompts, required)
        objective = Objective(
            checks.checked_loss(request.loss, self._spec.loss),
            checks.totals_of(samples),
            checks.checked_number(request, "learning_rate", self._spec.optimizer.learning_rate),
            checks.checked_number(request, "temperature", 1.0, positive=True),
            checks.checked_number(request, "kl_coefficient", 0.0),
            checks.checked_estimator(request.kl_estimator),
        )
        return await self._train("policy", samples, objective)

    @rpc.unary
    async def TrainCritic(self, request: trainer_pb2.TrainCriticRequest) -> trainer_pb2.Metrics:
        self._require("critic")
        samples = checks.checked_samples(request.samples, self._prompts, ["values", "returns"])
        objective = Objective(
            checks.checked_loss(request.loss, self._spec.loss),
            checks.totals_of(samples),
            checks.checked_number(request, "learning_rate", self._spec.trainer.critic.optimizer.learning_rate),
        )
        return await self._train("critic", samples, objective)

    @rpc.unary
    async def ComputeLogProbs(self, request: trainer_pb2.ComputeLogProbsRequest) -> trainer_pb2.PerToken:
        temperature = checks.checked_number(request, "temperature", 1.0, positive=True)
        return await self._score("reference" if request.reference else "policy", request, temperature)

    @rpc.unary
    async def ComputeValues(self, request: trainer_pb2.ComputeValuesRequest) -> trainer_pb2.PerToken:
        return await self._score("critic", request, 1.0)

    @rpc.unary
    async def SaveModel(self, request: trainer_pb2.Folder) -> common_pb2.Empty:
        await self._run(lambda: self._roles.save_model(checks.new_folder(request.path)))
        self._has_unsaved_steps = False
        return common_pb2.Empty()

    @rpc.unary
    async def SaveCheckpoint(self, request: trainer_pb2.SaveCheckpointRequest) -> common_pb2.Empty:
        notes = checks.checked_notes(request.notes)

        async def save() -> None:
            folder = checks.new_folder(request.path)
            with checks.refusing(f"cannot write {folder}: "), Checkpoint.writing(folder, self._spec, notes) as partial:
                await self._roles.save_checkpoint(partial)
            self._last_checkpoint, self._has_unsaved_steps = folder, False

        await self._run(save)
        return common_pb2.Empty()

    @rpc.unary
    async def LoadCheckpoint(self, request: trainer_pb2.Folder) -> common_pb2.Empty:
        with checks.refusing():
            checkpoint = Checkpoint.read(Path(request.path))
            checkpoint.require_fit(self._spec)

        async def load() -> None:
            self._is_fresh = False
            await self._roles.load_checkpoint(checkpoint.folder)
            self._last_checkpoint = checkpoint.folder

        await self._run(load)
        return common_pb2.Empty()

    @rpc.unary
    async def Describe(self, _: common_pb2.Empty) -> trainer_pb2.TrainerInfo:
        return trainer_pb2.TrainerInfo(
            model=self._spec.model,
            ranks=self._spec.trainer.ranks,
            optimizer_steps=self._roles.optimizer_steps,
            roles=self._spec.role_names,
            lora_rank=self._spec.trainer.lora.rank,
        )

    async def Claim(self, request: trainer_pb2.ClaimRequest, context: rpc.Context) -> None:
        async with rpc.answering(context):
            spec = checks.checked_claim(request, self._spec)
            if self._claimed:
                raise BatonError("busy: another run is using the fleet's trainer", Code.BUSY)
            self._claimed = True
            try:
                await tasks.uninterrupted(self._start_afresh(spec))
                await context.write(await self.Describe(common_pb2.Empty(), context))
                await asyncio.Event().wait()  # The run hangs up; keep-alives find one that is frozen.
            finally:
                self._claimed = False

    def gauges(self) -> list[Metric]:
        return [gauge("baton_trainer_optimizer_steps", "The policy's.", self._roles.optimizer_steps)]

    async def republish_when_needed(self, coordinator: str, own_address: str) -> None:
        """Registers with the coordinator, and publishes again when no replica holds our weights any more."""
        mending: asyncio.Task[None] | None = None
        async for fleet in watch_fleet(coordinator, coordinator_pb2.WatchRequest.TRAINER, own_address):
            takers = any(replica.state == "catching_up" for replica in fleet.replicas)
            if fleet.needs_publish and takers and self._last_update and (mending is None or mending.done()):
                mending = asyncio.create_task(self._republish(fleet.version))

    async def _republish(self, lost_version: int) -> None:
        async with self._one_at_a_time:
            last = self._last_update
            if last is None or last.version > lost_version or self._untold:
                return
            log.warning("no replica holds version %d any more; publishing again", lost_version)
            try:
                await self._publish(wire.label_of(last), Interrupt.ABORT)
            except WorkerFailure as failure:
                self._untold = await self._restart(failure)
            except BatonError as error:
                log.warning("could not publish again: %s", error)

    async def _start_afresh(self, spec: ServiceSpec) -> None:
        async with self._one_at_a_time:
            if self._has_unsaved_steps:
                raise BatonError(
                    "the fleet's trainer has steps that are not saved; save them, or restart it", Code.REFUSED
                )
            if self._is_fresh and spec == self._spec:
                return
            earlier, self._roles.spec = self._spec, spec
            self._last_checkpoint = self._last_update = self._untold = None
            self._is_fresh = True
            try:
                await self._roles.start()
            except WorkerFailure as failure:
                self._roles.spec = earlier
                await self._roles.start()
                raise BatonError(f"the trainer cannot run this config: {failure}", Code.REFUSED) from failure
            self._prompts.image_options = dict(spec.image_options)

    async def _train(self, role: str, samples: Sequence[Sample], objective: Objective) -> trainer_pb2.Metrics:
        by_user = not self._claimed

        async def step() -> dict[str, float]:
            self._is_fresh = False
            self._has_unsaved_steps |= by_user
            return await self._roles.train(role, samples, objective)

        return trainer_pb2.Metrics(metrics=await self._run(step))

    async def _publish(self, global_steps: int | None, interrupt: Interrupt) -> common_pb2.UpdateReport:
        report = await self._roles.publish(global_steps, interrupt.value)
        self._last_update = common_pb2.UpdateReport(**dataclasses.asdict(report))
        return self._last_update

    async def _score(
        self,
        role: str,
        request: trainer_pb2.ComputeLogProbsRequest | trainer_pb2.ComputeValuesRequest,
        temperature: float,
    ) -> trainer_pb2.PerToken:
        self._require(role)
        samples = checks.checked_samples(request.samples, self._prompts)
        rows = await self._run(lambda: self._roles.score(role, samples, temperature))
        return trainer_pb2.PerToken(rows=[trainer_pb2.PerToken.Row(values=row) for row in rows])

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def in_turn() -> T:
            async with self._one_at_a_time:
                untold, self._untold = self._untold, None
                if untold:
                    raise untold
                try:
                    return await work()
                except WorkerFailure as failure:
                    raise await self._restart(failure) from failure

        return await tasks.uninterrupted(in_turn())

    async def _restart(self, failure: WorkerFailure) -> BatonError:
        """Returns the error that tells the caller."""
        log.warning("restarting the trainer: %s", failure, exc_info=None if failure.died else failure)
        monitoring.RESTARTS.inc()
        checkpoint = self._last_checkpoint if self._last_checkpoint and self._last_checkpoint.is_dir() else None
        self._last_update = None  # These may not be the weights that we last published.
        await self._roles.start()
        if checkpoint:
            await self._roles.load_checkpoint(checkpoint)
        message = f"{failure}; the trainer started again from {checkpoint or self._spec.model}"
        return BatonError(message, Code.TRAINER_RESTARTED if failure.died else Code.INTERNAL)

    def _require(self, role: str) -> None:
        if role not in self._spec.role_names:
            needs = {"reference": "kl.coefficient above 0", "critic": "advantage.function gae"}[role]
            raise checks.invalid(f"this trainer has no {role}; it gets one with {needs}")
