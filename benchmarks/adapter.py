"""An update of a LoRA adapter of rank 16 on every linear layer, beside one of the whole model."""

import peft

from baton import WeightPublisher
from benchmarks.figures import show
from benchmarks.large_model import save_large
from tests.support.services import Fleet


def run(setting, folder):
    model = save_large(setting, folder / "model")
    whole = dict(model.named_parameters())
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    adapter_bytes = 2 * sum(tensor.numel() for name, tensor in adapted.named_parameters() if ".lora_" in name)
    with (
        Fleet(folder, folder / "model", env={"BATON_HEARTBEAT_SECONDS": "30"}) as fleet,
        WeightPublisher(fleet.with_replicas(1, "--dtype", "bfloat16").address, setting.transport) as publisher,
    ):
        for name, weights in {"the whole model": whole, "the adapter": adapted}.items():
            reports = [publisher.update_weights(weights) for _ in range(2 + setting.rounds)][2:]
            show(f"MB sent, {name}", [report.bytes_sent / 1e6 for report in reports])
            show("  seconds of pause", [report.replicas[0].pause_seconds for report in reports])
    show("over the adapter's bytes in bfloat16", [report.bytes_sent / adapter_bytes for report in reports], at_most=2)
