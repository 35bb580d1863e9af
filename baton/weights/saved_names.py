"""A transformers model's tensors under the names that `save_pretrained` writes.

In memory, experts are fused and towers are renamed. Publisher and replica both convert through an
empty model built from the config, so they agree whichever checkpoint each one loaded.
"""

import copy
import re
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from baton.models import model_class
from baton.weights.layout import Layout, TensorSpec

Tensors = dict[str, torch.Tensor]


def _applies_to_checkpoints(rule: Any) -> bool:
    """Most prefix rules are for another form of the model. Checkpoints and vLLM do have a tower's `vision_model`."""
    return not isinstance(rule, PrefixChange) or rule.prefix_to_remove == "vision_model"


class SavedNames:
    def __init__(self, config: Any) -> None:
        with torch.device("meta"):
            self._skeleton = model_class(config)._from_config(copy.deepcopy(config), dtype=torch.float32)
        # Found once. transformers would walk the whole model again for each layer.
        rules = get_model_conversion_mapping(self._skeleton, add_legacy=False)
        self._skeleton._weight_conversions = [rule for rule in rules if _applies_to_checkpoints(rule)]

    def convert(self, tensors: Tensors) -> Tensors:
        """Takes whole layers, since a conversion may join several tensors of one."""
        return dict(
            revert_weight_conversion(self._skeleton, tensors) if self._skeleton._weight_conversions else tensors
        )

    def layout(self, dtype: torch.dtype) -> Layout:
        owners: dict[int, str] = {}
        tensors: Tensors = {}
        aliases: dict[str, list[str]] = {}
        for name, tensor in self._skeleton.state_dict(keep_vars=True).items():
            owner = owners.setdefault(id(tensor), name)
            if owner == name:
                tensors[name] = tensor.detach().to(self._served_dtype(name, tensor, dtype))
            else:
                [saved_owner], [saved_alias] = self.convert({owner: tensor}), self.convert({name: tensor})
                aliases.setdefault(saved_owner, []).append(saved_alias)
        return Layout(
            TensorSpec(name, tuple(tensor.shape), tensor.dtype, tuple(aliases.get(name, ())))
            for name, tensor in self.convert(tensors).items()
        )

    def _served_dtype(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        precise = self._skeleton._keep_in_fp32_modules_strict or ()
        return torch.float32 if any(re.search(pattern, name) for pattern in precise) else dtype
