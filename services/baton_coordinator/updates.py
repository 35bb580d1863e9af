"""The coordinator's part of an update: replicas prepare, verify and load, and then older versions stop being served.

Replicas go through a commit independently, so a slow or dead one delays no other.
"""

import asyncio
import logging
import statistics
import time
from collections import deque
from collections.abc import Collection, Sequence

from prometheus_client import Counter, Histogram

from baton import wire
from baton.errors import BatonError, Code
from baton.runtime.limits import timeouts
from baton.serving.metrics import REGISTRY, SECONDS
from baton.v1 import common_pb2, coordinator_pb2, weights_pb2
from baton_coordinator.ledger import Ledger, Update
from baton_coordinator.roster import ReplicaRecord, Roster

log = logging.getLogger(__name__)


class Updates:
    """Takes the replicas through an update's phases: prepare, verify and load."""

    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self.history = History()
        self._ledger = ledger
        self._roster = roster

    async def wait_for_replica(self) -> None:
        replicas = self._roster.replicas
        seconds = timeouts().replica_wait
        if not await self._roster.changed.until(lambda: any(r.can_update for r in replicas.values()), seconds):
            states = ", ".join(f"{name} is {replica.state}" for name, replica in replicas.items()) or "none registered"
            raise BatonError(f"begin: no replica was ready within {seconds:g} s ({states})", Code.NO_REPLICA)

    async def prepare(self, version: int, exclude: Collection[str]) -> coordinator_pb2.UpdatePlan:
        members = [replica for name, replica in self._roster.replicas.items() if name not in exclude]
        digests = [replica.status.layout_digest for replica in members if replica.can_update]
        digest = statistics.mode(digests or [""])
        plan = coordinator_pb2.UpdatePlan(version=version, layout_digest=digest)
        request = weights_pb2.PrepareRequest(version=version, layout_digest=digest)

        async def prepare_one(replica: ReplicaRecord) -> None:
            try:
                if not replica.can_update:
                    raise BatonError(f"it is {replica.state}")
                call = replica.weights.Prepare(request, timeout=timeouts().control)
                plan.receivers.append(await self._roster.ask(replica, call))
            except BatonError as error:
                plan.absent.add(id=replica.status.id, outcome="failed", error=f"begin: {error}")

        await asyncio.gather(*map(prepare_one, members))
        if not plan.receivers:
            raise BatonError(f"no replica could take the update: {_causes(plan.absent)}", Code.NO_REPLICA)
        plan.receivers.sort(key=lambda receiver: receiver.id)
        return plan

    async def commit(self, request: coordinator_pb2.CommitRequest) -> common_pb2.UpdateReport:
        version = request.snapshot.version
        update = self._ledger.start_commit(version)
        try:
            results = await asyncio.gather(*(self._commit_one(name, update, request) for name in request.staged))
        finally:
            self._ledger.end(version)
            self._roster.note_change()
        outcomes = [outcome for outcome, _ in results]
        self.history.add(update, wire.global_steps_of(request.snapshot), [*outcomes, *self._absentees(request.staged)])
        failures = {code for _, code in results}
        if None not in failures:
            if Code.OUTCOME_UNKNOWN in failures:
                message = f"the outcome of update {version} is unknown: {_causes(outcomes)}"
                raise BatonError(message, Code.OUTCOME_UNKNOWN)
            code = Code.REFUSED if Code.REFUSED in failures else Code.TRANSFER_FAILED
            raise BatonError(f"no replica took update {version}: {_causes(outcomes)}", code)

        self._roster.unheard.note_commit()

        def acknowledged() -> bool:
            return not any(balancer.alive for balancer in self._roster.balancers_below(version).values())

        await self._roster.changed.until(acknowledged, timeouts().control)
        log.info("version %d committed (global_steps %s)", version, wire.global_steps_of(request.snapshot))
        return common_pb2.UpdateReport(
            version=version,
            global_steps=wire.global_steps_of(request.snapshot),
            replicas=outcomes,
            unacknowledged_balancers=self._roster.balancers_below(version),
        )

    def _absentees(self, staged: Collection[str]) -> list[common_pb2.ReplicaOutcome]:
        outcomes = []
        for name, replica in self._roster.replicas.items():
            if name in staged:
                continue
            # One that has just died still counts as serving, so its state explains nothing.
            cause = "the weights did not reach it" if replica.can_update else f"it is {replica.state}"
            outcomes.append(common_pb2.ReplicaOutcome(id=name, outcome="failed", error=cause))
        return outcomes

    async def _commit_one(
        self, replica_id: str, update: Update, request: coordinator_pb2.CommitRequest
    ) -> tuple[common_pb2.ReplicaOutcome, Code | None]:
        outcome = common_pb2.ReplicaOutcome(id=replica_id, outcome="failed")
        phase = "verify"
        try:
            replica = self._roster.replicas.get(replica_id)
            if replica is None:
                raise BatonError("it left the fleet", Code.UNREACHABLE)
            await self._roster.ask(replica, replica.weights.Verify(request.snapshot, timeout=timeouts().load))
            outcome.stage_seconds = time.monotonic() - update.began_at
            phase = "load"
            load = weights_pb2.LoadRequest(version=update.version, interrupt=request.interrupt)
            seconds = timeouts().drain + timeouts().load + timeouts().control
            loaded = await self._roster.ask(replica, replica.weights.Load(load, timeout=seconds))
        except BatonError as error:
            outcome.error = f"{phase}: {error}"
            log.warning("replica %s missed version %d: %s", replica_id, update.version, outcome.error)
            may_have_loaded = phase == "load" and error.code is Code.UNREACHABLE
            return outcome, Code.OUTCOME_UNKNOWN if may_have_loaded else error.code
        self._roster.on_replica_heartbeat(loaded.status)
        outcome.outcome = "committed"
        outcome.pause_seconds = loaded.pause_seconds
        return outcome, None


