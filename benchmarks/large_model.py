"""The given model with its layers repeated to 1 GB in bfloat16, so that fixed costs do not hide the cost of a byte."""

import copy
import itertools

import torch

from baton.model import pretrained

MODEL_BYTES = 1e9


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def save_large(setting, folder):
    """Returns the model, which it has saved in `folder`. Layer n is a copy of layer n modulo the given depth."""
    # A copy, because weights that are still mapped from their file would be read from there when first used.
    model = copy.deepcopy(pretrained.load_model(setting.model, torch.bfloat16))
    layers = model.model.layers
    config = model.config
    for source in itertools.takewhile(lambda _: size_of(model) < MODEL_BYTES, itertools.count()):
        layers.append(copy.deepcopy(layers[source]))
        if getattr(config, "layer_types", None):
            config.layer_types.append(config.layer_types[source])
    config.num_hidden_layers = len(layers)
    for part in (model, pretrained.load_tokenizer(setting.model)):
        part.save_pretrained(folder)
    print(f"  the model has {size_of(model) / 1e6:.0f} MB in {len(model.state_dict())} tensors", flush=True)
    return model.to(setting.device)
