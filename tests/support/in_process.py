"""Training runs whose loop and ranks are in the test's own process, on a fleet that is already running, if any."""

import contextlib
import io
import time

from baton.clients.coordinator import ReplicaControl
from baton.runtime.addresses import ANY_LOOPBACK_PORT
from baton_launcher.config.run_config import load_config
from baton_trainer import train as training
from baton_trainer.backend.ranks import RankBackend
from baton_trainer.backend.service.remote import RemoteBackend
from baton_trainer.backend.service.server import trainer_service
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.run import starting
from baton_trainer.run.records import Records
from tests.support.local_rank import in_process


@contextlib.asynccontextmanager
async def own_backend(fleet, spec):
    with contextlib.closing(RankBackend(spec, in_process(fleet.address if fleet else ANY_LOOPBACK_PORT))) as backend:
        await backend.start()
        yield backend


@contextlib.asynccontextmanager
async def backend_over_grpc(fleet, spec):
    """The same ranks behind the trainer service. Afterwards, `steps_at_end` has their count of optimizer steps."""
    async with (
        own_backend(fleet, spec) as backend,
        trainer_service(backend, fleet.address, ANY_LOOPBACK_PORT, ANY_LOOPBACK_PORT) as addresses,
        contextlib.aclosing(RemoteBackend(addresses["grpc"])) as remote,
        remote.claimed(spec, __file__),
    ):
        yield remote
        remote.steps_at_end = await remote.count_optimizer_steps()


class Job:
    """`backend(fleet, spec)` opens its backend. `hook(backend)` may change that before the loop sees it."""

    colocation = None

    def __init__(self, fleet, config, *overrides, backend=own_backend, hook=None, clock=time.monotonic):
        self.config = load_config(str(config), overrides)
        self.run_dir, self._output = self.config.run_dir, io.StringIO()
        self._fleet, self._open_backend, self._hook, self._clock = fleet, backend, hook, clock

    @property
    def log(self):
        return self._output.getvalue()

    def rows(self, name="metrics"):
        return list(Records(self.run_dir).rows(name))

    def rollouts(self, folder="rollouts"):
        from baton_trainer.run.archive.files import StepFiles  # The tests for a bare GPU have no pyarrow.

        files = StepFiles(self.run_dir / folder)
        return [row for step in files.steps() for row in files.rows(step)]

    async def run(self):
        config, spec = self.config, self.config.backend_spec()
        self.run_dir.mkdir(parents=True, exist_ok=True)
        with contextlib.redirect_stdout(self._output):
            starting.bring_checkpoint(config, print)
            async with Inputs.opened(config, spec.source_of("policy"), spec.max_model_len, training=True) as inputs:
                training.check(config, spec)
                await training.train(config, inputs, self._launch(spec), self._clock)
        return self

    @contextlib.asynccontextmanager
    async def _launch(self, spec):
        clients = self._fleet.client() if self._fleet else contextlib.nullcontext()
        async with self._open_backend(self._fleet, spec) as self.backend, clients as client:
            if self._hook:
                self._hook(self.backend)
            control = ReplicaControl(self._fleet.address) if self._fleet else None
            yield training.Fleet(client, self.backend, {}, colocation=self.colocation, control=control)


def before_call(method, number, action):
    """A hook that awaits `action(backend)` before that call of a backend's method, counting from 1."""

    def hook(backend):
        original, calls = getattr(backend, method), []

        async def hooked(*arguments):
            calls.append(arguments)
            if len(calls) == number:
                await action(backend)
            return await original(*arguments)

        setattr(backend, method, hooked)

    return hook
