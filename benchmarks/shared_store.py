"""An update over `shared`, from the call until every replica has verified it, beside one plain copy of its bytes.

Two FSDP2 ranks hold float32 weights, as a trainer does, and real replicas on the embedded engine serve bfloat16. The
copy is between two arrays that were written before. The trainer's wait is the capture that its ranks make in a step,
also while a replica is frozen.
"""

import json
import os
import re
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from baton.model import pretrained
from baton.runtime.access import Keys
from baton.weights.capturing.sources import TensorReader
from baton.weights.sending.contents import SnapshotContents
from baton.weights.sending.pipeline import UpdatePipeline
from benchmarks.figures import compare, show
from benchmarks.large_model import save_large, size_of
from tests.support.services import Fleet, torchrun


def run(setting, folder):
    size = size_of(save_large(setting, folder / "model"))
    verified = {}
    with Fleet(folder, folder / "model", env={"BATON_HEARTBEAT_SECONDS": "30"}) as fleet:
        for count in (1, 4):
            fleet.with_replicas(count - len(fleet.replicas), "--dtype", "bfloat16")
            arguments = [fleet.address, folder, setting.rounds, fleet.replicas["r0"].pid]
            done = torchrun(2, "benchmarks.shared_store", *map(str, arguments))
            assert done.returncode == 0, done.stderr[-4000:]
            found = json.loads((folder / "figures.json").read_text())
            print(f"  to {count}")
            compare("  seconds", found, "verified", "copy", at_most=3)
            compare("  the trainer's wait", found, "captured", "copy", at_most=2.5)
            compare("  the trainer's wait", found, "captured beside a frozen replica", "captured")
            verified[f"{count} replicas"] = found["verified"]
        compare("seconds until verified", verified, "4 replicas", "1 replicas", at_most=1.3)
        show("the stores of 4 replicas, in model sizes", [store_bytes(fleet) / size], at_most=2.2)
        show("what each rank writes, in model sizes", found["shares"], at_most=0.6)


def store_bytes(fleet):
    """Pages that several replicas map count once."""
    mappings = "".join(Path(f"/proc/{replica.pid}/smaps").read_text() for replica in fleet.replicas.values())
    return 1024 * sum(map(int, re.findall(r"memfd:baton.*?\nPss:\s*(\d+)", mappings, re.DOTALL)))


def publish(coordinator, folder, rounds, replica):
    model = pretrained.load_model(str(folder / "model"), torch.float32)
    for layer in [*model.model.layers, model]:
        fully_shard(layer)
    count = sum(parameter.numel() for parameter in model.parameters())
    source, target = np.ones((2, count), np.uint16) if dist.get_rank() == 0 else np.ones((2, 1))
    publishing = UpdatePipeline(coordinator, "shared", 256, False, Keys.of_caller(None), SnapshotContents(True, print))
    found = defaultdict(list)

    def timed(name, work):
        dist.barrier()
        began = time.perf_counter()
        work()
        found[name].append(time.perf_counter() - began)

    for _ in range(2 + rounds):  # There are two slots, and the first write to each is slow.
        timed("copy", lambda: np.copyto(target, source))
        dist.barrier()
        report = publishing.send(publishing.capture(model, begin_first=True), None, "abort")
        found["verified"].append(max(outcome.stage_seconds for outcome in report.replicas))
        timed("captured", lambda: publishing.capture(model))
        os.kill(replica, signal.SIGSTOP)
        timed("captured beside a frozen replica", lambda: publishing.capture(model))
        os.kill(replica, signal.SIGCONT)
        publishing.send(publishing.latest, None, "abort")
    publishing.close()
    own = sum(shard.values.numel() for shard in TensorReader().read_shards(model, None, [0, 1]))
    shares = [None, None]
    dist.all_gather_object(shares, own / count)
    if dist.get_rank() == 0:
        figures = {name: values[2:] for name, values in found.items()} | {"shares": shares}
        (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    publish(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    dist.destroy_process_group()
