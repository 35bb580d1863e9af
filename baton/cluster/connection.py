"""Starting a private Ray on this machine, or joining a cluster. Call `connect` before anything imports Ray."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 1 << 30  # Ray's object store can be small: it holds token batches, never weights.
_WRONG_TOKEN = (
    "ray.address: Ray has no token that the cluster at {} accepts; set RAY_AUTH_TOKEN to what `ray get-auth-token` "
    "prints on its head, or RAY_AUTH_MODE=disabled if the cluster was started so"
)


@contextlib.contextmanager
def connect(address: str | None = None, *, local_gpus: int | None = None) -> Iterator[str]:
    """Joins the cluster at `address`, or starts a private Ray on loopback with the GPUs that torch sees.

    Yields the host at which the cluster's other nodes reach this one. Call it on the main thread.
    """
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # A call after shutdown must not start a new Ray.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any OS, this binds Ray to loopback.
        # Ray lowers its workers' CPU priority by default, so other processes would starve the ranks.
        os.environ.setdefault("RAY_worker_niceness", "0")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address is None:
            import torch

            with no_api_server(), _stop_signals_blocked():
                ray.init(
                    address="local",
                    include_dashboard=False,
                    # Ray would also count GPUs that torch cannot use.
                    num_gpus=torch.cuda.device_count() if local_gpus is None else local_gpus,
                    resources={"TPU": 0},  # Otherwise Ray queries a cloud metadata address.
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _node_ip_address=LOOPBACK,
                    **quiet,
                )
        else:
            try:
                ray.init(address=address, **quiet)
            except ray.exceptions.AuthenticationError:
                raise ValueError(_WRONG_TOKEN.format(address)) from None
            except ConnectionError as error:
                raise ValueError(f"ray.address: no cluster answered at {address}: {error}") from None
        signal.signal(signal.SIGTERM, handler)  # This restores our handler, since Ray's exits without a checkpoint.
        yield LOOPBACK if address is None else ray.util.get_node_ip_address()
    finally:
        if address is None:
            _kill_monitors()
        ray.shutdown()


def _kill_monitors() -> None:
    """Ray would send SIGTERM to its two monitors, which have it blocked, and wait a second for each."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any("/ray/" in word and word.endswith("monitor.py") for word in child.cmdline()):
                child.kill()


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Processes that start in this block, and their children, inherit SIGTERM and SIGHUP as blocked.

    systemd, Slurm and a closing terminal signal every process of a run, whose checkpoint then still needs Ray and the
    ranks. They end with the process that started them, and Ray itself blocks SIGINT in this way.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def no_api_server() -> Iterator[None]:
    """Ray's API server starts even without a dashboard, and probes cloud metadata addresses.

    No option disables the server, so this is Baton's one use of Ray's private API.
    """
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise ValueError("Ray was imported before `connect`, and can no longer be confined to loopback")
    kind: Any = node.Node
    original = kind.start_api_server
    kind.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        kind.start_api_server = original
