"""The choice of a CUDA toolkit. The linker is real, and on the simulated card so is nvcc."""

import ctypes
import dataclasses
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from baton_rollout.engines.cuda_compiler import CudaInstall, compiler_environment
from baton_rollout.engines.vllm_options import prepare_environment

WORKING_NVCC = 'echo "int kernel;" | c++ -x c++ -fPIC -c -o trial.o -'
MISMATCHED_NVCC = 'echo "In file included from trial.cu:2:\ntoolkit.h: error: headers are incompatible" >&2; exit 1'
SWITCHES = ["VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_USE_DEEP_GEMM"]


def write_library(path, source=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-x", "c", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def write_nvcc(toolkit, script):
    (toolkit / "bin").mkdir(parents=True, exist_ok=True)
    (toolkit / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (toolkit / "bin/nvcc").chmod(0o755)


def write_toolkit(toolkit, script=WORKING_NVCC):
    """As NVIDIA's installer lays it out."""
    write_nvcc(toolkit, script)
    write_library(toolkit / "lib64/libcudart.so")
    write_library(toolkit / "lib64/stubs/libcuda.so")
    return toolkit


@pytest.fixture
def install(tmp_path):
    """The wheels have `lib` for `lib64`, only versioned names, and no stub of the driver."""
    write_nvcc(tmp_path / "wheels", WORKING_NVCC)
    write_library(tmp_path / "wheels/lib/libcudart.so.13")
    driver = write_library(tmp_path / "driver/libcuda.so.1", "int cuInit(int flags) { return 0; }")
    return CudaInstall(13, tmp_path / "wheels", driver, system=tmp_path / "system")


@pytest.fixture
def environment(tmp_path):
    """Its PATH has the host's compiler, and neither nvcc nor ninja."""
    (tmp_path / "bin").mkdir()
    for name in ("gcc", "c++", "as", "ld"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return {"PATH": str(tmp_path / "bin"), "XDG_CACHE_HOME": str(tmp_path / "cache")}


def is_switched_off(changes):
    has_nvcc = Path(changes["CUDA_HOME"], "bin/nvcc").exists()
    return not has_nvcc and all(changes[name] == "0" for name in SWITCHES)


def test_a_kernel_links_against_the_wheels_and_the_driver_as_flashinfer_links_it(install, environment, tmp_path):
    changes = compiler_environment(install, environment)
    assert changes.keys() == {"PATH", "CUDA_HOME"}
    assert shutil.which("ninja", path=changes["PATH"])

    toolkit = changes["CUDA_HOME"]
    (tmp_path / "kernel.c").write_text("int cuInit(int); int start(void) { return cuInit(0); }")
    link = ["gcc", "-shared", "-fPIC", "kernel.c", "-o", "kernel.so", "-Wl,--as-needed,--no-undefined"]
    link += [f"-L{toolkit}/lib64", f"-L{toolkit}/lib64/stubs", "-lcudart", "-lcuda"]
    subprocess.run(link, cwd=tmp_path, check=True)
    assert b"libcuda.so.1" in (tmp_path / "kernel.so").read_bytes()


def test_replicas_that_start_together_or_later_get_one_toolkit(install, environment):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(compiler_environment, [install] * 4, [environment] * 4))
    later = compiler_environment(install, environment | together[0])
    assert together == [later] * 4
    assert Path(later["CUDA_HOME"], "bin/nvcc").samefile(install.wheels / "bin/nvcc")


def test_a_compiler_that_fails_switches_the_kernels_off_and_the_log_says_why(install, environment, caplog):
    write_nvcc(install.wheels, MISMATCHED_NVCC)
    assert is_switched_off(compiler_environment(install, environment))
    assert "toolkit.h: error: headers are incompatible" in caplog.text


def test_no_compiler_switches_the_kernels_off(install, environment, caplog):
    assert is_switched_off(compiler_environment(dataclasses.replace(install, wheels=None), environment))
    assert "no nvcc was found" in caplog.text


def test_a_toolkit_that_compiles_and_cannot_link_is_not_used(install, environment, caplog):
    assert is_switched_off(compiler_environment(install, environment | {"CXX": "absent++"}))
    assert "absent++ cannot be run" in caplog.text


def test_a_switch_that_the_user_has_set_is_kept(install, environment):
    environment["VLLM_ALLREDUCE_USE_FLASHINFER"] = "1"
    changes = compiler_environment(dataclasses.replace(install, wheels=None), environment)
    assert [changes[name] for name in SWITCHES] == ["1", "0"]


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_the_users_toolkit_is_taken_only_if_it_works(install, environment, tmp_path, caplog, variable):
    environment[variable] = str(write_toolkit(tmp_path / "own"))
    assert compiler_environment(install, environment)["CUDA_HOME"] == str(tmp_path / "own")
    assert not caplog.text

    write_nvcc(tmp_path / "own", MISMATCHED_NVCC)
    toolkit = compiler_environment(install, environment)["CUDA_HOME"]
    assert Path(toolkit, "bin/nvcc").samefile(install.wheels / "bin/nvcc")
    assert f"not with {tmp_path / 'own'}" in caplog.text


def test_the_machines_toolkit_is_taken_where_the_cache_cannot_be_written(install, environment, tmp_path):
    Path(environment["XDG_CACHE_HOME"]).write_text("not a folder")
    write_toolkit(install.system)
    assert compiler_environment(install, environment)["CUDA_HOME"] == str(install.system)

    write_toolkit(tmp_path / "module")
    environment["PATH"] += os.pathsep + str(tmp_path / "module/bin")
    assert compiler_environment(install, environment)["CUDA_HOME"] == str(tmp_path / "module")


@pytest.fixture
def start_replica(environment, tmp_path):
    """Prepares the environment as a replica does beside a GPU, and returns whether vLLM would then use FlashInfer."""
    from vllm.utils.flashinfer import has_flashinfer

    from tests.support.simulated_card.runtime import write_driver

    ctypes.CDLL(write_driver(tmp_path))

    def start(**variables):
        os.environ.update(environment | variables)
        with mock.patch("torch.cuda.is_available", return_value=True):
            prepare_environment()
        return has_flashinfer.__wrapped__()

    with mock.patch.dict(os.environ):
        for name in ("CUDA_HOME", "CUDA_PATH", *SWITCHES):
            os.environ.pop(name, None)
        yield start


@pytest.mark.card
def test_the_pinned_wheels_compile_with_neither_nvcc_nor_ninja_on_the_path(start_replica):
    assert start_replica()
    assert Path(os.environ["CUDA_HOME"], "bin/nvcc").resolve().is_relative_to(Path(sys.prefix).resolve())


@pytest.mark.card
def test_vllm_chooses_no_kernel_that_it_could_not_compile(start_replica, tmp_path):
    """The toolkit is one that vLLM would trust: it looks only for nvcc and ninja."""
    from vllm import envs

    path = os.pathsep.join([str(tmp_path / "bin"), sysconfig.get_path("scripts")])
    assert not start_replica(PATH=path, CUDA_HOME=str(write_toolkit(tmp_path / "own")), CXX="absent++")
    for name in SWITCHES:
        assert envs.environment_variables[name]() is False
