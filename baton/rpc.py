"""gRPC as every Baton process uses it: keep-alives find frozen peers, and errors keep their code."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import grpc

from baton import addresses
from baton.errors import BatonError, Code
from baton.timeouts import timeouts

Context = grpc.aio.ServicerContext[Any, Any]
Servicer = TypeVar("Servicer")
Request = TypeVar("Request")
Response = TypeVar("Response")

_CODE_KEY = "baton-code"
_MAX_DETAILS = 1500  # Details travel in a header, and an oversized one hides the error.
_STATUS = {
    Code.INVALID_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Code.DUPLICATE_REQUEST: grpc.StatusCode.ALREADY_EXISTS,
    Code.REFUSED: grpc.StatusCode.FAILED_PRECONDITION,
    Code.BUSY: grpc.StatusCode.ABORTED,
    Code.SUPERSEDED: grpc.StatusCode.ABORTED,
    Code.OUTCOME_UNKNOWN: grpc.StatusCode.UNKNOWN,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
}
_NO_ANSWER = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED}


def options() -> list[tuple[str, int]]:
    heartbeat_ms = int(timeouts().heartbeat * 1000)
    return [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", 2**30),
        ("grpc.keepalive_time_ms", max(heartbeat_ms // 4, 250)),
        ("grpc.keepalive_timeout_ms", heartbeat_ms),
        ("grpc.http2.ping_timeout_ms", heartbeat_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.so_reuseport", 0),
        # By default a busy server cancels calls at random once 1,000 wait for it.
        ("grpc.server.max_pending_requests", 100_000),
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ]


def channel(address: str) -> grpc.aio.Channel:
    addresses.split(address)
    return grpc.aio.insecure_channel(address, options())


def blocking_channel(address: str) -> grpc.Channel:
    addresses.split(address)
    return grpc.insecure_channel(address, options())


def to_baton_error(error: grpc.RpcError, peer: str) -> BatonError:
    metadata: Any = error.trailing_metadata() or ()
    for key, value in metadata:
        if key == _CODE_KEY and value in list(Code):
            return BatonError(error.details() or value, Code(value))
    if error.code() in _NO_ANSWER:
        return BatonError(f"{peer} did not answer ({error.details()})", Code.UNREACHABLE)
    return BatonError(f"{peer} failed with {error.code().name}: {error.details()}")


@contextlib.contextmanager
def calling(peer: str) -> Iterator[None]:
    """Turns the gRPC errors of a call to `peer` into BatonError."""
    try:
        yield
    except grpc.RpcError as error:
        raise to_baton_error(error, peer) from None


@contextlib.asynccontextmanager
async def answering(context: Context) -> AsyncIterator[None]:
    """Sends a BatonError to the caller, with its code."""
    try:
        yield
    except BatonError as error:
        status = _STATUS.get(error.code, grpc.StatusCode.UNAVAILABLE)
        await context.abort(status, str(error)[:_MAX_DETAILS], ((_CODE_KEY, error.code.value),))


def unary(method: Callable[[Servicer, Request], Awaitable[Response]]) -> Callable[..., Awaitable[Response]]:
    """Makes a plain coroutine method a gRPC handler."""

    @functools.wraps(method)
    async def handler(self: Servicer, request: Request, context: Context) -> Response:
        async with answering(context):
            return await method(self, request)

    return handler
