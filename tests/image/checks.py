"""What `make test-image` checks inside the image. `make test` does not collect this file."""

import os
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

import baton
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines.vllm_options import prepare_environment
from tests.support import models, parity, simulated_card
from tests.support.lone_replica import lone_replica

pytestmark = pytest.mark.timeout(0)  # `make test-image` has the deadline.

PACKAGES = Path(sysconfig.get_path("purelib"))
# DeepGEMM compiles only beside a GPU, so this names one of its kernels: a product of block-FP8 matrices on Hopper.
DEEP_GEMM_KERNEL = """
#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>
using namespace deep_gemm;
void* kernel() {
    return reinterpret_cast<void*>(&sm90_fp8_gemm_1d2d_impl<
        cute::UMMA::Major::K, 0, 4096, 4096, 1, 128, 128, 128, 128, 128, 128, 4, 128, 256, 1, false, 132,
        GemmType::Normal, cutlass::bfloat16_t>);
}
"""


@pytest.fixture(scope="module", autouse=True)
def toolkit():
    """Prepares the environment as a replica does on an H100."""
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    with mock.patch("torch.cuda.is_available", return_value=True):
        prepare_environment()
    return Path(os.environ["CUDA_HOME"])


def test_the_images_user_runs_the_installed_baton():
    assert os.getuid() == 1000
    assert Path(baton.__file__).is_relative_to(PACKAGES)
    for folder in (".cache", "keys", "runs", "sockets"):
        assert os.access(Path.home() / folder, os.W_OK)


def test_the_key_service_makes_its_keys():
    assert "export BATON_CONTROL_KEY=" in subprocess.check_output(["baton-keys", "show"], text=True)


def test_the_compiler_is_the_wheels_and_links_the_mounted_driver(toolkit):
    assert (toolkit / "bin/nvcc").resolve().is_relative_to(PACKAGES)
    assert (toolkit / "lib64/stubs/libcuda.so").resolve() == Path("/usr/local/nvidia/lib64/libcuda.so.1")
    assert "VLLM_ALLREDUCE_USE_FLASHINFER" not in os.environ


async def test_a_replica_serves_and_takes_an_update_on_the_simulated_card(qwen3):
    assert simulated_card.is_active()
    versions = {0: models.load(qwen3)}
    versions[1] = models.perturbed(versions[0], seed=1)
    async with lone_replica(qwen3, ReplicaConfig(engine="vllm", dtype="float32", max_model_len=128)) as lone:
        before = await lone.generate([0, 40, 41], max_tokens=8)
        await lone.update(versions[1])
        after = await lone.generate([0, 40, 41], max_tokens=8)
    assert [span.version for span in before.spans + after.spans] == [0, 1]
    parity.assert_parity(before, versions)
    parity.assert_parity(after, versions)
    parity.assert_no_parity(after, versions[0])


def test_a_kernel_of_deep_gemm_compiles(toolkit, tmp_path):
    (tmp_path / "kernel.cu").write_text(DEEP_GEMM_KERNEL)
    command = [toolkit / "bin/nvcc", "kernel.cu", "--cubin", "--gpu-architecture=sm_90a", "-std=c++20", "-O3"]
    command += ["--expt-relaxed-constexpr", "--expt-extended-lambda"]
    command += [f"-I{PACKAGES}/vllm/third_party/deep_gemm/include"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert b"sm90_fp8_gemm_1d2d_impl" in (tmp_path / "kernel.cubin").read_bytes()


def test_flashinfers_all_reduce_compiles_and_loads():
    """vLLM chooses this one for tensor parallelism over NVSwitch."""
    from flashinfer.jit.comm import gen_trtllm_mnnvl_comm_module

    module = gen_trtllm_mnnvl_comm_module()
    assert callable(module.build_and_load().trtllm_mnnvl_allreduce_fusion)
    list_kernels = [PACKAGES / "triton/backends/nvidia/bin/cuobjdump", "--list-elf", module.get_library_path()]
    assert "sm_90a" in subprocess.check_output(list_kernels, text=True)
