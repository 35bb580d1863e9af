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


def _before(owner, method, phase, when=lambda *_: True):
    original = getattr(owner, method)

    def hooked(*arguments):
        if when(*arguments):
            _reach(phase)
        return original(*arguments)

    setattr(owner, method, hooked)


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


def _hook_phases(phases):
    phases.listeners += [_listen_to_publisher, _balancer_listener()]
    phases.alterations["snapshot tensors"] = _stop_in_load


def _swap_own_weights(module):
    original, other = module.BaseWeights.tensors, {"gate_proj": "up_proj", "up_proj": "gate_proj"}

    def tensors(*arguments, **options):
        for name, tensor in original(*arguments, **options):
            yield ".".join(other.get(part, part) for part in name.split(".")), tensor

    module.BaseWeights.tensors = tensors


def _spoil_loads(phases):
    """While the file exists, the engine gets one tensor upside down, though the snapshot is whole."""

    def spoiled(tensors):
        spoils = Path(os.environ["PHASES_SPOILS_WHILE"]).exists()
        for name, tensor in tensors:
            yield name, tensor.flip(0) if spoils and "layers.0.mlp.down_proj" in name else tensor

    phases.alterations["snapshot tensors"] = spoiled


def _forget_absorbed_layers(module):
    module.absorbed_layers = lambda model: set()


def _hook_floor(module):
    """A failure at the floor is a heartbeat whose answer was lost."""
    _before(module.Jobs, "interrupt_running", "sleep", lambda _, cause="": cause)
    original = module.Replica.raise_floor

    def raise_floor(self, floor):
        with contextlib.suppress(RuntimeError):
            if self.floor is not None and floor > self.floor:
                _reach("floor")
            original(self, floor)

    module.Replica.raise_floor = raise_floor


def _hook_step(module):
    """A slow embedded engine keeps requests in flight at little cost."""
    if seconds := float(os.environ.get("PHASES_STEP_SECONDS", 0)):
        _before(module.KvBatch, "step", None, lambda *_: time.sleep(seconds))


_HOOKS = {
    "baton.runtime.phases": _hook_phases,
    "baton_rollout.store": lambda module: _before(module.SnapshotStore, "seal", "verify"),
    "baton_rollout.replica": _hook_floor,
    "baton_rollout.engines.batch": _hook_step,
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _HOOKS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            _HOOKS[name](module)

        spec.loader.exec_module = execute_and_hook
        return spec


if "PHASES_SWAPS_OWN_WEIGHTS" in os.environ:
    _HOOKS = {"baton_rollout.served_model": _swap_own_weights}
if "PHASES_SPOILS_WHILE" in os.environ:
    _HOOKS = {"baton.runtime.phases": _spoil_loads}
if "PHASES_ADAPTS_ABSORBED_LAYERS" in os.environ:
    _HOOKS = {"baton_rollout.engines.vllm_adapter": _forget_absorbed_layers}
_SWITCHES = {"PHASES_PORT", "PHASES_SWAPS_OWN_WEIGHTS", "PHASES_SPOILS_WHILE", "PHASES_ADAPTS_ABSORBED_LAYERS"}
if _SWITCHES & os.environ.keys():
    sys.meta_path.insert(0, _Finder())
