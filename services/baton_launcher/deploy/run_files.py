"""The files through which others reach a run's services: `addresses.json` while they listen, and `keys.env`."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from baton.errors import write_atomically
from baton.runtime import addresses
from baton.runtime.access import Keys, Scope, set_keys
from baton_launcher.config.run_config import RunConfig

FILE_NAME = "addresses.json"
LOCK_NAME = ".lock"


@dataclass(frozen=True)
class Addresses:
    """Where the services listen. A service that was not started has None."""

    coordinator: str
    balancer_grpc: str | None
    balancer_http: str | None
    trainer: str | None
    coordinator_http: str | None
    trainer_http: str | None


@contextlib.contextmanager
def published(addresses: Addresses, run_dir: Path) -> Iterator[None]:
    path = run_dir / FILE_NAME
    write_atomically(path, json.dumps(asdict(addresses), indent=2).encode() + b"\n")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def remove_stale_addresses(run_dir: Path) -> None:
    """Removes the file of addresses that a killed run left behind. Raises ValueError if the file is somebody else's."""
    path = run_dir / FILE_NAME
    _require_own(path, rb'\{\s*"coordinator":.*')
    path.unlink(missing_ok=True)


def _require_own(path: Path, pattern: bytes) -> None:
    if path.exists() and path.stat().st_size and not re.fullmatch(pattern, path.read_bytes(), re.DOTALL):
        raise ValueError(f"run_dir: a run writes {path}, and that is not a run's; move it, or take another run_dir")


def latest_coordinator() -> str:
    files = list(Path("runs").glob(f"*/{FILE_NAME}"))
    if not files:
        raise ValueError("nothing is running under runs/; name a fleet with --coordinator ADDR")
    return str(json.loads(max(files, key=lambda file: file.stat().st_mtime).read_text())["coordinator"])


def require_keys(config: RunConfig, host: str) -> None:
    """Generates missing API keys if `host` is not loopback, and puts them in the environment and `keys.env`."""
    listener = addresses.join(host, 0)
    if config.listen.insecure or addresses.is_loopback(listener):
        return
    keys = Keys.from_environment()
    if config.coordinator is not None:  # A running fleet would not accept newly generated keys.
        keys.require_for(listener, {Scope.CONTROL}, insecure=False)
    elif keys.unset():
        made = {name: secrets.token_urlsafe(24) for name in keys.unset()}
        path = config.run_dir / "keys.env"
        _require_own(path, rb"(BATON_\w+_KEY=[\w-]{32}\n)+")
        set_keys(made)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(mode=0o600)
        path.write_text("".join(f"{name}={key}\n" for name, key in made.items()))
        print(f"this run's keys are in {path}", flush=True)
