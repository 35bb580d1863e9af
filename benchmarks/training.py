"""`baton train` beside TRL's GRPOTrainer on the task in `workload`. Each has the whole machine, and runs once.

A trained token is a prompt or response token of a trained sample. The first step warms up, so the speeds omit it.
They omit Baton's last too, during which it generates nothing. The time to a reward counts all steps, and no start-up.
"""

import itertools
import json
import os
import statistics

from baton.model import pretrained
from benchmarks import workload
from benchmarks.figures import show
from benchmarks.load import module
from tests.support.runs import Launch

STEPS = 6
TARGET_REWARD = 0.6
CORES = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}


def run(setting, folder):
    config = workload.write_config(folder, setting, pretrained.load_tokenizer(setting.model), STEPS)
    runs = {"Baton": baton_steps(config), "TRL": trl_steps(config, setting)}
    timed = {"Baton": runs["Baton"][1:-1], "TRL": runs["TRL"][1:]}
    for name, rows in runs.items():
        show(f"seconds a step, {name}", [row["time/step"] for row in timed[name]])
        show(f"mean response length, {name}", [row["response/length"] for row in timed[name]])
        print(f"  trained tokens a second, {name}: {tokens_a_second(timed[name]):.0f}")
        print(f"  rewards, {name}:", *(f"{row['reward/mean']:.2f}" for row in rows))
        print(f"  seconds until a step with reward {TARGET_REWARD}, {name}: {seconds_to_reward(rows)}")
    ours, theirs = (statistics.mean(row["time/step"] for row in rows) for rows in timed.values())
    show("mean seconds a step, Baton over TRL", [ours / theirs], at_most=0.5)
    ours, theirs = map(tokens_a_second, timed.values())
    show("seconds for a trained token, Baton over TRL", [theirs / ours], at_most=0.5)


def tokens_a_second(rows):
    return sum(row["tokens/total"] for row in rows) / sum(row["time/step"] for row in rows)


def seconds_to_reward(rows):
    ends = zip(itertools.accumulate(row["time/step"] for row in rows), rows, strict=True)
    return next((round(end) for end, row in ends if row["reward/mean"] >= TARGET_REWARD), "not reached")


def baton_steps(config, *overrides):
    threads = os.environ.pop("OMP_NUM_THREADS", None)  # Baton divides the cores itself unless this is set.
    try:
        with Launch("train", config, *overrides) as launch:
            return launch.finish(seconds=1800).rows()
    finally:
        os.environ.update({"OMP_NUM_THREADS": threads} if threads else {})


def trl_steps(config, setting, *overrides):
    result = config.with_name("trl.json")
    peer = module(config.parent, "peer_trainer", result, setting.device, setting.trl, config, *overrides, env=CORES)
    try:
        assert peer.popen.wait(3600) == 0, peer.log
    finally:
        peer.stop()
    return json.loads(result.read_text())
