"""`run_dir/addresses.json`: where the services of a run listen. It exists while they do."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from baton.errors import writing

FILE_NAME = "addresses.json"
LOCK_NAME = ".lock"


@dataclass(frozen=True)
class Addresses:
    coordinator: str
    balancer_grpc: str | None
    balancer_http: str | None
    trainer: str | None
    coordinator_http: str | None
    trainer_http: str | None


@contextlib.contextmanager
def published(addresses: Addresses, run_dir: Path) -> Iterator[None]:
    path = run_dir / FILE_NAME
    partial = path.with_suffix(".partial")
    with writing(path):
        partial.write_text(json.dumps(asdict(addresses), indent=2) + "\n")
    partial.replace(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def latest_coordinator() -> str:
    files = list(Path("runs").glob(f"*/{FILE_NAME}"))
    if not files:
        raise ValueError("nothing is running under runs/; name a fleet with --coordinator ADDR")
    return str(json.loads(max(files, key=lambda file: file.stat().st_mtime).read_text())["coordinator"])
