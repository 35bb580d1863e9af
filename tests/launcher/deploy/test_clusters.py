"""The KubeRay job and the Slurm script, without Kubernetes and without Slurm."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from baton.types import GB
from baton_launcher.config.run_config import load_config
from baton_launcher.deploy.workers import worker_environment
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.fit import Fit, Hardware
from baton_launcher.planning.placement import place
from baton_launcher.planning.plan import plan
from baton_launcher.planning.workload import Workload
from tests.support import real_sizes
from tests.support.ray_nodes import ENV, ray_nodes
from tests.support.runs import write_config
from tests.support.services import ROOT, Process


@pytest.fixture
def kuberay(tmp_path):
    job, _ = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    _, _, name, *overrides = shlex.split(job["spec"]["entrypoint"])
    model = real_sizes.save_config(load_config(name, overrides).model, tmp_path)
    cluster = job["spec"]["rayClusterSpec"]
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "requirements/constraints.txt").read_text()
    [group] = cluster["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    return load_config(name, [*overrides, f"model={model}"]), [limits["nvidia.com/gpu"]] * group["replicas"], limits


def test_the_kuberay_job_fills_its_nodes_fits_them_and_shards_within_one(kuberay):
    config, gpus, limits = kuberay
    pieces = place(config, gpus, True, True).nodes
    assert (sum(pieces), pieces[-2:]) == (sum(gpus), [config.trainer.shard_size] * 2)
    hardware = Hardware(gpus, 76 * GB, int(limits["memory"].removesuffix("Gi")) * GB)
    assert not Fit(config, Workload.of(config, 1024, trainer=True), hardware).shortages


def test_a_rank_on_a_cluster_gets_its_gpus_share_of_the_cores(kuberay):
    config, gpus, limits = kuberay
    nodes = [Machine(gpus=count, cpus=int(limits["cpu"])) for count in gpus]
    assert worker_environment(plan(config, nodes))["OMP_NUM_THREADS"] == "8"


def test_kuberay_is_told_to_make_the_token_that_ray_wants():
    job, _ = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


@pytest.mark.parametrize(("name", "installer"), [("kuberay-operator", "helm"), ("kuberay", "kustomize")])
def test_the_network_policy_admits_the_operator_from_any_namespace(name, installer):
    labels = {"app.kubernetes.io/name": name, "app.kubernetes.io/component": "kuberay-operator"}
    _, policy = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    [rule] = [rule for rule in policy["spec"]["ingress"] if {"port": 8265} in rule.get("ports", [])]
    [peer] = [peer for peer in rule["from"] if peer.get("namespaceSelector") == {}]
    assert peer["podSelector"]["matchLabels"].items() <= labels.items(), installer


@pytest.mark.long
def test_a_cluster_is_joined_with_its_token_and_the_variable_is_named_without(tmp_path):
    def join(address, token):
        script = f"from baton.cluster.connection import connect\nwith connect({address!r}): print('joined')"
        env = os.environ | ENV | {"RAY_AUTH_TOKEN": token, "HOME": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120)

    with ray_nodes(tmp_path, (1, 0)) as cluster:
        assert "joined" in join(cluster.address, ENV["RAY_AUTH_TOKEN"]).stdout
        assert "set RAY_AUTH_TOKEN" in join(cluster.address, "").stderr
        assert "set RAY_AUTH_TOKEN" in join(cluster.address, "another").stderr


@pytest.mark.long
def test_the_slurm_script_waits_for_its_nodes_and_trains(llama, tmp_path):
    """`srun` only records its command. The Ray that it would have started is running already, on loopback."""
    from ray.scripts.scripts import start

    (tmp_path / "bin").mkdir()
    for name, body in {"scontrol": "echo 127.0.0.1; echo second", "srun": 'echo "$@" >> srun.log'}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    with ray_nodes(tmp_path, (1, 1), (1, 1)) as cluster:
        env = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NAME": "baton", "SLURM_JOB_ID": "7"}
        env["RAY_PORT"] = cluster.address.rpartition(":")[2]
        env["PATH"] = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        command = ["bash", ROOT / "deploy/slurm.sbatch", write_config(tmp_path, llama), "steps=1"]
        job = Process(command, tmp_path, ENV | env)
        try:
            assert job.popen.wait(600) == 0, job.log
        finally:
            job.stop()
    assert (tmp_path / "runs/baton-7/model/config.json").exists()
    head, second = (
        start.make_context("start", line.partition("ray start ")[2].split()).params
        for line in (tmp_path / "srun.log").read_text().splitlines()
    )
    assert (head["head"], str(head["port"]), second["address"]) == (True, env["RAY_PORT"], cluster.address)
