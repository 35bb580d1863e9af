"""What operators see of a service: Prometheus metrics, and a log line for each request."""

import asyncio
import bisect
import functools
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from baton.errors import BatonError
from baton.serving.call import Call
from baton.types import ReplicaState, StopReason
from baton.v1 import common_pb2

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 600, 1800)

Gauges = Callable[[], Iterable[Metric]]


class Durations(Collector):
    """A single-threaded histogram, ten times as fast as prometheus_client's."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name = name
        self._meaning = meaning
        self._counts = [0] * (len(SECONDS) + 1)
        self._sum = 0.0
        REGISTRY.register(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterable[Metric]:
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)]


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(name, meaning, value)


def fleet_gauges(fleet: common_pb2.FleetStatus) -> Iterator[Metric]:
    yield gauge("baton_version", "The floor: no new request is served from an older version.", fleet.version)
    yield gauge("baton_needs_publish", "1 if no replica holds the floor.", fleet.needs_publish)
    if fleet.HasField("global_steps"):
        yield gauge("baton_global_steps", "The floor's label.", fleet.global_steps)
    states = GaugeMetricFamily("baton_replicas", "Replicas, by state.", labels=["state"])
    for state in ReplicaState:
        states.add_metric([state], sum(replica.state == state for replica in fleet.replicas))
    yield states
    for field, kind, meaning in (
        ("version", GaugeMetricFamily, "The version that it serves."),
        ("in_flight", GaugeMetricFamily, "Requests on it."),
        ("max_requests", GaugeMetricFamily, "Requests that it takes at most."),
        ("load_tokens", GaugeMetricFamily, "What its requests weigh."),
        ("tokens_generated", CounterMetricFamily, "Tokens that it has sampled."),
    ):
        family = kind(f"baton_replica_{field}", meaning, labels=["replica"])
        for replica in fleet.replicas:
            family.add_metric([replica.id], getattr(replica, field))
        yield family


log = logging.getLogger(__name__)

_ENDED = Counter("baton_requests", "Requests, by stop reason or error code.", ["outcome"], registry=REGISTRY)
_RESUMED = Counter(
    "baton_resumes", "Requests carried on after an update, failover or move.", ["cause"], registry=REGISTRY
)
_DURATION = Durations("baton_request_seconds", "From arrival to the last token.")
_FIRST_TOKEN = Durations("baton_first_token_seconds", "From arrival to the first token.")
_ended_as = functools.cache(_ENDED.labels)


def tag(request_id: str) -> str:
    """Formats a request id for the log, quoted so that a crafted id cannot forge a log line."""
    return f"request_id={json.dumps(request_id)}"


class CallLog:
    """Logs and counts generate calls.

    The lines of one event-loop iteration are joined into one log record, since each record is slow to emit.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lines: list[str] = []

    def resumed(self, call: Call, kind: str, cause: str) -> None:
        _RESUMED.labels(kind).inc()
        if log.isEnabledFor(logging.INFO):
            self._add(f"{tag(call.id)} goes on after {len(call.token_ids)} tokens: {cause}")

    def ended(self, call: Call, outcome: StopReason | BatonError) -> None:
        if isinstance(outcome, BatonError):
            _ended_as(outcome.code).inc()
            self._flush()
            log.warning("%s failed with %s: %r", tag(call.id), outcome.code, str(outcome)[:500])
            return
        seconds = time.monotonic() - call.arrived_at
        _ended_as(outcome).inc()
        _DURATION.observe(seconds)
        if call.first_token_at is not None:
            _FIRST_TOKEN.observe(call.first_token_at - call.arrived_at)
        if log.isEnabledFor(logging.INFO):
            spans = ",".join([f"{span['replica']}@{span['version']}" for span in call.spans]) or "-"
            tokens = len(call.token_ids)
            self._add(f"{tag(call.id)} ended={outcome} tokens={tokens} seconds={seconds:.3f} spans={spans}")

    def _add(self, line: str) -> None:
        if not self._lines:
            self._loop.call_soon(self._flush)
        self._lines.append(line)

    def _flush(self) -> None:
        if self._lines:
            log.info("\n".join(self._lines))
            self._lines.clear()
