"""The fleet's replicas, balancers and trainers, which stay members by sending heartbeats."""

import asyncio
import functools
import logging
import random
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import TypeVar

import grpc

from baton import wire
from baton.errors import BatonError, Code
from baton.runtime import addresses, rpc, tasks
from baton.runtime.limits import timeouts
from baton.types import ReplicaState
from baton.v1 import common_pb2, coordinator_pb2, weights_pb2_grpc
from baton_coordinator.ledger import Ledger, UnheardReplicas
from baton_coordinator.vacancies import Vacancies

log = logging.getLogger(__name__)
T = TypeVar("T")

# A silent service stays listed for this many heartbeat timeouts, so that reports can name it. A silent balancer may
# still be serving requests, so it stays until its port refuses connections.
_REMEMBERED_FOR = 6


@dataclass
class Member:
    """A service that counts as alive until it has missed too many heartbeats."""

    silent_intervals: int = field(default=0, kw_only=True)
    lost: tasks.Signal = field(default_factory=tasks.Signal, kw_only=True)

    @property
    def alive(self) -> bool:
        return self.silent_intervals <= timeouts().missed_heartbeats

    def lose(self) -> None:
        self.silent_intervals = timeouts().missed_heartbeats + 1
        self.lost.notify()


@dataclass
class ReplicaRecord(Member):
    """What the coordinator knows of a replica: its last status, and a channel to it."""

    status: common_pb2.ReplicaStatus
    channel: grpc.aio.Channel

    @functools.cached_property
    def weights(self) -> "weights_pb2_grpc.WeightsAsyncStub":
        return weights_pb2_grpc.WeightsStub(rpc.keyed(self.channel))

    @property
    def state(self) -> str:
        return self.status.state if self.alive else ReplicaState.LOST

    @property
    def can_update(self) -> bool:
        return self.can_score or self.state in (ReplicaState.SLEEPING, ReplicaState.CATCHING_UP)

    @property
    def can_score(self) -> bool:
        return self.state in (ReplicaState.SERVING, ReplicaState.QUARANTINED)


@dataclass
class Watcher(Member):
    """A balancer or a trainer that follows the fleet's status, and the floor that it has acknowledged."""

    address: str
    role: int
    floor: int
    check: "asyncio.Task[None] | None" = None  # This task tests whether a silent balancer's port is still open.


def watcher_name(request: coordinator_pb2.WatchRequest) -> str:
    return f"{request.address} (worker {request.worker})" if request.worker else request.address


