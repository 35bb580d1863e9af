"""The routes that every service has, and those that a balancer and a replica share."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from baton import wire
from baton.errors import BatonError, Code
from baton.request import Closed, GenerateRequest, Name
from baton.runtime.access import Scope
from baton.serving import metrics
from baton.serving.api.native import NativeAnswer
from baton.serving.call import Call
from baton.serving.grpc_server import Frontend
from baton.serving.http import Route, json_response
from baton.serving.replies import reply
from baton.types import Generation

JSON_OR_EVENTS = ("application/json", "text/event-stream")


class AbortRequest(Closed):
    request_id: Name


def metrics_response(families: Iterable[Metric]) -> web.Response:
    body = generate_latest(SimpleNamespace(collect=lambda: families))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def service_routes(gauges: metrics.Gauges, obstacle: Callable[[], str | None] = lambda: None) -> dict[str, Route]:
    """/health fails if `obstacle()` returns a reason why the service cannot take requests."""

    async def health(*_: object) -> web.Response:
        if cause := obstacle():
            raise BatonError(cause, Code.NO_REPLICA)
        return json_response({"status": "serving"})

    async def scrape(*_: object) -> web.Response:
        return metrics_response([*metrics.REGISTRY.collect(), *gauges()])

    return {"/health": Route(health, Scope.OPEN), "/metrics": Route(scrape, Scope.WATCH, media_types=("text/plain",))}


def generation_routes(frontend: Frontend) -> dict[str, Route]:
    dispatcher = frontend.dispatcher

    def gauges() -> Iterator[Metric]:
        yield from metrics.fleet_gauges(frontend.fleet_status())
        yield metrics.gauge("baton_open_requests", "Requests that callers wait for.", dispatcher.open_calls)
        yield metrics.gauge("baton_queued_requests", "Requests that no replica has yet.", dispatcher.queued)

    async def generate(request: web.BaseRequest, body: GenerateRequest) -> web.StreamResponse:
        answer, calls = NativeAnswer(body.prompt_ids), [Call(wire.encode_request(body))]
        return await reply(request, dispatcher, calls, answer, body.stream)

    async def abort(_: object, body: AbortRequest) -> web.Response:
        return json_response({"request_id": body.request_id, "aborted": await frontend.abort(body.request_id)})

    async def status(*_: object) -> web.Response:
        return json_response(wire.to_dict(frontend.fleet_status()) | {"queued": dispatcher.queued})

    return service_routes(gauges, lambda: None if frontend.can_serve() else frontend.explain_wait()) | {
        "/generate": Route(generate, Scope.GENERATION, GenerateRequest, JSON_OR_EVENTS, Generation),
        "/abort": Route(abort, Scope.GENERATION, AbortRequest),
        "/status": Route(status, Scope.WATCH),
    }
