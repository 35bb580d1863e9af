"""GPUs that torch cannot use stop a run, with the fix."""

import dataclasses
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from baton_launcher.machine.hardware import Machine, busy_among
from tests.support.services import BATON

H100S = Machine("dgx", ("NVIDIA H100 80GB HBM3",) * 8, "580.65.06", torch_cuda="13.0", torch_has_gpus=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"torch_has_gpus": False, "driver": "535.183.01"}, r"8 x NVIDIA H100.*needs driver 580 or later.*535\.183"),
        ({"torch_has_gpus": False, "torch_cuda": None}, "built without CUDA"),
        ({"torch_has_gpus": False, "visible": "9"}, "CUDA_VISIBLE_DEVICES is '9'"),
        ({"torch_has_gpus": False, "driver": "535.183.01", "torch_cuda": "12.8"}, "CUDA did not start"),
        ({"has_compiler": False}, "install gcc"),
        ({"has_python_headers": False}, "Python.h"),
    ],
)
def test_what_stops_the_gpus_is_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        dataclasses.replace(H100S, **changes).check(wants_vllm=True)


@pytest.mark.parametrize(
    ("machine", "wants_vllm"),
    [
        (H100S, True),
        (Machine(has_compiler=False), True),
        (dataclasses.replace(H100S, torch_has_gpus=False, visible=""), True),
        (dataclasses.replace(H100S, has_compiler=False), False),
    ],
    ids=["sound", "no GPU", "GPUs hidden on purpose", "the embedded engine"],
)
def test_a_machine_that_can_run_as_asked_passes(machine, wants_vllm):
    assert machine.check(wants_vllm) is None


def test_a_low_memlock_limit_is_a_warning_where_there_are_gpus():
    assert "only 8 MB may be page-locked" in dataclasses.replace(H100S, memlock=8 << 20).warning
    assert H100S.warning is Machine(memlock=8 << 20).warning is None


def test_a_gpu_is_busy_by_the_memory_that_the_driver_reports_for_its_uuid(tmp_path, monkeypatch):
    rows = ["GPU-a, 900 MiB", "GPU-b, 61234 MiB", "GPU-hidden, 70000 MiB", "GPU-c, [Insufficient Permissions]"]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert busy_among([SimpleNamespace(uuid=uuid) for uuid in "cab"]) == (2,)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
def test_a_replica_does_not_start_on_the_cpu_beside_a_gpu_with_an_old_driver(llama, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A10G, 470.57.02'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env["PATH"] = f"{tmp_path}{os.pathsep}{env['PATH']}"
    done = subprocess.run([*BATON, "rollout", "--model", llama], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "1 x NVIDIA A10G, but torch cannot use it" in done.stderr
