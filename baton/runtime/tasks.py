"""Small asyncio tools."""

import asyncio
import contextlib
import functools
import inspect
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import tenacity

from baton.errors import BatonError
from baton.runtime.limits import timeouts

T = TypeVar("T")


class Signal:
    """Wakes the tasks that wait for a condition whenever the state changes."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()
        return bool(condition())

    async def next(self, seconds: float | None) -> None:
        current = self._event
        await self.until(current.is_set, seconds)


def retried(
    call: Callable[[], T],
    seconds: float = math.inf,
    when: Callable[[Any], bool] = lambda error: error.retryable,
    pause: float | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> T:
    """Calls a sync or async function, and retries it after each BatonError for which `when` is true.

    Retries stop `seconds` after the first error, and the last error is raised. By default there is no time limit.
    """
    deadline = functools.cache(lambda: clock() + seconds)
    return tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, BatonError) and when(error)),
        stop=lambda _: deadline() < clock(),
        wait=tenacity.wait_fixed(timeouts().heartbeat_interval if pause is None else pause),
        reraise=True,
    )(call)()


async def resolved(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def race(*contenders: Awaitable[T]) -> T:
    """Returns the result of the first contender to finish, and cancels the others."""
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Returns all results in order. The first failure cancels the remaining work."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


@contextlib.asynccontextmanager
async def background(work: Coroutine[Any, Any, None]) -> AsyncIterator["asyncio.Task[None]"]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        await cancel(task)


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.shield(detached(work))


async def in_turn(lock: asyncio.Lock, work: Callable[[], Awaitable[T]]) -> T:
    """Runs `work` under the lock, and to its end even if the caller is cancelled."""

    async def locked() -> T:
        async with lock:
            return await work()

    return await uninterrupted(locked())


def detached(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Starts a background task that is safe from garbage collection, and whose failure is not logged."""
    task = asyncio.create_task(work)
    _detached.add(task)
    task.add_done_callback(_forget)
    return task


async def detached_after(milestone: asyncio.Event, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Starts `work`, and returns its task once `milestone` is set. If `work` fails before that, this raises."""
    task = detached(work)
    await race(milestone.wait(), asyncio.shield(task))
    return task


# These references keep running tasks alive, since the event loop holds tasks only weakly.
_detached: set["asyncio.Task[Any]"] = set()


def _forget(task: "asyncio.Task[Any]") -> None:
    _detached.discard(task)
    if not task.cancelled():
        task.exception()


class Pending(Future[T]):
    """A future for work done in another thread. Callers can block on `result()` or `await` it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()


def in_daemon_thread(function: Callable[[], T]) -> Pending[T]:
    """Runs a call that may hang in a thread that does not keep the process from exiting."""
    return submitted(function, lambda run: threading.Thread(target=run, daemon=True).start())


def submitted(function: Callable[[], T], start: Callable[[Callable[[], None]], object]) -> Pending[T]:
    future = Pending[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    start(run)
    return future
