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


def _hook_load(module):
    """Between q_proj and k_proj, with the first already in the engine."""
    original = module.Layout.tensors

    def tensors(self, *arguments, **options):
        ordered = sorted(original(self, *arguments, **options), key=lambda item: "k_proj" in item[0])
        reached = False
        for name, tensor in ordered:
            if "k_proj" in name and not reached:
                reached = True
                _reach("load")
            try:
                if name == os.environ.get("PHASES_SKIPPED_TENSOR"):
                    _reach("skip")
            except RuntimeError:  # A failure here is a loader that drops this tensor in silence.
                continue
            yield name, tensor

    module.Layout.tensors = tensors


def _hook_capture(module):
    """It is the last rank that waits, with half of its tensors written."""

    def is_halfway(writer, _):
        ranks = sys.modules["baton.weights.ranks"]
        return ranks.rank() == ranks.world_size() - 1 and len(writer.written) == len(writer._layout.specs) // 2

    _before(module.ShardWriter, "write", "capture", is_halfway)


def _hook_sending(module):
    """`stage` is after the first raw bucket, before any deltas, or before the replicas attach the publisher's slot."""
    _before(module.UpdateSender, "_send_deltas", "stage")
    _before(module.UpdateSender, "_attach", "stage", lambda _, capture, route: not route.heads)
    original = module.packing.buckets

    def buckets(*arguments):
        for number, bucket in enumerate(original(*arguments)):
            if number == 1 and sys.argv[1:2] != ["rollout"]:
                _reach("stage")
            yield bucket

    module.packing.buckets = buckets


def _swap_own_weights(module):
    original, other = module.BaseWeights.tensors, {"gate_proj": "up_proj", "up_proj": "gate_proj"}

    def tensors(*arguments, **options):
        for name, tensor in original(*arguments, **options):
            yield ".".join(other.get(part, part) for part in name.split(".")), tensor

    module.BaseWeights.tensors = tensors


def _spoil_loads(module):
    """While the file exists, the engine gets one tensor upside down, though the snapshot is whole."""
    original = module.Layout.tensors

    def tensors(*arguments, **options):
        spoils = Path(os.environ["PHASES_SPOILS_WHILE"]).exists()
        for name, tensor in original(*arguments, **options):
            yield name, tensor.flip(0) if spoils and "layers.0.mlp.down_proj" in name else tensor

    module.Layout.tensors = tensors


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


def _new_floor(balancer):
    floor, balancer.hooked_floor = getattr(balancer, "hooked_floor", None), balancer._floor
    return floor not in (None, balancer._floor)


_HOOKS = {
    "baton.weights.sending.sender": _hook_sending,
    "baton.weights.capturing.contents": lambda module: _before(module.SnapshotContents, "negotiate", "begin"),
    "baton.weights.capturing.writer": _hook_capture,
    "baton_rollout.store": lambda module: _before(module.SnapshotStore, "seal", "verify"),
    "baton_rollout.replica": _hook_floor,
    "baton_rollout.engines.batch": _hook_step,
    "baton.weights.snapshot.layout": _hook_load,
    "baton_balancer.balancer": lambda module: _before(module.Balancer, "_link_members", "return", _new_floor),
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
    _HOOKS = {"baton.weights.snapshot.layout": _spoil_loads}
if "PHASES_ADAPTS_ABSORBED_LAYERS" in os.environ:
    _HOOKS = {"baton_rollout.engines.vllm_adapter": _forget_absorbed_layers}
_SWITCHES = {"PHASES_PORT", "PHASES_SWAPS_OWN_WEIGHTS", "PHASES_SPOILS_WHILE", "PHASES_ADAPTS_ABSORBED_LAYERS"}
if _SWITCHES & os.environ.keys():
    sys.meta_path.insert(0, _Finder())
