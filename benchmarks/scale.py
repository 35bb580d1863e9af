"""A real coordinator and balancer with 256 simulated replicas, beside 8."""

import time

import uvloop

from baton.runtime import rpc
from baton.v1 import coordinator_pb2
from baton.weights.sending.session import UpdateSession
from benchmarks.balancer import new_requests
from benchmarks.figures import compare, in_turns, show
from benchmarks.load import closed_loop, simulated_fleet


def seconds_to_coordinate(fleet):
    """Begin, verify, load and the balancer's acknowledgement, with no bytes to move."""
    with rpc.blocking_channel(fleet.address) as channel:
        began = time.perf_counter()
        with UpdateSession(channel, fleet.address, ()) as session:
            staged = [receiver.id for receiver in session.plan.receivers]
            report = session.commit(
                coordinator_pb2.CommitRequest(snapshot={"version": session.plan.version}, staged=staged)
            )
        seconds = time.perf_counter() - began
    assert [replica.outcome for replica in report.replicas] == ["committed"] * len(fleet.replica_statuses())
    return seconds


def cpu_milliseconds_a_request(fleet):
    """All that the balancer spends, its heartbeats included."""
    requests = new_requests(fleet.target, 3000, 256)
    before = fleet.target.cpu_seconds()
    uvloop.run(closed_loop(fleet.target, 64, requests))
    return 1000 * (fleet.target.cpu_seconds() - before) / len(requests)


def run(setting, folder):
    costs = {}
    for count in (8, 256):  # One after the other: the large fleet's heartbeats would slow the small one.
        with simulated_fleet(folder, count, pace=0) as fleet:
            costs |= in_turns(setting, {f"{count} replicas": lambda fleet=fleet: cpu_milliseconds_a_request(fleet)})
            found = in_turns(setting, {"": lambda fleet=fleet: seconds_to_coordinate(fleet)})
            show(f"seconds to coordinate an update, {count} replicas", found[""], at_most=1)
    compare("balancer's CPU milliseconds a request", costs, "256 replicas", "8 replicas", at_most=2)
