"""The two sides of model FLOPs utilization (MFU): what a pass must compute, and what a card can.

The count is that of a pass which recomputes nothing: 6 FLOPs for each weight that a token meets, and 12 for each
element of a query and each key that it sees. It leaves out the delta rule and a vision tower.
"""

import numpy as np
import torch

from baton_trainer.backend.micro_batch import MicroBatch
from baton_trainer.backend.sizes import ModelSize

# The makers' dense bfloat16 TFLOP/s, with sums in float32. The first entry that the card's name contains applies.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "H20": 148,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the card's FLOPs a second. It is None on a CPU, on a card that is not listed, and in float32."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    return peak_flops_of(torch.cuda.get_device_name(device))


def peak_flops_of(card: str) -> float | None:
    return next((1e12 * peak for name, peak in _PEAK_TERAFLOPS.items() if name in card), None)


def model_flops(size: ModelSize, batch: MicroBatch, role: str, has_lora: bool) -> float:
    """Returns the FLOPs of a micro-batch's forward and backward pass, over all of its context-parallel ranks."""
    packed = batch.layout.inputs.get("packed_layout")
    keys = np.array(packed.key_counts if packed else [len(path) for path in batch.layout.paths])
    queries = np.array(packed.query_counts) if packed else keys
    weights_met = int(queries.sum()) * sum(block.in_use for block in size.blocks)
    if role != "critic":
        weights_met += batch.predicting_positions * size.hidden * size.vocabulary
    windows = {block.window for block in size.blocks}
    pairs = {window: _pairs(keys, window) - _pairs(keys - queries, window) for window in windows}
    attention = sum(12 * block.queries * pairs[block.window] for block in size.blocks)
    # Under LoRA the model's weights need no gradient, which is a third of their products.
    return float((4 if has_lora and role == "policy" else 6) * weights_met + attention)


def _pairs(lengths: np.ndarray, window: int | None) -> int:
    """Returns how many keys the tokens of these sequences see in all."""
    growing = lengths if window is None else np.minimum(lengths, window)
    return int((growing * (growing + 1) // 2 + (lengths - growing) * growing).sum())
