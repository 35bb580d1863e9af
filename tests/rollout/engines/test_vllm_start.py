"""Which of vLLM's errors at a start a replica takes for a refusal of LoRA, of routes or of its batch."""

import dataclasses

import pytest
import torch

from baton_rollout.engines.vllm_failures import Failure
from baton_rollout.engines.vllm_sleep import LooseTensors
from baton_rollout.engines.vllm_start import Attempt, StartHistory, give_way

EVERYTHING = Attempt(lora_rank=8, adapts_experts=True, records_routes=True, needs_lora=False)
LINEAR_LORA = dataclasses.replace(EVERYTHING, adapts_experts=False)
CAPTURER = "model_executor/layers/fused_moe/routed_experts_capturer.py"
TRITON_EXPERTS = "model_executor/layers/fused_moe/experts/triton_moe.py"


def failure_in(file, error):
    """Raises `error` as if in that file of vLLM, which is installed in a folder with a misleading name."""
    try:
        exec(compile("raise error", f"/home/vllm/lora/site-packages/vllm/{file}", "exec"), {"error": error})
    except Exception as raised:
        return Failure.of(raised)


@pytest.mark.parametrize(
    ("attempt", "file", "error", "given_up"),
    [
        (EVERYTHING, "lora/layers/fused_moe.py", AssertionError(), "why_no_expert_lora"),
        (LINEAR_LORA, "lora/ops/triton_ops/lora_shrink_op.py", AssertionError(), "why_no_lora"),
        (LINEAR_LORA, "v1/worker/gpu_worker.py", ValueError("Mamba does not support LoRA yet."), "why_no_lora"),
        (LINEAR_LORA, TRITON_EXPERTS, AttributeError("module 'triton.language' has no attribute 'x'"), "why_no_lora"),
        (LINEAR_LORA, TRITON_EXPERTS, AssertionError("Hidden size mismatch"), None),
        (EVERYTHING, CAPTURER, ValueError("Routed-experts capture is not supported"), "refuses_routes"),
        (EVERYTHING, "config/compilation.py", ValueError("exceeds available Mamba cache blocks (300)"), "max_batch"),
        (EVERYTHING, "lora/layers/base_linear.py", torch.OutOfMemoryError("2 GiB"), None),
        (EVERYTHING, "lora/layers/base_linear.py", RuntimeError("CUDA error: an illegal memory access"), None),
        (EVERYTHING, CAPTURER, RuntimeError("DefaultCPUAllocator: can't allocate memory"), None),
        (EVERYTHING, "v1/worker/utils.py", ValueError("Free memory on device is less than desired"), None),
        (EVERYTHING, "config/model.py", ValueError("org/My-LoRA has no kv_lora_rank"), None),
        (dataclasses.replace(EVERYTHING, records_routes=False), CAPTURER, ValueError("not supported"), None),
        (dataclasses.replace(LINEAR_LORA, needs_lora=True), "lora/model_manager.py", ValueError("no"), None),
    ],
)
def test_only_what_was_refused_is_given_up(attempt, file, error, given_up):
    history = StartHistory()
    assert give_way(attempt, failure_in(file, error), history) == bool(given_up)
    assert [name for name, value in dataclasses.asdict(history).items() if value] == ([given_up] if given_up else [])


def test_a_batch_is_cut_again_only_if_it_would_shrink():
    history = StartHistory()
    tried = []
    for blocks in (300, 200, 200):
        failure = failure_in("config/compilation.py", ValueError(f"exceeds available Mamba cache blocks ({blocks})"))
        tried.append((give_way(EVERYTHING, failure, history), history.max_batch))
    assert tried == [(True, 270), (True, 180), (False, 180)]


def test_a_sleep_copies_neither_the_parameters_nor_the_kv_cache():
    layer = torch.nn.Linear(2, 2)
    layer.kv_cache = [torch.ones(4)]
    layer.keys = layer.kv_cache[0][:2]
    layer.transposed = layer.weight.data.T
    layer.tables = {"scales": [torch.ones(1).expand(3)]}
    loose = LooseTensors([layer], torch.device("cpu"))
    for tensor in (layer.kv_cache[0], layer.weight.data, layer.tables["scales"][0][0]):
        tensor.zero_()
    loose.restore()
    assert layer.tables["scales"][0].tolist() == [1, 1, 1]
    assert not layer.keys.any()
    assert not layer.transposed.any()
