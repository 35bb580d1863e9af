"""What it costs to keep every rollout.

First, one large step is kept while the loop's thread computes without pause, which is the worst case for it. The time
that the loop loses is set against a step's time on 8 H100s, estimated from FLOPs. Then a real run keeps its rollouts,
or none.
"""

import asyncio
import time

from baton.model import pretrained
from baton_trainer.config import LoggingConfig
from baton_trainer.run.archive.keeping import TRAINING_FOLDER, Archive
from baton_trainer.run.page.lanes import lanes_of
from benchmarks import long_run, workload
from benchmarks.figures import compare, in_turns, show
from benchmarks.training import TIMED_STEPS, baton_steps

# Generating and training a token take 8 FLOPs for each of 8 billion weights, at 40% of the cards' peak.
STEP_SECONDS = long_run.PROMPTS * long_run.GROUP_SIZE * long_run.RESPONSE_TOKENS * 8 * 8e9 / (8 * 989e12 * 0.4)


async def keep_one_step(folder, rows):
    """Returns the seconds until the file is whole, and those in which the loop's thread could not run."""
    archive = Archive(folder, LoggingConfig(), print)
    began = time.perf_counter()
    computed_before = time.thread_time()
    await archive.keep(TRAINING_FOLDER, 1, rows)
    finishing = asyncio.ensure_future(archive.finish())
    while not finishing.done():
        # Python takes its lock from a thread only after 5 ms without a break. With shorter turns the writer would wait
        # until the loop is idle, and the loop would lose nothing.
        sum(range(1_000_000))
        await asyncio.sleep(0)
    await finishing
    seconds = time.perf_counter() - began
    return seconds, seconds - (time.thread_time() - computed_before)


def run(setting, folder):
    rows = long_run.rows_of_a_step(setting.model)
    seconds, lost = zip(*[asyncio.run(keep_one_step(folder, rows)) for _ in range(1 + setting.rounds)][1:], strict=True)
    show("MB a step", [next((folder / TRAINING_FOLDER).iterdir()).stat().st_size / 1e6])
    show("seconds behind the loop", seconds)
    show("seconds that a busy loop loses", lost)
    show(
        f"  as a share of an estimated step of {STEP_SECONDS:.0f} s", [own / STEP_SECONDS for own in lost], at_most=0.02
    )

    config = workload.write_config(folder, setting, pretrained.load_tokenizer(setting.model), 2 + TIMED_STEPS)

    def seconds_a_step(*overrides):
        baton_steps(config, *overrides)
        ends = [end for _, end in lanes_of(config.with_name("run"))["ends"]]
        return (ends[TIMED_STEPS] - ends[0]) / TIMED_STEPS

    contenders = {"kept": seconds_a_step, "not kept": lambda: seconds_a_step("logging.rollouts_gigabytes=0")}
    compare("seconds a real step", in_turns(setting, contenders, warm_up=False), "kept", "not kept", at_most=1.02)
