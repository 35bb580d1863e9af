import socket

import pytest

from baton.runtime import tasks
from baton.runtime.limits import Timeouts
from baton.v1.common_pb2 import ReplicaStatus
from baton.v1.coordinator_pb2 import HeartbeatRequest, WatchRequest
from baton_coordinator.ledger import Ledger, UnheardReplicas
from baton_coordinator.roster import Roster
from tests.support.waiting import until


def status(version, incarnation=1, layout="a"):
    fields = {"id": "r0", "address": "127.0.0.1:1", "state": "serving"}
    return ReplicaStatus(version=version, incarnation=incarnation, layout_digest=layout, **fields)


async def test_a_late_heartbeat_is_ignored_but_a_restart_under_the_same_name_is_seen():
    roster = Roster(Ledger())
    for each in (status(7), status(6)):
        roster.on_replica_heartbeat(each)
    assert (roster.holders("a"), roster.holders("b"), roster.status().needs_publish) == (["127.0.0.1:1"], [], False)
    roster.on_replica_heartbeat(status(0, incarnation=2))
    assert (roster.holders(), roster.floor, roster.status().needs_publish) == ([], 7, True)


def beat(name, fleet_size, was_cut_off):
    return HeartbeatRequest(status={"id": name}, fleet_size=fleet_size, was_cut_off=was_cut_off)


@pytest.mark.parametrize(
    ("method", "news", "unheard"),
    [
        ("on_replica_heartbeat", beat("r0", 1, False), 2),
        ("on_replica_heartbeat", beat("new", 0, False), 2),
        ("on_replica_heartbeat", beat("r1", 3, True), 1),
        ("on_replica_heartbeat", beat("r1", 3, False), 0),
        ("on_balancer", WatchRequest(address="new"), 2),
        ("on_balancer", WatchRequest(address="old", revision=5), 0),
    ],
)
def test_a_new_coordinator_doubts_its_floor_until_a_member_can_vouch_for_it(method, news, unheard):
    replicas = UnheardReplicas()
    replicas.on_replica_heartbeat(beat("r0", 3, True))
    getattr(replicas, method)(news)
    assert (replicas.unheard, replicas.is_waiting) == (unheard, bool(unheard))


async def test_a_silent_balancer_is_listed_until_its_address_refuses(monkeypatch):
    monkeypatch.setattr("baton_coordinator.roster.timeouts", lambda: Timeouts(heartbeat=0.05))
    roster = Roster(Ledger())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        watcher = roster.on_watcher_heartbeat(
            WatchRequest(address=(address := f"127.0.0.1:{listener.getsockname()[1]}"))
        )
        async with tasks.background(roster.count_silence()):
            await until(lambda: watcher.check and watcher.silent_intervals > 200)
            assert list(roster.balancers_below(1)) == [address]
            listener.close()
            await until(lambda: not roster.balancers_below(1))
