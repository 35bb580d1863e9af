"""Baton's services as real processes on loopback."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import torch

from baton import RolloutClient
from baton.runtime import rpc
from baton.v1 import common_pb2, weights_pb2_grpc
from baton.weights.snapshot.layout import Extent, Layout
from tests.support import engines
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
BATON = [sys.executable, "-m", "baton_launcher"]
# Long enough for a busy two-core machine, short enough to wait for.
QUICK_TIMEOUTS = {"BATON_HEARTBEAT_SECONDS": "4", "BATON_SETTLE_SECONDS": "1"}

# For polling. Each `httpx.get` would read the system's certificates again, and a wait would take a whole core.
HTTP = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

_log_numbers = itertools.count()


def parse_announcement(line):
    """The addresses in the line that a service prints once it listens, or None."""
    match = re.match(r"baton (?!worker)\w+ listening: (.*)", line)
    return match and dict(listener.split("=", 1) for listener in match[1].split())


class Process:
    def __init__(self, command, folder, env=None, name="process", **popen):
        self.log_path = Path(folder) / f"{name}-{next(_log_numbers)}.log"
        with self.log_path.open("w") as log:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                env=os.environ | (env or {}),
                **{"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, "cwd": folder} | popen,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def signal(self, number):
        self.popen.send_signal(number)

    def descendants(self):
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def descendant(self, part):
        """The descendant whose command line holds `part`, if there is one."""
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if part in " ".join(process.cmdline()):
                    return process
        return None

    @property
    def helper(self):
        return self.descendant("transports.member")

    def kill(self):
        self.popen.kill()
        self.popen.wait(60)

    def stop(self):
        """Ends it and everything that it started, frozen or not."""
        descendants = self.descendants()
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(20)
        self.kill()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.resume()


class Service(Process):
    def __init__(self, role, arguments, folder, env):
        super().__init__([*BATON, role, *arguments], folder, env, role)
        self.role, self.arguments, self.env = role, arguments, env
        self._listeners = None

    def _listener(self, kind):
        def announced():
            found = next(filter(None, map(parse_announcement, self.log.splitlines())), None)
            assert found or self.alive, self.log
            return found

        self._listeners = self._listeners or wait_until(announced)  # Its log grows long.
        return self._listeners[kind]

    @property
    def grpc(self):
        return self._listener("grpc")

    @property
    def url(self):
        return f"http://{self._listener('http')}"

    def status(self):
        return HTTP.get(f"{self.url}/status").json()


class Fleet:
    def __init__(self, folder, model, engine="transformers", env=None):
        self.folder, self.model, self.engine = folder, model, engine
        self.env = QUICK_TIMEOUTS | (env or {})
        self.vllm_options = engines.VLLM_OPTIONS
        self.processes, self.replicas = [], {}
        self._replica_numbers = itertools.count()
        self.coordinator = self.start("coordinator")
        self.address = self.coordinator.grpc
        self.balancer = self.start("balancer", "--coordinator", self.address)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.signal(signal.SIGCONT)
        with ThreadPoolExecutor(8) as pool:  # Each vLLM takes seconds to end.
            list(pool.map(Process.stop, [each for each in self.processes if each is not self.coordinator]))
        self.coordinator.stop()
        if kind:
            for process in reversed(self.processes):
                print(f"--- {process.log_path.name}\n{process.log[-3000:]}")

    def start(self, role, *arguments, env=None):
        self.processes.append(Service(role, arguments, self.folder, self.env | (env or {})))
        return self.processes[-1]

    def restart(self, service):
        """A coordinator or balancer again, on the address that it had."""
        address = service.grpc
        service.kill()
        return self.start(service.role, *service.arguments, "--grpc", address)

    def add_replica(self, *arguments, tensor_parallel_size=1, env=None):
        number = next(self._replica_numbers)
        options = self.vllm_options if self.engine == "vllm" else {}
        replica = self.replicas[f"r{number}"] = self.start(
            "rollout",
            *("--coordinator", self.address, "--model", self.model, "--engine", self.engine, "--dtype", "float32"),
            *("--id", f"r{number}", "--tensor-parallel-size", tensor_parallel_size),
            *(f"--vllm={key}={value}" for key, value in options.items()),
            *arguments,
            env=self._gpus_for(tensor_parallel_size) | (env or {}),
        )
        replica.id = f"r{number}"
        return replica

    def with_replicas(self, count, *arguments, **options):
        try:
            self.wait_serving(*(self.add_replica(*arguments, **options) for _ in range(count)))
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def replica_statuses(self):
        return {replica["id"]: replica for replica in self.balancer.status()["replicas"]}

    def wait_serving(self, *replicas, version=None):
        def serving():
            statuses = self.replica_statuses()
            for replica in replicas:
                assert replica.alive, replica.log
            found = [statuses.get(replica.id, {}) for replica in replicas]
            return all(each.get("state") == "serving" and version in (None, each["version"]) for each in found)

        wait_until(serving, 400)

    def decoding(self):
        return sum(each["decoding"] for each in self.replica_statuses().values() if each["state"] == "serving")

    def client(self):
        return RolloutClient(self.balancer.grpc)

    def _gpus_for(self, count):
        """With GPUs to spare, the publisher has the first and each replica its own, as NCCL needs."""
        taken = {gpu for each in self.replicas.values() if each.alive for gpu in each.env.get("GPUS", "").split(",")}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        every = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
        free = [gpu for gpu in every[1:] if gpu not in taken][:count]
        return dict.fromkeys(("GPUS", "CUDA_VISIBLE_DEVICES"), ",".join(free)) if len(free) == count else {}


def torchrun(ranks, module, *arguments):
    """On CPUs, also where there are GPUs."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, "-m", module]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([*command, *arguments], cwd=ROOT, env=env, capture_output=True, text=True, timeout=400)


def held_tensors(replica):
    """What a replica's store holds, as a peer would copy it."""
    with rpc.blocking_channel(replica.grpc) as channel:
        stub = weights_pb2_grpc.WeightsStub(channel)
        layout = Layout.from_manifest(stub.Describe(common_pb2.Empty(), timeout=60))
        first, *parts = stub.Fetch(common_pb2.Empty(), timeout=60)
        layout = Layout.from_manifest(first.adapter) if first.HasField("adapter") else layout
        snapshot = torch.zeros(layout.nbytes, dtype=torch.uint8).numpy()
        for part in parts:
            payload = memoryview(part.bucket.payload)
            for piece in part.bucket.pieces:
                layout.bytes_of(snapshot, Extent.of(piece)).data[:] = payload[piece.bucket_offset :][: piece.length]
        return dict(layout.tensors(snapshot, aliases=False))


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name
