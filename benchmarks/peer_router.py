"""vllm-router in front of simulated HTTP backends."""

import contextlib
import sys
from pathlib import Path

import httpx

from benchmarks.load import Target, module
from tests.support.programs import free_ports
from tests.support.services import HTTP, Process
from tests.support.waiting import wait_until


@contextlib.contextmanager
def peer_router(folder, pace):
    """Yields the router as a target, and its backend as one."""
    backend_port, port, metrics_port = free_ports(3)
    command = [Path(sys.executable).with_name("vllm-router"), "--worker-urls", f"http://127.0.0.1:{backend_port}"]
    command += [
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={metrics_port}",
    ]
    command += ["--policy=round_robin", "--log-level=error", "--worker-startup-check-interval=1"]

    def is_up():
        assert router.alive, router.log
        with contextlib.suppress(httpx.TransportError):
            return HTTP.get(f"http://127.0.0.1:{port}/health").is_success

    with contextlib.ExitStack() as exits:
        backend = module(folder, "simulated_http", backend_port, pace)
        exits.callback(backend.stop)
        router = Process(command, folder, {"NO_PROXY": "*", "no_proxy": "*"})
        exits.callback(router.kill)
        wait_until(is_up, pause=0.2)
        yield [
            Target(f"127.0.0.1:{port}", "/v1/completions", router),
            Target(f"127.0.0.1:{backend_port}", "/v1/completions", backend),
        ]
