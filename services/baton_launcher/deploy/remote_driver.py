"""Runs the training command on another node if Ray's head node has no CPUs, as is usual on a cluster.

The command's output and exit status come back, and Ctrl-C is passed on to it.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from baton.cluster import ResourcePool, WorkerGroup, connect
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy.lifetime import own_environment
from baton_launcher.machine.hardware import FORWARDED

_IS_PLACED = "BATON_DRIVER_IS_PLACED"
_PREFIXES = (*FORWARDED, "WANDB_", "MLFLOW_", "PYTHONPATH")
_POLL_SECONDS = 0.2


class Driver:
    """The Ray worker that runs the command, and keeps its output until it is fetched."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._read = 0
        command = [sys.executable, "-P", "-m", "baton_launcher", *arguments]
        self._process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._output
        )

    def poll(self) -> tuple[bytes, int | None]:
        """Returns new output, and the exit status once all output is read."""
        status = self._process.poll()
        output = os.pread(self._output.fileno(), 1 << 20, self._read)
        self._read += len(output)
        return output, None if output else status

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGTERM)


async def run_on_worker_node(config: RunConfig) -> int | None:
    """Returns the remote command's exit status, or None if the command should run here."""
    if config.ray.address is None or os.environ.get(_IS_PLACED):
        return None
    with connect(config.ray.address):
        import ray

        [here] = [node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id()]
        if here["Resources"].get("CPU"):
            return None
        # The remote command would otherwise pick a run_dir with another timestamp.
        arguments = [*sys.argv[1:], f"run_dir={config.run_dir}"]
        env = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
        pool = await tasks.in_daemon_thread(lambda: ResourcePool([1], gpus=False))
        driver = WorkerGroup(
            pool,
            Driver,
            arguments,
            Path.cwd(),
            name="the driver",
            distributed=False,
            env=env | own_environment() | {_IS_PLACED: "1"},
        )
        await driver.ready
        relay = asyncio.create_task(_relay(driver))
        try:
            return await asyncio.shield(relay)
        except asyncio.CancelledError:
            await driver.on_first("interrupt", seconds=timeouts().control)
            await relay  # The interrupted training loop saves a checkpoint before it exits.
            raise


async def _relay(driver: WorkerGroup) -> int:
    while True:
        output, status = await driver.on_first("poll", seconds=timeouts().reconnect)
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
        if status is not None:
            return int(status) if status >= 0 else 128 - int(status)
        await asyncio.sleep(_POLL_SECONDS)
