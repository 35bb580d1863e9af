"""A simulation: what asynchronous training gains when lengths have a long tail, and how near it comes to the bound.

The engines and the trainer sleep where GPUs would work (see `paced_services`). The loop, its buffer, the rewards, the
balancer and the coordinator are real. The bound is the time that the slower side needs for the tokens that were
trained on, if it never waits and wastes nothing. There is one run for each setting, and a round is some
consecutive steps of it. Steps that fill the buffer, or empty it, are left out.

At 256 tokens the longest responses last about four steps at the bound, and at 128 about two. A smaller
`max_staleness` cannot hide them: a step must wait for them, or drop them.
"""

import asyncio
import contextlib
import io

from baton_launcher.cli import jobs
from baton_launcher.config.run_config import load_config
from baton_trainer.run.records import Records
from benchmarks import paced_services as paced
from benchmarks.figures import show
from benchmarks.load import module
from tests.support.runs import write_config
from tests.support.services import Fleet

PROMPTS = 8
GROUP_SIZE = 8
# Each is `sampling.max_tokens`, `max_staleness` and `slow_groups`. The first is the baseline of those with its length.
SETTINGS = [
    *((256, staleness, "wait") for staleness in (0, 1, 2, 4)),
    (256, 1, "drop"),
    *((128, staleness, "wait") for staleness in (0, 1, 2)),
]


def run(setting, folder):
    with Fleet(folder, None, env={"BATON_HEARTBEAT_SECONDS": "10"}) as fleet:
        fleet.processes.append(module(folder, "paced_services", fleet.address))
        runs = {case: rounds_of(setting, folder, fleet, *case) for case in SETTINGS}
    # The same lengths cannot be dealt to each run, so times are compared for as many tokens.
    pace = {}
    for case, rounds in runs.items():
        pace[case] = [total(rows, seconds) / total(rows, tokens) for rows in rounds]
    for (max_tokens, staleness, slow_groups), rounds in runs.items():
        print(f"  max_tokens={max_tokens} max_staleness={staleness} slow_groups={slow_groups}, simulated")
        show("  seconds a step", [total(rows, seconds) / len(rows) for rows in rounds])
        show("  mean length trained on", [total(rows, tokens) / len(rows) / PROMPTS / GROUP_SIZE for rows in rounds])
        if staleness:
            paces = zip(pace[max_tokens, 0, "wait"], pace[max_tokens, staleness, slow_groups], strict=True)
            show("  gain over 0", [a / b for a, b in paces])
            show("  groups dropped as stale, %", [100 * share_dropped(rows) for rows in rounds])
        target = {"at_most": 1.1} if staleness else {}
        show("  time over the bound", [total(rows, seconds) / bound(rows) for rows in rounds], **target)


def rounds_of(setting, folder, fleet, max_tokens, staleness, slow_groups):
    size = 3 + 3 * staleness
    edge = staleness + 1
    steps = edge + size * setting.rounds + staleness
    run_dir = folder / f"run-{max_tokens}-{staleness}-{slow_groups}"
    config = write_config(
        folder,
        setting.model,
        rows=1000,
        run_dir=str(run_dir),
        coordinator=fleet.address,
        steps=steps,
        max_staleness=staleness,
        slow_groups=slow_groups,
        data={"train": "train.jsonl"},
        sampling={"max_tokens": max_tokens},
        batch={"prompts": PROMPTS, "group_size": GROUP_SIZE, "replica_tolerance": None},
        trainer={"ranks": 0},
        update={"interrupt": "keep"},
    )
    with contextlib.redirect_stdout(io.StringIO()):
        asyncio.run(jobs.train(load_config(str(config), []), dry_run=False))
    rows = list(Records(run_dir).rows("metrics"))
    return [rows[edge + size * number :][:size] for number in range(setting.rounds)]


def total(rows, measure):
    return sum(map(measure, rows))


def seconds(row):
    return row["time/step"]


def tokens(row):
    return row["response/length"] * row["groups/trained"] * GROUP_SIZE


def share_dropped(rows):
    dropped = sum(row["groups/dropped"] for row in rows)
    return dropped / (dropped + PROMPTS * len(rows))


def bound(rows):
    generating = total(rows, tokens) * paced.TICK / (paced.REPLICAS * paced.SLOTS)
    training = total(rows, tokens) * paced.TRAIN_A_TOKEN + len(rows) * paced.CAPTURE
    return max(generating, training) + len(rows) * paced.LOAD
