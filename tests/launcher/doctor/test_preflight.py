"""What is named, with its fix, before anything loads; and `baton doctor`."""

import dataclasses
import functools
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from baton.types import ModelSource
from baton_launcher.config.run_config import load_config
from baton_launcher.deploy import service_set
from baton_launcher.doctor import checks
from baton_launcher.machine import preflight
from baton_launcher.machine.hardware import Machine, count_gpus
from baton_launcher.planning.plan import plan
from baton_rollout.config import ReplicaConfig
from tests.support import real_sizes
from tests.support.forks import WITH_TORCH
from tests.support.runs import Launch, write_config
from tests.support.services import BATON, HTTP

VERDICTS = ("ok   ", "note ", "FAIL ")


def check(gpus, *overrides, machine=Machine()):  # noqa: B008
    plan(load_config("serve", overrides), [Machine(), dataclasses.replace(machine, gpus=gpus)])


def test_the_doctor_counts_no_gpus_for_the_replicas_of_a_fleet_that_a_run_only_joins():
    with pytest.raises(ValueError, match="the replicas need 4 GPUs"):
        checks._gpus(load_config("serve", ["rollout.replicas=4"]), Machine(gpus=1))
    assert checks._gpus(load_config("serve", ["rollout.replicas=4", "coordinator=127.0.0.1:1"]), Machine(gpus=1)) == ""


def test_too_little_shared_memory_is_named_only_where_it_is_needed():
    container = Machine("worker-3", free_shared_memory=64 << 20)
    check(0, machine=container), check(1, machine=container)
    for needs_it in (
        lambda: check(2, machine=container),
        lambda: check(0, "rollout.tensor_parallel_size=2", machine=container),
        lambda: preflight.check_replica(ModelSource("m"), ReplicaConfig(tensor_parallel_size=2), container),
    ):
        with pytest.raises(ValueError, match=r"^/dev/shm has 64 MB free.*--shm-size=2g"):
            needs_it()
    with pytest.raises(ValueError, match=r"^node worker-3: /dev/shm"):
        check(2, "ray.address=auto", machine=container)


def test_a_replica_whose_cache_cannot_hold_its_context_is_refused_before_it_loads(tmp_path):
    source = ModelSource(real_sizes.save_config("meta-llama/Llama-3.1-8B", tmp_path))
    rtx_4090 = Machine(torch_has_gpus=True, gpu_memory=24564 << 20)
    with pytest.raises(ValueError, match=r"weights take 15\.0 .* 131072 tokens 16\.0; lower --max-model-len"):
        preflight.check_replica(source, ReplicaConfig(), rtx_4090)
    for fits in ({"max_model_len": 32768}, {"tensor_parallel_size": 2}, {"vllm": {"cpu_offload_gb": 12}}):
        preflight.check_replica(source, ReplicaConfig(**fits), rtx_4090)


def test_two_nccl_ranks_on_one_gpu_are_named(monkeypatch):
    check(2, "update.transport=nccl")
    with pytest.raises(ValueError, match="each end needs its own; use auto"):
        check(1, "update.transport=nccl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,0")
    with pytest.raises(ValueError, match="names GPU 0 twice"):
        count_gpus()


def test_each_replica_gets_its_own_group_of_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3, 5,6,7")
    assert service_set.gpu_groups("auto", 2, 5) == [{"CUDA_VISIBLE_DEVICES": "2,3"}, {"CUDA_VISIBLE_DEVICES": "5,6"}]
    for replicas, width in (("3", 2), ("auto", 8)):
        with pytest.raises(ValueError, match="but 5 are visible; lower --replicas or --tensor-parallel-size"):
            service_set.gpu_groups(replicas, width, 5)


@pytest.mark.long
def test_two_runs_side_by_side_do_not_clash_and_a_taken_port_is_named(llama, tmp_path):
    configs = [write_config(folder, llama) for name in "abc" if not (folder := tmp_path / name).mkdir()]
    launch = functools.partial(Launch, env=WITH_TORCH)
    with launch("up", configs[0], "trainer.ranks=0") as first, launch("up", configs[1], "trainer.ranks=0") as second:
        addresses = [run.addresses()["balancer_http"] for run in (first, second)]
        with launch("train", configs[2], f"listen.balancer_http={addresses[0]}") as third:
            assert f"cannot listen on {addresses[0]}: another program has that port" in third.finish(1).log
        assert not third.run_dir.exists()
        first.stop()
        body = {"prompt": "a", "sampling_params": {"max_tokens": 2}}
        assert HTTP.post(f"http://{addresses[1]}/generate", json=body).json()["spans"]


@pytest.mark.slow
def test_the_doctor_trains_and_updates_and_goes_on_past_a_failure(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = ["serve", "rollout.engine=transformers", f"listen.trainer=127.0.0.1:{taken.getsockname()[1]}"]
        command, env = [*BATON, "doctor", *settings], os.environ | WITH_TORCH
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    lines = {line[5:].partition(":")[0]: line for line in done.stdout.splitlines() if line[:5] in VERDICTS}
    assert list(lines) == ["GPUs", "vLLM", "shared memory", "ports", "access", "generation", "trainer", "update"], (
        done.stderr
    )
    assert [name for name, line in lines.items() if line.startswith("FAIL")] == ["ports"]
    assert "from the new weights" in lines["update"]
    assert "plain path" not in done.stderr
    assert done.returncode == 1


@pytest.mark.long
@pytest.mark.vllm
def test_the_doctor_tries_the_configs_tensor_parallelism(tmp_path):
    command = [*BATON, "doctor", "serve", "rollout.tensor_parallel_size=2"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | WITH_TORCH, capture_output=True, text=True, timeout=900
    )
    assert "ok   generation: a replica with tensor parallelism 2 made" in done.stdout, done.stdout
    assert done.returncode == 0, done.stdout


@pytest.mark.long
def test_the_log_that_a_failed_trial_names_still_exists(tmp_path):
    command, env = [*BATON, "doctor", "serve", "rollout.engine=vllm"], {"VLLM_CPU_KVCACHE_SPACE": "many"}
    env |= {"TMPDIR": str(tmp_path), "RAY_TMPDIR": tempfile.gettempdir(), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=600)
    [folder] = re.findall(r"FAIL trial run: .* are kept in (\S+)", done.stdout)
    assert "many" in Path(folder, "logs/r0.log").read_text()
