import asyncio
import inspect
import time

DEADLINE = 180


def _pause_since(began):
    """A short wait ends promptly, and a long one leaves the cores to what it waits for."""
    return min(max((time.monotonic() - began) / 10, 0.005), 0.2)


async def until(condition, seconds=DEADLINE):
    """The first true value of a condition, plain or async."""
    began = time.monotonic()
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(_pause_since(began))


def wait_until(condition, seconds=DEADLINE, pause=None):
    began = time.monotonic()
    while not (value := condition()):
        assert time.monotonic() < began + seconds, f"{condition} did not hold within {seconds} s"
        time.sleep(pause or _pause_since(began))
    return value
