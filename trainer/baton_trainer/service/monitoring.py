"""The trainer service's Prometheus metrics."""

from collections.abc import Mapping

from prometheus_client import Counter, Gauge, Histogram

from baton.serving.metrics import REGISTRY, SECONDS

CALLS = Histogram("baton_trainer_call_seconds", "Work on the ranks.", ["call"], buckets=SECONDS, registry=REGISTRY)
RESTARTS = Counter("baton_trainer_restarts", "Times that the ranks were started again.", registry=REGISTRY)
_TOKENS = Counter("baton_trainer_tokens", "Response tokens trained on.", ["role"], registry=REGISTRY)
_LAST = Gauge("baton_trainer_last_step", "The last optimizer step's metrics.", ["role", "name"], registry=REGISTRY)


def note_step(role: str, metrics: Mapping[str, float]) -> None:
    _TOKENS.labels(role).inc(metrics["tokens"])
    for name, value in metrics.items():
        _LAST.labels(role, name).set(value)
