"""An update over `shared`, from the call until every replica has verified it, beside one plain copy of its bytes.

Two FSDP2 ranks hold float32 weights, as a trainer does, and real replicas on the embedded engine serve bfloat16. The
model is the given one with its layers repeated to 1 GB. The copy is between two arrays that were written before.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from baton import WeightPublisher, models
from baton.weights.sources import TensorReader
from benchmarks.figures import compare, show
from benchmarks.transfer import deepen, size_of
from tests.support.services import Fleet, torchrun

MODEL_BYTES = 1e9


def run(setting, folder):
    model = models.load_model(setting.model, torch.bfloat16)
    deepen(model, MODEL_BYTES)
    for part in (model, models.load_tokenizer(setting.model)):
        part.save_pretrained(folder / "model")
    size, verified = size_of(model), {}
    with Fleet(folder, folder / "model", env={"BATON_HEARTBEAT_SECONDS": "30"}) as fleet:
        for count in (1, 4):
            fleet.with_replicas(count - len(fleet.replicas), "--dtype", "bfloat16")
            done = torchrun(2, "benchmarks.shared_store", fleet.address, folder, str(setting.rounds))
            assert done.returncode == 0, done.stderr[-4000:]
            found = json.loads((folder / "figures.json").read_text())
            print(f"  {size / 1e6:.0f} MB to {count}")
            compare("  seconds", found, "verified", "copy", at_most=3)
            compare("  the trainer's wait", found, "returned", "copy", at_most=2.5)
            verified[f"{count} replicas"] = found["verified"]
        compare("seconds until verified", verified, "4 replicas", "1 replicas", at_most=1.3)
        show("the stores of 4 replicas, in model sizes", [store_bytes(fleet) / size], at_most=2.2)
        show("what each rank writes, in model sizes", found["shares"], at_most=0.6)


def store_bytes(fleet):
    """Pages that several replicas map count once."""
    mappings = "".join(Path(f"/proc/{each.pid}/smaps").read_text() for each in fleet.replicas.values())
    return 1024 * sum(map(int, re.findall(r"memfd:baton.*?\nPss:\s*(\d+)", mappings, re.DOTALL)))


def publish(coordinator, folder, rounds):
    model = models.load_model(str(folder / "model"), torch.float32)
    for layer in [*model.model.layers, model]:
        fully_shard(layer)
    count = sum(each.numel() for each in model.parameters())
    source, target = np.ones((2, count), np.uint16) if dist.get_rank() == 0 else np.ones((2, 1))
    found = {"copy": [], "verified": [], "returned": []}
    with WeightPublisher(coordinator, "shared") as publisher:
        for _ in range(2 + rounds):  # There are two slots, and the first write to each is slow.
            dist.barrier()
            began = time.perf_counter()
            report = publisher.update_weights(model)
            returned = time.perf_counter()
            target[:] = source
            found["copy"].append(time.perf_counter() - returned)
            found["returned"].append(returned - began)
            found["verified"].append(max(each.stage_seconds for each in report.replicas))
    own = sum(shard.values.numel() for shard in TensorReader().read_shards(model, None, [0, 1]))
    dist.all_gather_object(shares := [None, None], own / count)
    if dist.get_rank() == 0:
        figures = {name: values[2:] for name, values in found.items()} | {"shares": shares}
        (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    publish(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
    dist.destroy_process_group()
