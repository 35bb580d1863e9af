"""The backend's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

from baton.serving.metrics import REGISTRY, SECONDS

CALLS = Histogram("baton_trainer_call_seconds", "Work on the ranks.", ["call"], buckets=SECONDS, registry=REGISTRY)
RESTARTS = Counter("baton_trainer_restarts", "Times that the ranks were started again.", registry=REGISTRY)
_TOKENS = Counter("baton_trainer_tokens", "Response tokens trained on.", ["role"], registry=REGISTRY)
_LAST = Gauge("baton_trainer_last_step", "The last optimizer step's metrics.", ["role", "name"], registry=REGISTRY)


def noted(role: str, metrics: dict[str, float]) -> dict[str, float]:
    """Records the metrics of a pass or of an optimizer step, and returns them."""
    _TOKENS.labels(role).inc(metrics.get("tokens", 0))
    for name, value in metrics.items():
        _LAST.labels(role, name).set(value)
    return metrics
