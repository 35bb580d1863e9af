"""The dtype in which tests have vLLM apply a LoRA adapter. Its kernels for CUDA take no float32."""

import torch

from tests.support import parity, simulated_card

ON_CUDA = torch.cuda.is_available() or simulated_card.is_active()
DTYPE = "float16" if ON_CUDA else "float32"
TOLERANCE = 0.02 if ON_CUDA else parity.TOLERANCE