class Roster:
    """The fleet's members as the coordinator knows them. `changed` is signalled at each change."""

    def __init__(self, ledger: Ledger) -> None:
        self.replicas: dict[str, ReplicaRecord] = {}
        self.watchers: dict[str, Watcher] = {}
        self.changed = tasks.Signal()
        # This rises at each change of the fleet. It starts at random, so a restarted coordinator repeats no value.
        self.revision = random.getrandbits(48)
        self.unheard = UnheardReplicas()
        self.vacancies = Vacancies()
        self._ledger = ledger
        self._base_digest = ""
        self._labels: dict[int, int | None] = {}
        self._retired: list[grpc.aio.Channel] = []

    def note_change(self) -> None:
        self.revision += 1
        self.changed.notify()

    def on_replica_heartbeat(self, status: common_pb2.ReplicaStatus) -> None:
        known = self.replicas.get(status.id)
        if known is None or (known.status.address, known.status.incarnation) != (status.address, status.incarnation):
            for other in list(self.replicas.values()):
                if other.status.id == status.id or other.status.address == status.address:
                    if other.status.id != status.id and other.alive:
                        self.vacancies.on_lost(other.status.id)
                    self.remove_replica(other.status.id)
            known = ReplicaRecord(common_pb2.ReplicaStatus(), rpc.channel(status.address))
            self.replicas[status.id] = known
            log.info("replica %s joined from %s", status.id, status.address)
        before = (known.state, known.status.version, known.status.asleep)
        order_before = known.status.sleep_order
        known.silent_intervals = 0
        self.vacancies.on_heard(status.id)
        if status.version >= known.status.version:  # A late heartbeat must not roll the weight version back.
            known.status = status
        self._ledger.learn(status.version)
        self._labels = {version: label for version, label in self._labels.items() if version >= self.floor}
        self._labels[status.version] = wire.global_steps_of(status)
        if before != (known.state, known.status.version, known.status.asleep):
            self.note_change()
        elif order_before != known.status.sleep_order:
            self.changed.notify()

    def remove_replica(self, replica_id: str) -> None:
        replica = self.replicas.pop(replica_id, None)
        if replica:
            replica.lose()
            self._retired.append(replica.channel)
            self.note_change()

    def on_watcher_heartbeat(self, request: coordinator_pb2.WatchRequest) -> Watcher:
        if request.role == coordinator_pb2.WatchRequest.BALANCER:
            self.unheard.on_balancer(request)
        name = watcher_name(request)
        known = self.watchers.get(name)
        watcher = Watcher(request.address, request.role, request.floor)
        self.watchers[name] = watcher
        floor_before = self.floor
        self._ledger.learn(request.floor)
        if known is None or not known.alive or self.floor != floor_before:
            self.note_change()
        elif known.floor != watcher.floor:
            self.changed.notify()
        return watcher

    @property
    def floor(self) -> int:
        return self._ledger.floor

    def holders(self, layout_digest: str | None = None) -> list[str]:
        """Returns the addresses of the live replicas that have the latest committed weights, or newer ones."""
        return [
            replica.status.address
            for replica in self.replicas.values()
            if replica.alive
            and replica.status.version >= self.floor
            and layout_digest in (None, replica.status.layout_digest)
        ]

    def base_digest(self) -> str:
        """Names the weights that are version 0: the first that a replica reported, for as long as one has them."""
        known = [replica for replica in self.replicas.values() if replica.alive and replica.status.base_digest]
        if all(replica.status.base_digest != self._base_digest for replica in known):
            # After a restart of the coordinator, the replicas that were kept from serving stay so.
            known.sort(key=lambda replica: replica.state not in (ReplicaState.SERVING, ReplicaState.SLEEPING))
            self._base_digest = known[0].status.base_digest if known else ""
        return self._base_digest

    def balancers_below(self, version: int) -> dict[str, Watcher]:
        """Returns, by address, the balancers that may still serve weights older than `version`."""
        return {
            watcher.address: watcher
            for watcher in sorted(self.watchers.values(), key=lambda watcher: watcher.alive)
            if watcher.role == coordinator_pb2.WatchRequest.BALANCER and watcher.floor < version
        }

    def status(self) -> common_pb2.FleetStatus:
        status = common_pb2.FleetStatus(
            version=self.floor,
            global_steps=self._labels.get(self.floor),
            replicas=[replica.status for replica in self.replicas.values()],
            needs_publish=self.floor > 0 and not self.holders(),
            balancers=self._addresses(coordinator_pb2.WatchRequest.BALANCER),
            trainers=self._addresses(coordinator_pb2.WatchRequest.TRAINER),
            revision=self.revision,
            unheard_replicas=self.unheard.unheard,
            awaits_unheard=self.unheard.is_waiting,
        )
        for listed, replica in zip(status.replicas, self.replicas.values(), strict=True):
            listed.state = replica.state
        return status

    async def ask(self, replica: ReplicaRecord, call: Awaitable[T]) -> T:
        async def loss() -> T:
            await replica.lost.until(lambda: not replica.alive, None)
            raise BatonError("it stopped sending heartbeats", Code.UNREACHABLE)

        with rpc.calling("it"):
            return await tasks.race(call, loss())

    async def count_silence(self) -> None:
        limit = timeouts().missed_heartbeats
        while True:
            await asyncio.sleep(timeouts().heartbeat_interval)
            for name, member in [*self.replicas.items(), *self.watchers.items()]:
                member.silent_intervals += 1
                if member.silent_intervals == limit + 1:
                    log.warning("%s was silent for %g s and counts as lost", name, timeouts().heartbeat)
                    member.lose()
                    if isinstance(member, ReplicaRecord):
                        self.vacancies.on_lost(name)
                    self.note_change()
                elif member.silent_intervals > limit * _REMEMBERED_FOR:
                    if not isinstance(member, Watcher):
                        self.remove_replica(name)
                    elif member.role != coordinator_pb2.WatchRequest.BALANCER:
                        del self.watchers[name]
                    elif member.silent_intervals % limit == 0:
                        member.check = tasks.detached(self._forget_if_gone(name, member))
            while self._retired:
                await self._retired.pop().close(grace=timeouts().heartbeat_interval)

    async def _forget_if_gone(self, name: str, balancer: Watcher) -> None:
        """Only a refused connection proves that a balancer is gone. Silence may be a network partition."""
        try:
            _, writer = await asyncio.wait_for(
                asyncio.open_connection(*addresses.split(balancer.address)), timeouts().heartbeat
            )
            writer.close()
        except ConnectionRefusedError:
            if self.watchers.get(name) is balancer:
                del self.watchers[name]
        except (OSError, ValueError):
            pass

    def _addresses(self, role: int) -> list[str]:
        live = [watcher for watcher in self.watchers.values() if watcher.role == role and watcher.alive]
        return list(dict.fromkeys(watcher.address for watcher in live))
