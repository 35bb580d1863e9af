"""Carries the cause of a failure from vLLM's workers to the replica.

When a start fails, vLLM's caller learns only that a process has died. The cause is in that process's log, so each
worker also writes the exceptions that it logs to a file, and the replica reads them there.
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import torch

from baton.errors import one_line

_FILE_VARIABLE = "BATON_VLLM_FAILURES"
_OF_THE_MACHINE = (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, OSError)
_MACHINES_WORDS = re.compile(r"out of memory|allocate memory|CUDA error|CUBLAS_STATUS|NCCL error", re.IGNORECASE)
_OWN_CODE = re.compile(r".*/((?:vllm|baton_rollout)/.*\.py)")
_LORA_CODE = re.compile(r"vllm/lora/|vllm/config/lora\.py|lora_model_runner_mixin\.py|vllm_adapter\.py")
# Under LoRA, vLLM gives experts its Triton kernel, also on a CPU, where it has no Triton.
_WITHOUT_TRITON = "module 'triton.language' has no attribute"
_ROUTES_CODE = re.compile(r"routed_experts_capturer\.py|/aux_output_connector/")
_TOO_FEW_STATES = re.compile(r"exceeds available Mamba cache blocks \((\d+)\)")
_UNLOADED = re.compile(r"these parameters were not loaded: \[(.*?)\]")


def raise_if_unloaded(names: Sequence[str]) -> None:
    """A worker must raise: with data parallelism, vLLM passes on every engine's error, but only the first's result."""
    if names:
        raise ValueError(f"these parameters were not loaded: [{' '.join(names)}]")


def unloaded_parameters(error: BaseException) -> list[str]:
    """Reads the names back from a worker's error, of which vLLM passes on only the text."""
    match = _UNLOADED.search(str(error))
    return match[1].split() if match else []


@dataclasses.dataclass(frozen=True)
class Failure:
    """An exception, reduced to what tells its cause."""

    message: str
    # The innermost file of vLLM or Baton in its traceback, from the package's name on.
    raised_in: str
    is_of_the_machine: bool

    @classmethod
    def of(cls, error: BaseException) -> Self:
        raised_in = ""
        for frame in traceback.extract_tb(error.__traceback__):
            match = _OWN_CODE.match(frame.filename)
            if match:
                raised_in = match[1]
        message = one_line(error)
        return cls(message, raised_in, isinstance(error, _OF_THE_MACHINE) or bool(_MACHINES_WORDS.search(message)))

    @property
    def is_about_lora(self) -> bool:
        # A word with a slash in it is a path or a model's name, which may hold "LoRA" too.
        names_lora = any("LoRA" in word and "/" not in word for word in self.message.split())
        lacks_kernel = self.raised_in.endswith("triton_moe.py") and _WITHOUT_TRITON in self.message
        is_in_lora_code = bool(_LORA_CODE.search(self.raised_in))
        return not self.is_of_the_machine and (names_lora or lacks_kernel or is_in_lora_code)

    @property
    def is_about_routes(self) -> bool:
        return not self.is_of_the_machine and bool(_ROUTES_CODE.search(self.raised_in))

    @property
    def state_blocks(self) -> int | None:
        """If a hybrid's batch was refused for want of room for its recurrent states, how many would fit."""
        match = _TOO_FEW_STATES.search(self.message)
        return int(match[1]) if match else None


class WorkerFailures:
    """What the workers of one engine have reported."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def cause_of(self, error: BaseException) -> Failure:
        """Returns the failure behind `error`: the first, unless one worker ran out of memory or lost its GPU."""
        failures = [Failure(**json.loads(line)) for line in self._path.read_text().splitlines()]
        for failure in failures:
            if failure.is_of_the_machine:
                return failure
        return failures[0] if failures else Failure.of(error)


@contextlib.contextmanager
def collecting() -> Iterator[WorkerFailures]:
    """Collects the failures of the workers that are started meanwhile."""
    with tempfile.NamedTemporaryFile(prefix="baton-vllm-failures-") as file:
        os.environ[_FILE_VARIABLE] = file.name
        try:
            yield WorkerFailures(Path(file.name))
        finally:
            os.environ.pop(_FILE_VARIABLE, None)


def report_from_this_process() -> None:
    path = os.environ.get(_FILE_VARIABLE)
    if path:
        logging.getLogger("vllm").addHandler(_Reporter(Path(path)))


class _Reporter(logging.Handler):
    """Appends each exception that vLLM logs to the replica's file, for as long as that file exists."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.ERROR)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error is None:
            return
        line = json.dumps(dataclasses.asdict(Failure.of(error))) + "\n"
        if self._path.exists():
            with self._path.open("ab", buffering=0) as file:  # One write, so that workers' lines do not mix.
                file.write(line.encode())
