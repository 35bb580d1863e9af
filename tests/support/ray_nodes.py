"""A real Ray cluster of several nodes on loopback, in a process of its own. Its GPUs are only numbers."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys

from tests.support.services import ROOT, Process
from tests.support.waiting import wait_until

ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
ENV |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
ENV |= {"RAY_worker_niceness": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


@contextlib.contextmanager
def ray_nodes(folder, *nodes, env=None):
    """Each node is (CPUs, GPUs); the first is the head. Yields the process, with its `address` and `node_ids`."""
    command = [sys.executable, "-m", __name__, json.dumps(nodes)]
    cluster = Process(command, folder, ENV | (env or {}), "ray", stdin=subprocess.PIPE, cwd=ROOT, bufsize=0)

    def remove_last_node():
        cluster.popen.stdin.write(b"\n")
        wait_until(lambda: "removed" in cluster.log)

    def add_node(cpus, gpus):
        cluster.popen.stdin.write(f"{cpus} {gpus}\n".encode())
        wait_until(lambda: "added" in cluster.log)

    def announcement():
        assert cluster.alive, cluster.log
        return re.search(r"^at (.*)\n", cluster.log, re.MULTILINE)

    try:
        cluster.address, *cluster.node_ids = wait_until(announcement)[1].split()
        cluster.remove_last_node, cluster.add_node = remove_last_node, add_node
        yield cluster
    finally:
        cluster.popen.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            cluster.popen.wait(60)
        cluster.stop()


def _serve(nodes):
    from ray.cluster_utils import Cluster

    from baton.cluster.connection import no_api_server
    from baton.runtime.reaper import reap_descendants_on_exit

    reap_descendants_on_exit()
    common = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}, "object_store_memory": 200 << 20}
    cluster = Cluster()

    def add(cpus, gpus):
        with no_api_server():
            return cluster.add_node(num_cpus=cpus, num_gpus=gpus, include_dashboard=False, **common)

    added = [add(*each) for each in nodes]
    print("at", cluster.address, *(node.node_id for node in added), flush=True)
    for line in sys.stdin:
        if line.strip():
            added.append(add(*map(int, line.split())))
        else:
            cluster.remove_node(added.pop(), allow_graceful=False)
        print("added" if line.strip() else "removed", flush=True)
    cluster.shutdown()
    os._exit(0)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
