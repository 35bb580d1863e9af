"""A request that crashes replicas spares the rest of the fleet, and costs no other request."""

import asyncio

import pytest

from baton.runtime.limits import Timeouts
from baton.serving import dispatcher
from baton.v1.rollout_pb2 import Progress
from tests.balancer.test_routing import Scene
from tests.support.waiting import until

RESPONSE_TOKENS = 40


class CrashingFleet(Scene):
    """Plays the replicas. One dies when a request named `poison...` has made `fatal_after` tokens on it."""

    def __init__(self, replicas, what_dies, fatal_after=0):
        super().__init__(replicas)
        self.what_dies = what_dies
        self.fatal_after = fatal_after
        self.deaths = []
        self.tokens = {}
        self.attempt_tokens = {}

    def running_on(self, name):
        return {request: attempt for request, (replica, attempt) in self.on.items() if replica == name}

    def kill(self, name, what_dies):
        self.deaths.append(name)
        running = self.running_on(name)
        for request in running:
            del self.on[request]
        if what_dies == "process":
            self.links[name]._lose("it crashed")
            self.read_mail()
            return
        endings = [
            Progress(attempt=attempt, end=Progress.HANDED_BACK, error="it crashed", engine_died=True)
            for attempt in running.values()
        ]
        self.say(name, *endings, state="recovering")

    def step(self, name):
        running = self.running_on(name)
        for request, attempt in running.items():
            if request.startswith("poison") and self.attempt_tokens.get(attempt, 0) == self.fatal_after:
                self.kill(name, self.what_dies)
                return
        for request, attempt in running.items():
            self.attempt_tokens[attempt] = self.attempt_tokens.get(attempt, 0) + 1
            self.tokens[request] = self.tokens.get(request, 0) + 1
            if self.tokens[request] == RESPONSE_TOKENS:
                self.end(request)
            else:
                self.say(name, Progress(attempt=attempt, version=0, token_ids=[1]))

    async def run(self):
        """Restarts take five steps. A restarted process has a new id."""
        restarted = 0
        for tick in range(1, 2000):
            for name in list(self.links):
                self.step(name)
            if tick % 5 == 0:
                for name in self.deaths[restarted:]:
                    self.join(1000) if self.what_dies == "process" else self.say(name, state="serving")
                restarted = len(self.deaths)
            await asyncio.sleep(0)
            self.read_mail()
            if all(result.done() for result in self.results.values()):
                return
        raise AssertionError("some requests never ended")

    def failures(self):
        return {name: result.exception().code for name, result in self.results.items() if result.exception()}


@pytest.mark.parametrize(
    ("what_dies", "fatal_after", "replicas_ended", "deaths"),
    [("engine", 0, 1, 3), ("process", 0, 2, 4), ("engine", 1, 2, 8), ("process", 3, 2, 8)],
)
async def test_a_request_that_crashes_replicas_is_confined_and_alone_refused(
    what_dies, fatal_after, replicas_ended, deaths
):
    fleet = CrashingFleet(5, what_dies, fatal_after)
    original = set(fleet.links)
    for number in range(40):
        fleet.send("poison" if number == 20 else f"innocent{number}")
    await fleet.run()
    assert fleet.failures() == {"poison": "invalid_request"}
    assert len(original.intersection(fleet.deaths)) == replicas_ended
    assert len(fleet.deaths) == deaths
    assert fleet.balancer.dispatcher.queued == 0


async def test_the_samples_of_a_fatal_prompt_are_refused_together():
    fleet = CrashingFleet(3, "engine")
    prompt = fleet.prompt()
    fleet.send("innocent")
    for number in range(6):
        fleet.send(f"poison{number}", prompt_ids=prompt, sampling_params={"seed": number})
    await fleet.run()
    assert fleet.failures() == {f"poison{number}": "invalid_request" for number in range(6)}
    assert fleet.deaths == [fleet.deaths[0]] * 3


async def test_a_request_goes_on_at_once_after_a_first_death():
    fleet = CrashingFleet(2, "process")
    fleet.kill(fleet.send("innocent"), "process")
    assert fleet.where("innocent") not in (None, *fleet.deaths)


async def test_a_suspect_waits_for_a_restart_holds_up_nobody_and_goes_on_if_none_comes(monkeypatch):
    monkeypatch.setattr(dispatcher, "timeouts", lambda: Timeouts(replica_wait=0.01))
    fleet = CrashingFleet(3, "process")
    fleet.kill(fleet.send("innocent"), "process")
    fleet.kill(fleet.where("innocent"), "engine")
    survivor = fleet.send("later")
    assert survivor not in (None, *fleet.deaths)
    reviews = []
    live_replicas = fleet.balancer.live_replicas
    monkeypatch.setattr(fleet.balancer, "live_replicas", lambda: reviews.append(1) or live_replicas())
    await until(lambda: len(reviews) > 2)
    fleet.read_mail()
    assert fleet.where("innocent") is None
    fleet.kill(fleet.deaths[-1], "process")
    await until(lambda: fleet.read_mail() or fleet.where("innocent") == survivor)


async def test_a_request_outlives_replicas_that_all_die_at_once():
    fleet = CrashingFleet(8, "process")
    fleet.send("innocent")
    while name := fleet.where("innocent"):
        fleet.kill(name, "process")
    await fleet.run()
    assert fleet.failures() == {}
