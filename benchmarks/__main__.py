"""`python -m benchmarks [NAME ...]`. Each benchmark's module says what it measures."""

import argparse
import importlib
import os
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Setting

DEFAULT = ["balancer", "replica", "prefixes", "scale", "shared_store", "transfer", "packing", "backend", "training"]
# On two CPU cores these would add hours to `make bench`, so they run only by name.
ON_REQUEST = ["delta", "adapter", "stall", "updating", "overhead", "memory", "estimate", "mfu", "arrival", "carrying"]
ON_REQUEST += ["sandbox", "episodes", "run_page", "keeping"]
# These need the environment of the simulated card.
ON_THE_CARD = ["reload"]
# With `--device cuda`, these are the default. The others would measure the same as on a CPU.
ON_A_GPU = ["shared_store", "transfer", "stall", "updating", "overhead", "backend", "mfu", "training"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("names", nargs="*", metavar="NAME", help=" ".join(DEFAULT + ON_REQUEST + ON_THE_CARD))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--transport", default="gloo", choices=["gloo", "nccl", "grpc"])
    parser.add_argument("--rounds", default=3, type=int)
    parser.add_argument("--trl", default="vllm", choices=["vllm", "generate"], help="How TRL generates.")
    options = vars(parser.parse_args())
    names = options.pop("names")
    setting = Setting(**options)
    names = names or (DEFAULT if setting.device == "cpu" else ON_A_GPU)
    unknown = set(names) - {*DEFAULT, *ON_REQUEST, *ON_THE_CARD}
    if unknown:
        parser.error(f"there is no benchmark {min(unknown)!r}")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if setting.device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    for name in names:
        print(name, flush=True)
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="baton-bench-") as folder:
            importlib.import_module(f"benchmarks.{name}").run(setting, Path(folder))
        print(f"  took {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
