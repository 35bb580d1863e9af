"""Updates that send only what changed, beside full ones, after real AdamW steps at a rate of 1e-6.

Master weights are float32 and the served ones bfloat16. Each step is on a new piece of this project's manual.

Small weights are changed more often by one step. SmolLM2's are unusually large, so the model's matrices are first
scaled to an ordinary size.
"""

import contextlib
import time

import torch

from baton import WeightPublisher, models
from benchmarks.figures import compare
from tests.support.services import ROOT, Fleet

TOKENS_A_STEP = 128
ROOT_MEAN_SQUARE = 0.025


def run(setting, folder):
    model = models.load_model(setting.model, torch.float32).to(setting.device)
    for matrix in (each.data for each in model.parameters() if each.ndim == 2):
        matrix *= ROOT_MEAN_SQUARE / matrix.square().mean().sqrt()
    text = models.load_tokenizer(setting.model).encode((ROOT / "docs/training.md").read_text(), verbose=False)
    batches = torch.tensor([text], device=setting.device).split(TOKENS_A_STEP, dim=1)[: setting.rounds + 1]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    megabytes, seconds = {"full": [], "delta": []}, {"full": [], "delta": []}
    with contextlib.ExitStack() as exits:
        fleet = exits.enter_context(Fleet(folder, setting.model, env={"BATON_HEARTBEAT_SECONDS": "30"}))
        fleet.with_replicas(1, "--dtype", "bfloat16")
        full = exits.enter_context(WeightPublisher(fleet.address, setting.transport, 32))
        delta = exits.enter_context(WeightPublisher(fleet.address, setting.transport, 32, delta=True))

        def publish(publisher):
            began = time.perf_counter()
            return publisher.update_weights(model).bytes_sent / 1e6, time.perf_counter() - began

        for batch in batches:
            publish(delta)  # Not timed: when the publisher changes, the replica joins another group.
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found = {"delta": publish(delta)}
            publish(full)
            found["full"] = publish(full)
            for name, (size, duration) in found.items():
                megabytes[name].append(size)
                seconds[name].append(duration)
    compare("MB sent", {name: values[1:] for name, values in megabytes.items()}, "full", "delta", at_least=100)
    compare("seconds an update", {name: values[1:] for name, values in seconds.items()}, "delta", "full", at_most=1)
