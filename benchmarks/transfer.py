"""An update to the stores of other nodes, staged and verified, beside a bare broadcast of the same bytes.

The replicas are real ones on the embedded engine, and each has a socket folder of its own, as if on another node. The
time is `stage_seconds`, so it leaves out the load. It is taken with the capture, and from a capture that is ready, as
a trainer sends it behind its next step.
"""

import contextlib
import sys
import time

import torch
import torch.distributed as dist

from baton.runtime.access import Keys
from baton.runtime.device import connect_store, host_store
from baton.weights.sending.contents import SnapshotContents
from baton.weights.sending.pipeline import UpdatePipeline
from benchmarks.figures import compare, in_turns
from benchmarks.large_model import save_large, size_of
from benchmarks.load import module
from tests.support.services import Fleet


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
    count = len(fleet.replicas)
    size = size_of(model)
    store = host_store("127.0.0.1", 120)
    payload = torch.ones(size, dtype=torch.uint8, device=setting.device)
    for rank in range(1, count + 1):
        arguments = [f"127.0.0.1:{store.port}", rank, count + 1, size, setting.rounds + 1, setting.device]
        fleet.processes.append(module(folder, "transfer", *arguments))
    group = bare_group(store, 0, count + 1, setting.device)
    publishing = UpdatePipeline(
        fleet.address, setting.transport, 256, False, Keys.of_caller(None), SnapshotContents(True, print)
    )

    def speed(begin_first):
        report = publishing.send(publishing.capture(model, begin_first), None, "abort")
        return size / 1e6 / max(replica.stage_seconds for replica in report.replicas)

    with contextlib.closing(publishing):
        speeds = {
            "with the capture": lambda: speed(begin_first=True),
            "after the capture": lambda: speed(begin_first=False),
            "bare broadcast": lambda: size / 1e6 / broadcast(group, payload),
        }
        found = in_turns(setting, speeds)
    for ours in ("with the capture", "after the capture"):
        compare(f"MB a second to {count}", found, ours, "bare broadcast", at_least=0.7)


def run(setting, folder):
    model = save_large(setting, folder / "model")
    with Fleet(folder, folder / "model", env={"BATON_HEARTBEAT_SECONDS": "30"}) as fleet:
        for node in ("first", "second"):
            (folder / node).mkdir()
            fleet.env["BATON_SOCKET_DIR"] = str(folder / node)
            measure(setting, folder, model, fleet.with_replicas(1, "--dtype", "bfloat16"))


if __name__ == "__main__":  # A receiver of the bare broadcast.
    address, rank, ranks, size, rounds, device = sys.argv[1:]
    group = bare_group(connect_store(address, 120), int(rank), int(ranks), device)
    received = torch.ones(int(size), dtype=torch.uint8, device=device)
    for _ in range(int(rounds)):
        broadcast(group, received)
