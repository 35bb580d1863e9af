"""Routing and the queue: the real balancer and its links, with the test in the place of the replicas."""

import asyncio
import random
from collections import Counter

import pytest

from baton import BatonError
from baton.runtime.limits import Limits, Timeouts
from baton.serving import queue
from baton.serving.call import Call
from baton.serving.dispatcher import MAX_FAILED_ATTEMPTS
from baton.v1 import common_pb2, rollout_pb2
from baton.v1.rollout_pb2 import Progress
from baton_balancer.balancer import Balancer
from baton_balancer.link import Link
from baton_balancer.routing import COMPARED, STICKY_REQUESTS


class Scene:
    def __init__(self, replicas, max_requests=1000):
        self.balancer, self.links, self.on = Balancer(), {}, {}
        self.results, self.random = {}, random.Random(0)
        for _ in range(replicas):
            self.join(max_requests)

    def join(self, max_requests):
        name = f"r{len(self.links)}"
        link = self.links[name] = Link(
            common_pb2.ReplicaStatus(id=name), self.balancer.dispatcher, self.balancer._refresh_routing
        )
        self.balancer._links[link] = None
        self.say(name, state="serving", max_requests=max_requests)

    def say(self, name, *progress, others=(0, 0), **changes):
        status = common_pb2.ReplicaStatus()
        status.CopyFrom(self.links[name].status)
        for field, value in changes.items():
            setattr(status, field, value)
        frame = rollout_pb2.ReplicaFrame(
            status=status, progress=progress, other_requests=others[0], other_tokens=others[1]
        )
        self.links[name].on_frame(frame)
        self.read_mail()

    def read_mail(self):
        for name, link in self.links.items():
            while link._outbox:
                for attempt in link._outbox.popleft().starts:
                    self.on[attempt.request.request_id] = name, attempt.id

    def prompt(self, length=200):
        return [self.random.randrange(50_000) for _ in range(length)]

    def send(self, request_id=None, **fields):
        """The replica that got it, or None."""
        fields = (
            fields if fields.keys() & {"prompt_ids", "prompt", "messages"} else {"prompt_ids": self.prompt(), **fields}
        )
        call = Call(rollout_pb2.GenerateRequest(request_id=request_id, **fields))
        self.results[call.id] = self.balancer.dispatcher.submit(call)
        self.read_mail()
        return self.where(call.id)

    def where(self, request_id):
        return self.on.get(request_id, [None])[0]

    def end(self, request_id, end=Progress.STOP, **changes):
        name, attempt = self.on.pop(request_id)
        self.say(name, Progress(attempt=attempt, version=0, token_ids=[1], end=end), **changes)


async def test_ties_spread():
    scene, chosen = Scene(3), Counter()
    for number in range(30):
        chosen[scene.send(f"{number}")] += 1
        scene.end(f"{number}")
    assert chosen == {"r0": 10, "r1": 10, "r2": 10}


async def test_load_counts_tokens_not_requests():
    scene = Scene(2)
    heavy = scene.send("long", prompt_ids=scene.prompt(10_000))
    assert heavy not in {scene.send() for _ in range(20)}
    assert heavy in {scene.send() for _ in range(5)}
    before = scene.links[heavy].tokens
    scene.say(heavy, Progress(attempt=scene.on["long"][1], version=0, token_ids=[1] * 500))
    assert scene.links[heavy].tokens == before + 500
    for request_id in list(scene.on):
        scene.end(request_id)
    assert [(link.requests, link.tokens) for link in scene.links.values()] == [(0, 0), (0, 0)]


async def test_new_requests_that_may_grow_long_do_not_pile_up_beside_older_ones():
    scene = Scene(2)
    settings = {"max_tokens": 16_000}
    older = scene.send("older", sampling_params=settings)
    scene.say(older, Progress(attempt=scene.on["older"][1], version=0, token_ids=[1] * 8000))
    chosen = Counter(scene.send(sampling_params=settings) for _ in range(17))
    assert chosen[older] == 7


async def test_a_slow_replica_gets_less():
    scene, chosen, due = Scene(2), Counter(), {}
    for tick in range(1000):
        for request_id in [each for each, at in due.items() if at == tick]:
            scene.end(request_id)
        name = scene.send(f"{tick}")
        chosen[name] += 1
        due[f"{tick}"] = tick + {"r0": 10, "r1": 50}[name]
    assert chosen["r0"] > 4 * chosen["r1"] > 0


async def test_a_session_stays_until_its_replica_is_loaded_past_the_bound():
    scene = Scene(2)
    chosen = [scene.send(session_id="chat") for _ in range(STICKY_REQUESTS + 2)]
    assert len(set(chosen[:STICKY_REQUESTS])) == 1
    assert chosen[-1] == chosen[-2] != chosen[0]
    for _ in range(200):
        scene.send(session_id="chat")
    fewer, more = sorted(link.requests for link in scene.links.values())
    assert more <= 1.25 * fewer + STICKY_REQUESTS + 1


async def test_a_request_id_is_the_default_session():
    scene = Scene(3)
    first = scene.send("a1", prompt="hi")
    scene.end("a1")
    assert scene.send("a1", prompt="hi", generated_ids=[1]) == first


@pytest.mark.parametrize("kind", ["prompt_ids", "prompt", "messages"])
async def test_each_group_stays_together_and_the_groups_spread(kind):
    scene, homes = Scene(4), Counter()
    system = scene.prompt(20)
    for _ in range(16):
        ids = system + scene.prompt()
        prompt = {"prompt_ids": ids, "prompt": str(ids), "messages": [{"role": "user", "content": str(ids)}]}[kind]
        [home] = {scene.send(**{kind: prompt}) for _ in range(8)}
        homes[home] += 1
    assert sorted(homes.values()) == [4] * 4


