"""A publisher in a process of its own, so that it can be killed or frozen.

Each line on its input publishes the weights that `weights_for(global_steps)` gives.
"""

import dataclasses
import json
import os
import select
import subprocess
import sys
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from baton import BatonError, WeightPublisher
from tests.support import models
from tests.support.services import ROOT, Process

BUCKET_MEGABYTES = 0.05  # Several buckets, even for a tiny model.


def weights_for(base, global_steps):
    """Close enough to each other for deltas, and far enough for parity to tell them apart."""
    return base if global_steps is None else models.perturbed(base, global_steps, share=0.05)


class PublisherProcess(Process):
    """If `sharded`, it is rank 0 of two that hold the model under FSDP2, and `other_rank` is the second."""

    def __init__(self, fleet, sharded=False):
        command = [sys.executable, "-m", __name__, fleet.address, fleet.model]
        pipes = {"stdin": subprocess.PIPE, "text": True, "cwd": ROOT}
        env, self.other_rank = fleet.env, None
        if sharded:
            env = env | {"STORE": str(Path(fleet.folder) / uuid.uuid4().hex), "GLOO_SOCKET_IFNAME": "lo"}
            self.other_rank = Process([*command, 1], fleet.folder, env, "rank", **pipes)
            fleet.processes.append(self.other_rank)
        super().__init__([*command, 0], fleet.folder, env, "publisher", stdout=subprocess.PIPE, **pipes)
        fleet.processes.append(self)

    @property
    def ranks(self):
        return [self, self.other_rank] if self.other_rank else [self]

    def publish(self, global_steps, interrupt="abort", transport="auto", delta=False):
        """The report, or a dict with `code` and `error`."""
        for rank in self.ranks:
            rank.popen.stdin.write(json.dumps([global_steps, interrupt, transport, delta]) + "\n")
            rank.popen.stdin.flush()
        assert select.select([self.popen.stdout], [], [], 400)[0], "the publisher did not answer"
        return json.loads(self.popen.stdout.readline() or '{"code": "killed", "error": "killed"}')


def _sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    return model


def _main(coordinator, folder, rank):
    if store := os.environ.get("STORE"):
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    if torch.cuda.is_available():
        torch.cuda.init()
    base, publishers = models.load(folder), {}
    for line in sys.stdin:
        global_steps, interrupt, transport, delta = json.loads(line)
        if (transport, delta) not in publishers:
            publishers[transport, delta] = WeightPublisher(coordinator, transport, BUCKET_MEGABYTES, delta)
        try:
            model = weights_for(base, global_steps)
            report = publishers[transport, delta].update_weights(
                _sharded(model) if store else model, global_steps, interrupt
            )
            print(json.dumps(dataclasses.asdict(report)), flush=True)
        except BatonError as error:
            print(json.dumps({"code": error.code, "error": str(error), "retryable": error.retryable}), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
