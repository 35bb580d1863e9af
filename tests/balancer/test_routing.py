import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from baton import BatonError
from baton.serving.dispatcher import MAX_SETBACKS, Dispatcher
from baton.v1 import common_pb2, rollout_pb2
from baton.v1.rollout_pb2 import Progress
from baton_balancer.routing import STICKY_SLACK, Routing


def replicas(*loads):
    return [SimpleNamespace(id=f"r{i}", load=load, status=common_pb2.ReplicaStatus()) for i, load in enumerate(loads)]


def test_the_least_loaded_wins_and_ties_spread():
    routing, fleet = Routing(), replicas(2, 2, 2)
    assert Counter(routing.pick(fleet, "").id for _ in range(30)) == {"r0": 10, "r1": 10, "r2": 10}
    assert {routing.pick(replicas(3, 1, 2), "").id for _ in range(5)} == {"r1"}


def test_a_session_stays_until_its_replica_is_too_loaded():
    routing = Routing()
    assert routing.pick(replicas(0, 1), "chat").id == "r0"
    assert routing.pick(replicas(1 + STICKY_SLACK, 1), "chat").id == "r0"
    assert routing.pick(replicas(2 + STICKY_SLACK, 1), "chat").id == "r1"
    assert routing.pick(replicas(0, 1), "chat").id == "r1"


def test_a_paused_replica_is_the_last_resort():
    fleet = replicas(0, 9)
    fleet[0].status.paused = True
    assert Routing().pick(fleet, "").id == "r1"
    assert Routing().pick(fleet[:1], "").id == "r0"


async def test_a_request_that_takes_down_every_replica_is_given_up():
    attempts = []
    backend = SimpleNamespace(id="r0", start=attempts.append)
    dispatcher = Dispatcher(SimpleNamespace(choose=lambda _: backend))
    result = dispatcher.submit(rollout_pb2.GenerateRequest(prompt="poison"))
    while not result.done():
        dispatcher.on_progress(Progress(attempt=attempts[-1].id, version=0))
        dispatcher.on_backend_lost(backend, "it crashed")
    assert len(attempts) == MAX_SETBACKS
    with pytest.raises(BatonError, match="it crashed"):
        await asyncio.wait_for(result, 1)
