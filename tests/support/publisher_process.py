"""A publisher in a process of its own, so that it can be killed or frozen.

Each line on its input publishes the weights that `weights_for(global_steps)` gives.
"""

import dataclasses
import json
import select
import subprocess
import sys

import torch

from baton import BatonError, WeightPublisher
from tests.support import models
from tests.support.services import ROOT, Process

BUCKET_MEGABYTES = 0.05  # Several buckets, even for a tiny model.


def weights_for(base, global_steps):
    """Close enough to each other for deltas, and far enough for parity to tell them apart."""
    return base if global_steps is None else models.perturbed(base, global_steps, share=0.05)


class PublisherProcess(Process):
    def __init__(self, fleet):
        command = [sys.executable, "-m", __name__, fleet.address, fleet.model]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
        super().__init__(command, fleet.folder, fleet.env, "publisher", **pipes)
        fleet.processes.append(self)

    def publish(self, global_steps, interrupt="abort", transport="auto", delta=False):
        """The report, or a dict with `code` and `error`."""
        self.popen.stdin.write(json.dumps([global_steps, interrupt, transport, delta]) + "\n")
        self.popen.stdin.flush()
        assert select.select([self.popen.stdout], [], [], 400)[0], "the publisher did not answer"
        return json.loads(self.popen.stdout.readline() or '{"code": "killed", "error": "killed"}')


def _main(coordinator, folder):
    if torch.cuda.is_available():
        torch.cuda.init()
    base, publishers = models.load(folder), {}
    for line in sys.stdin:
        global_steps, interrupt, transport, delta = json.loads(line)
        if (transport, delta) not in publishers:
            publishers[transport, delta] = WeightPublisher(coordinator, transport, BUCKET_MEGABYTES, delta)
        try:
            report = publishers[transport, delta].update_weights(
                weights_for(base, global_steps), global_steps, interrupt
            )
            print(json.dumps(dataclasses.asdict(report)), flush=True)
        except BatonError as error:
            print(json.dumps({"code": error.code, "error": str(error), "retryable": error.retryable}), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
