"""Which replica gets the bytes by which transport, and when deltas are chosen."""

import pytest

from baton import BatonError
from baton.v1.weights_pb2 import Receiver
from baton.weights.capturing.capture import RankLocation
from baton.weights.sending.delta_plan import DeltaChoice
from baton.weights.sending.routes import choose_route


def fleet(*locations):
    """A location is a node's letter and then its GPUs' digits."""
    return [
        Receiver(id=location, node=location[0].strip("-"), gpus=[location[0] + n for n in location[1:]])
        for location in locations
    ]


def route_of(transport, senders, receivers, avoided=()):
    route = choose_route(transport, [RankLocation(s[0], s if s[1:] else None, 0) for s in senders], receivers, avoided)
    nodes = [[head.id, *(each.id for each in route.neighbours.get(head.id, ()))] for head in route.heads]
    return route.transport, [each.id for each in route.local], nodes


@pytest.mark.parametrize(
    ("transport", "senders", "replicas", "expected"),
    [
        ("auto", ["a0"], ["a0", "a12"], ("shared", ["a0", "a12"], [])),
        ("auto", ["a0"], ["a1", "b01", "b23", "c0"], ("nccl", ["a1"], [["b01", "b23"], ["c0"]])),
        ("auto", ["a0", "b0"], ["a0", "a1", "b0", "b1"], ("nccl", [], [["a1", "a0"], ["b1", "b0"]])),
        ("auto", ["a0", "b0"], ["a0"], ("gloo", [], [["a0"]])),
        ("auto", ["a"], ["b0"], ("gloo", [], [["b0"]])),
        ("auto", ["a0"], ["b"], ("gloo", [], [["b"]])),
        ("auto", ["a"], ["-0", "-1"], ("gloo", [], [["-0"], ["-1"]])),
        ("nccl", ["a0"], ["a1", "a2"], ("nccl", [], [["a1", "a2"]])),
        ("grpc", ["a0"], ["a1", "b0"], ("grpc", [], [["a1"], ["b0"]])),
    ],
)
def test_the_bytes_go_to_each_node_once_and_by_nccl_only_between_distinct_gpus(transport, senders, replicas, expected):
    assert route_of(transport, senders, fleet(*replicas)) == expected


def test_a_replica_that_is_in_a_group_stays_the_one_that_receives():
    replicas = fleet("b0", "b1")
    replicas[1].groups.append("g")
    assert route_of("auto", ["a0"], replicas)[2] == [["b1", "b0"]]


def test_transports_that_failed_are_avoided():
    assert route_of("auto", ["a0"], fleet("b0"), {"nccl"})[0] == "gloo"
    assert route_of("auto", ["a0"], fleet("a1", "a2"), {"shared", "nccl", "gloo"}) == ("grpc", [], [["a1"], ["a2"]])


@pytest.mark.parametrize(("transport", "cause"), [("nccl", "a0 shares a GPU"), ("shared", "b0 is on another node")])
def test_a_transport_that_cannot_work_is_refused_with_the_cause(transport, cause):
    with pytest.raises(BatonError, match=cause):
        route_of(transport, ["a0"], fleet("a0", "b0"))


@pytest.mark.parametrize(("whole", "delta"), [(10, 1), (1, 5), (1, 1.1)])
def test_the_faster_of_delta_and_whole_is_found_and_a_change_is_noticed(whole, delta):
    choice = DeltaChoice()
    choice.record(False, whole)

    def mean_seconds(costs):
        spent = []
        for _ in range(1000):
            spent.append(costs[choice.wants_delta])
            choice.record(choice.wants_delta, spent[-1])
        return sum(spent[500:]) / 500

    assert mean_seconds([whole, delta]) < 1.1 * min(whole, delta)
    assert mean_seconds([delta, whole]) < 1.1 * min(whole, delta)
