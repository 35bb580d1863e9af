"""What every HTTP request passes before a route sees it: its key, then the size of its body."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Send
from starlette.types import Scope as Connection

from baton.access import Keys, Scope
from baton.errors import BatonError, Code
from baton.limits import limits
from baton.serving.http_errors import error_response
from baton.timeouts import timeouts

_SCOPES = {
    **dict.fromkeys(["/", "/health", "/openapi.json"], Scope.OPEN),
    **dict.fromkeys(["/status", "/metrics", "/live"], Scope.WATCH),
}


def scope_of_path(path: str) -> Scope:
    return _SCOPES.get(path, Scope.GENERATION)


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._keys = Keys.from_environment()

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        headers, path = dict(connection["headers"]), connection["path"]
        try:
            self._keys.check(scope_of_path(path), headers.get(b"authorization", b""))
            takes_body = scope_of_path(path) is Scope.GENERATION
            body = await _read_body(receive, int(headers.get(b"content-length", 0))) if takes_body else b""
        except BatonError as error:
            await error_response(path, error)(connection, receive, send)
            return
        if b"origin" not in headers:  # `curl -d` labels its body as a form. Browsers get no such favour.
            connection["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
        unread = [{"type": "http.request", "body": body}]
        del body

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(connection, replay, send)


async def _read_body(receive: Receive, announced: int) -> bytes:
    parts, size, more = [], 0, True
    while more and max(size, announced) <= limits().body_bytes:
        try:
            async with asyncio.timeout(timeouts().transfer):
                message = await receive()
        except TimeoutError:
            raise BatonError(f"the body stalled for {timeouts().transfer:g} s", Code.INVALID_REQUEST) from None
        if message["type"] == "http.disconnect":
            raise BatonError("the body was cut off", Code.INVALID_REQUEST)
        parts.append(message.get("body", b""))
        size, more = size + len(parts[-1]), message.get("more_body", False)
    limits().check_body(max(size, announced))
    return b"".join(parts)
