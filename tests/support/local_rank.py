"""A launcher that runs one rank for each role in the test's own process, without Ray."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from baton.cluster.group import WorkerFailure
from baton.errors import one_line
from baton.runtime import tasks
from baton.runtime.device import join_default_group
from baton_trainer.backend.worker import RankWorker


def in_process(coordinator, **options):
    """`options` go to each `RankWorker`."""
    return lambda role, spec: _LocalRank(role, spec, coordinator, options)


class _LocalRank:
    """It has the methods of `WorkerGroup` that the backend calls."""

    # All roles share one process group, so their calls must not overlap.
    _thread = ThreadPoolExecutor(1, "rank")

    def __init__(self, role, spec, coordinator, options):
        self._role, self._worker = role, None

        def build():
            if not dist.is_initialized():
                join_default_group(dist.HashStore(), 0, 1)
            self._worker = RankWorker(role, spec, coordinator, **options)

        self.ready = self._submit(build)

    def __len__(self):
        return 1

    def on_all(self, method, *args):
        return self._submit(lambda: [getattr(self._worker, method)(*args)])

    def on_each(self, method, shares, *args):
        return self.on_all(method, *shares, *args)

    def in_background(self, method, *args):
        return self._submit(lambda: [getattr(self._worker, method)(*args)], tasks.in_daemon_thread)

    def kill(self):
        worker, self._worker = self._worker, None
        if worker is not None:
            self._thread.submit(worker.close)

    def _submit(self, work, start=_thread.submit):
        def as_on_ray():
            try:
                return work()
            except Exception as error:
                raise WorkerFailure(f"{self._role} rank 0: {one_line(error)}", died=self._worker is None) from error

        return tasks.submitted(as_on_ray, start)
