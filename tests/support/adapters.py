"""peft's own adapters on mixtures, which Baton's are compared with."""

import copy
import functools

import peft
import torch

from baton.model.mixtures import matrices_of
from tests.support import families
from tests.support.published import PUBLISHED

# Each stores or computes its experts in another way.
MIXTURES = {
    "apart": families.FAMILIES["qwen3_moe"],
    "transposed, interleaved, with biases": functools.partial(families.save_gpt_oss, intermediate_size=96),
    "without a gate": PUBLISHED["nemotron_h_moe"],
    "stored transposed": PUBLISHED["qwen3_vl_moe"],
}


def with_adapted_experts(base, seed, matrices=("gate_up_proj", "up_proj", "down_proj"), linear=("q_proj",), **settings):
    """Returns a copy of `base` with a random adapter. Its rank is no multiple of 8, which grouped products need."""
    torch.manual_seed(seed)
    parameters = [path for path in matrices_of(base) if path.rpartition(".")[2] in matrices]
    settings = {"r": 3, "lora_alpha": 9} | settings
    config = peft.LoraConfig(target_modules=list(linear), target_parameters=parameters, **settings)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.data.normal_(0, 0.05)
    return model.eval()
