"""What operators see of updates: the latest ones for the live page, and metrics of all."""

import time
from collections import deque
from collections.abc import Sequence

from prometheus_client import Counter, Histogram

from baton.serving.metrics import REGISTRY, SECONDS
from baton.v1 import common_pb2, coordinator_pb2
from baton_coordinator.ledger import Update

_KEPT = 20
_UPDATES = Counter("baton_updates", "Updates: committed, failed or abandoned.", ["outcome"], registry=REGISTRY)
_MISSED = Counter("baton_update_misses", "Times that a replica did not take an update.", registry=REGISTRY)
_STAGE = Histogram("baton_update_stage_seconds", "Until a replica had the bytes.", buckets=SECONDS, registry=REGISTRY)
_PAUSE = Histogram("baton_update_pause_seconds", "How long an engine stood still.", buckets=SECONDS, registry=REGISTRY)


class History:
    def __init__(self) -> None:
        self._records: deque[coordinator_pb2.UpdateRecord] = deque(maxlen=_KEPT)

    def add(self, update: Update, global_steps: int | None, outcomes: Sequence[common_pb2.ReplicaOutcome]) -> None:
        committed = [each for each in outcomes if each.outcome == "committed"]
        for each in committed:
            _STAGE.observe(each.stage_seconds)
            _PAUSE.observe(each.pause_seconds)
        _MISSED.inc(len(outcomes) - len(committed))
        _UPDATES.labels("committed" if committed else "failed" if update.committing else "abandoned").inc()
        failure = "no replica took it" if update.committing else "it ended before its commit"
        self._records.append(
            coordinator_pb2.UpdateRecord(
                version=update.version,
                global_steps=global_steps,
                began_at=time.time() - (time.monotonic() - update.began_at),
                error="" if committed else failure,
                replicas=outcomes,
            )
        )

    def latest(self) -> coordinator_pb2.UpdateHistory:
        return coordinator_pb2.UpdateHistory(updates=self._records)