def _causes(outcomes: Collection[common_pb2.ReplicaOutcome]) -> str:
    return "; ".join(f"replica {outcome.id}: {outcome.error}" for outcome in outcomes) or "none was reachable"


_KEPT = 20
_UPDATES = Counter("baton_updates", "Updates: committed, failed or abandoned.", ["outcome"], registry=REGISTRY)
_MISSED = Counter("baton_update_misses", "Times that a replica did not take an update.", registry=REGISTRY)
_STAGE = Histogram("baton_update_stage_seconds", "Until a replica had the bytes.", buckets=SECONDS, registry=REGISTRY)
_PAUSE = Histogram("baton_update_pause_seconds", "How long an engine stood still.", buckets=SECONDS, registry=REGISTRY)


class History:
    """Keeps the latest updates' outcomes, and counts every update in the metrics."""

    def __init__(self) -> None:
        self._records: deque[coordinator_pb2.UpdateRecord] = deque(maxlen=_KEPT)

    def add(self, update: Update, global_steps: int | None, outcomes: Sequence[common_pb2.ReplicaOutcome]) -> None:
        committed = [outcome for outcome in outcomes if outcome.outcome == "committed"]
        for outcome in committed:
            _STAGE.observe(outcome.stage_seconds)
            _PAUSE.observe(outcome.pause_seconds)
        _MISSED.inc(len(outcomes) - len(committed))
        _UPDATES.labels("committed" if committed else "failed" if update.committing else "abandoned").inc()
        failure = "no replica took it" if update.committing else "it ended before its commit"
        self._records.append(
            coordinator_pb2.UpdateRecord(
                version=update.version,
                global_steps=global_steps,
                began_at=time.time() - (time.monotonic() - update.began_at),
                error="" if committed else failure,
                replicas=outcomes,
            )
        )

    def latest(self) -> list[coordinator_pb2.UpdateRecord]:
        return list(self._records)
