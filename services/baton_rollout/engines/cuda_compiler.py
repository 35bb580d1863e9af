"""Gives vLLM a CUDA compiler that is seen to work, or switches off the kernels that need one.

FlashInfer and DeepGEMM compile their kernels on first use. vLLM chooses them without trying the compiler, and dies if
it fails. NVIDIA's wheels hold a whole toolkit, but not under the names that a linker looks for.
"""

import contextlib
import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from baton.runtime.device import has_gpu

log = logging.getLogger(__name__)

_DRIVER = "libcuda.so.1"
_TRIAL_SECONDS = 120
# The header refuses an nvcc of another release than its own. DeepGEMM needs C++20.
_TRIAL_SOURCE = """
#include <cuda/std/cstdint>
static_assert(__CUDACC_VER_MAJOR__ == TORCH_CUDA, "torch was built for another major release of CUDA");
__global__ void fill(cuda::std::int32_t* out) { *out = 1; }
"""
_SWITCHES = ("VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_USE_DEEP_GEMM")


class CompilerError(Exception):
    """A toolkit cannot build a kernel."""


@dataclass(frozen=True)
class CudaInstall:
    """Where this process has the parts of CUDA."""

    major: int
    """The release that torch was built for."""
    wheels: Path | None
    """The folder that NVIDIA's wheels share, if it holds nvcc."""
    driver: Path | None
    system: Path = Path("/usr/local/cuda")


def prepare_compiler() -> None:
    """Sets this process's environment, which vLLM's workers inherit. Call it before vLLM is imported."""
    if not has_gpu() or torch.version.cuda is None:
        return
    major = int(torch.version.cuda.partition(".")[0])
    install = CudaInstall(major, _find_wheels(major), _find_driver())
    os.environ.update(compiler_environment(install, os.environ))


def compiler_environment(install: CudaInstall, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that point vLLM at the first toolkit that works, or that have it do without one."""
    # ninja lies beside Python, which is not on the PATH if its environment was never activated.
    folders = os.get_exec_path(environment)
    if sysconfig.get_path("scripts") not in folders:
        folders.append(sysconfig.get_path("scripts"))
    changes = {"PATH": os.pathsep.join(folders)}
    failures: list[str] = []
    for toolkit in _toolkits(install, environment, failures):
        try:
            _try_toolkit(toolkit, install.major, {**environment, **changes})
        except CompilerError as error:
            failures.append(f"{toolkit}: {error}")
            continue
        if failures:
            log.warning("vLLM compiles its kernels with %s, and not with %s", toolkit, "; ".join(failures))
        return changes | {"CUDA_HOME": str(toolkit)}
    log.warning(
        "no CUDA compiler works, so vLLM runs without FlashInfer and DeepGEMM, and may be slower; "
        "install g++ and Baton's `vllm` extra, or set CUDA_HOME to a toolkit of CUDA %d (%s)",
        install.major,
        "; ".join(failures) or "no nvcc was found",
    )
    for name in _SWITCHES:
        changes[name] = environment.get(name, "0")
    # Most of FlashInfer has no switch. vLLM leaves it out if CUDA_HOME has no nvcc.
    return changes | {"CUDA_HOME": "/nonexistent"}


def _toolkits(install: CudaInstall, environment: Mapping[str, str], failures: list[str]) -> Iterator[Path]:
    """Yields the toolkit that the user names, then the wheels', which match torch, and then the machine's."""
    named = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    if named:
        yield Path(named)
    if install.wheels:
        try:
            cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            yield _link_toolkit(install.wheels, install.driver, cache / "baton")
        except (OSError, RuntimeError) as error:  # The user has no home, or cannot write to it.
            failures.append(f"{install.wheels}: {error}")
    on_path = shutil.which("nvcc", path=environment.get("PATH"))
    if on_path:
        yield Path(on_path).resolve().parent.parent
    if install.system.exists():
        yield install.system


def _link_toolkit(wheels: Path, driver: Path | None, cache: Path) -> Path:
    """Returns a folder of links that has the layout of an installed toolkit.

    Its name follows from its links, because FlashInfer compiles everything again when that name changes.
    """
    links = {name: wheels / name for name in ("bin", "include", "nvvm")}
    for library in sorted((wheels / "lib").glob("lib*")):
        links[f"lib64/{library.name}"] = library
        stem, is_versioned, _ = library.name.partition(".so.")
        if is_versioned:
            links[f"lib64/{stem}.so"] = library
    if driver:
        # An empty stub would not do: a linker drops a library from which it takes no symbol.
        links["lib64/stubs/libcuda.so"] = driver
    digest = hashlib.sha256(repr(links).encode()).hexdigest()
    toolkit = cache / f"cuda-{digest[:12]}"
    for name, target in links.items():
        link = toolkit / name
        link.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # An earlier replica made it, or one that starts beside this one.
            link.symlink_to(target)
    return toolkit


def _try_toolkit(toolkit: Path, major: int, environment: Mapping[str, str]) -> None:
    """Compiles and links a kernel, with the programs and the libraries that FlashInfer would use."""
    compile_kernel = [str(toolkit / "bin/nvcc"), "-std=c++20", f"-DTORCH_CUDA={major}", "-Xcompiler=-fPIC"]
    if environment.get("CC"):
        compile_kernel += ["-ccbin", environment["CC"]]
    compile_kernel += ["-c", "trial.cu", "-o", "trial.o"]
    link = [*shlex.split(environment.get("CXX", "c++")), "-shared", "trial.o", "-o", "trial.so"]
    link += [f"-L{toolkit}/lib64", f"-L{toolkit}/lib64/stubs", "-lcudart", "-lcuda"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text(_TRIAL_SOURCE)
        for command in (["ninja", "--version"], compile_kernel, link):
            _run(command, folder, environment)


def _run(command: list[str], folder: str, environment: Mapping[str, str]) -> None:
    try:
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, errors="replace", timeout=_TRIAL_SECONDS
        )
    except OSError as error:
        raise CompilerError(f"{command[0]} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise CompilerError(f"{command[0]} took over {_TRIAL_SECONDS} s") from None
    if result.returncode:
        raise CompilerError(_cause(result.stderr) or f"{command[0]} exited with {result.returncode}")


def _cause(output: str) -> str:
    """Returns the first line that tells of a failure, since a compiler may begin with a chain of includes."""
    lines = output.strip().splitlines()
    for line in lines:
        if any(word in line for word in ("error", "fatal", "cannot")):
            return line.strip()
    return lines[0] if lines else ""


def _find_wheels(major: int) -> Path | None:
    for entry in sys.path:
        folder = Path(entry, "nvidia", f"cu{major}").absolute()
        if (folder / "bin/nvcc").exists():
            return folder
    return None


def _find_driver() -> Path | None:
    """Returns the driver's library, wherever the loader finds it, by the name that outlasts an upgrade."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    for mapping in psutil.Process().memory_maps():
        path = Path(mapping.path)
        if not path.name.startswith("libcuda.so"):
            continue
        for library in (path.with_name(_DRIVER), path):
            if library.exists():
                return library
    return None
