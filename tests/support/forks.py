"""Starts the tests' Python processes by forking one that has imported the libraries, which is most of their cost.

A forked command is a real child, with its own arguments, environment, descriptors and signals. But a library does
not see settings that it reads on import. Add `WITH_TORCH` to a command's environment to fork it, or `FRESH` not to.
To start all afresh, run pytest with `TESTS_FORK_FROM=none`.
"""

import functools
import os
import subprocess
import sys

import torch

from tests.support import fork_server, simulated_card

FRESH, WITH_TORCH = {fork_server.CHOICE: "none"}, {fork_server.CHOICE: "torch"}

# Each server has the modules of those before it too.
_MODULES = {
    "light": """
        asyncio fastapi grpc.aio google.protobuf.json_format httpx jinja2 msgspec prometheus_client psutil pydantic
        rich.console tenacity typer uvicorn uvloop xxhash yaml
    """,
    "torch": """
        torch torch.distributed.checkpoint torch.distributed.fsdp torch.distributed.run pytest httpx
        transformers.modeling_utils transformers.processing_utils transformers.models.auto.modeling_auto
        transformers.models.auto.processing_auto transformers.models.auto.tokenization_auto
        transformers.models.llama.modeling_llama
    """,
    "vllm": """
        setproctitle vllm.engine.arg_utils vllm.v1.engine.async_llm vllm.v1.engine.core vllm.v1.worker.cpu_worker
        vllm.v1.executor.uniproc_executor vllm.model_executor.models.llama compressed_tensors
    """,
}
_ON_SIMULATED_CARD = """
    setproctitle vllm.engine.arg_utils vllm.v1.engine.async_llm vllm.v1.engine.core vllm.v1.executor.uniproc_executor
    vllm.v1.worker.gpu.model_runner vllm.model_executor.models.llama compressed_tensors
    vllm.v1.attention.backends.flashinfer tests.support.simulated_card.worker
"""
_COMMANDS = {"coordinator": "light", "balancer": "light", "status": "light", "rollout": "torch", "push": "torch"}
_environment = {}  # As it was before any test changed it.


def enable():
    """Not where there are GPUs, since CUDA does not survive a fork."""
    wanted = os.environ.get(fork_server.CHOICE) != "none"
    if wanted and sys.platform == "linux" and not torch.cuda.is_available():
        _environment.update(os.environ)
        fork_server.redirect(lambda words, env: (name := _choose(words, env)) and _server(name))


def _choose(words, env):
    """A service, a helper or an engine is forked unless it says otherwise. Any other command must ask."""
    if name := env.get(fork_server.CHOICE):
        return name
    match words:
        case ["-m", "baton_launcher", "rollout", *flags] if {"vllm", "--engine=vllm"} & set(flags):
            return "vllm"
        case ["-m", "baton_launcher", command, *_]:
            return _COMMANDS.get(command)
        case ["-m", "baton.runtime.workers", "baton.weights.transports.member:BroadcastMember", *_]:
            return "torch"
        case ["-m", "torch.distributed.run" | "tests.support.publisher_process", *_]:
            return "torch"
        case ["-c", _, "--multiprocessing-fork"] if "VLLM_WORKER_MULTIPROC_METHOD" in env:
            return "vllm"
        case ["-m", "vllm.model_executor.models.registry"]:
            return "vllm"
    return None


@functools.cache
def _root():
    ours, theirs = fork_server.socket_pair()
    # A command writes its own arguments and environment over this padding.
    padding = " " * fork_server.ROOM
    with theirs:
        _root.process = subprocess.Popen(
            [sys.executable, "-P", fork_server.__file__, str(theirs.fileno()), padding[:4096]],
            env=_environment | {"SPT_NOENV": "1", "PADDING": padding},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
    return ours


@functools.cache
def _server(name):
    names = list(_MODULES)
    parent = _server(names[names.index(name) - 1]) if name != names[0] else _root()
    env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"} if name == "vllm" else {}
    modules = _ON_SIMULATED_CARD if name == "vllm" and simulated_card.is_active() else _MODULES[name]
    return fork_server.extended(parent, modules.split(), env)
