"""Whether this machine's GPUs can be used. Without this check, an old driver would mean a silent run on the CPU."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from baton.timeouts import timeouts

# The oldest Linux driver for each major version of CUDA.
OLDEST_DRIVERS = {12: 525, 13: 580}


@dataclass(frozen=True)
class Machine:
    cards: tuple[str, ...] = ()  # As the driver names them, whatever torch makes of them.
    driver: str = ""
    visible: str | None = None  # `CUDA_VISIBLE_DEVICES`.
    torch_cuda: str | None = None  # The CUDA version that torch was built for.
    torch_has_gpus: bool = False
    has_compiler: bool = True
    has_python_headers: bool = True

    @classmethod
    def read(cls) -> Self:
        import torch

        rows = [line.rpartition(", ") for line in _query_driver("name,driver_version")]
        compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]  # Triton looks for these.
        return cls(
            cards=tuple(name for name, _, _ in rows),
            driver=rows[0][2] if rows else "",
            visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
            torch_cuda=torch.version.cuda,
            torch_has_gpus=torch.cuda.is_available(),
            has_compiler=any(map(shutil.which, compilers)),
            has_python_headers=Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists(),
        )

    def check(self, runs_vllm: bool) -> None:
        """Raises ValueError, with the fix."""
        if self.cards and not self.torch_has_gpus and self.visible not in ("", "-1"):
            raise ValueError(
                f"this machine has {len(self.cards)} x {self.cards[0]}, but torch cannot use it: "
                f"{self._why_unusable()}. To run on the CPU all the same, set CUDA_VISIBLE_DEVICES to an empty value"
            )
        if self.torch_has_gpus and runs_vllm:
            if not self.has_compiler:
                raise ValueError("vLLM's Triton kernels need a C compiler; install gcc, or name one in CC")
            if not self.has_python_headers:
                raise ValueError("vLLM's Triton kernels need Python.h; install your Python's -dev or -devel package")

    def _why_unusable(self) -> str:
        if self.torch_cuda is None:
            return "this torch is built without CUDA; install its CUDA build"
        oldest, major = OLDEST_DRIVERS.get(int(self.torch_cuda.partition(".")[0]), 0), self.driver.partition(".")[0]
        if major.isdigit() and int(major) < oldest:
            return (
                f"it is built for CUDA {self.torch_cuda}, which needs driver {oldest} or later, and this is "
                f"{self.driver}; upgrade the driver, or install torch and vLLM built for an older CUDA"
            )
        if self.visible is not None:
            return f"CUDA_VISIBLE_DEVICES is {self.visible!r}; see that it names GPUs that `nvidia-smi -L` lists"
        return "CUDA did not start; `python -c 'import torch; torch.cuda.init()'` says why"


def _query_driver(fields: str) -> list[str]:
    """A line for each GPU. There are none without a driver that answers."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=timeouts().control).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
