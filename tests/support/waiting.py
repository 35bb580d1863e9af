import asyncio
import inspect
import time

DEADLINE = 180


async def until(condition, seconds=DEADLINE):
    """The first true value of a condition, plain or async."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


def wait_until(condition, seconds=DEADLINE, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not hold within {seconds} s"
        time.sleep(pause)
    return value
