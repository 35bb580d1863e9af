"""What a service tells the supervisor that started it: where it listens, an engine's restart, and its last error.

Each event is a line of JSON on a pipe. A service that has no supervisor sends none.
"""

import contextlib
import json
import os
from typing import Any

PIPE_VARIABLE = "BATON_SUPERVISOR_FD"


def report(kind: str, **fields: Any) -> None:
    # A service's child processes inherit this variable, so only the supervisor's direct child may send events.
    descriptor, _, supervisor = os.environ.get(PIPE_VARIABLE, "").partition(":")
    if descriptor and int(supervisor) == os.getppid():
        with contextlib.suppress(OSError):
            os.write(int(descriptor), json.dumps({"kind": kind, **fields}).encode() + b"\n")


def announce(role: str, **listeners: str) -> None:
    print(f"baton {role} listening:", *(f"{kind}={address}" for kind, address in listeners.items()), flush=True)
    report("listening", listeners=listeners)
