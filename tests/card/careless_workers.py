"""Workers for the simulated card that load weights wrongly. A test names one in vLLM's option `worker_cls`."""

import os

from baton.runtime import phases
from tests.support.simulated_card import UNCHECKED_RELOADS
from tests.support.simulated_card.worker import SimulatedWorker


class SwapsTwoExperts(SimulatedWorker):
    """It does so in the reload at the start. Every count of loaded elements is right."""

    def load_model(self, **options):
        super().load_model(**options)
        phases.alterations["base tensor names"] = _swapped


def _swapped(names):
    first = names.index("model.layers.1.mlp.experts.0.down_proj.weight")
    second = names.index("model.layers.1.mlp.experts.3.down_proj.weight")
    swapped = list(names)
    swapped[first] = names[second]
    swapped[second] = names[first]
    return swapped


class DropsAnExpert(SimulatedWorker):
    """It leaves one matrix out of every update."""

    def load_model(self, **options):
        super().load_model(**options)
        os.environ[UNCHECKED_RELOADS] = "1"  # What a refused update has moved does not matter.
        phases.alterations["snapshot tensors"] = _without_a_matrix


def _without_a_matrix(tensors):
    return ((name, tensor) for name, tensor in tensors if name != "model.layers.1.mlp.experts.2.up_proj.weight")
