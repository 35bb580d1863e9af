"""Runs a weight update, with retries. Every trainer rank must make the same calls.

`update` copies the weights and sends them. To keep training during the send, call `capture`, and then `send` on another
thread.
"""

import logging
from collections.abc import Callable

import torch

from baton import wire
from baton.errors import BatonError, Code
from baton.runtime import tasks
from baton.runtime.access import Keys
from baton.types import UpdateReport
from baton.weights import ranks
from baton.weights.capturing.capture import Capture, Capturer
from baton.weights.capturing.sources import Weights, is_one_shot
from baton.weights.sending.contents import SnapshotContents
from baton.weights.sending.sender import UpdateSender
from baton.weights.snapshot.layout import PIECE_BYTES, align
from baton.weights.transports import needs_gpu

log = logging.getLogger(__name__)

_TRIES = 3


class UpdatePipeline:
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
        self._latest: Capture | None = None
        self._base: Capture | None = None

    def close(self) -> None:
        self._latest = self._base = None
        self._sender.close()
        self._capturer.close()

    def update(self, model: Weights, global_steps: int | None, interrupt: str) -> UpdateReport:
        """Gets a version from the coordinator, copies the model to host memory and sends it. Retries reuse the copy."""
        was_read = is_captured = False

        def capture_once() -> None:
            nonlocal was_read, is_captured
            if is_captured:
                self._announce_latest()
                return
            if was_read and is_one_shot(model):
                message = "stage: the update ended while the weights were read; call again with a fresh iterator"
                raise BatonError(message, Code.SUPERSEDED)
            self._contents.negotiate(model, self._sender)
            was_read = True
            self._capture(model, self._sender.note_progress)
            is_captured = True

        return self._with_retries(None, capture_once, global_steps, interrupt)

    @property
    def knows_fleet(self) -> bool:
        """Whether an `update` has learned which tensors the replicas serve, which `capture` and `send` need."""
        return self._latest is not None

    @property
    def served_dtype(self) -> torch.dtype | None:
        return max(self._contents.served.specs, key=lambda spec: spec.nbytes).dtype if self.knows_fleet else None

    def capture(self, model: Weights) -> None:
        self._capture(model, lambda: None)

    def send(self, group: ranks.Group, global_steps: int | None, interrupt: str) -> UpdateReport:
        """Sends the snapshot that `capture` took. It uses no GPU, and runs collectives only on `group`."""
        return self._with_retries(group, self._announce_latest, global_steps, interrupt)

    def _capture(self, model: Weights, note_progress: Callable[[], None]) -> None:
        self._base = self._latest if self._delta else None
        self._latest = None
        layout = self._contents.layout
        shards_for = self._contents.shards_of(model)
        self._latest = self._capturer.capture(layout, shards_for, self._base is not None, note_progress)

    def _announce_latest(self) -> None:
        """Checks that the current replicas can load the snapshot, since the fleet may have changed meanwhile."""
        if self._contents.served.digest != self._sender.served.digest:
            raise BatonError("the fleet has changed to another architecture or dtype", Code.REFUSED)
        if self._latest and self._latest.layout.base_checksum:
            obstacles = self._sender.expect(self._latest.layout)
            self._sender.leave_out({name: f"it cannot apply the adapter: {why}" for name, why in obstacles.items()})

    def _with_retries(
        self, group: ranks.Group, prepare: Callable[[], None], global_steps: int | None, interrupt: str
    ) -> UpdateReport:
        sender = self._sender
        failures = list[BatonError]()
        failed_transports = list[str]()

        def attempt() -> UpdateReport:
            with sender.begun(group, is_first=not failures, is_last=len(failures) == _TRIES - 1):
                prepare()
                assert self._latest is not None
                sender.stage(self._latest, None if failures else self._base)
                return wire.decode_report(sender.commit(self._latest, global_steps, interrupt))

        def should_retry(error: BatonError) -> bool:
            if error.code is Code.NO_REPLICA and failures:
                raise failures[-1] from None  # The previous attempt's error says why no replica is left.
            if error.code not in (Code.TRANSFER_FAILED, Code.SUPERSEDED):
                return False
            failures.append(error)
            if error.code is Code.TRANSFER_FAILED:
                failed_transports.append(sender.transport)
            if ranks.is_leader():
                log.warning("the update failed, %d more tries: %s", _TRIES - len(failures), error)
            return len(failures) < _TRIES

        report = tasks.retried(attempt, when=should_retry, pause=0)
        for transport in set(failed_transports) - {report.transport}:
            if failed_transports.count(transport) > 1:
                sender.give_up(transport)
        return report
