"""Makes Baton's processes report each phase of an update to the test, and wait for its answer.

Python imports this in every process that has this folder on PYTHONPATH. See `tests.support.phases`.
"""

import contextlib
import importlib.abc
import importlib.machinery
import os
import socket
import sys
import time
from pathlib import Path


def _reach(phase):
    with socket.create_connection(("127.0.0.1", int(os.environ["PHASES_PORT"])), timeout=600) as connection:
        connection.sendall(f"{phase} {os.getpid()}\n".encode())
        if connection.recv(16) == b"fail":
            raise RuntimeError(f"injected failure in {phase}")


def _stop_in_load(tensors):
    """`load` is between q_proj and k_proj, with the first already in the engine."""
    reached = False
    for name, tensor in sorted(tensors, key=lambda item: "k_proj" in item[0]):
        if "k_proj" in name and not reached:
            reached = True
            _reach("load")
        try:
            if name == os.environ.get("PHASES_SKIPPED_TENSOR"):
                _reach("skip")
        except RuntimeError:  # A failure here is a loader that drops this tensor in silence.
            continue
        yield name, tensor


def _listen_to_publisher(phase, subject):
    """`stage` is after the first raw bucket, before any deltas, or before the replicas attach the publisher's slot.

    In `capture` it is the last rank that waits, with half of its tensors written.
    """
    if phase == "begun":
        _reach("begin")
    elif phase == "shard":
        written, total = subject
        ranks = sys.modules["baton.weights.ranks"]
        if ranks.rank() == ranks.world_size() - 1 and written == total // 2:
            _reach("capture")
    elif phase in ("deltas", "attach") or (phase == "bucket" and subject == 1):
        _reach("stage")


def _balancer_listener():
    """`return` is when a balancer hears of a new floor, before it acknowledges it."""
    floors = []

    def listen(phase, floor):
        if phase == "fleet status" and floor not in floors:
            floors.append(floor)
            if len(floors) > 1:
                _reach("return")

    return listen


def _listen_to_replica(phase, subject):
    """A slow embedded engine keeps requests in flight at little cost."""
    if phase == "seal":
        _reach("verify")
    elif phase == "replica state" and subject == "falling asleep":
        _reach("sleep")
    elif phase == "decoding step" and "PHASES_STEP_SECONDS" in os.environ:
        time.sleep(float(os.environ["PHASES_STEP_SECONDS"]))


def _slow_down_mapping(phase, _):
    """On a GPU, page-locking a large slot is this slow."""
    if phase == "mapping" and "PHASES_MAPPING_SECONDS" in os.environ:
        time.sleep(float(os.environ["PHASES_MAPPING_SECONDS"]))


def _floor_hearer():
    """A failure at `floor` is a heartbeat whose answer was lost."""
    heard = None

    def hear(floor):
        nonlocal heard
        with contextlib.suppress(RuntimeError):
            if heard is not None and floor > heard:
                _reach("floor")
            heard = max(floor, heard or 0)
        return heard

    return hear


def _report_phases(phases):
    phases.listeners += [_listen_to_publisher, _listen_to_replica, _slow_down_mapping, _balancer_listener()]
    phases.alterations["snapshot tensors"] = _stop_in_load
    phases.alterations["floor"] = _floor_hearer()


def _swap_own_weights(phases):
    other = {"gate_proj": "up_proj", "up_proj": "gate_proj"}

    def swapped(name):
        return ".".join(other.get(part, part) for part in name.split("."))

    phases.alterations["base tensor names"] = lambda names: [swapped(name) for name in names]


def _spoil_loads(phases):
    """While the file exists, the engine gets one tensor upside down, though the snapshot is whole."""

    def spoiled(tensors):
        spoils = Path(os.environ["PHASES_SPOILS_WHILE"]).exists()
        for name, tensor in tensors:
            yield name, tensor.flip(0) if spoils and "layers.0.mlp.down_proj" in name else tensor

    phases.alterations["snapshot tensors"] = spoiled


def _forget_absorbed_layers(phases):
    phases.alterations["absorbed layers"] = lambda layers: set()


# The first of these variables that is set chooses the hook.
_HOOKS = {
    "PHASES_ADAPTS_ABSORBED_LAYERS": _forget_absorbed_layers,
    "PHASES_SPOILS_WHILE": _spoil_loads,
    "PHASES_SWAPS_OWN_WEIGHTS": _swap_own_weights,
    "PHASES_PORT": _report_phases,
}


class _Finder(importlib.abc.MetaPathFinder):
    """Runs the hook when `baton.runtime.phases` is imported, since most Python processes never import Baton."""

    def __init__(self, hook):
        self._hook = hook

    def find_spec(self, name, path, target=None):
        if name != "baton.runtime.phases":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            self._hook(module)

        spec.loader.exec_module = execute_and_hook
        return spec


_chosen = [hook for variable, hook in _HOOKS.items() if variable in os.environ]
if _chosen:
    sys.meta_path.insert(0, _Finder(_chosen[0]))
