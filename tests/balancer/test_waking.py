"""Replicas that wake get their share of the queued and the running requests."""

import asyncio
from collections import Counter

from baton.v1.rollout_pb2 import Progress
from tests.balancer.test_routing import Scene


def put_to_sleep(scene, *names):
    for name in names:
        scene.say(name, state="sleeping", asleep=True)


async def wake(scene, name):
    scene.say(name, asleep=False)
    scene.say(name, state="serving")
    await asyncio.sleep(0)
    scene.read_mail()


def spread(scene):
    return Counter(name for name, _ in scene.on.values())


async def test_the_first_replica_to_wake_takes_only_its_share_of_the_queue():
    scene = Scene(4)
    put_to_sleep(scene, *scene.links)
    assert {scene.send() for _ in range(100)} == {None}
    for name in scene.links:
        scene.say(name, asleep=False)
    await wake(scene, "r2")
    assert spread(scene) == {"r2": 25}
    for name in ("r0", "r1", "r3"):
        await wake(scene, name)
    assert spread(scene) == dict.fromkeys(scene.links, 25)
    assert max(attempt for _, attempt in scene.on.values()) == 100, "none had to move"


async def test_nothing_is_kept_for_a_replica_that_falls_asleep_or_sleeps():
    scene = Scene(2)
    scene.say("r1", state="sleeping")
    assert {scene.send() for _ in range(10)} == {"r0"}
    scene.say("r1", asleep=True)
    assert {scene.send() for _ in range(10)} == {"r0"}


async def test_a_replica_that_never_finishes_waking_strands_no_request():
    scene = Scene(2)
    put_to_sleep(scene, "r1")
    scene.say("r1", asleep=False)
    for _ in range(10):
        scene.send()
    scene.say("r0")
    assert scene.balancer.dispatcher.queued == 5
    while scene.on:
        scene.end(next(iter(scene.on)))
    assert [result.result().stop_reason for result in scene.results.values()] == ["stop"] * 10


async def test_what_was_kept_for_a_replica_goes_to_the_others_if_it_is_lost():
    scene = Scene(2)
    put_to_sleep(scene, "r1")
    scene.say("r1", asleep=False)
    for _ in range(10):
        scene.send()
    scene.links["r1"]._lose("it crashed")
    scene.read_mail()
    assert spread(scene) == {"r0": 10}


async def test_running_requests_move_with_their_tokens_and_their_sessions():
    scene = Scene(3)
    put_to_sleep(scene, "r2")
    for number in range(60):
        name = scene.send(f"{number}", session_id=f"session-{number}")
        scene.say(name, Progress(attempt=scene.on[f"{number}"][1], version=0, token_ids=[7]))
    before = dict(scene.on)
    await wake(scene, "r2")
    assert spread(scene) == {"r0": 20, "r1": 20, "r2": 20}
    assert [link.requests for link in scene.links.values()] == [20, 20, 20]

    assert scene.where("59") == "r2"
    old_name, old_attempt = before["59"]
    scene.say(old_name, Progress(attempt=old_attempt, version=0, token_ids=[8], end=Progress.STOP))
    scene.end("59")
    response = scene.results["59"].result()
    assert list(response.token_ids) == [7, 1]
    assert [span.replica for span in response.spans] == [old_name, "r2"]
    scene.end("0")
    scene.end("2")
    assert scene.send(session_id="session-59") == "r2"


async def test_a_request_that_must_not_resume_stays():
    scene = Scene(2)
    put_to_sleep(scene, "r1")
    for _ in range(30):
        scene.send(resume=False)
    await wake(scene, "r1")
    assert spread(scene) == {"r0": 30}


async def test_a_small_batch_stays_and_a_woken_replica_is_not_overfilled():
    scene = Scene(2)
    put_to_sleep(scene, "r1")
    for _ in range(8):
        scene.send()
    await wake(scene, "r1")
    assert spread(scene) == {"r0": 8}

    put_to_sleep(scene, "r1")
    scene.say("r1", max_requests=3)
    for _ in range(30):
        scene.send()
    await wake(scene, "r1")
    assert spread(scene) == {"r0": 35, "r1": 3}
