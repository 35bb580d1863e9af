"""Tokens a second with an update every 5 s under `keep`, beside none. The same streams run through all rounds."""

import asyncio
import dataclasses
import time

from benchmarks.figures import compare, show
from benchmarks.large_model import save_large
from benchmarks.streams import updater

PERIOD_SECONDS = 5
PERIODS = 2


async def measure(fleet, rounds):
    found = {"no updates": [], "keep": []}
    outcomes = []
    async with fleet.streams() as streams:
        for way in [*found] * rounds:
            began = time.perf_counter()
            for period in range(1, PERIODS + 1):
                if way == "keep":
                    outcomes.append(await fleet.update("keep"))
                await asyncio.sleep(began + period * PERIOD_SECONDS - time.perf_counter())
            tokens = sum(began < arrival for stream in streams for arrival in stream.arrivals)
            found[way].append(tokens / (time.perf_counter() - began))
    compare("tokens a second", found, "keep", "no updates", at_least=0.8)
    show("seconds of staging", [outcome.stage_seconds for outcome in outcomes])
    show("seconds of pause", [outcome.pause_seconds for outcome in outcomes])


def run(setting, folder):
    save_large(setting, folder / "model")
    with updater(dataclasses.replace(setting, model=str(folder / "model"), transport="auto"), folder) as fleet:
        asyncio.run(measure(fleet, setting.rounds))
