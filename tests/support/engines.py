"""Settings that let several tiny engines share a machine."""

import pytest
import torch

ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
VLLM_OPTIONS = {"max_num_batched_tokens": 2048}
if torch.cuda.is_available():
    VLLM_OPTIONS |= {"enforce_eager": True, "gpu_memory_utilization": 0.1}
