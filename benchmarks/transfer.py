"""A whole update, staged and verified, beside a bare broadcast of the same bytes.

The replicas are real ones on the embedded engine. The time is each update's `stage_seconds`, so it leaves out the load.
"""

import itertools
import sys
import time

import torch
import torch.distributed as dist

from baton import WeightPublisher, models
from baton.rendezvous import dial_store, host_store
from benchmarks.figures import compare, in_turns
from benchmarks.load import module
from tests.support.services import Fleet

BUCKET_MEGABYTES = 32


def bare_group(store, rank, size, device):
    """Not the default group, in which the publisher would wait for the other ranks to call it too."""
    if device == "cuda":
        torch.cuda.set_device(rank)
    return (dist.ProcessGroupNCCL if device == "cuda" else dist.ProcessGroupGloo)(store, rank, size)


def broadcast(group, payload):
    began = time.perf_counter()
    group.broadcast([payload]).wait()
    group.barrier().wait()
    return time.perf_counter() - began


def measure(setting, folder, model, fleet):
    count, size = len(fleet.replicas), sum(each.nbytes for each in model.parameters())
    store, payload = host_store("127.0.0.1", 120), torch.ones(size, dtype=torch.uint8, device=setting.device)
    for rank in range(1, count + 1):
        arguments = [f"127.0.0.1:{store.port}", rank, count + 1, size, setting.rounds + 1, setting.device]
        fleet.processes.append(module(folder, "transfer", *arguments))
    group = bare_group(store, 0, count + 1, setting.device)
    with WeightPublisher(fleet.address, setting.transport, BUCKET_MEGABYTES) as publisher:
        speeds = {
            "Baton": lambda: size / 1e6 / max(each.stage_seconds for each in publisher.update_weights(model).replicas),
            "bare broadcast": lambda: size / 1e6 / broadcast(group, payload),
        }
        found = in_turns(setting, speeds)
    compare(f"MB a second, {size / 1e6:.0f} MB to {count}", found, *speeds, at_least=0.7)


def run(setting, folder):
    model = models.load_model(setting.model, torch.bfloat16).to(setting.device)
    with Fleet(folder, setting.model, env={"BATON_HEARTBEAT_SECONDS": "30"}) as fleet:
        for had, count in itertools.pairwise([0, 1, 2, 4]):
            fleet.with_replicas(count - had, "--dtype", "bfloat16")
            measure(setting, folder, model, fleet)


if __name__ == "__main__":  # A receiver of the bare broadcast.
    address, rank, ranks, size, rounds, device = sys.argv[1:]
    group = bare_group(dial_store(address, 120), int(rank), int(ranks), device)
    received = torch.ones(int(size), dtype=torch.uint8, device=device)
    for _ in range(int(rounds)):
        broadcast(group, received)
