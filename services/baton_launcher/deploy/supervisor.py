"""Runs one service as a child process and restarts it. A supervisor lives in the launcher or in a Ray worker."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.runtime.access import environment_with_keys
from baton.runtime.events import PIPE_VARIABLE
from baton.runtime.limits import timeouts

# A service is restarted at most this many times in a row after dying soon after its start.
MAX_QUICK_DEATHS = 5
_QUICK_SECONDS = 600
_STOP_SECONDS = 15
# This finds the real cause of a vLLM crash in the log, since the error that vLLM raises says only "engine dead".
_EXCEPTION = re.compile(r"\b(?!EngineDead|EngineGenerate)\w*(Error|Exception): .+")


def as_flags(**options: object) -> list[str]:
    given = {
        name.replace("_", "-"): value for name, value in options.items() if value is not None and value is not False
    }
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


@dataclass(frozen=True)
class Restart:
    """The record of one restart of a service or of its engine."""

    message: str
    tokenless_engines: int = 0  # How many engines in a row have died without making a token.


class Supervisor:
    """Keeps one service running, and says why when it gives up."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_stopped = False
        self._may_restart = False
        self._failure: str | None = None
        self._restarts: list[Restart] = []
        self._listeners = Future[dict[str, str]]()

    def visible_gpus(self) -> str:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def node_host(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    def start(self, name: str, arguments: Sequence[str], env: Mapping[str, str | None], logs: Path | None) -> None:
        """Without `logs`, the service writes to this process's output. None in `env` unsets a variable."""
        self._name = name
        self._arguments = list(arguments)
        self._env = env
        self._log = logs and logs / f"{name}.log"
        if logs is not None:
            logs.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self._keep_running, args=self._spawn(restarts=0), daemon=True).start()

    def listeners(self) -> dict[str, str]:
        try:
            return self._listeners.result(timeouts().startup)
        except TimeoutError:
            raise ValueError(f"{self._name} did not start within {timeouts().startup:g} s{self._see_log}") from None

    def restart_from_now_on(self) -> None:
        """Until this call, a service that exits is not restarted, because a crash at startup means a bad config."""
        self._may_restart = True

    def failure(self) -> str | None:
        return self._failure

    def restarts(self) -> list[Restart]:
        """Returns a record of each restart of the service or its engine since the last call."""
        with self._lock:
            found = self._restarts
            self._restarts = []
        return found

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            process = self._process
        if process is not None:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()

    def _spawn(self, restarts: int) -> tuple["subprocess.Popen[bytes]", int]:
        command = [sys.executable, "-P", "-m", "baton_launcher", *self._arguments]
        if self._arguments[0] == "rollout":
            command.append(f"--id={self._name}.{restarts}" if restarts else f"--id={self._name}")
            if restarts and not any(argument.startswith("--replaces=") for argument in command):
                command.append(f"--replaces={self._name}")
        # A restarted coordinator or balancer must listen on the addresses that it had before.
        elif self._listeners.done():
            command += [f"--{kind}={address}" for kind, address in self._listeners.result().items()]
        ours, theirs = os.pipe()
        env = {**environment_with_keys(), **self._env, PIPE_VARIABLE: f"{theirs}:{os.getpid()}"}
        with open(theirs, "wb"), self._log.open("ab") if self._log else contextlib.nullcontext() as log:  # noqa: PTH123
            self._log_start = log.tell() if log else 0
            self._process = subprocess.Popen(
                command,
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                # Ctrl-C must not reach the service, which the launcher needs while it saves a checkpoint.
                start_new_session=True,
            )
        return self._process, ours

    def _keep_running(self, process: "subprocess.Popen[bytes]", pipe: int) -> None:
        quick_deaths = 0
        for restarts in itertools.count(1):
            began = time.monotonic()
            cause = self._follow(process, pipe)
            quick_deaths = quick_deaths + 1 if time.monotonic() - began < _QUICK_SECONDS else 1
            if not self._may_restart or quick_deaths > MAX_QUICK_DEATHS:
                self._failure = cause
                if not self._listeners.done():
                    self._listeners.set_exception(ValueError(cause))
                return
            time.sleep(0.25 * (2 ** (quick_deaths - 1) - 1))
            with self._lock:
                if self._is_stopped:
                    return
                self._restarts.append(Restart(f"{cause}; it is started again"))
                process, pipe = self._spawn(restarts)

    def _follow(self, process: "subprocess.Popen[bytes]", pipe: int) -> str:
        """Reads the JSON events that the service writes to `pipe` until it exits, and returns why it exited."""
        error = ""
        with open(pipe, "rb") as events:
            for event in map(json.loads, events):
                error = event["message"] if event["kind"] == "error" else error
                self._on_event(event)
        status = process.wait()
        if error:
            details = self._engine_exception() + self._see_log if "EngineDead" in error else ""
            return f"{self._name}: {error}{details}"
        last_line = "".join(f" ({line[:300]})" for line in self._log_text().strip().splitlines()[-1:])
        return f"{self._name} exited with status {status}{last_line}{self._see_log}"

    def _on_event(self, event: dict[str, Any]) -> None:
        if event["kind"] == "listening" and not self._listeners.done():
            self._listeners.set_result(event["listeners"])
        elif event["kind"] == "engine_ready" and self._log:
            self._log_start = self._log.stat().st_size
        elif event["kind"] == "engine_restart":
            message = f"replica {self._name} is {event['message']}{self._engine_exception()}{self._see_log}"
            with self._lock:
                self._restarts.append(Restart(message, event["tokenless_engines"]))

    def _engine_exception(self) -> str:
        match = _EXCEPTION.search(self._log_text())
        return f" ({match[0][:300]})" if match else ""

    def _log_text(self) -> str:
        """Returns the log since the service, or its latest engine, started."""
        with contextlib.suppress(OSError):
            if self._log:
                with self._log.open("rb") as log:
                    log.seek(self._log_start)
                    return log.read().decode(errors="replace")
        return ""

    @property
    def _see_log(self) -> str:
        return f"; see {self._log}" if self._log else ""
