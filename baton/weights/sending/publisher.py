"""Publishing weights from any PyTorch program."""

import functools
import logging
import threading
from typing import Self

from baton import wire
from baton.errors import BatonError, Code
from baton.runtime import addresses
from baton.runtime.access import Keys
from baton.types import Interrupt, UpdateReport
from baton.weights.capturing.sources import Weights
from baton.weights.sending.contents import SnapshotContents
from baton.weights.sending.pipeline import UpdatePipeline
from baton.weights.transports import TRANSPORT_CHOICES

log = logging.getLogger(__name__)


class WeightPublisher:
    """Sends weights to every replica of a fleet. Under `torch.distributed`, every rank makes the same calls.

    With `delta`, it keeps the last weights that it sent and sends only the elements that changed. If `transport` is
    `auto`, it does so only between nodes, and only while that is faster than sending everything.
    `key` is the secret that authorizes weight updates; by default, `BATON_CONTROL_KEY`.
    `lossy_merge` lets a LoRA adapter that a replica cannot apply be merged into 16-bit weights, which rounds it.
    """

    def __init__(
        self,
        coordinator: str,
        transport: str = "auto",
        bucket_megabytes: float = 256,
        delta: bool = False,
        *,
        key: str | None = None,
        lossy_merge: bool = False,
    ) -> None:
        addresses.split(coordinator)
        if transport not in TRANSPORT_CHOICES:
            raise ValueError(f"transport must be {', '.join(TRANSPORT_CHOICES)}, not {transport!r}")
        if not 0 < bucket_megabytes <= 16384:
            raise ValueError(f"bucket_megabytes must be above 0 and at most 16384, not {bucket_megabytes}")
        keys = Keys.of_caller(key)
        contents = SnapshotContents(base_is_frozen=False, warn=log.warning, lossy_merge=lossy_merge)
        self._start = functools.partial(UpdatePipeline, coordinator, transport, bucket_megabytes, delta, keys, contents)
        self._pipeline: UpdatePipeline | None = None
        self._one_at_a_time = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
            self._pipeline = None

    def update_weights(self, model: Weights, global_steps: int | None = None, interrupt: str = "abort") -> UpdateReport:
        """Sends new weights to the replicas. Once this returns, no new request uses older weights.

        `model` is a module, or (name, tensor) pairs with the names that `save_pretrained` writes. For a peft module,
        only the LoRA adapter is sent if every replica can apply it.
        """
        wire.check_global_steps(global_steps)
        Interrupt.parse(interrupt)
        if not self._one_at_a_time.acquire(blocking=False):
            raise BatonError("busy: another thread is publishing through this WeightPublisher", Code.BUSY)
        try:
            self._pipeline = self._pipeline or self._start()
            capture = self._pipeline.capture(model, begin_first=True)
            return self._pipeline.send(capture, global_steps, interrupt)
        finally:
            self._one_at_a_time.release()
