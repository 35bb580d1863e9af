"""The variables that replicas and trainer ranks are started with."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from baton.cluster.group import bind_gloo_to
from baton.runtime.allocator import rank_allocator_environment
from baton_launcher.config.run_config import load_config
from baton_launcher.deploy.workers import rank_environment, worker_environment
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.plan import plan
from tests.support.runs import write_config

ALLOCATOR_VARIABLES = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]


@pytest.fixture
def of_workers(llama, tmp_path):
    """A function from the launcher's variables and a node's to those that every worker gets."""
    config = load_config(str(write_config(tmp_path, llama)), [])

    def environment(of_launcher, node):
        with mock.patch.dict(os.environ, of_launcher, clear=True):
            return worker_environment(plan(config, [node]))

    return environment


def test_gloos_and_torchs_variables_are_passed_on_unless_a_node_has_its_own(of_workers):
    variables = {"GLOO_SOCKET_IFNAME": "eth1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    assert of_workers(variables, Machine()).items() >= variables.items()
    with mock.patch.dict(os.environ, variables):
        node = Machine.read()
    assert not of_workers(variables, node).keys() & variables.keys()


def test_only_ranks_get_expandable_segments(of_workers):
    env = of_workers({}, Machine())
    assert rank_environment(env, [Machine()], False) == env | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    assert not env.keys() & ALLOCATOR_VARIABLES


@pytest.mark.parametrize("name", ALLOCATOR_VARIABLES)
def test_an_allocator_setting_of_the_user_or_of_a_node_is_left_alone(of_workers, name):
    env = of_workers({name: "expandable_segments:False"}, Machine())
    assert rank_environment(env, [Machine()], True) == env
    assert rank_environment({}, [Machine(), Machine(variables=frozenset([name]))], True) == {}


def test_torch_accepts_the_exact_host_blocks_of_cpu_offload():
    settings = rank_environment({}, [], True)["PYTORCH_ALLOC_CONF"]
    assert settings == "expandable_segments:True,pinned_max_cached_size_mb:16"
    # Without a GPU torch never reads the variable, so its parser is called directly.
    parse = f"import torch; torch._C._accelerator_setAllocatorSettings({settings!r})"
    assert subprocess.run([sys.executable, "-c", parse]).returncode == 0


def test_an_older_torch_gets_no_key_that_it_would_refuse():
    with mock.patch("importlib.metadata.version", return_value="2.11.0+cu130"):
        assert rank_allocator_environment([], cpu_offload=True) == {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


@pytest.mark.parametrize(
    ("host", "of_user", "expected"),
    [("10.1.0.7", {}, "ib0"), ("10.1.0.7", {"GLOO_SOCKET_IFNAME": "eth0"}, "eth0"), ("10.9.9.9", {}, None)],
)
def test_gloo_takes_the_interface_of_the_nodes_address(host, of_user, expected):
    hosts = {"lo": "127.0.0.1", "eth0": "10.0.0.7", "ib0": "10.1.0.7"}
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=own)] for name, own in hosts.items()}
    with mock.patch("psutil.net_if_addrs", return_value=interfaces), mock.patch.dict(os.environ, of_user, clear=True):
        bind_gloo_to(host)
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
