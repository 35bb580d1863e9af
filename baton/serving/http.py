"""The HTTP routes, the same on a balancer and on a replica."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from baton import tasks, wire
from baton.errors import BatonError, Code, describe_invalid
from baton.request import GenerateRequest, Text
from baton.serving.front import Front
from baton.types import Generation

_STATUS = {Code.INVALID_REQUEST: 400, Code.DUPLICATE_REQUEST: 409, Code.INTERNAL: 500}
_CLIENT_CLOSED_REQUEST = 499


class AbortRequest(BaseModel, extra="forbid"):
    request_id: Text


def create_app(front: Front, title: str) -> FastAPI:
    # The interactive docs pages load scripts from a CDN, so they stay off.
    app = FastAPI(title=title, docs_url=None, redoc_url=None)
    app.add_middleware(_BodiesAreJson)
    _report_errors(app)

    @app.post("/generate", response_model=Generation)
    async def generate(body: GenerateRequest, request: Request) -> JSONResponse:
        async def respond() -> JSONResponse:
            return JSONResponse(wire.to_dict(await front.dispatcher.generate(wire.encode_request(body))))

        return await tasks.race(respond(), _disconnection(request))

    @app.post("/abort")
    async def abort(body: AbortRequest) -> JSONResponse:
        return JSONResponse({"request_id": body.request_id, "aborted": front.dispatcher.abort(body.request_id)})

    @app.get("/health")
    async def health() -> JSONResponse:
        if not front.can_serve():
            raise BatonError(front.explain_wait(), Code.NO_REPLICA)
        return JSONResponse({"status": "serving"})

    @app.get("/status")
    async def status() -> JSONResponse:
        return JSONResponse(wire.to_dict(front.fleet_status()))

    return app


async def _disconnection(request: Request) -> JSONResponse:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    return JSONResponse(None, _CLIENT_CLOSED_REQUEST)


def _error(status: int, code: str, message: str) -> JSONResponse:
    text = message.encode(errors="backslashreplace").decode()  # It may quote a key that is not valid text.
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"error": {"code": code, "message": text}}, status, headers)


def _report_errors(app: FastAPI) -> None:
    @app.exception_handler(BatonError)
    async def failed(_: Request, error: BatonError) -> JSONResponse:
        return _error(_STATUS.get(error.code, 503), error.code, str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        problems = [{**problem, "loc": problem["loc"][1:] or ("body",)} for problem in error.errors()]
        if problems[0]["type"] == "json_invalid":
            return _error(400, Code.INVALID_REQUEST, f"the body is not JSON: {problems[0]['ctx']['error']}")
        return _error(400, Code.INVALID_REQUEST, describe_invalid(problems))

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{request.method} {request.url.path}: {error.detail}"
        return _error(error.status_code, Code.INVALID_REQUEST, message)


class _BodiesAreJson:
    """`curl -d` labels its body as a form. Browsers, which send Origin, get no such favour."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and all(name != b"origin" for name, _ in scope["headers"]):
            others = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
        await self._app(scope, receive, send)
