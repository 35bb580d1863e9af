"""`python -m benchmarks.simulation WORKLOAD [RANKS,REPLICAS[,TENSOR_PARALLEL] | auto ...] [key=value ...]`."""

import argparse

import yaml

from benchmarks.simulation.automatic import automatic_split
from benchmarks.simulation.node import Split, all_splits
from benchmarks.simulation.runs import STEPS, simulate
from benchmarks.simulation.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument(
        "words", nargs="*", help="Splits such as 2,6 or 4,4,2 or auto, and keys such as max_staleness=0"
    )
    parser.add_argument("--steps", default=STEPS, type=int)
    options = parser.parse_intermixed_args()
    splits = []
    settings = {}
    for word in options.words:
        key, is_setting, value = word.partition("=")
        if is_setting:
            section, _, name = key.rpartition(".")
            (settings.setdefault(section, {}) if section else settings)[name] = yaml.safe_load(value)
        elif word != "auto":
            splits.append(Split(*map(int, word.split(","))))
    if "auto" in options.words:
        splits.append(automatic_split(options.workload, **settings))
    for split in splits or all_splits():
        print(f"{split!s:<26}{simulate(options.workload, split, options.steps, **settings)}", flush=True)


if __name__ == "__main__":
    main()
