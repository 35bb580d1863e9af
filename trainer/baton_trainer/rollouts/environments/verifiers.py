"""A verifiers environment. It runs in a process of its own, perhaps in another Python, and calls the recorder."""

import asyncio
import json
import math
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from pydantic import DirectoryPath, Field, PositiveInt

from baton.runtime.access import environment_without_keys
from baton.runtime.limits import timeouts
from baton_trainer.config import Arguments
from baton_trainer.data.tasks import Tasks
from baton_trainer.data.text_files import Row
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.recorder import recording
from baton_trainer.types import Task

_ADAPTER = Path(__file__).with_name("verifiers_process.py")
_BACKLOG = 4096


class _Settings(Arguments):
    """The arguments of the `verifiers` environment."""

    # verifiers' own `[env]` block, such as `{taskset: {id: gsm8k}, agent: {harness: {id: bash}}}`.
    env: dict[str, Any] = Field(min_length=1)
    # The virtual environment that has verifiers and the task set. Unset, Baton's own.
    python_environment: DirectoryPath | None = None
    max_calls: PositiveInt = 100


class Verifiers:
    """Each request to the adapter is a connection: a line of JSON goes there, and one comes back."""

    offers_tools = True
    columns = ("task_index", "task_key")

    def __init__(self, **arguments: Any) -> None:
        self._settings = _Settings.of(arguments)
        self._folder = tempfile.TemporaryDirectory(prefix="baton-verifiers-")
        self._starting = threading.Lock()
        self._adapter: subprocess.Popen[bytes] | None = None

    def list_rows(self, start: int, stop: int | None) -> list[Row]:
        with self._connect() as connection, connection.makefile("rwb") as stream:
            connection.settimeout(timeouts().startup)
            stream.write(_line({"start": start, "stop": stop}))
            stream.flush()
            try:
                rows: list[Row] = _result_in(stream.readline())
            except (OSError, RuntimeError) as error:
                raise ValueError(f"verifiers could not list its tasks: {error}") from None
        return rows

    def check_rows(self, rows: Tasks) -> None:
        if "task_index" not in rows[0].row:
            raise ValueError(f"{rows.source}: verifiers has its own tasks, so the source must be `environment`")

    async def __call__(self, task: Task, policy: Policy) -> dict[str, float]:
        async with recording(policy, self._settings.max_calls) as address:
            reader, writer = await asyncio.open_unix_connection(sock=self._connect())
            try:
                writer.write(_line({"index": task.row["task_index"], "base_url": f"{address.url}/v1"}))
                scores: dict[str, float] = _result_in(await reader.read())
            finally:
                writer.close()  # If the episode is still running, this cancels it.
        if not math.isfinite(scores["overall"]):
            raise ValueError(f"its reward is {scores['overall']}")
        return scores

    def _connect(self) -> socket.socket:
        """Starts the adapter at first, and again after it has died. It ends when its input closes."""
        path = Path(self._folder.name, "socket")
        with self._starting:
            if self._adapter is None or self._adapter.poll() is not None:
                path.unlink(missing_ok=True)
                self._adapter = self._start(path)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(path))
        return connection

    def _start(self, path: Path) -> "subprocess.Popen[bytes]":
        python = Path(self._settings.python_environment or sys.prefix, "bin", "python3")
        if not python.exists():
            raise ValueError(f"environment.arguments.python_environment: there is no {python}")
        variables = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"} | environment_without_keys()
        variables["PATH"] = f"{python.parent}:{variables.get('PATH', '')}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
            listener.listen(_BACKLOG)
            command = [str(python), "-P", str(_ADAPTER), str(listener.fileno()), json.dumps(self._settings.env)]
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables, start_new_session=True
            )


def _line(request: dict[str, Any]) -> bytes:
    return json.dumps(request).encode() + b"\n"


def _result_in(line: bytes) -> Any:
    answer = json.loads(line) if line else {"error": "its process has ended"}
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer["result"]
