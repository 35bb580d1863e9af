"""The HTTP routes that every service has, and those that a balancer and a replica share."""

from collections.abc import Callable, Iterator
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric
from starlette.types import ASGIApp

from baton import wire
from baton.access import Scope
from baton.errors import BatonError, Code
from baton.request import Closed, GenerateRequest, Name
from baton.serving import metrics
from baton.serving.api.native import NativeAnswer
from baton.serving.call import Call
from baton.serving.front import Front
from baton.serving.gate import Gate, scope_of_path
from baton.serving.http_errors import ErrorBody, report_errors
from baton.serving.replies import reply
from baton.serving.shortcuts import Shortcuts
from baton.types import Generation

STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class AbortRequest(Closed):
    request_id: Name


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        return Gate(super().build_middleware_stack(), Shortcuts(self.routes))

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if scope_of_path(path) is Scope.OPEN else [{"key": []}]
        return schema


def service_app(title: str, gauges: metrics.Gauges, obstacle: Callable[[], str | None] = lambda: None) -> FastAPI:
    """`/health` and `/metrics`. `obstacle` says why the service cannot serve, if it cannot."""
    # The interactive docs pages load scripts from a CDN, so they stay off.
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}}
    app = _App(title=title, docs_url=None, redoc_url=None, redirect_slashes=False, responses=errors)
    report_errors(app)

    @app.get("/health")
    async def health() -> JSONResponse:
        if cause := obstacle():
            raise BatonError(cause, Code.NO_REPLICA)
        return JSONResponse({"status": "serving"})

    @app.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
    async def scrape() -> Response:
        return Response(metrics.exposition(gauges), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def generation_app(front: Front, title: str) -> FastAPI:
    def gauges() -> Iterator[Metric]:
        yield from metrics.fleet_gauges(front.fleet_status())
        yield metrics.gauge("baton_open_requests", "Requests that callers wait for.", front.dispatcher.open_calls)
        yield metrics.gauge("baton_queued_requests", "Those that no replica has yet.", front.dispatcher.queued)

    app = service_app(title, gauges, lambda: None if front.can_serve() else front.explain_wait())

    @app.post("/generate", response_model=Generation, responses=STREAMS)
    async def generate(body: GenerateRequest) -> Response:
        return reply(front.dispatcher, [Call(wire.encode_request(body))], NativeAnswer(body.prompt_ids), body.stream)

    @app.post("/abort")
    async def abort(body: AbortRequest) -> JSONResponse:
        return JSONResponse({"request_id": body.request_id, "aborted": front.dispatcher.abort(body.request_id)})

    @app.get("/status")
    async def status() -> JSONResponse:
        return JSONResponse(wire.to_dict(front.fleet_status()) | {"queued": front.dispatcher.queued})

    return app
