"""Updates that send only what changed, beside full ones, after real AdamW steps at a rate of 1e-6.

Master weights are float32 and the served ones bfloat16. Each step is on a new piece of this project's manual.

Small weights are changed more often by one step. SmolLM2's are unusually large, so the model's matrices are first
scaled to an ordinary size. The large model that is published repeats the layers of the one that is trained.

One replica is reached over `grpc` through a relay that passes 1 Gbit/s. Another is reached over loopback.
"""

import contextlib
import re
import time
from collections import defaultdict

import torch

from baton import WeightPublisher
from baton.model import pretrained
from benchmarks import slow_link
from benchmarks.figures import compare
from benchmarks.large_model import save_large
from benchmarks.load import module
from tests.support.programs import free_ports
from tests.support.services import ROOT, Fleet

TOKENS_A_STEP = 128
ROOT_MEAN_SQUARE = 0.025
LINK_BYTES_A_SECOND = 1e9 / 8


def run(setting, folder):
    names = [name for name, _ in save_large(setting, folder / "model").named_parameters()]
    model = pretrained.load_model(setting.model, torch.float32).to(setting.device)
    for matrix in (parameter.data for parameter in model.parameters() if parameter.ndim == 2):
        matrix *= ROOT_MEAN_SQUARE / matrix.square().mean().sqrt()
    text = pretrained.load_tokenizer(setting.model).encode((ROOT / "docs/training.md").read_text(), verbose=False)
    batches = torch.tensor([text], device=setting.device).split(TOKENS_A_STEP, dim=1)[: setting.rounds + 2]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    depth = model.config.num_hidden_layers
    large = {
        name: model.get_parameter(re.sub(r"\d+", lambda n: str(int(n[0]) % depth), name, count=1)) for name in names
    }

    def fleet_on(link):
        fleet = exits.enter_context(Fleet(folder, folder / "model", env={"BATON_HEARTBEAT_SECONDS": "30"}))
        [port] = free_ports(1)
        flags = ["--dtype", "bfloat16"]
        if link == "1 Gbit/s":
            fleet.processes.append(module(folder, "slow_link", port, LINK_BYTES_A_SECOND))
            flags += ["--grpc", f"127.0.0.1:{port}", "--advertise", slow_link.HOST]
        return fleet.with_replicas(1, *flags)

    def publish(publisher, into):
        began = time.perf_counter()
        megabytes[into].append(publisher.update_weights(large).bytes_sent / 1e6)
        seconds[into].append(time.perf_counter() - began)

    for link, transport in {"1 Gbit/s": "grpc", "loopback": setting.transport}.items():
        megabytes = defaultdict(list)
        seconds = defaultdict(list)
        with contextlib.ExitStack() as exits:
            address = fleet_on(link).address
            with WeightPublisher(address, transport, delta=True) as delta:
                publish(delta, "first")
                for batch in batches:
                    model(batch, labels=batch).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    publish(delta, "delta")
            with WeightPublisher(address, transport) as full:
                for _ in batches:
                    publish(full, "full")
        # The first two of each kind write to new memory, or form a group.
        megabytes = {name: megabytes[name][2:] for name in ("delta", "full")}
        seconds = {name: seconds[name][2:] for name in ("delta", "full")}
        compare("MB sent", megabytes, "full", "delta")
        compare(f"seconds over {link}", seconds, "delta", "full", **({"at_most": 0.2} if transport == "grpc" else {}))