# Between 40 and 70 tokens, protobuf's header for the ids grows by a byte.
@pytest.mark.parametrize(("length", "added"), [(500, 100), (40, 30)])
async def test_the_next_turn_finds_its_prefix_without_a_session(length, added):
    scene = Scene(4)
    chats = [scene.prompt(length) for _ in range(4)]
    homes = [scene.send(prompt_ids=chat) for chat in chats]
    assert [scene.send(prompt_ids=chat + scene.prompt(added)) for chat in chats[::-1]] == homes[::-1]


async def test_groups_stay_whole_while_the_queue_is_long():
    scene, homes = Scene(4, max_requests=72), {}
    for group in range(100):
        prompt = scene.prompt()
        for member in range(8):
            scene.send(f"{group}/{member}", prompt_ids=prompt)
    assert scene.balancer.dispatcher.queued > 400
    while scene.on:
        homes |= {request_id: scene.where(request_id) for request_id in scene.on}
        scene.end(scene.random.choice(list(scene.on)))
    assert len(homes) == 800
    assert len({(request_id.split("/")[0], name) for request_id, name in homes.items()}) <= 110


async def test_a_fleet_too_large_to_compare_keeps_groups_whole_and_is_filled_to_its_last_place():
    scene = Scene(3 * COMPARED, max_requests=7)
    prompts = [scene.prompt() for _ in scene.links]
    homes = [scene.send(prompt_ids=prompt) for prompt in prompts]
    assert sorted(homes) == sorted(scene.links)
    assert [scene.send(prompt_ids=prompt) for prompt in prompts[::-1]] == homes[::-1]
    assert all(scene.send() for _ in range(5 * len(scene.links)))
    assert scene.send("queued") is None
    scene.end(next(request_id for request_id in scene.on if scene.where(request_id) == "r30"))
    assert scene.where("queued") == "r30"


async def test_a_replica_that_serves_again_takes_waiting_work_at_once():
    scene = Scene(2, max_requests=1)
    scene.say("r1", state="recovering")
    assert [scene.send(name) for name in "ab"] == ["r0", None]
    scene.say("r1", Progress(attempt=99), state="serving")
    assert scene.where("b") == "r1"


async def test_a_paused_replica_is_the_last_resort():
    scene = Scene(2, max_requests=3)
    scene.say("r0", paused=True)
    assert [scene.send() for _ in range(4)] == ["r1", "r1", "r1", "r0"]


async def test_the_load_from_other_balancers_counts_but_shuts_nobody_out():
    scene = Scene(2, max_requests=4)
    scene.say("r0", others=(4, 100_000))
    assert [scene.send() for _ in range(6)] == ["r1"] * 4 + ["r0", None]


async def test_the_queue_is_in_order_resumed_first_and_a_new_replica_takes_work_at_once():
    scene = Scene(2, max_requests=1)
    assert [bool(scene.send(name)) for name in "abcde"] == [True, True, False, False, False]
    survivor = scene.where("b")
    scene.end("a", Progress.HANDED_BACK, state="draining")
    scene.end("b")
    assert (scene.where("a"), scene.where("c")) == (survivor, None)
    scene.join(max_requests=2)
    assert [scene.where(name) for name in "cde"] == ["r2", "r2", None]
    scene.balancer.dispatcher.abort("a")
    scene.read_mail()
    assert scene.where("e") == survivor


async def test_a_request_for_a_future_version_holds_up_nobody():
    scene = Scene(1)
    assert scene.send("early", min_version=5) is None
    assert scene.send() == "r0"
    scene.say("r0", version=5)
    assert scene.where("early") == "r0"


@pytest.mark.parametrize("limit", [Limits(queued_requests=2), Limits(queued_megabytes=0.001)])
async def test_a_full_queue_refuses_new_requests_and_never_a_resumed_one(monkeypatch, limit):
    monkeypatch.setattr(queue, "limits", lambda: limit)
    scene = Scene(1, max_requests=1)
    for name in "abcd":
        scene.send(name)
    assert scene.results["d"].exception().code == "overloaded"
    scene.end("a", Progress.HANDED_BACK, state="recovering")
    assert not any(scene.results[name].done() for name in "abc")


async def test_waiting_for_room_outlasts_waiting_for_a_replica(monkeypatch):
    monkeypatch.setattr(queue, "timeouts", lambda: Timeouts(replica_wait=0.01, queue=0.5))
    scene = Scene(1, max_requests=1)
    scene.send("running"), scene.send("queued"), scene.send("stranded", min_version=5)
    with pytest.raises(BatonError, match="no replica could serve version 5"):
        await scene.results["stranded"]
    assert not scene.results["queued"].done()
    with pytest.raises(BatonError, match="every replica was full"):
        await scene.results["queued"]
    scene.send("orphan")
    scene.links["r0"]._lose("killed")
    errors = await asyncio.gather(scene.results["running"], scene.results["orphan"], return_exceptions=True)
    assert [error.code for error in errors] == ["no_replica"] * 2
    assert scene.balancer.dispatcher.queued == scene.balancer.dispatcher.open_calls == 0


async def test_a_request_that_replicas_keep_handing_back_is_given_up():
    scene = Scene(1)
    scene.send("odd")
    for _ in range(MAX_FAILED_ATTEMPTS):
        assert not scene.results["odd"].done()
        scene.say("r0", Progress(attempt=scene.on["odd"][1], version=0, end=Progress.HANDED_BACK, error="not finite"))
    with pytest.raises(BatonError, match="not finite"):
        await scene.results["odd"]
