"""What is named, with its fix, before anything loads; and `baton doctor`."""

import functools
import os
import socket
import subprocess

import pytest

from baton_launcher import preflight, replica_set
from baton_launcher.config import load_config
from baton_launcher.placement import place
from tests.support.forks import WITH_TORCH
from tests.support.runs import Launch, write_config
from tests.support.services import BATON, HTTP


@pytest.fixture(autouse=True)
def plenty_of_shared_memory(monkeypatch):
    monkeypatch.setattr(preflight, "free_shared_memory", lambda: 8 << 30)


def check(gpus, *overrides):
    config = load_config("serve", overrides)
    preflight.check_placement(config, place(config, [gpus], replicas=True, trainer=True))


def test_too_little_shared_memory_is_named_only_where_it_is_needed(monkeypatch):
    monkeypatch.setattr(preflight, "free_shared_memory", lambda: 64 << 20)
    check(0), check(1)
    for needs_it in (
        lambda: check(2),
        lambda: check(0, "rollout.tensor_parallel_size=2"),
        lambda: replica_set.gpu_groups("1", 2, 2),
    ):
        with pytest.raises(ValueError, match=r"/dev/shm has 64 MB free.*--shm-size=2g"):
            needs_it()


def test_two_nccl_ranks_on_one_gpu_are_named(monkeypatch):
    check(2, "update.transport=nccl")
    with pytest.raises(ValueError, match="two ranks on one GPU; use auto"):
        check(1, "update.transport=nccl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,0")
    with pytest.raises(ValueError, match="names GPU 0 twice"):
        preflight.count_gpus()


def test_each_replica_gets_its_own_group_of_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3, 5,6,7")
    assert replica_set.gpu_groups("auto", 2, 5) == [{"CUDA_VISIBLE_DEVICES": "2,3"}, {"CUDA_VISIBLE_DEVICES": "5,6"}]
    for replicas, width in (("3", 2), ("auto", 8)):
        with pytest.raises(ValueError, match="but 5 are visible; lower --replicas or --tensor-parallel-size"):
            replica_set.gpu_groups(replicas, width, 5)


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
def test_the_doctor_makes_a_real_update_and_goes_on_past_a_failure(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = ["serve", "rollout.engine=transformers", f"listen.trainer=127.0.0.1:{taken.getsockname()[1]}"]
        command, env = [*BATON, "doctor", *settings], os.environ | WITH_TORCH
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    lines = {line[5:].partition(":")[0]: line for line in done.stdout.splitlines()}
    assert list(lines) == ["GPUs", "vLLM", "shared memory", "ports", "access", "update"], done.stderr
    assert [name for name, line in lines.items() if line.startswith("FAIL")] == ["ports"]
    assert "from the new weights" in lines["update"]
    assert done.returncode == 1
