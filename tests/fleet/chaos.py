"""A seeded chaos run: `python -m tests.fleet.chaos --help`, or `make chaos`.

Clients generate without pause through a series of updates from two FSDP2 ranks. In most updates one process is killed,
frozen or drained at an exact phase, or the network between services is cut. In two more, a replica goes on serving the
older version beside the newer. Then every response is checked against the promises.
"""

import argparse
import asyncio
import bisect
import contextlib
import functools
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

from baton import BatonError, RolloutClient
from tests.support import forks, models, parity
from tests.support.checks import COLLECTIVE, generate
from tests.support.network import RelayedFleet
from tests.support.phases import PHASES, Phases
from tests.support.publisher_process import PublisherProcess, weights_for
from tests.support.waiting import until, wait_until

FAULTS = [
    *itertools.product(("kill", "freeze"), ("replica", "helper", "balancer", "coordinator", "publisher")),
    ("drain", "replica"),
]
# These are in every run, each with its transport. Under `shared` the publisher's rank 0 made the node's slots, and
# under a broadcast the head did, which is the replica that receives for the node.
STORE_FAULTS = {
    (("kill", "second rank"), "capture"): "shared",
    (("kill", "store's owner"), "capture"): "shared",
    (("kill", "head"), "verify"): COLLECTIVE,
}
# These too are in every run. A brief cut ends before its member counts as lost. On an island, a balancer and a replica
# still reach each other, and the update comes while neither reaches the coordinator.
CUTS = [
    *itertools.product(("cut briefly", "cut for long"), ("heartbeats", "a balancer's watch", "a replica's callers")),
    ("cut for long", "an island"),
]
# Chance seldom leaves an older version in service, so these two updates see to it. Each is also the name of its count.
SLOW_COMMIT = "resumed from a newer replica while an older one served"
MISSED_UPDATE = "sent after an update while an older replica served"
UNACKNOWLEDGED = "updates that listed a balancer on an island"
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
CLIENTS = 16


