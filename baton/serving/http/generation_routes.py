"""Baton's own routes for generation, which a balancer and a replica share.

The app's state holds `frontend`, a `Frontend`.
"""

import functools
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import Body, Depends, Request, Response
from prometheus_client import Metric
from pydantic import BaseModel

from baton import wire
from baton.request import GenerateRequest, Name, StrictModel
from baton.runtime.access import Scope
from baton.serving import metrics
from baton.serving.api.native import NativeAnswer
from baton.serving.call import Call
from baton.serving.grpc_server import Frontend
from baton.serving.http.app import router_for
from baton.serving.http.replies import JSON_OR_EVENTS, reply
from baton.serving.http.service_routes import Monitor
from baton.types import Generation

_generation = router_for(Scope.GENERATION)
_watched = router_for(Scope.WATCH)
GENERATION_ROUTERS = (_generation, _watched)

_EXAMPLES = [
    {"request_id": "a1", "prompt": "The capital of France is", "sampling_params": {"max_tokens": 16}},
    {"messages": [{"role": "user", "content": "Name a colour."}], "sampling_params": {"max_tokens": 16}},
]


class AbortRequest(StrictModel):
    """The request to end."""

    request_id: Name


class AbortResult(BaseModel):
    """Whether the request was still running, and so has been ended."""

    request_id: str
    aborted: bool


async def _frontend(request: Request) -> Frontend:
    frontend: Frontend = request.app.state.frontend
    return frontend


@_generation.post("/generate", summary="Generate one response", response_model=Generation, responses=JSON_OR_EVENTS)
async def generate(
    body: Annotated[GenerateRequest, Body(examples=_EXAMPLES)], frontend: Annotated[Frontend, Depends(_frontend)]
) -> Response:
    """The response goes on across weight updates and lost replicas. Its spans name each token's weights."""
    call = Call(wire.encode_request(body))
    return await reply(frontend.dispatcher, [call], NativeAnswer(body.prompt_ids), body.stream, "/generate")


@_generation.post("/abort", summary="End a request early")
async def abort(
    body: Annotated[AbortRequest, Body(examples=[{"request_id": "a1"}])],
    frontend: Annotated[Frontend, Depends(_frontend)],
) -> AbortResult:
    """The request returns what it has so far. `aborted` is false if no such request is in flight."""
    aborted = await frontend.abort(body.request_id)
    return AbortResult(request_id=body.request_id, aborted=aborted)


@_watched.get("/status", summary="Give the served version and each replica's state")
async def status(frontend: Annotated[Frontend, Depends(_frontend)]) -> dict[str, Any]:
    return wire.to_dict(frontend.fleet_status()) | {"queued": frontend.dispatcher.queued}


def monitor_of(frontend: Frontend) -> Monitor:
    return Monitor(functools.partial(_gauges, frontend), functools.partial(_why_unhealthy, frontend))


def _gauges(frontend: Frontend) -> Iterator[Metric]:
    dispatcher = frontend.dispatcher
    yield from metrics.fleet_gauges(frontend.fleet_status())
    yield metrics.gauge("baton_open_requests", "Requests that callers wait for.", dispatcher.open_calls)
    yield metrics.gauge("baton_queued_requests", "Requests that no replica has yet.", dispatcher.queued)


def _why_unhealthy(frontend: Frontend) -> str | None:
    return None if frontend.can_serve() else frontend.explain_wait()
