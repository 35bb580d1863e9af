"""A transformers model's tensors under the names, and in the shapes, that its checkpoint has.

On loading, transformers fuses MoE experts, transposes tensors and renames submodules. Trainer and replica both undo
that with an empty model built from the config, by the rules that their checkpoint's names and shapes call for.
"""

import copy
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from baton.model import expert_lora
from baton.model.adapter import AdaptedLayer, read_layers
from baton.model.mixtures import matrices_of
from baton.model.pretrained import model_class
from baton.model.stored import Shapes
from baton.types import ModelSource
from baton.weights.snapshot.layout import Layout, TensorSpec

Tensors = dict[str, torch.Tensor]


def _applies_to_checkpoints(rule: Any) -> bool:
    """Returns whether one of transformers' renaming rules applies to the names in a usual checkpoint.

    Rules that change a prefix do not, except the one that removes `vision_model`, which checkpoints and vLLM keep.
    """
    return not isinstance(rule, conversion.PrefixChange) or rule.prefix_to_remove == "vision_model"


def _renumbered(name: str, by: int) -> str:
    return re.sub(r"(?<=\.experts\.)\d+", lambda number: str(int(number[0]) + by), name)


def _transposes_if_needed(rule: Any) -> bool:
    """transformers cannot undo such a rule: on saving it finds the model's own shape, and so does nothing."""
    first, *rest = rule.operations
    return isinstance(first, conversion.Transpose) and first.check_dims and not rest


