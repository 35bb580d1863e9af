from baton.v1.common_pb2 import ReplicaStatus
from baton_coordinator.fleet import Fleet
from baton_coordinator.ledger import Ledger


def status(version, incarnation=1, layout="a"):
    fields = {"id": "r0", "address": "127.0.0.1:1", "state": "serving"}
    return ReplicaStatus(version=version, incarnation=incarnation, layout_digest=layout, **fields)


async def test_a_late_heartbeat_is_ignored_but_a_restart_under_the_same_name_is_seen():
    fleet = Fleet(Ledger())
    for each in (status(7), status(6)):
        fleet.hear_replica(each)
    assert (fleet.holders("a"), fleet.holders("b"), fleet.status().needs_publish) == (["127.0.0.1:1"], [], False)
    fleet.hear_replica(status(0, incarnation=2))
    assert (fleet.holders(), fleet.floor, fleet.status().needs_publish) == ([], 7, True)
