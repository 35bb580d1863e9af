"""A whole update, staged and verified, beside a bare broadcast of the same bytes.

The replicas are real ones on the embedded engine. The time is each update's `stage_seconds`, so it leaves out the load.
The large model is the given one with its layers repeated.
"""

import copy
import itertools
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from baton import WeightPublisher, models
from baton.rendezvous import dial_store, host_store
from benchmarks.figures import compare, in_turns, show
from benchmarks.load import module
from tests.support.services import Fleet

BUCKET_MEGABYTES = 32
LARGE_BYTES = 2.7e9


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


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def own_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure(setting, folder, model, fleet):
    """Returns Baton's speeds."""
    count, size = len(fleet.replicas), size_of(model)
    store, payload = host_store("127.0.0.1", 120), torch.ones(size, dtype=torch.uint8, device=setting.device)
    for rank in range(1, count + 1):
        arguments = [f"127.0.0.1:{store.port}", rank, count + 1, size, setting.rounds + 1, setting.device]
        fleet.processes.append(module(folder, "transfer", *arguments))
    group = bare_group(store, 0, count + 1, setting.device)
    resident, extra = own_megabytes("VmRSS"), []

    def update():
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak.
        seconds = max(each.stage_seconds for each in publisher.update_weights(model).replicas)
        extra.append(own_megabytes("VmHWM") - resident)
        return size / 1e6 / seconds

    with WeightPublisher(fleet.address, setting.transport, BUCKET_MEGABYTES) as publisher:
        update()  # A replica has two slots, and the first write to each is slow.
        speeds = {"Baton": update, "bare broadcast": lambda: size / 1e6 / broadcast(group, payload)}
        found = in_turns(setting, speeds)
    compare(f"MB a second, {size / 1e6:.0f} MB to {count}", found, *speeds, at_least=0.7)
    show(f"the sender's extra MB at its peak, {len(model.model.layers)} layers", extra[-setting.rounds :])
    return found["Baton"]


def deepen(model, size):
    layers, config = model.model.layers, model.config
    for source in itertools.takewhile(lambda _: size_of(model) < size, itertools.count()):
        layers.append(copy.deepcopy(layers[source]))
        if getattr(config, "layer_types", None):
            config.layer_types.append(config.layer_types[source])
    config.num_hidden_layers = len(layers)


def run(setting, folder):
    # A copy, because weights that are still mapped from their file would count as the sender's memory.
    model = copy.deepcopy(models.load_model(setting.model, torch.bfloat16)).to(setting.device)
    env, speeds = {"BATON_HEARTBEAT_SECONDS": "30"}, {}
    with Fleet(folder, setting.model, env=env) as fleet:
        for had, count in itertools.pairwise([0, 1, 2, 4]):
            fleet.with_replicas(count - had, "--dtype", "bfloat16")
            speeds.setdefault("small", measure(setting, folder, model, fleet))
    if size_of(model) < LARGE_BYTES / 2:
        deepen(model, LARGE_BYTES)
        for part in (model, models.load_tokenizer(setting.model)):
            part.save_pretrained(folder / "large")
        with Fleet(folder, folder / "large", env=env).with_replicas(1, "--dtype", "bfloat16") as fleet:
            speeds["large"] = measure(setting, folder, model, fleet)
        compare("MB a second to 1", speeds, "large", "small")


if __name__ == "__main__":  # A receiver of the bare broadcast.
    address, rank, ranks, size, rounds, device = sys.argv[1:]
    group = bare_group(dial_store(address, 120), int(rank), int(ranks), device)
    received = torch.ones(int(size), dtype=torch.uint8, device=device)
    for _ in range(int(rounds)):
        broadcast(group, received)
