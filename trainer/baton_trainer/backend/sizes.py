"""A model's sizes, read from a copy without weights. The memory estimate and the count of FLOPs rest on them."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from baton.model import pretrained
from baton.model.mixtures import experts_of, matrices_of
from baton_trainer.backend.blocks import blocks_of
from baton_trainer.backend.packing import KEYS_PER_TOKEN, KEYS_PER_TOKEN_OF_HYBRIDS
from baton_trainer.backend.routers import routers_of
from baton_trainer.config import EXPERTS, LoraConfig


@dataclass(frozen=True)
class BlockSize:
    """One transformer layer. From `queries` on, the fields count the elements of one token's activations."""

    weights: int
    in_experts: int
    in_use: int  # The weights that one token meets: all but those of the experts that it did not choose.
    window: int | None
    head_size: int  # 0 in a layer without softmax attention, as are `queries` and `keys`.
    queries: int
    keys: int
    gates: int  # What attention's output is multiplied by, in a model that gates it.
    recurrent_inputs: int  # The queries, keys and values of linear attention or Mamba, together.
    recurrent_values: int
    normalized: int  # The inputs of all its norms.
    inner: int  # The MLP's intermediate layer, or those of the chosen experts.
    routed: int  # The copies of the hidden state that go to experts.

    @classmethod
    def of(cls, block: nn.Module, text: Any, layer_type: str) -> Self:
        """`text` is this layer's own config. It only fills in what the block's modules do not say."""
        hidden = text.hidden_size
        # Gated DeltaNet and Mamba both put a convolution before their recurrence.
        recurrent: list[Any] = [module for module in block.children() if hasattr(module, "conv_dim")]
        attention = _attention_of(block)
        head_size = queries = keys = gates = 0
        in_mixer = sum(map(_count, recurrent))
        if attention is not None:
            heads = getattr(text, "num_attention_heads", None) or 1
            head_size = _head_size(attention) or hidden // heads
            queries = heads * head_size
            keys = (getattr(text, "num_key_value_heads", None) or heads) * head_size
            projected = getattr(getattr(attention, "q_proj", None), "out_features", None)
            gates = queries if projected == 2 * queries else 0
            in_mixer += _count(attention)
        recurrent_values = sum(map(_recurrent_values, recurrent))

        stacks = experts_of(block)
        in_experts = sum(map(_count, stacks))
        chosen = _chosen_experts(block, hidden) if stacks else 0
        in_use = _count(block) - in_experts + sum(chosen * _count(stack) // stack.num_experts for stack in stacks)
        norm_widths = {"q_norm": queries, "k_norm": keys, "norm": recurrent_values or hidden}
        norms = [name.rpartition(".")[2] for name, module in block.named_modules() if "Norm" in type(module).__name__]
        return cls(
            weights=_count(block),
            in_experts=in_experts,
            in_use=in_use,
            window=(getattr(text, "sliding_window", None) or None) if layer_type == "sliding_attention" else None,
            head_size=head_size,
            queries=queries,
            keys=keys,
            gates=gates,
            recurrent_inputs=sum(layer.conv_dim for layer in recurrent),
            recurrent_values=recurrent_values,
            normalized=sum(norm_widths.get(name, hidden) for name in norms),
            inner=max(in_use - in_mixer, 0) // (3 * hidden),
            routed=chosen * hidden,
        )


@dataclass(frozen=True)
class ModelSize:
    """A model's sizes, counted in tensor elements."""

    weights: int
    blocks: tuple[BlockSize, ...]
    hidden: int
    vocabulary: int
    vision: int
    is_tied: bool
    experts: int
    # Inputs plus outputs, summed over all blocks, for each linear layer's name and for the experts. It sizes LoRA.
    lora_widths: dict[str, int]

    @classmethod
    def of(cls, config: Any) -> Self:
        with torch.device("meta"):
            model = pretrained.model_class(config)._from_config(copy.deepcopy(config))
        text = config.get_text_config()
        blocks = blocks_of(model) or [model]
        layer_types = getattr(text, "layer_types", None) or ["sliding_attention"]
        lora_widths: dict[str, int] = {}
        sizes = []
        for index, block in enumerate(blocks):
            layer_config = text.per_layer_config[index] if text.is_heterogeneous else text
            sizes.append(BlockSize.of(block, layer_config, layer_types[index % len(layer_types)]))
            for name, module in block.named_modules():
                if isinstance(module, nn.Linear):
                    lora_widths[name] = lora_widths.get(name, 0) + module.in_features + module.out_features
            for matrix in matrices_of(block).values():
                lora_widths[EXPERTS] = lora_widths.get(EXPERTS, 0) + matrix.experts * (matrix.inputs + matrix.outputs)
        return cls(
            weights=_count(model),
            blocks=tuple(sizes),
            hidden=text.hidden_size,
            vocabulary=text.vocab_size,
            vision=_count(model.base_model) - _count(model.get_decoder()) if hasattr(config, "vision_config") else 0,
            is_tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
            experts=max((stack.num_experts for stack in experts_of(model)), default=0),
            lora_widths=lora_widths,
        )

    @property
    def outside_blocks(self) -> int:
        """The weights of the embeddings, the LM head and any vision tower."""
        return self.weights - sum(block.weights for block in self.blocks)

    @property
    def head_size(self) -> int:
        """The smallest of the layers' head sizes, or 0 for a model without softmax attention."""
        return min((block.head_size for block in self.blocks if block.head_size), default=0)

    @property
    def is_hybrid(self) -> bool:
        return any(block.recurrent_inputs for block in self.blocks)

    @property
    def keys_per_token(self) -> int:
        return KEYS_PER_TOKEN_OF_HYBRIDS if self.is_hybrid else KEYS_PER_TOKEN

    def adapter(self, lora: LoraConfig) -> int:
        return lora.rank * sum(width for name, width in self.lora_widths.items() if lora.adapts(name))


def _attention_of(block: nn.Module) -> nn.Module | None:
    for module in block.modules():
        attends = "Attention" in type(module).__name__ or hasattr(module, "qk_head_dim")
        if attends and module is not block and not hasattr(module, "conv_dim"):
            return module
    return None


def _recurrent_values(layer: nn.Module) -> int:
    output = getattr(layer, "out_proj", None) or getattr(layer, "o_proj", None)
    return int(getattr(output, "in_features", 0))


def _head_size(attention: nn.Module) -> int | None:
    """Latent attention has `qk_head_dim`, to which the packed path pads its values."""
    sizes = [getattr(attention, name, None) for name in ("qk_head_dim", "head_dim", "head_size")]
    return next(filter(None, sizes), None)


def _chosen_experts(block: nn.Module, hidden: int) -> int:
    """Returns how many experts a token goes to. Configs have many names for that, so the router is asked."""
    for module in block.modules():
        top_k = getattr(module, "top_k", None)
        if isinstance(top_k, int):
            return top_k
    for router in routers_of(block):
        token = next(router.parameters()).new_empty(1, hidden)
        for output in router(token):
            if not output.is_floating_point():
                return int(output.shape[-1])
    return 1


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
