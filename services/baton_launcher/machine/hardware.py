"""Reads a machine's hardware and checks its GPUs, since torch uses the CPU if the driver is too old."""

import contextlib
import math
import os
import resource
import shutil
import socket
import subprocess
import sysconfig
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import psutil

from baton.runtime.limits import timeouts

OLDEST_DRIVERS = {12: 525, 13: 580}
# Environment variables with these prefixes are forwarded to workers on other nodes.
FORWARDED = ("GLOO_", "HF_", "NCCL_", "PYTORCH_", "TORCH_NCCL_", "VLLM_")
_SHARED_MEMORY = Path("/dev/shm")
# NCCL's buffers and vLLM's worker queues live in /dev/shm, which Docker limits to 64 MB by default.
_SHARED_MEMORY_NEEDED = _MEMLOCK_WANTED = 1 << 30
# A GPU with less than this in use counts as idle. A desktop's display takes less, and a model more.
_BUSY_MEGABYTES = 2048


@dataclass(frozen=True)
class Machine:
    """What one machine has. The defaults describe a sound one without GPUs."""

    name: str = ""
    cards: tuple[str, ...] = ()  # The GPUs that nvidia-smi lists, even if torch cannot use them.
    driver: str = ""
    visible: str | None = None
    torch_cuda: str | None = None
    torch_has_gpus: bool = False
    gpus: int = 0  # How many a run may use.
    busy_gpus: tuple[int, ...] = ()  # The indices, among the visible GPUs, of those that other programs use.
    gpu_name: str = ""  # That of the smallest one.
    cpus: float = 1
    why_no_vllm: str | None = None  # None if vLLM can run here.
    why_no_fp8: str | None = None
    has_compiler: bool = True
    has_python_headers: bool = True
    # Sizes are in bytes. `gpu_memory` is that of the smallest visible GPU.
    gpu_memory: int = 0
    host_memory: float = math.inf
    memlock: float = math.inf
    free_shared_memory: float = math.inf
    variables: frozenset[str] = frozenset()  # The names of this machine's variables with a `FORWARDED` prefix.

    @classmethod
    def read(cls) -> Self:
        import torch

        from baton.runtime.device import visible_gpus
        from baton_rollout.engines import why_fp8_cannot_run, why_vllm_cannot_run

        rows = [line.rpartition(", ") for line in _query_driver("name,driver_version")]
        compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
        gpus = visible_gpus()
        smallest = min(gpus, key=lambda gpu: gpu.total_memory, default=None)
        memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        return cls(
            name=socket.gethostname(),
            cards=tuple(name for name, _, _ in rows),
            driver=rows[0][2] if rows else "",
            visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
            torch_cuda=torch.version.cuda,
            torch_has_gpus=bool(gpus),
            gpus=count_gpus(),
            busy_gpus=busy_among(gpus),
            cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
            why_no_vllm=why_vllm_cannot_run(),
            why_no_fp8=why_fp8_cannot_run(gpus),
            has_compiler=any(map(shutil.which, compilers)),
            has_python_headers=Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists(),
            gpu_name=smallest.name if smallest else "",
            gpu_memory=smallest.total_memory if smallest else 0,
            host_memory=_host_memory(),
            memlock=math.inf if memlock == resource.RLIM_INFINITY else memlock,
            free_shared_memory=shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else math.inf,
            variables=frozenset(name for name in os.environ if name.startswith(FORWARDED)),
        )

    @property
    def has_vllm(self) -> bool:
        return self.why_no_vllm is None

    def without_busy_gpus(self) -> Self:
        """Returns this machine as a process sees it whose `CUDA_VISIBLE_DEVICES` names only the idle GPUs."""
        if not self.busy_gpus:
            return self
        names = _names_in(self.visible) if self.visible else [str(index) for index in range(self.gpus)]
        idle = [name for index, name in enumerate(names[: self.gpus]) if index not in self.busy_gpus]
        return replace(self, gpus=len(idle), visible=",".join(idle), busy_gpus=())

    def check(self, wants_vllm: bool) -> None:
        if self.cards and not self.torch_has_gpus and self.visible not in ("", "-1"):
            raise ValueError(
                f"this machine has {len(self.cards)} x {self.cards[0]}, but torch cannot use it: "
                f"{self._why_unusable()}. To run on the CPU all the same, set CUDA_VISIBLE_DEVICES to an empty value"
            )
        if self.torch_has_gpus and self.has_vllm and wants_vllm:
            if not self.has_compiler:
                raise ValueError("vLLM's Triton kernels need a C compiler; install gcc, or name one in CC")
            if not self.has_python_headers:
                raise ValueError("vLLM's Triton kernels need Python.h; install your Python's -dev or -devel package")

    def check_shared_memory(self) -> None:
        if self.free_shared_memory < _SHARED_MEMORY_NEEDED:
            raise ValueError(
                f"{_SHARED_MEMORY} has {self.free_shared_memory / 2**20:.0f} MB free, but NCCL and vLLM's workers "
                "need 1 GB; give the container --ipc=host or --shm-size=2g, or in Kubernetes a Memory emptyDir"
            )

    @property
    def warning(self) -> str | None:
        """A low memlock limit is only a warning, because most drivers page-lock memory beyond it."""
        if self.torch_has_gpus and self.memlock < _MEMLOCK_WANTED:
            return (
                f"only {self.memlock / 2**20:g} MB may be page-locked, which can make updates and NCCL over "
                "InfiniBand fail; use `ulimit -l unlimited`, or give the container an unlimited memlock"
            )
        return None

    def _why_unusable(self) -> str:
        if self.torch_cuda is None:
            return "this torch is built without CUDA; install its CUDA build"
        oldest = OLDEST_DRIVERS.get(int(self.torch_cuda.partition(".")[0]), 0)
        major = self.driver.partition(".")[0]
        if major.isdigit() and int(major) < oldest:
            return (
                f"it is built for CUDA {self.torch_cuda}, which needs driver {oldest} or later, and this is "
                f"{self.driver}; upgrade the driver, or install torch and vLLM built for an older CUDA"
            )
        if self.visible is not None:
            return f"CUDA_VISIBLE_DEVICES is {self.visible!r}; see that it names GPUs that `nvidia-smi -L` lists"
        return "CUDA did not start; `python -c 'import torch; torch.cuda.init()'` says why"


