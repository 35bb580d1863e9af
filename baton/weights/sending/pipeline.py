"""A weight update has one path: `send(capture(model))`. Every trainer rank must make the same calls.

Only `capture` reads the model. To keep training during the rest, call `send` on another thread.
"""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from baton import wire
from baton.errors import BatonError, Code
from baton.runtime import tasks
from baton.runtime.access import Keys
from baton.types import UpdateReport
from baton.weights import ranks
from baton.weights.capturing.capture import Capture, Capturer
from baton.weights.capturing.sources import Weights
from baton.weights.sending.contents import SnapshotContents
from baton.weights.sending.sender import UpdateSender
from baton.weights.snapshot.layout import PIECE_BYTES, align
from baton.weights.transports import needs_gpu

log = logging.getLogger(__name__)
T = TypeVar("T")

TRIES = 3


class UpdatePipeline:
    """Copies a model to host memory, and sends that copy to the replicas until they have it or the tries run out."""

    def __init__(
        self,
        coordinator: str,
        transport: str,
        bucket_megabytes: float,
        delta: bool,
        keys: Keys,
        contents: SnapshotContents,
    ) -> None:
        bucket_bytes = align(max(int(bucket_megabytes * 2**20), 1))
        self._sender = UpdateSender(coordinator, transport, bucket_bytes, keys)
        self._capturer = Capturer(min(PIECE_BYTES, bucket_bytes), transport == "shared", needs_gpu(transport))
        self._contents = contents
        self._delta = delta
        # Only this capture can be sent, since a new one may take the memory of an earlier one.
        self.latest: Capture | None = None
        self._base: Capture | None = None

    def close(self) -> None:
        self.latest = None
        self._base = None
        self._sender.close()
        self._capturer.close()

    @property
    def served_dtype(self) -> torch.dtype | None:
        if self.latest is None:
            return None
        return max(self._contents.served.specs, key=lambda spec: spec.nbytes).dtype

    def capture(self, model: Weights, begin_first: bool = False) -> Capture:
        """Copies the model to host memory, as the tensors that were last agreed on with the replicas.

        With `begin_first`, or without an earlier capture, it first begins the update and agrees on the tensors anew.
        So a fleet that refuses the update costs no copy. The update is then held open, and `send` must follow.
        """
        sender = self._sender
        sender.end()
        if begin_first or self.latest is None:
            self._with_retries(None, lambda _: self._contents.negotiate(model, sender))
        self._base = self.latest if self._delta else None
        self.latest = None
        with sender.ending_on_failure():
            shards_for = self._contents.shards_of(model)
            keeps_base = self._base is not None
            self.latest = self._capturer.capture(self._contents.layout, shards_for, keeps_base, sender.keep_open)
        return self.latest

    def send(
        self, capture: Capture, global_steps: int | None, interrupt: str, group: ranks.Group = None
    ) -> UpdateReport:
        """Returns when the replicas serve `capture`. It uses no GPU, and runs collectives only on `group`.

        After a failure it may be called again with the same capture.
        """
        if capture is not self.latest:
            raise ValueError("only the latest capture can be sent")
        sender = self._sender
        failed_transports: list[str] = []

        def attempt(is_first: bool) -> UpdateReport:
            try:
                self._announce(capture)
                sender.stage(capture, self._base if is_first else None)
                return wire.decode_report(sender.commit(capture, global_steps, interrupt))
            except BatonError as error:
                if error.code is Code.TRANSFER_FAILED:
                    failed_transports.append(sender.transport)
                raise

        report = self._with_retries(group, attempt)
        sender.end()
        for transport in set(failed_transports) - {report.transport}:
            if failed_transports.count(transport) > 1:
                sender.give_up(transport)
        return report

    def _announce(self, capture: Capture) -> None:
        """Checks that the current replicas can load the snapshot, since the fleet may have changed meanwhile."""
        if self._contents.served.digest != self._sender.served.digest:
            raise BatonError("the fleet has changed to another architecture or dtype", Code.REFUSED)
        if capture.layout.base_checksum:
            refusals = self._sender.expect(capture.layout)
            self._sender.leave_out({name: f"it cannot apply the adapter: {why}" for name, why in refusals.items()})

    def _with_retries(self, group: ranks.Group, work: Callable[[bool], T]) -> T:
        """Runs `work(is_first)` inside an update, which a success leaves open. Each retry begins a new update."""
        sender = self._sender
        failures: list[BatonError] = []

        def attempt() -> T:
            is_first = not failures
            with sender.ending_on_failure():
                sender.open(group, is_first, is_last=len(failures) == TRIES - 1)
                return work(is_first)

        def should_retry(error: BatonError) -> bool:
            if error.code is Code.NO_REPLICA and failures:
                raise failures[-1] from None  # The previous attempt's error says why no replica is left.
            if error.code not in (Code.TRANSFER_FAILED, Code.SUPERSEDED):
                return False
            failures.append(error)
            if ranks.is_leader():
                log.warning("the update failed, %d more tries: %s", TRIES - len(failures), error)
            return len(failures) < TRIES

        return tasks.retried(attempt, when=should_retry, pause=0)
