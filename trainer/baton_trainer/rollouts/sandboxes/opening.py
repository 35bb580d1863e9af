"""How rewards and environments get a sandbox."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any

from baton_trainer.parts import SANDBOXES, load_part
from baton_trainer.rollouts.sandboxes.base import Sandbox, SandboxEnded, SandboxSpec, SandboxUnavailable


@dataclass(frozen=True)
class SandboxOpener:
    """`async with opener() as sandbox` gives a new sandbox. Keywords replace those of `sandbox.arguments`."""

    spec: SandboxSpec = field(default_factory=SandboxSpec)

    @contextlib.asynccontextmanager
    async def __call__(self, **arguments: Any) -> AsyncIterator[Sandbox]:
        config = self.spec.config
        config = config.model_copy(update={"arguments": config.arguments | arguments})
        provider = load_part(SANDBOXES.get(config.function, config.function))
        if not (isinstance(provider, type) and issubclass(provider, Sandbox)):
            raise SandboxUnavailable(f"sandbox.function: {config.function} must be a subclass of Sandbox")
        try:
            sandbox = provider(replace(self.spec, config=config))
        except ValueError as error:
            raise SandboxUnavailable(f"sandbox.arguments: {error}") from None
        try:
            await sandbox.start()
            yield sandbox
        finally:
            await sandbox.close()

    def lasting(self, seconds: float) -> "SandboxOpener":
        return SandboxOpener(replace(self.spec, lifetime_seconds=seconds))

    async def require(self) -> None:
        """Raises ValueError unless a sandbox starts, and runs a command as another user than root."""
        try:
            async with self() as sandbox:
                done = await sandbox.run("python3 -c pass && id -u")
        except (SandboxUnavailable, SandboxEnded) as error:
            raise ValueError(f"this run needs a sandbox, and none could start: {error}") from None
        if done.status:
            raise ValueError(f"the sandbox needs bash and python3: {done.stderr.strip()}")
        if done.stdout.strip() == "0":
            raise ValueError(f"sandbox.function: {self.spec.config.function} runs commands as root; use another user")
