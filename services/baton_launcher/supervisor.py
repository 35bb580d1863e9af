"""One service as a child process, started again when it dies. It runs in the launcher, or as a Ray worker."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.serving.announce import BARREN, RESTARTING, parse_announcement
from baton.timeouts import timeouts
from baton_launcher.lifetime import ERROR_PREFIX

# A service that dies this often, each time soon after it started, is given up.
MAX_QUICK_DEATHS = 5
_QUICK_SECONDS = 600
_STOP_SECONDS = 15
# vLLM prints the exception that killed an engine in another process, and raises only that it is dead.
_EXCEPTION = re.compile(r"\b(?!EngineDead|EngineGenerate)\w*(Error|Exception): .+")


@dataclass(frozen=True)
class Restart:
    account: str
    barren_engines: int = 0  # How many in a row have died without making a token.


class Supervisor:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._log: Path | None = None
        self._lock = threading.Lock()
        self._stopped = False
        self._restarting = False
        self._failure: str | None = None
        self._restarts: list[Restart] = []
        self._read_to, self._exception = 0, ""

    def visible_gpus(self) -> str:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def node_host(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    def start(
        self, name: str, arguments: Sequence[str], env: Mapping[str, str | None], log_dir: Path | None
    ) -> dict[str, str]:
        """Returns the addresses of its listeners. Raises ValueError with its last words if it exits first.

        Without `log_dir` it shares our output, and this returns at once, with no addresses. A variable that is
        None in `env` is not inherited.
        """
        self._name, self._arguments, self._env = name, list(arguments), env
        if log_dir is not None:
            log_dir.mkdir(parents=True, exist_ok=True)
            self._log = log_dir / f"{name}.log"
            self._read_to = self._log.stat().st_size if self._log.exists() else 0
        process = self._spawn(0)
        listeners = self._await_listeners(process) if self._log else {}
        if arguments[0] != "rollout":  # Its peers know it by its address. A replica registers anew.
            self._arguments += [f"--{kind}={address}" for kind, address in listeners.items()]
        threading.Thread(target=self._watch, args=(process,), daemon=True).start()
        return listeners

    def restart_from_now_on(self) -> None:
        """Until the whole fleet is up, a death is a mistake in the config and is only reported."""
        self._restarting = True

    def failure(self) -> str | None:
        return self._failure

    def restarts(self) -> list[Restart]:
        """Those of the service and of its engine, since the last call."""
        with self._lock:
            found, self._restarts = self._restarts, []
        if self._log is None:
            return found
        with self._log.open("rb") as log:
            log.seek(self._read_to)
            text = log.read().rpartition(b"\n")[0]
        self._read_to += len(text)
        for line in text.decode(errors="replace").split("\n"):
            if f"ERROR {RESTARTING}" in line:
                barren, cause = re.search(rf"(\d+) {BARREN}", line), self._exception and f" ({self._exception})"
                account = f"replica {self._name} is {line[line.index(RESTARTING) :]}{cause}; see {self._log}"
                found.append(Restart(account, int(barren[1]) if barren else 0))
                self._exception = ""
            elif " is ready on version " in line:
                self._exception = ""
            elif not self._exception and (match := _EXCEPTION.search(line)):
                self._exception = match[0][:300]
        return found

    def stop(self) -> None:
        with self._lock:
            self._stopped, process = True, self._process
        if process is not None:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()

    def _await_listeners(self, process: "subprocess.Popen[bytes]") -> dict[str, str]:
        deadline = time.monotonic() + timeouts().startup
        while not (listeners := next(filter(None, map(parse_announcement, self._lines())), None)):
            if process.poll() is not None:
                raise ValueError(self._last_words(process))
            if time.monotonic() > deadline:
                raise ValueError(f"{self._name} did not start within {timeouts().startup:g} s; see {self._log}")
            time.sleep(0.05)
        return listeners

    def _spawn(self, restarts: int) -> "subprocess.Popen[bytes]":
        identity = [f"--id={self._name}.{restarts}" if restarts else f"--id={self._name}"]
        with self._log.open("ab") if self._log else contextlib.nullcontext() as log:
            self._log_start = log.tell() if log else 0
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton_launcher", *self._arguments]
                + (identity if self._arguments[0] == "rollout" else []),
                env={name: value for name, value in {**os.environ, **self._env}.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the launcher, which still needs it while it saves.
            )
        return self._process

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        restarts = quick_deaths = 0
        while True:
            began = time.monotonic()
            process.wait()
            quick_deaths = quick_deaths + 1 if time.monotonic() - began < _QUICK_SECONDS else 1
            if not self._restarting or quick_deaths > MAX_QUICK_DEATHS:
                self._failure = self._last_words(process)
                return
            time.sleep(0.25 * (2 ** (quick_deaths - 1) - 1))
            with self._lock:
                if self._stopped:
                    return
                restarts += 1
                self._restarts.append(Restart(f"{self._last_words(process)}; it is started again"))
                process = self._spawn(restarts)

    def _lines(self) -> list[str]:
        assert self._log is not None
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace").split("\n")[:-1]

    def _last_words(self, process: "subprocess.Popen[bytes]") -> str:
        if self._log is None:
            return f"{self._name} exited with status {process.returncode}"
        lines = [line for line in self._lines() if line.strip()]
        errors = [line.removeprefix(ERROR_PREFIX) for line in lines if line.startswith(ERROR_PREFIX)]
        if errors:
            # After an engine's death, the replica's own error does not hold the cause.
            cause = "EngineDead" in errors[-1] and next(filter(None, map(_EXCEPTION.search, lines)), None)
            return f"{self._name}: {errors[-1]}" + (f" ({cause[0][:300]}); see {self._log}" if cause else "")
        last = lines[-1][:300] if lines else "no output"
        return f"{self._name} exited with status {process.returncode} ({last}); see {self._log}"
