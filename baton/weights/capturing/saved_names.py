"""A transformers model's tensors under the names that `save_pretrained` writes.

On loading, transformers fuses MoE experts and renames submodules. Trainer and replica both undo that with an
empty model built from the config, so their names agree whichever checkpoint each one loaded.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from baton.model.pretrained import model_class
from baton.weights.snapshot.layout import Layout, TensorSpec

Tensors = dict[str, torch.Tensor]


def _applies_to_checkpoints(rule: Any) -> bool:
    """Returns whether one of transformers' renaming rules applies to the names in checkpoint files.

    Rules that change a prefix do not, except the one that removes `vision_model`, which checkpoints and vLLM keep.
    """
    return not isinstance(rule, PrefixChange) or rule.prefix_to_remove == "vision_model"


def _renumbered(name: str, by: int) -> str:
    return re.sub(r"(?<=\.experts\.)\d+", lambda number: str(int(number[0]) + by), name)


class SavedNames:
    def __init__(self, config: Any) -> None:
        with torch.device("meta"):
            self._skeleton = model_class(config)._from_config(copy.deepcopy(config), dtype=torch.float32)
        # Cache the name conversion rules, or transformers would walk the whole model for each layer.
        rules = get_model_conversion_mapping(self._skeleton, add_legacy=False)
        self._skeleton._weight_conversions = [rule for rule in rules if _applies_to_checkpoints(rule)]
        self._renamings: dict[tuple[str, ...], dict[str, str]] = {}
        self._splits: dict[str, bool] = {}

    def convert(self, tensors: Tensors) -> Tensors:
        """Renames tensors as `save_pretrained` would. Pass whole layers, since it may join a layer's tensors."""
        return dict(
            revert_weight_conversion(self._skeleton, tensors) if self._skeleton._weight_conversions else tensors
        )

    def renamings(self, tensors: Tensors) -> dict[str, str]:
        """Maps in-memory names to checkpoint names, omitting the tensors that saving splits or fuses."""
        key = tuple(tensors)
        if key not in self._renamings:
            dummies = {name: torch.empty(each.shape, device="meta") for name, each in tensors.items()}
            names = {id(each): name for name, each in dummies.items()}
            converted = self.convert(dict(dummies))
            self._renamings[key] = {names[id(each)]: saved for saved, each in converted.items() if id(each) in names}
        return self._renamings[key]

    def splits_experts(self, name: str, shape: torch.Size) -> bool:
        if name not in self._splits:

            def saved(experts: int) -> set[str]:
                dummy = torch.empty(experts, *shape[1:], device="meta")
                return set(self.convert({name: dummy}))

            is_stack = len(shape) == 3 and ".experts." in name
            self._splits[name] = is_stack and saved(3) == {_renumbered(each, by) for each in saved(2) for by in (0, 1)}
        return self._splits[name]

    def convert_experts(self, name: str, experts: torch.Tensor, first: int) -> Iterator[tuple[str, torch.Tensor]]:
        # Given only one expert, transformers omits its index from the saved name, so pass it twice.
        converted = self.convert({name: experts.expand(2, -1, -1) if len(experts) == 1 else experts})
        for saved, tensor in converted.items():
            if len(experts) > 1 or ".experts.0." in saved:
                yield _renumbered(saved, first), tensor

    def linear_layers(self) -> dict[str, str]:
        """Maps the saved name of each layer that LoRA can adapt to its module path."""
        saved, head = self.renamings(self._skeleton.state_dict()), self._skeleton.get_output_embeddings()
        return {
            saved[f"{path}.weight"].removesuffix(".weight"): path
            for path, module in self._skeleton.named_modules()
            if isinstance(module, torch.nn.Linear) and module is not head and f"{path}.weight" in saved
        }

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
