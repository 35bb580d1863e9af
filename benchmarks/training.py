"""`baton train` beside TRL's GRPOTrainer on the task in `workload`. They run in turns, each on the whole machine.

Both train on the same prompts, with responses of the same lengths. The first step warms up, so the times omit it.
Baton runs one step more, which they omit too, since nothing is generated during it.
"""

import json
import os
import shutil
import statistics

from baton.model import pretrained
from benchmarks import workload
from benchmarks.figures import compare, in_turns
from benchmarks.load import module
from tests.support.runs import Launch

TIMED_STEPS = 3
# Baton takes groups in the order in which they end, so one may cross into or out of the timed steps.
LENGTH_TOLERANCE = 1.1
CORES = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}


def run(setting, folder):
    config = workload.write_config(folder, setting, pretrained.load_tokenizer(setting.model), 1 + TIMED_STEPS)
    lengths = []

    def measure(name, rows):
        lengths.append(statistics.mean(row["response/length"] for row in rows[1 : 1 + TIMED_STEPS]))
        assert max(lengths) <= LENGTH_TOLERANCE * min(lengths), f"the runs' mean lengths differ: {lengths}"
        return seconds_a_step(name, rows)

    contenders = {
        "Baton": lambda: measure("Baton", baton_steps(config, f"steps={2 + TIMED_STEPS}")),
        "TRL": lambda: measure("TRL", trl_steps(config, setting)),
    }
    compare("seconds a step", in_turns(setting, contenders, warm_up=False), "Baton", "TRL")


def seconds_a_step(name, rows):
    timed = rows[1 : 1 + TIMED_STEPS]
    steps = [f"{row['time/step']:.1f} s at {row['response/length']:.1f} tokens" for row in timed]
    skipped = sum(row.get("samples/skipped", 0) for row in timed)
    print(f"  {name}: {', '.join(steps)}; {skipped:.0f} samples skipped", flush=True)
    return statistics.mean(row["time/step"] for row in timed)


def baton_steps(config, *overrides):
    threads = os.environ.pop("OMP_NUM_THREADS", None)  # Baton divides the cores itself unless this is set.
    shutil.rmtree(config.with_name("run"), ignore_errors=True)  # Otherwise it would resume.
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
