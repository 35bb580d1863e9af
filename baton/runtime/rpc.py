"""Shared gRPC set-up: keep-alives detect frozen peers, and a BatonError keeps its code across a call."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, cast

import grpc

from baton.errors import BatonError, Code
from baton.runtime import access, addresses
from baton.runtime.access import Keys, scope_of_rpc
from baton.runtime.limits import timeouts

Context = grpc.aio.ServicerContext[Any, Any]
Channel = TypeVar("Channel", grpc.Channel, grpc.aio.Channel)
Servicer = TypeVar("Servicer")
Request = TypeVar("Request")
Response = TypeVar("Response")

_CODE_KEY = "baton-code"
_MAX_DETAILS = 1500  # gRPC sends an error's message in a header, and an oversized header would hide the error.
_STATUS = {
    Code.INVALID_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Code.DUPLICATE_REQUEST: grpc.StatusCode.ALREADY_EXISTS,
    Code.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Code.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Code.REFUSED: grpc.StatusCode.FAILED_PRECONDITION,
    Code.BUSY: grpc.StatusCode.ABORTED,
    Code.SUPERSEDED: grpc.StatusCode.ABORTED,
    Code.OUTCOME_UNKNOWN: grpc.StatusCode.UNKNOWN,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
}
_NO_ANSWER = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED}


def options(shares_port: bool = False) -> list[tuple[str, int]]:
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
        ("grpc.so_reuseport", int(shares_port)),
        # By default a busy server cancels calls at random once 1,000 wait for it.
        ("grpc.server.max_pending_requests", 100_000),
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ]


def channel(address: str) -> grpc.aio.Channel:
    addresses.split(address)
    credentials = access.channel_credentials()
    if credentials:
        return grpc.aio.secure_channel(address, credentials, options())
    return grpc.aio.insecure_channel(address, options())


def blocking_channel(address: str) -> grpc.Channel:
    addresses.split(address)
    credentials = access.channel_credentials()
    if credentials:
        return grpc.secure_channel(address, credentials, options())
    return grpc.insecure_channel(address, options())


def keyed(channel: Channel, keys: Keys | None = None) -> Channel:
    return cast(Channel, _KeyedChannel(channel, keys or Keys.from_environment()))


@dataclass(frozen=True)
class _KeyedChannel:
    """Adds the key to each call. A gRPC interceptor would relay streams through a queue and delay their errors."""

    channel: Any
    keys: Keys

    def __getattr__(self, kind: str) -> Any:
        def bind(path: str, **options: Any) -> Any:
            method = getattr(self.channel, kind)(path, **options)
            key = self.keys.for_scope(scope_of_rpc(path))
            return _KeyedMethod(method, (("authorization", f"Bearer {key}"),)) if key else method

        return bind


@dataclass(frozen=True, repr=False)
class _KeyedMethod:
    """A stub's method that sends the key with every call."""

    method: Any
    metadata: tuple[tuple[str, str], ...]

    def __call__(self, *request: Any, **options: Any) -> Any:
        return self.method(*request, metadata=self.metadata, **options)

    def future(self, request: Any, **options: Any) -> Any:
        return self.method.future(request, metadata=self.metadata, **options)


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
    try:
        yield
    except grpc.RpcError as error:
        raise to_baton_error(error, peer) from None


@contextlib.asynccontextmanager
async def answering(context: Context) -> AsyncIterator[None]:
    """Turns a BatonError raised in an RPC handler into a gRPC error with the same code."""
    try:
        yield
    except BatonError as error:
        await refuse(context, error)


async def refuse(context: Context, error: BatonError) -> NoReturn:
    status = _STATUS.get(error.code, grpc.StatusCode.UNAVAILABLE)
    await context.abort(status, str(error)[:_MAX_DETAILS], ((_CODE_KEY, error.code.value),))


def unary(method: Callable[[Servicer, Request], Awaitable[Response]]) -> Callable[..., Awaitable[Response]]:

    @functools.wraps(method)
    async def handler(self: Servicer, request: Request, context: Context) -> Response:
        async with answering(context):
            return await method(self, request)

    return handler
