"""What a service tells the supervisor that started it: where it listens, an engine's restart, and its last error.

Each event is a line of JSON on a pipe. A service that has no supervisor sends none.
"""

import contextlib
import json
import os
from typing import Any

PIPE_VARIABLE = "BATON_SUPERVISOR_FD"


def report(kind: str, **fields: Any) -> None:
    # The service's own children inherit this variable. Checking the parent's pid keeps them from reporting.
    descriptor, _, supervisor = os.environ.get(PIPE_VARIABLE, "").partition(":")
    if descriptor and int(supervisor) == os.getppid():
        with contextlib.suppress(OSError):
            os.write(int(descriptor), json.dumps({"kind": kind, **fields}).encode() + b"\n")


def announce(role: str, **listeners: str) -> None:
    print(f"baton {role} listening:", *(f"{kind}={address}" for kind, address in listeners.items()), flush=True)
    report("listening", listeners=listeners)
