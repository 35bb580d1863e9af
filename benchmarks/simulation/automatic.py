"""The split that `baton train` would choose for a simulated run. It sees the config, and not the workload's lengths."""

import tempfile
from pathlib import Path
from typing import Any

from baton_launcher.config.run_config import RunConfig
from baton_launcher.machine.survey import described_machines
from baton_launcher.planning.plan import plan
from baton_launcher.planning.workload import Workload
from benchmarks.simulation.node import GPUS, MODEL, Split
from benchmarks.simulation.runs import settings_of_run
from benchmarks.simulation.workloads import MAX_RESPONSE_TOKENS, WORKLOADS
from tests.support import real_sizes


def automatic_split(workload: str, **settings: Any) -> Split:
    with tempfile.TemporaryDirectory() as folder:
        in_tokens = {
            "model": real_sizes.save_config(MODEL, Path(folder)),
            "sampling": {"max_tokens": MAX_RESPONSE_TOKENS},
        }
        asked = RunConfig.model_validate(settings_of_run(Path(folder), settings) | in_tokens)
        work = Workload.of(asked, WORKLOADS[workload].prompt)
        chosen = plan(asked, described_machines(GPUS, 80), work).config
    return Split(chosen.trainer.ranks, chosen.rollout.replicas, chosen.rollout.tensor_parallel_size)
