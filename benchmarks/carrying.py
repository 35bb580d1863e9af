"""Whether `slow_groups: carry` learns as `wait` does, on the demo's task, with one seed for each round.

The demo's responses are too short to make a group slow. So one prompt in five waits for a few steps' time before it is
scored, as an agent would for a tool. Its tokens are then as old as they can be for a group that ends at that time.
At its own rate the demo has learnt its task before a group is carried, so the rate here is lower.
"""

import asyncio
import statistics
import zlib

from tests.support.runs import Launch
from tests.support.services import ROOT

SLOW_ONE_IN = 5
SLOW_SECONDS = 20
LEARNING_RATE = 3e-6
VALIDATE_EVERY = 4


async def play(task, policy):
    await policy.generate()
    if policy.training and zlib.crc32(str(task.prompt).encode()) % SLOW_ONE_IN == 0:
        await asyncio.sleep(SLOW_SECONDS)


def run(setting, folder):
    for seed in range(1, setting.rounds + 1):
        for rule in ("wait", "carry"):
            own = folder / f"{rule}-{seed}"
            own.mkdir()
            overrides = [
                f"run_dir={own / 'run'}",
                f"seed={seed}",
                f"slow_groups={rule}",
                f"optimizer.learning_rate={LEARNING_RATE}",
                f"environment.function={__file__}:play",
                f"validation.every={VALIDATE_EVERY}",
            ]
            with Launch("train", ROOT / "examples/arithmetic.yaml", *overrides, folder=own) as launch:
                report(f"{rule}, seed {seed}", launch.finish())


def report(name, launch):
    rows = launch.rows()
    curve = " ".join(f"{row['reward/accuracy/mean']:.2f}" for row in launch.rows("validation"))
    rewards = [row["reward/mean"] for row in rows]
    spans = [rewards[start : start + VALIDATE_EVERY] for start in range(0, len(rewards), VALIDATE_EVERY)]
    reward_curve = " ".join(f"{statistics.mean(span):.2f}" for span in spans)
    carried = sum(row["groups/carried"] for row in rows)
    oldest = max(row["staleness/max"] for row in rows)
    seconds = statistics.mean(row["time/step"] for row in rows)
    print(f"  {name}: held-out accuracy {curve}; training reward {reward_curve}", flush=True)
    print(f"    {carried:.0f} groups carried, at most {oldest:.0f} steps old; {seconds:.1f} s a step", flush=True)
