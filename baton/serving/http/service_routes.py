"""The routes of every service: its health, its metrics and its schema.

The app's state holds `monitor`, a `Monitor`.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from fastapi import Depends, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from pydantic import BaseModel

from baton.errors import BatonError, Code
from baton.runtime.access import Scope
from baton.serving import metrics
from baton.serving.http.app import router_for

_open = router_for(Scope.OPEN)
_watched = router_for(Scope.WATCH)
SERVICE_ROUTERS = (_open, _watched)


@dataclass(frozen=True)
class Monitor:
    """What a service tells its operators. `why_unhealthy` returns None while the service can take requests."""

    gauges: metrics.Gauges
    why_unhealthy: Callable[[], str | None] = lambda: None
    # Where a service is several processes, this gathers the metrics of all.
    gather: Callable[[], Awaitable[Iterable[Metric]]] | None = None

    async def collect(self) -> Iterable[Metric]:
        if self.gather is not None:
            return await self.gather()
        return [*metrics.REGISTRY.collect(), *self.gauges()]


class Health(BaseModel):
    """The answer of a service that can do its work."""

    status: Literal["serving"]


async def _monitor(request: Request) -> Monitor:
    monitor: Monitor = request.app.state.monitor
    return monitor


@_open.get("/health", summary="Say whether the service can take requests")
async def health(monitor: Annotated[Monitor, Depends(_monitor)]) -> Health:
    """If it cannot, the status is 503, and the message gives the reason."""
    cause = monitor.why_unhealthy()
    if cause:
        raise BatonError(cause, Code.NO_REPLICA)
    return Health(status="serving")


@_watched.get("/metrics", summary="Give the metrics in Prometheus's text format", response_class=PlainTextResponse)
async def scrape(monitor: Annotated[Monitor, Depends(_monitor)]) -> Response:
    families = await monitor.collect()
    body = generate_latest(SimpleNamespace(collect=lambda: families))
    return Response(body, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@_open.get("/openapi.json", summary="Describe these routes")
async def schema(request: Request) -> dict[str, Any]:
    document: dict[str, Any] = request.app.openapi()
    return document