def listed_gpus() -> list[str] | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    gpus = _names_in(listed)
    twice = [gpu for gpu, count in Counter(gpus).items() if count > 1]
    if twice:
        raise ValueError(
            f"CUDA_VISIBLE_DEVICES names GPU {twice[0]} twice, and NCCL cannot have two ranks on one GPU; "
            "name each once, and lower the number of ranks to match"
        )
    return gpus


def count_gpus() -> int:
    listed_gpus()  # This call rejects a GPU that is listed twice.
    import torch

    return torch.cuda.device_count()


def busy_among(gpus: Sequence[Any]) -> tuple[int, ...]:
    """Takes torch's properties of the GPUs. The driver numbers them in another order, so they are matched by UUID."""
    busy = set()
    for line in _query_driver("uuid,memory.used") if gpus else ():
        uuid, _, used = line.partition(", ")
        megabytes = used.removesuffix(" MiB")
        if megabytes.isdigit() and int(megabytes) >= _BUSY_MEGABYTES:  # A GPU that is cut by MIG gives no number.
            busy.add(uuid.removeprefix("GPU-"))
    return tuple(index for index, gpu in enumerate(gpus) if busy and str(gpu.uuid) in busy)


def _names_in(visible: str) -> list[str]:
    return [name.strip() for name in visible.split(",") if name.strip()]


def _host_memory() -> int:
    total: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # Without a cgroup limit, memory.max is absent or says "max".
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _query_driver(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=timeouts().control).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
