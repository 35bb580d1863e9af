"""Running a user's coroutine where it can hold up nobody: in a thread with an event loop of its own.

At its deadline it is cancelled. If it spins without ever awaiting, an exception is raised inside it. If it is
stuck in a system call, it is left behind.
"""

import asyncio
import contextlib
import ctypes
import threading
import traceback
from collections.abc import Awaitable, Callable
from typing import TypeVar

from baton.tasks import Pending

T = TypeVar("T")

_GRACE_SECONDS = 2


class Failure(Exception):
    """The work raised or ran out of time. The message is its traceback."""

    @property
    def last_line(self) -> str:
        return str(self).strip().splitlines()[-1]


async def isolated(work: Callable[[], Awaitable[T]], seconds: float) -> T:
    outcome, give_up = Pending[T](), Pending[None]()

    async def attend() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def cancel(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # It has ended.
                loop.call_soon_threadsafe(task.cancel)

        give_up.add_done_callback(cancel)
        try:
            outcome.set_result(await work())
        except BaseException:  # Also `sys.exit`.
            outcome.set_exception(Failure(traceback.format_exc()))

    def run() -> None:
        try:
            asyncio.run(attend())
        except BaseException:  # A task of its own exited, or it got no loop.
            if not outcome.done():
                outcome.set_exception(Failure(traceback.format_exc()))

    thread = threading.Thread(target=run, name="baton-sample", daemon=True)
    thread.start()
    try:
        return await asyncio.wait_for(outcome, seconds)
    except TimeoutError:
        raise Failure(f"TimeoutError: it did not end within {seconds:g} s") from None
    finally:
        if not outcome.done():
            give_up.set_result(None)
            timer = threading.Timer(_GRACE_SECONDS, _interrupt, [thread])
            timer.daemon = True
            timer.start()


def _interrupt(thread: threading.Thread) -> None:
    if thread.is_alive() and thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