class SavedNames:
    """Converts a model's tensors from the names and shapes that they have in memory to those of its checkpoint."""

    def __init__(self, config: Any, stored: Shapes | None = None) -> None:
        """`stored` has the checkpoint's tensors. Without it, the names are those that `save_pretrained` writes."""
        with torch.device("meta"):
            self._skeleton = model_class(config)._from_config(copy.deepcopy(config), dtype=torch.float32)
        # Cache the name conversion rules, or transformers would walk the whole model for each layer.
        rules = get_model_conversion_mapping(self._skeleton, add_legacy=False)
        self._skeleton._weight_conversions = [rule for rule in rules if _applies_to_checkpoints(rule)]
        self._renamings: dict[tuple[str, ...], dict[str, str]] = {}
        self._splits: dict[str, bool] = {}
        # For each tensor that the checkpoint holds in one piece: its name there, and the dimensions that are swapped.
        self._stored_names: dict[str, str] = {}
        self._swaps: dict[str, tuple[int, int]] = {}
        if stored:
            self._follow(stored)

    def _follow(self, stored: Shapes) -> None:
        """Finds the tensor that transformers loads each stored one into."""
        rules = get_model_conversion_mapping(self._skeleton)
        renamings = [rule for rule in rules if isinstance(rule, conversion.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, conversion.WeightConverter)]
        by_pattern: dict[Any, Any] = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        known = self._skeleton.state_dict()
        prefix = self._skeleton.base_model_prefix
        for saved in sorted(stored, key=conversion.dot_natural_key):
            name, pattern = conversion.rename_source_key(saved, renamings, converters, prefix, known)
            if name not in known and saved in known:
                self._stored_names[saved] = saved
            elif name in known and pattern is None:
                self._stored_names[name] = saved
            elif name in known and _transposes_if_needed(by_pattern[pattern]):
                self._stored_names[name] = saved
                if stored[saved] != tuple(known[name].shape):
                    [transpose] = by_pattern[pattern].operations
                    self._swaps[name] = (transpose.dim0, transpose.dim1)

    def convert(self, tensors: Tensors) -> Tensors:
        """Returns the tensors as the checkpoint has them. Pass whole layers, since it may join a layer's tensors."""
        converted = {}
        others = {}
        for name, tensor in tensors.items():
            if name in self._swaps:
                converted[self._stored_names[name]] = tensor.transpose(*self._swaps[name])
            elif name in self._stored_names:
                converted[self._stored_names[name]] = tensor
            else:
                others[name] = tensor
        if others and self._skeleton._weight_conversions:
            others = conversion.revert_weight_conversion(self._skeleton, others)
        return converted | others

    def swaps_within_rows(self, name: str) -> bool:
        """Returns whether the tensor is stored transposed, in a way that lets any of its rows be converted alone."""
        return name in self._swaps and 0 not in self._swaps[name]

    def renamings(self, tensors: Tensors) -> dict[str, str]:
        """Maps in-memory names to checkpoint names, omitting the tensors that saving splits or fuses."""
        key = tuple(tensors)
        if key not in self._renamings:
            dummies = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
            names = {id(dummy): name for name, dummy in dummies.items()}
            converted = self.convert(dict(dummies))
            kept = {saved: id(tensor) for saved, tensor in converted.items() if id(tensor) in names}
            self._renamings[key] = {names[identity]: saved for saved, identity in kept.items()}
        return self._renamings[key]

    def splits_experts(self, name: str, shape: torch.Size) -> bool:
        if name not in self._splits:

            def saved(experts: int) -> set[str]:
                dummy = torch.empty(experts, *shape[1:], device="meta")
                return set(self.convert({name: dummy}))

            is_stack = len(shape) == 3 and ".experts." in name
            self._splits[name] = is_stack and saved(3) == {_renumbered(key, by) for key in saved(2) for by in (0, 1)}
        return self._splits[name]

    def convert_experts(self, name: str, experts: torch.Tensor, first: int) -> Iterator[tuple[str, torch.Tensor]]:
        # Given only one expert, transformers omits its index from the saved name, so pass it twice.
        converted = self.convert({name: experts.expand(2, -1, -1) if len(experts) == 1 else experts})
        for saved, tensor in converted.items():
            if len(experts) > 1 or ".experts.0." in saved:
                yield _renumbered(saved, first), tensor

    def linear_layers(self) -> dict[str, str]:
        """Maps the saved name of each linear layer that LoRA can adapt to its module path."""
        saved = self.renamings(self._skeleton.state_dict())
        head = self._skeleton.get_output_embeddings()
        return {
            saved[f"{path}.weight"].removesuffix(".weight"): path
            for path, module in self._skeleton.named_modules()
            if isinstance(module, torch.nn.Linear) and module is not head and f"{path}.weight" in saved
        }

    def expert_matrices(self) -> dict[str, expert_lora.ExpertMatrix]:
        return matrices_of(self._skeleton)

    def read_adapter(self, source: ModelSource) -> dict[str, AdaptedLayer]:
        """Returns the layers of an adapter's folder for this model, or none if `source` is no adapter."""
        return read_layers(source, self.linear_layers(), self.expert_matrices()) if source.is_adapter else {}

    def float32_tensors(self, precise: Collection[str]) -> list[str]:
        """Returns the in-memory names of the tensors that `layout` keeps in float32, whatever its dtype."""
        found = []
        for name, tensor in self._skeleton.state_dict().items():
            is_precise = self._stored_names.get(name) in precise
            if is_precise or self._served_dtype(name, tensor, torch.bfloat16) == torch.float32:
                found.append(name)
        return found

    def float32_constants(self, precise: Collection[str]) -> dict[str, str]:
        """Maps in-memory names to saved ones, for the tensors in `precise` that the model itself never trains."""
        found = {}
        for name, tensor in self._skeleton.state_dict(keep_vars=True).items():
            if self._stored_names.get(name) in precise and not tensor.requires_grad:
                found[name] = self._stored_names[name]
        return found

    def layout(self, dtype: torch.dtype, precise: Collection[str] = ()) -> Layout:
        """The saved tensors named in `precise` stay in float32, like those that the model's class keeps so."""
        owners: dict[int, str] = {}
        tensors: Tensors = {}
        aliases: dict[str, list[str]] = {}
        for name, tensor in self._skeleton.state_dict(keep_vars=True).items():
            owner = owners.setdefault(id(tensor), name)
            if owner == name:
                tensors[name] = tensor.detach().to(self._served_dtype(name, tensor, dtype))
            else:
                [saved_owner] = self.convert({owner: tensor})
                [saved_alias] = self.convert({name: tensor})
                aliases.setdefault(saved_owner, []).append(saved_alias)
        saved = self.convert(tensors)
        specs = []
        # The order is that of the names, so that it does not depend on whether the checkpoint was at hand.
        for name in sorted(saved, key=conversion.dot_natural_key):
            tensor = saved[name]
            saved_dtype = torch.float32 if name in precise and tensor.is_floating_point() else tensor.dtype
            specs.append(TensorSpec(name, tuple(tensor.shape), saved_dtype, tuple(aliases.get(name, ()))))
        return Layout(specs)

    def _served_dtype(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        precise = self._skeleton._keep_in_fp32_modules_strict or ()
        return torch.float32 if any(re.search(pattern, name) for pattern in precise) else dtype
