"""What every HTTP request passes before a route sees it: its key, then the size of its body."""

from collections.abc import Coroutine
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Send
from starlette.types import Scope as Connection

from baton.access import Keys, Scope
from baton.errors import BatonError, Code
from baton.limits import check_width, limits
from baton.serving import eager
from baton.serving.http_errors import error_response
from baton.serving.shortcuts import Shortcuts
from baton.timeouts import timeouts

_JSON = b"application/json"
_SCOPES = {
    **dict.fromkeys(["/", "/health", "/openapi.json"], Scope.OPEN),
    **dict.fromkeys(["/status", "/metrics", "/live"], Scope.WATCH),
}


def scope_of_path(path: str) -> Scope:
    return _SCOPES.get(path, Scope.GENERATION)


class Gate:
    def __init__(self, app: ASGIApp, shortcuts: Shortcuts) -> None:
        self._app = app
        self._shortcuts = shortcuts
        self._keys = Keys.from_environment()
        self._has_keys = self._keys != Keys()

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        try:
            answer = await self._admit(connection, receive)
            await answer(connection, receive, send)
        except BatonError as error:
            error.__traceback__ = None  # Its frames hold the request in a cycle, and refusals can come in floods.
            await error_response(connection["path"], error)(connection, receive, send)

    async def _admit(self, connection: Connection, receive: Receive) -> ASGIApp:
        """What answers the request."""
        headers, path = dict(connection["headers"]), connection["path"]
        scope = scope_of_path(path)
        if self._has_keys:
            self._keys.check(scope, _credentials(headers))
        body = await _read_body(receive, int(headers.get(b"content-length", 0))) if scope is Scope.GENERATION else b""
        if b"origin" not in headers:  # `curl -d` labels its body as a form. Browsers get no such favour.
            headers[b"content-type"] = _JSON
        is_json_post = connection["method"] == "POST" and headers.get(b"content-type") == _JSON
        if is_json_post and (response := await self._shortcuts.take(path, body)):
            return response
        connection["headers"] = list(headers.items())
        return _with_body(self._app, body)


def _credentials(headers: dict[bytes, bytes]) -> bytes:
    """Anthropic's clients send their key in a header of its own."""
    if b"authorization" not in headers and b"x-api-key" in headers:
        return b"Bearer " + headers[b"x-api-key"]
    return headers.get(b"authorization", b"")


def _with_body(app: ASGIApp, body: bytes) -> ASGIApp:
    """The app, which gets to read the body again."""
    unread = [{"type": "http.request", "body": body}]

    async def run(connection: Connection, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await app(connection, replay, send)

    return run


async def _read_body(receive: Receive, announced: int) -> bytes:
    parts, size, more = [], 0, True
    limits().check_body(announced)
    while more:
        try:
            message = await eager.within(timeouts().transfer, cast("Coroutine[Any, Any, Message]", receive()))
        except TimeoutError:
            raise BatonError(f"the body stalled for {timeouts().transfer:g} s", Code.INVALID_REQUEST) from None
        if message["type"] == "http.disconnect":
            raise BatonError("the body was cut off", Code.INVALID_REQUEST)
        parts.append(message.get("body", b""))
        size, more = size + len(parts[-1]), message.get("more_body", False)
        if size > announced:
            limits().check_body(size)
    body = b"".join(parts)
    check_width(body, is_chat=b'"messages"' in body or b'"input"' in body)
    return body
