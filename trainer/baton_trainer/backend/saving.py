"""Training state on disk, which any number of ranks can read."""

import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from baton.errors import one_line, writing
from baton.runtime import tasks
from baton_trainer.backend.checkpoint import Files
from baton_trainer.backend.device import side_group
from baton_trainer.backend.digests import digest_of

Parameters = Mapping[str, torch.Tensor]


class _Writer(dcp.FileSystemWriter):
    """torch's checkpoint writer, with one copy of each tensor in place of two."""

    def __init__(self, folder: Path) -> None:
        # The staged tensors are on the host already, so the writer needs no CUDA stream to copy ahead on.
        super().__init__(folder, per_thread_copy_ahead=0)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copies each tensor to the host once, while training waits. torch's own staging copies a shard twice."""
        return {
            name: self.stage(value) if isinstance(value, dict) else value.to("cpu", copy=True)
            for name, value in state_dict.items()
        }

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Names the cause of a failed write, such as a full disk, which torch would hide behind an assertion error."""
        with writing(Path(self.path)):
            return super().write_data(plan, planner)


def start_saving_state(
    parameters: Parameters, optimizer: torch.optim.Optimizer, folder: Path
) -> Future[Files | OSError]:
    """Copies this rank's state to host memory, then writes and hashes the files in the background.

    The future returns a write error instead of raising it, since the ranks stay in sync and need no restart.
    """
    state = _state(parameters, optimizer)
    rank = dist.get_rank()
    written = dcp.async_save(state, storage_writer=_Writer(folder), process_group=side_group("saving"))
    assert isinstance(written, Future)

    def digests() -> Files | OSError:
        error = written.exception()
        if error is not None:
            return OSError(_first_cause(error) if isinstance(error, dcp.CheckpointException) else one_line(error))
        own = [*folder.glob(f"__{rank}_*"), *folder.glob(".metadata" if rank == 0 else f"__{rank}.metadata")]
        try:
            return {f"{folder.name}/{path.name}": (path.stat().st_size, digest_of(path)) for path in own}
        except OSError as failure:
            return failure

    return tasks.in_daemon_thread(digests)


def load_state(parameters: Parameters, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Loads weights and optimizer state, and returns how many steps the optimizer had taken."""
    state = _state(parameters, optimizer)
    _load(state, folder)
    return max(int(moments["step"]) for moments in state["optimizer"].values())


def load_weights(parameters: Parameters, folder: Path) -> None:
    """Loads a checkpoint's weights into unsharded `parameters`. Those that it lacks are left unchanged."""
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    trained = {name: parameter.detach() for name, parameter in parameters.items() if f"weights.{name}" in saved}
    if len(trained) != sum(key.startswith("weights.") for key in saved):
        raise ValueError(f"{folder} holds weights that the model does not have")
    with warnings.catch_warnings(action="ignore"):
        _load({"weights": trained}, folder)


def _state(parameters: Parameters, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    for parameter in parameters.values():
        # AdamW creates its state only at its first step, so zeroed state is made here to be saved or loaded into.
        if not optimizer.state[parameter]:
            step = torch.zeros((), device=parameter.device)
            zeros = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter].update(step=step, **zeros)
    return {
        "weights": {name: parameter.detach() for name, parameter in parameters.items()},
        "optimizer": {name: optimizer.state[parameter] for name, parameter in parameters.items()},
    }


def _load(state: dict[str, Any], folder: Path) -> None:
    try:
        dcp.load(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise ValueError(f"cannot load {folder}: {_first_cause(error)}") from None


def _first_cause(error: Any) -> str:
    return str(next(iter(error.failures.values()))[0])
