"""An event loop on a virtual clock: when nothing is ready to run, time jumps to the next timer."""

import asyncio
import selectors


class _JumpingSelector(selectors.SelectSelector):
    """Waits for no file. It moves the clock by as long as the loop would have waited."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0

    def select(self, timeout: float | None = None) -> list:
        if timeout is None:
            raise RuntimeError("the simulation is stuck: every task waits, and no timer is set")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Only sleeps and timers take time. Work that is given to a thread runs at once, so every run is the same."""

    def __init__(self) -> None:
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self) -> float:
        return self._jumping.now

    def run_in_executor(self, executor, func, *args) -> asyncio.Future:
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def now() -> float:
    return asyncio.get_running_loop().time()
