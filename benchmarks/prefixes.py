"""Prompt tokens that four simulated replicas compute for groups of 8, beside fewest-requests routing."""

import itertools
import random
import time

import uvloop

from baton_balancer.routing import Routing
from baton_launcher.cli.app import main
from benchmarks.figures import compare
from benchmarks.load import Target, closed_loop, module, simulated_fleet
from tests.support.services import HTTP, parse_announcement
from tests.support.waiting import wait_until

GROUPS = 48
PROMPT_TOKENS = 512
CLIENTS = 128
PACE = 0.01
PREFILL = 1 / 50_000


def run(setting, folder):
    chance = random.Random(0)
    found = {"tokens": {}, "seconds": {}}
    with simulated_fleet(folder, 4, PACE, PREFILL) as fleet:
        plain = module(folder, "prefixes", "balancer", "--coordinator", fleet.address)
        fleet.processes.append(plain)
        address = wait_until(lambda: parse_announcement(plain.log))["http"]
        wait_until(lambda: HTTP.get(f"http://{address}/health").is_success)
        targets = {"Baton": fleet.target, "fewest requests": Target(address, "/generate", plain)}

        def computed():
            return sum(status["tokens_generated"] for status in fleet.replica_statuses().values())

        for _, (name, target) in itertools.product(range(setting.rounds), targets.items()):
            prompts = [chance.choices(range(50_000), k=PROMPT_TOKENS) for _ in range(GROUPS)]
            requests = [target.request(prompt, chance.randint(20, 100)) for prompt in prompts for _ in range(8)]
            before = computed()
            began = time.perf_counter()
            uvloop.run(closed_loop(target, CLIENTS, requests))
            found["seconds"].setdefault(name, []).append(time.perf_counter() - began)
            found["tokens"].setdefault(name, []).append(computed() - before)
    compare("prompt tokens computed", found["tokens"], *targets, at_most=0.4)
    compare("seconds to finish", found["seconds"], *targets, at_most=1)


def fewest_requests(routing, _, min_version):
    return min(routing._candidates(min_version), key=lambda link: link.requests, default=None)


if __name__ == "__main__":  # The baseline: the same balancer, with the plain rule.
    Routing.pick = fewest_requests
    main()
