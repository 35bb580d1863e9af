"""On a Ray cluster a run's services must listen beyond loopback, so a fleet of our own gets keys if it has none."""

import os
import secrets

from baton import addresses
from baton.access import VARIABLES, Keys, Scope
from baton_launcher.config import RunConfig


def require_keys(config: RunConfig, host: str) -> None:
    """Those that it makes go into the environment, and into a file that only its owner can read."""
    listener = addresses.join(host, 0)
    if config.listen.insecure or addresses.is_loopback(listener):
        return
    keys = Keys.from_environment()
    if config.coordinator is not None:  # That fleet could not know keys of our making.
        keys.require_for(listener, {Scope.CONTROL}, insecure=False)
    elif made := {name: secrets.token_urlsafe(24) for scope, name in VARIABLES.items() if not keys.for_scope(scope)}:
        os.environ.update(made)
        path = config.run_dir / "keys.env"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(mode=0o600)
        path.write_text("".join(f"{name}={key}\n" for name, key in made.items()))
        print(f"this run's keys are in {path}", flush=True)