class Chaos:
    def __init__(self, fleet, phases, options):
        self.fleet, self.phases, self.options = fleet, phases, options
        self.random = random.Random(options.seed)
        self.publisher = PublisherProcess(fleet, sharded=True)
        self.balancers = [fleet.balancer, fleet.start("balancer", "--coordinator", fleet.address)]
        self.counts, self.failures, self.handovers = Counter(), [], {"kill": [], "freeze": []}
        self.responses, self.returns = [], []  # With the time of sending, and of returning.
        self.min_version = 0  # Callers pass it once a report has listed a balancer that did not acknowledge.
        self.lost_ahead = None  # The id and version of the replica that was killed during a slow commit.
        self.island = []
        self.labels, self.threads, self.updating = itertools.count(1), [], True

    @property
    def replicas(self):
        return [replica for replica in self.fleet.replicas.values() if replica.alive]

    async def run(self):
        async with RolloutClient([balancer.grpc for balancer in self.balancers]) as client:
            clients = [asyncio.create_task(self.generate(client, index)) for index in range(CLIENTS)]
            for fault in self.schedule():
                await self.update(fault)
            self.updating = False
            await asyncio.wait_for(asyncio.gather(*clients), 1800)

    def schedule(self):
        """Every kind of fault and every phase comes up before any pair repeats."""
        kinds, phases = (self.random.sample(each, len(each)) for each in (FAULTS, [*PHASES, "between"]))
        faults = list(itertools.islice(zip(itertools.cycle(kinds), itertools.cycle(phases)), self.options.faults))
        faults += [(cut, "between" if "an island" in cut else self.random.choice(phases)) for cut in CUTS]
        faults += [*STORE_FAULTS, SLOW_COMMIT, MISSED_UPDATE]
        plan = faults + [None] * (self.options.updates - len(faults) - 1)
        return [None, *self.random.sample(plan, len(plan))]

    async def generate(self, client, index):
        choices = random.Random(f"{self.options.seed}/{index}")
        while self.updating or self.counts["requests"] < self.options.requests:
            self.counts["requests"] += 1
            name, sent_at = f"q{self.counts['requests']}", time.monotonic()
            settings = {"max_tokens": choices.randint(8, self.options.max_tokens), "ignore_eos": True}
            prompt = [0, *(choices.randrange(3, 250) for _ in range(choices.randint(1, 8)))]
            try:
                response = await client.generate(
                    request_id=name, prompt_ids=prompt, sampling_params=settings, min_version=self.min_version
                )
                self.responses.append((name, sent_at, settings["max_tokens"], response))
            except BatonError as error:
                self.failures.append(f"request {name} failed: {error}")
                await asyncio.sleep(0.1)

    async def update(self, fault):
        """Publishes until an update returns, as a training loop would, then mends the fleet."""
        interrupt = self.random.choice(["abort", "abort", "keep", "drain"])
        transport, delta = self.random.choice([COLLECTIVE, "grpc", "shared", "shared"]), self.random.random() < 0.6
        if fault == SLOW_COMMIT:
            self.phases.once("verify", self.lose_a_newer_replica)
        elif fault == MISSED_UPDATE:
            self.phases.once("verify", self.leave_behind)
        elif fault:
            (verb, target), phase = fault
            if target == "helper" or fault in STORE_FAULTS:
                transport = STORE_FAULTS.get(fault, COLLECTIVE)
                self.replace_a_dead_publisher()
                await asyncio.to_thread(self.publisher.publish, next(self.labels), interrupt, transport, delta)
            strike = functools.partial(
                self.cut if fault[0] in CUTS else self.strike, verb, target, phase, self.random.random()
            )
            await asyncio.to_thread(strike, None) if phase == "between" else self.phases.once(phase, strike)
        for _ in range(10):
            self.replace_a_dead_publisher()
            report = await asyncio.to_thread(self.publisher.publish, next(self.labels), interrupt, transport, delta)
            if "version" in report:
                break
            self.counts[f"updates that raised {report['code']}"] += 1
            assert report["code"] == "killed" or report["retryable"], report
            await asyncio.sleep(0.5)
        else:
            raise AssertionError(f"no update succeeded in 10 tries: {report}")
        if report["unacknowledged_balancers"] and fault and "an island" in fault[0]:
            self.min_version = report["version"]
            self.counts[UNACKNOWLEDGED] += 1
        self.returns.append((time.monotonic(), report["version"]))
        self.counts.update(["updates", f"updates with {interrupt}", f"updates over {report['transport']}"])
        self.counts["updates sent as deltas"] += report["bytes_sent"] < self.options.model_bytes
        print(f"update {self.counts['updates']}: {fault or 'no fault'}", flush=True)
        if fault == MISSED_UPDATE:
            await self.go_on_beside_an_older_replica()
        if self.island:
            await self.more_answers()
        await asyncio.to_thread(self.mend)
        await self.more_answers()

    async def more_answers(self):
        answered = len(self.responses) + len(self.failures)
        await until(lambda: len(self.responses) + len(self.failures) >= answered + CLIENTS)

    def replace_a_dead_publisher(self):
        if not all(rank.alive for rank in self.publisher.ranks):
            for rank in self.publisher.ranks:
                rank.kill()
            self.publisher = PublisherProcess(self.fleet, sharded=True)

    def status_of(self, replica):
        return self.fleet.replica_statuses()[replica.id]

    def serves_older(self, replica, version):
        status = self.status_of(replica)
        return status["state"] == "serving" and status["version"] < version

    def lose_a_newer_replica(self, pid):
        """While `pid` is held before its commit, another dies with tokens of the new version in its responses."""
        [slow] = [each for each in self.replicas if each.pid == pid]
        ahead = next(each for each in self.replicas if each is not slow)
        old = self.status_of(slow)["version"]
        loaded = wait_until(lambda: (status := self.status_of(ahead))["version"] > old and status)

        def has_several_going():
            status = self.status_of(ahead)
            return status["tokens_generated"] > loaded["tokens_generated"] + CLIENTS and status["decoding"] > 2

        wait_until(has_several_going)
        ahead.kill()
        self.wait_for_handover(ahead)
        for balancer in self.balancers:  # A response that was wrongly sent to `slow` gets a token before these end.
            generate(balancer)
        if self.serves_older(slow, loaded["version"]):
            self.lost_ahead = ahead.id, loaded["version"]

    def leave_behind(self, pid):
        self.phases.unaware.add(pid)
        return "fail"

    async def go_on_beside_an_older_replica(self):
        """It missed the update and does not know, so only the balancers keep new requests from it."""
        [behind] = [each for each in self.replicas if each.pid in self.phases.unaware]
        returned_at, version = self.returns[-1]

        def sent_since():
            return sum(sent_at > returned_at for _, sent_at, _, _ in self.responses)

        await until(lambda: sent_since() >= CLIENTS)
        if self.serves_older(behind, version):
            self.counts[MISSED_UPDATE] += sent_since()
        self.phases.unaware.clear()
        await asyncio.to_thread(self.fleet.wait_serving, behind, version=version)

    def strike(self, verb, target, phase, dice, pid):
        """Of replicas, it picks the one that is in the phase, if one is."""
        in_phase = [each for each in self.replicas if pid in (each.pid, *(c.pid for c in each.descendants()))]
        victims = {
            "replica": in_phase or self.replicas,
            "helper": [helper for each in (self.publisher, *self.replicas) if (helper := each.helper)],
            "balancer": [each for each in self.balancers if each.pid == pid] or self.balancers,
            "coordinator": [self.fleet.coordinator],
            "publisher": [self.publisher],
            "store's owner": [self.publisher],
            "second rank": [self.publisher.other_rank],
            "head": [each for each in self.replicas if each.helper],
        }[target]
        victim = victims[int(dice * len(victims))]
        process = psutil.Process(victim.pid)
        process.send_signal(SIGNALS[verb])
        self.counts.update(["faults", f"fault: {verb} {target}", f"phase: {phase}"])
        self.threads.append(threading.Thread(target=self.aftermath, args=(verb, target, victim, process)))
        self.threads[-1].start()

    def cut(self, verb, target, phase, dice, pid):
        replica, balancer = (each[int(dice * len(each))] for each in (self.replicas, self.balancers))
        relays = {
            "heartbeats": [replica.to_coordinator],
            "a balancer's watch": [balancer.to_coordinator],
            "a replica's callers": [replica.from_callers],
            "an island": [replica.to_coordinator, balancer.to_coordinator],
        }[target]
        seconds = self.options.heartbeat * (0.4 if verb == "cut briefly" else self.options.long_cut)
        for relay in relays:
            relay.cut()
        self.counts.update(["faults", f"fault: {verb} {target}", f"phase: {phase}"])
        if target == "an island":
            time.sleep(seconds)
            self.island = relays  # They stay cut until the update has returned, however long it takes.
            return
        self.threads.append(threading.Timer(seconds, lambda: [relay.mend() for relay in relays]))
        self.threads[-1].start()

    def aftermath(self, verb, target, victim, process):
        struck_at = time.monotonic()
        if target == "replica" and verb in self.handovers:
            self.wait_for_handover(victim)
            self.handovers[verb].append(time.monotonic() - struck_at)
        if verb == "freeze":
            timeout = float(self.fleet.env[f"BATON_{'TRANSFER' if target == 'helper' else 'HEARTBEAT'}_SECONDS"])
            time.sleep(max(struck_at + timeout + 2 - time.monotonic(), 0))
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        elif target == "coordinator":
            self.fleet.coordinator = self.fleet.restart(victim)
        elif target == "balancer":
            self.balancers[self.balancers.index(victim)] = self.fleet.restart(victim)
            self.fleet.balancer = self.balancers[0]
        elif target != "helper":
            victim.popen.wait(120)

    def wait_for_handover(self, victim):
        """Until the balancers have sent its requests to another replica."""

        def left_on_victim():
            statuses = [each for balancer in self.balancers for each in balancer.status()["replicas"]]
            return sum(each["in_flight"] for each in statuses if each["id"] == victim.id)

        wait_until(lambda: not left_on_victim())

    def mend(self):
        wait_until(lambda: not self.phases.armed, 30)
        while self.island:
            self.island.pop().mend()
        while self.threads:
            self.threads.pop().join(200)
        while len(self.replicas) < self.options.replicas:
            self.fleet.add_replica()
        self.fleet.wait_serving(*self.replicas, version=self.returns[-1][1])
        wait_until(lambda: all(len(each.status()["balancers"]) == 2 for each in self.balancers))

    def check(self, base):
        """Returns the broken promises."""
        broken = Counter({"no request fails": len(self.failures)})
        broken["each request ends exactly once"] = abs(
            len(self.responses) + len(self.failures) - self.counts["requests"]
        )
        model_of = functools.cache(functools.partial(weights_for, base))
        labels = {}
        for name, sent_at, budget, response in self.responses:
            spans, versions = response.spans, [span.version for span in response.spans]
            whole = (response.request_id, response.stop_reason, len(response.token_ids)) == (name, "length", budget)
            broken["each request ends exactly once"] += not whole
            broken["versions never fall"] += versions != sorted(versions)
            returned = bisect.bisect_left(self.returns, (sent_at, 0))
            broken["no older weights after an update"] += (
                bool(returned) and min(versions, default=0) < self.returns[returned - 1][1]
            )
            gaps = parity.gaps(response, lambda span: model_of(span.global_steps))
            one_label = all(labels.setdefault(span.version, span.global_steps) == span.global_steps for span in spans)
            broken["every token has parity"] += not (one_label and max(gaps, default=0) < parity.TOLERANCE)
            self.counts["tokens"] += len(response.token_ids)
            self.counts["resumed across versions"] += len(set(versions)) > 1
            self.counts["resumed across replicas"] += len({span.replica for span in spans}) > 1
            self.counts["kept on a stale cache"] += any(span.stale_kv for span in spans)
            self.counts[SLOW_COMMIT] += any(
                (span.replica, span.version) == self.lost_ahead and following.replica != span.replica
                for span, following in itertools.pairwise(spans)
            )
        kinds = [*FAULTS, *CUTS, *(kind for kind, _ in STORE_FAULTS)]
        wanted = [f"fault: {verb} {target}" for verb, target in kinds] + [f"phase: {each}" for each in PHASES]
        for name in [
            *wanted,
            "resumed across versions",
            "resumed across replicas",
            SLOW_COMMIT,
            MISSED_UPDATE,
            UNACKNOWLEDGED,
        ]:
            broken[f"never occurred: {name}"] = not self.counts[name]
        return +broken


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="transformers", choices=["transformers", "vllm"])
    defaults = {"seed": 0, "requests": 5000, "updates": 57, "faults": 44, "replicas": 2, "max-tokens": 160}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--heartbeat", type=float, default=4, help="The timeout, in seconds.")
    parser.add_argument("--long-cut", type=float, default=7, help="In timeouts. After 6, a replica is forgotten.")
    parser.add_argument("--step-seconds", type=float, default=0, help="Slows each step of the embedded engine.")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder, Phases() as phases:
        model = models.save_tiny("llama", Path(folder) / "model")
        base = models.load(model)
        options.model_bytes = sum(parameter.nbytes for parameter in base.parameters())
        env = phases.env | {
            "BATON_HEARTBEAT_SECONDS": str(options.heartbeat),
            "BATON_TRANSFER_SECONDS": str(2 * options.heartbeat),
            "BATON_REPLICA_WAIT_SECONDS": "180",
            "PHASES_STEP_SECONDS": str(options.step_seconds),
        }
        with RelayedFleet(folder, model, options.engine, env).with_replicas(options.replicas) as fleet:
            chaos = Chaos(fleet, phases, options)
            asyncio.run(chaos.run())
        broken = chaos.check(base)
    for name, count in sorted(chaos.counts.items()):
        print(f"{count:8}  {name}")
    for verb, seconds in chaos.handovers.items():
        if seconds:
            spread = f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s, of {len(seconds)}"
            print(f"requests went on after a replica's {verb}: {spread} (heartbeat timeout {options.heartbeat:g} s)")
    for line in [*chaos.failures[:5], *(f"BROKEN: {promise} ({count})" for promise, count in broken.items())]:
        print(line)
    return 1 if broken else 0


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
    torch.set_num_threads(1)
    forks.enable()
    sys.exit(main())
