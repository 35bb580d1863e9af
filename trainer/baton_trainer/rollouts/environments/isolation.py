"""Running a user's coroutine in its own thread and event loop, so that it cannot block the run.

The coroutine is cancelled at its deadline. If it never awaits, an exception is raised in its thread. A thread that is
stuck in a system call is abandoned.
"""

import asyncio
import contextlib
import ctypes
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from baton.errors import BatonError, Code
from baton.runtime.tasks import Pending
from baton_trainer.rollouts.environments.overruns import ServiceWaits

T = TypeVar("T")

_GRACE_SECONDS = 2


class Failure(Exception):
    """The user's coroutine raised or ran out of time. The message is its traceback."""

    @property
    def last_line(self) -> str:
        return str(self).strip().splitlines()[-1]


class TimedOut(Failure):
    """The user's coroutine ran out of time."""


async def isolated(work: Callable[[], Awaitable[T]], seconds: float) -> T:
    outcome = Pending[T]()
    give_up = Pending[None]()

    async def main() -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        assert task is not None

        def cancel(_: object) -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)

        give_up.add_done_callback(cancel)
        try:
            outcome.set_result(await work())
        except BaseException:  # `sys.exit` in user code must fail only this sample.
            outcome.set_exception(Failure(traceback.format_exc()))

    def run() -> None:
        try:
            asyncio.run(main())
        # This catches a `sys.exit` in a task that the user's code started, or a failure to create the event loop.
        except BaseException:
            if not outcome.done():
                outcome.set_exception(Failure(traceback.format_exc()))

    thread = threading.Thread(target=run, name="baton-sample", daemon=True)
    thread.start()
    try:
        return await asyncio.wait_for(outcome, seconds)
    except TimeoutError:
        raise TimedOut(f"TimeoutError: it did not end within {seconds:g} s") from None
    finally:
        if not outcome.done():
            give_up.set_result(None)
            timer = threading.Timer(_GRACE_SECONDS, _interrupt, [thread])
            timer.daemon = True
            timer.start()


def _interrupt(thread: threading.Thread) -> None:
    if thread.is_alive() and thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


class LoopBridge:
    """Lets a sample's thread run coroutines on the run's event loop. It must be created on that loop."""

    def __init__(self) -> None:
        self.fatal: BatonError | None = None  # A service error stored here ends the run, even if user code catches it.
        self.waits = ServiceWaits()
        self.ran_out = False  # Whether the sample has used up its context, its calls or its sandbox.
        self._loop = asyncio.get_running_loop()
        self._calls: set[Future[Any]] = set()
        self._closed = False

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        call = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._calls.add(call)
        try:
            if self._closed:
                call.cancel()
            return await asyncio.wrap_future(call)
        except BatonError as error:
            if error.code not in (Code.INVALID_REQUEST, Code.TOO_LARGE):
                self.fatal = error
            raise
        finally:
            self._calls.discard(call)

    async def call_service(self, work: Coroutine[Any, Any, T]) -> T:
        """As `call`, for a wait that is not the policy's doing."""

        async def timed() -> T:
            with self.waits.waiting():
                return await work

        return await self.call(timed())

    def close(self) -> None:
        """Cancels the sample's pending calls on the run's event loop, even if the sample's thread is stuck."""
        self._closed = True
        for call in list(self._calls):
            call.cancel()
