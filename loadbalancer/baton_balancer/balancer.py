"""The balancer's view of the fleet.

The floor is the lowest weight version that may still be served. It only rises, and goes to replicas as `min_version`.
"""

import asyncio

from baton import wire
from baton.clients.coordinator import watch_fleet
from baton.runtime import phases, tasks
from baton.serving.call import Call
from baton.serving.dispatcher import Dispatcher
from baton.types import ReplicaState
from baton.v1 import common_pb2, coordinator_pb2
from baton_balancer import waking
from baton_balancer.link import Link
from baton_balancer.routing import Routing
from baton_balancer.workers import BalancerWorker, SharedIds, Siblings


class Balancer:
    """Keeps a link to each replica that the coordinator lists, and routes its dispatcher's calls over them."""

    def __init__(self, worker: BalancerWorker | None = None, link_class: type[Link] = Link) -> None:
        self.dispatcher = Dispatcher(self, ids=SharedIds(worker.folder) if worker else None)
        self.siblings = Siblings(worker) if worker else None
        self._worker_index = worker.index if worker else 0
        self._link_class = link_class
        self._floor = 0
        self._fleet = common_pb2.FleetStatus()
        self._links: dict[Link, asyncio.Task[None]] = {}
        self._newest = -1  # The highest weight version on any serving or sleeping replica.
        self._routing = Routing[Link]()
        self._sleepers: list[Link] = []

    async def follow(self, coordinator: str, own_address: str) -> None:
        role = coordinator_pb2.WatchRequest.BALANCER
        try:
            async for fleet in watch_fleet(coordinator, role, own_address, lambda: self._floor, self._worker_index):
                self.on_fleet_status(fleet)
        finally:
            await tasks.cancel(*self._links.values())

    def on_fleet_status(self, fleet: common_pb2.FleetStatus) -> None:
        before = self._floor
        self._floor = max(self._floor, fleet.version)
        awaited = self._fleet.awaits_unheard
        self._fleet = fleet
        phases.reach("fleet status", self._floor)
        self._link_members()
        if before <= self._newest < self._floor or awaited != fleet.awaits_unheard:
            self.dispatcher.on_backends_changed()

    async def abort(self, request_id: str) -> bool:
        return self.dispatcher.abort(request_id) or (
            self.siblings is not None and await self.siblings.abort(request_id)
        )

    def choose(self, call: Call) -> Link | None:
        if not self.has_replica(call):
            return None
        if call.is_confined:
            return self._routing.pick_among(call.may_run_on, call.min_version)
        if self._sleepers and waking.is_kept_for_waking(self._links, self.dispatcher.open_calls):
            return None
        return self._routing.pick(call.request, call.min_version)

    def live_replicas(self) -> list[str]:
        return [link.id for link in self._links if link.status.state not in (ReplicaState.LOST, ReplicaState.DRAINING)]

    def has_replica(self, call: Call) -> bool:
        """Returns whether a replica has new enough weights for the call.

        It first increases `call.min_version` to the lowest weight version that may still be served.
        """
        call.min_version = max(call.min_version, self._floor)
        return call.min_version <= self._newest and not self._fleet.awaits_unheard

    @property
    def model(self) -> str:
        return next((link.status.model for link in self._links if link.status.model), "")

    def can_serve(self) -> bool:
        return self._floor <= self._newest and not self._fleet.awaits_unheard

    def explain_wait(self) -> str:
        if self._fleet.needs_publish:
            return f"no replica holds version {self._floor} any more; publish weights again"
        if self._fleet.awaits_unheard:
            return f"{self._fleet.unheard_replicas} replicas that may hold a later version have not reported yet"
        states = [f"{link.id} is {link.status.state} at version {link.status.version}" for link in self._links]
        return ", ".join(states[:8]) or "no replica has registered"

    def fleet_status(self) -> common_pb2.FleetStatus:
        holders = (link.status for link in self._links if link.version == self._floor != self._fleet.version)
        status = common_pb2.FleetStatus(
            version=self._floor,
            global_steps=wire.global_steps_of(next(holders, self._fleet)),
            unheard_replicas=self._fleet.unheard_replicas,
            awaits_unheard=self._fleet.awaits_unheard,
            needs_publish=self._fleet.needs_publish,
            balancers=self._fleet.balancers,
            trainers=self._fleet.trainers,
            revision=self._fleet.revision,
            replicas=[link.status for link in self._links],
        )
        for replica, link in zip(status.replicas, self._links, strict=True):
            replica.in_flight = link.requests
            replica.load_tokens = link.tokens
        return status

    def _link_members(self) -> None:
        members = {
            (member.id, member.address): member for member in self._fleet.replicas if member.state != ReplicaState.LOST
        }
        for link in self._links:
            link.listed = members.pop((link.id, link.address), None) is not None
        for member in members.values():
            link = self._link_class(member, self.dispatcher, self._refresh_routing)
            self._links[link] = asyncio.create_task(self._run_link(link))

    def _refresh_routing(self) -> bool:
        """Rereads the replicas' states. Returns whether that changes which weight versions can be served."""
        self._routing.set_replicas([link for link in self._links if link.serving])
        for link in self._sleepers:
            if link.serving:  # It first takes what is queued, once this call has returned.
                asyncio.get_running_loop().call_soon(self._share_with, link)
        self._sleepers = [link for link in self._links if link.sleeping]
        versions = [link.version for link in self._links if link.serving or link.sleeping]
        old_newest = self._newest
        old_floor = self._floor
        self._newest = max(versions, default=-1)
        self._floor = max([self._floor, *(link.status.floor for link in self._links)])
        return old_newest != self._newest or old_floor <= self._newest < self._floor

    def _share_with(self, woken: Link) -> None:
        if not woken.serving or woken.version < self._floor:
            return
        for call in waking.moves_to(woken, self._links, self.dispatcher):
            call.min_version = max(call.min_version, self._floor)
            self._routing.note_move(call.request, woken)
            self.dispatcher.move(call, woken)

    async def _run_link(self, link: Link) -> None:
        try:
            await link.run()
        finally:
            del self._links[link]
            self._refresh_routing()
