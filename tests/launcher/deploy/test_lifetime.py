"""How commands fail and end: one line, and nothing left behind."""

import contextlib
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.checks import PROMPT
from tests.support.forks import FRESH, WITH_TORCH
from tests.support.runs import Launch, write_config
from tests.support.services import BATON, HTTP, Service
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]


class Traces:
    """The processes and shared-memory files of one command, found by a variable that they inherit."""

    def __init__(self):
        self.env = {"BATON_TEST_MARK": uuid.uuid4().hex, "SPT_NOENV": "1"}
        self._segments = set(Path("/dev/shm").iterdir())

    def processes(self, part=""):
        every = psutil.process_iter(["environ", "cmdline"])
        ours = [
            each for each in every if (each.info["environ"] or {}).get("BATON_TEST_MARK") == self.env["BATON_TEST_MARK"]
        ]
        return [each for each in ours if part in " ".join(each.info["cmdline"] or ())]

    def assert_no_process(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes(), 30, pause=0.1)
        assert not self.processes()

    def assert_gone(self):
        """Only for `long` tests, which run alone: it looks at the whole machine's shared memory."""
        self.assert_no_process()
        # A new file that is still mapped belongs to something else that runs on this machine.
        assert not {file.stat().st_ino for file in set(Path("/dev/shm").iterdir()) - self._segments} - _mapped_inodes()


def _mapped_inodes():
    inodes = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            inodes |= {int(line.split()[4]) for line in maps.read_text().splitlines() if "/dev/shm" in line}
    return inodes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "{config}", "trainer.rank=2"], "trainer.rank: unknown key"),
        (["train", "absent.yaml"], "'absent.yaml' is neither a file nor an example"),
        (["train", "{config}", "model=./absent"], "model './absent': no such folder"),
        (["train", "{config}", "model=not a name"], "model 'not a name'"),
        (["train", "{config}", "data.prompt_key=question", "--dry-run"], "train.jsonl, line 1: no column 'question'"),
        (["train", "{config}", "reward.function=reward.py:absent", "--dry-run"], "has no function 'absent'"),
        pytest.param(["train", "{config}", "model={no_weights}"], "cannot read its weights", marks=pytest.mark.long),
        pytest.param(
            ["up", "{config}", "trainer.ranks=0", "rollout.engine=vllm", "rollout.vllm.typo=1"],
            "r0: vLLM has no option 'typo'",
            marks=pytest.mark.long,
        ),
        (["train", "{config}", "reward.function=math", "data.train={no_weights}/bare.jsonl"], "no column 'answer'"),
        (["train", "{config}", "run_dir={no_weights}"], "has a model and no checkpoint"),
        (["rollout", "--model", "./absent"], "model './absent': no such folder"),
        (["coordinator", "--grpc", "{taken}"], "cannot listen on 127.0.0.1:"),
        (["coordinator", "--grpc", "0.0.0.0:0"], "set BATON_CONTROL_KEY, or pass --insecure"),
        (["balancer", "--coordinator", "{taken}", "--http", "0.0.0.0:0"], "set BATON_API_KEY, or pass --insecure"),
        (["rollout", "--model", "x", "--grpc", "0.0.0.0:0"], "set BATON_API_KEY and BATON_CONTROL_KEY"),
        (["up", "{config}", "listen.trainer=0.0.0.0:0"], "listen.insecure: true"),
        (["train", "{config}", "update.transport=nccl", "--dry-run"], "update.transport is nccl, but"),
        (["balancer", "--coordinator", "nonsense"], "'nonsense' is not an address"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_process(llama, tmp_path, request, arguments, cause):
    """The long ones start afresh, so they also show that no library prints a line as it is imported."""
    traces, is_long = Traces(), request.node.get_closest_marker("long")
    no_weights = shutil.copytree(llama, tmp_path / "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    (no_weights / "bare.jsonl").write_text('{"prompt": "a"}')
    (no_weights / "model").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        values = {
            "config": write_config(tmp_path, llama),
            "no_weights": no_weights,
            "taken": f"127.0.0.1:{taken.getsockname()[1]}",
        }
        command = [*BATON, *(each.format(**values) for each in arguments)]
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | traces.env | (FRESH if is_long else WITH_TORCH),
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 1
    # Ray says so the first time that it runs on a machine.
    [line] = [each for each in done.stderr.splitlines() if "Generated new authentication token" not in each]
    assert line.startswith("baton: error: ")
    assert cause in line
    traces.assert_gone() if is_long else traces.assert_no_process()


def test_a_dry_run_prints_the_plan_and_writes_nothing(llama, tmp_path):
    config = write_config(tmp_path, llama)
    with Launch("train", config, "--dry-run", "batch.mini_batch_prompts=2", env=WITH_TORCH) as run:
        run.finish()
    for part in (
        "steps: 10, each of 4 prompts, 32 samples and 2 optimizer steps",
        "placement: replica r0",
        "GPU memory, policy",
        "host memory",
        "disk",
    ):
        assert part in run.log
    assert not run.run_dir.exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("when", "number"), [("loading", signal.SIGINT), ("loading", signal.SIGKILL), ("running", signal.SIGKILL)]
)
def test_nothing_outlives_the_launcher(llama, tmp_path, when, number):
    """SIGINT and SIGTERM share a handler. The last test of this file ends a running launcher with SIGTERM."""
    traces, config = Traces(), write_config(tmp_path, llama)
    with Launch("up", config, env=traces.env | WITH_TORCH) as up:
        up.addresses() if when == "running" else up.wait_for(lambda: traces.processes("baton_launcher rollout"))
        up.signal(number)
        up.finish(-number if number == signal.SIGKILL else 0)
        traces.assert_gone()
        assert "Traceback" not in up.log


@pytest.mark.long
@pytest.mark.vllm
@pytest.mark.parametrize("number", SIGNALS, ids=lambda each: each.name)
@pytest.mark.parametrize("when", ["loading", "running"])
def test_nothing_outlives_a_vllm_replica(qwen3, tmp_path, when, number):
    """Killed while running, it has two workers, which talk through files in /dev/shm. One case starts afresh."""
    traces, width = Traces(), 2 if (when, number) == ("running", signal.SIGKILL) else 1
    env = traces.env | (FRESH if (when, number) == ("running", signal.SIGTERM) else {})
    replica = Service("rollout", ["--model", qwen3, "--engine", "vllm", "--tensor-parallel-size", width], tmp_path, env)
    try:
        if when == "loading":
            wait_until(lambda: replica.descendant("spawn_main") or replica.descendant("EngineCore"))
        else:
            wait_until(lambda: HTTP.get(f"{replica.url}/health").is_success, 400, pause=0.1)
        replica.signal(number)
        assert replica.popen.wait(30) == (-number if number == signal.SIGKILL else 0)
        traces.assert_gone()
    finally:
        replica.stop()


@pytest.mark.long
def test_up_stays_on_loopback_restarts_what_dies_and_can_be_launched_again(llama, tmp_path):
    traces, config = Traces(), write_config(tmp_path, llama)
    with Launch("up", config, "trainer.ranks=0", env=WITH_TORCH) as killed:
        assert killed.addresses()["trainer"] is None
        killed.kill()
    (killed.run_dir / "addresses.json").unlink()
    with Launch("up", config, env=traces.env | FRESH) as up:
        addresses = up.addresses()
        with Launch("up", config, env=WITH_TORCH) as second:
            assert "another run is using" in second.finish(1).log
        update = (
            "import asyncio, baton, sys\n"
            "async def main():\n    await baton.TrainerClient(sys.argv[1]).update_weights(3)\n"
            "asyncio.run(main())\nassert 'torch' not in sys.modules"
        )
        subprocess.run([sys.executable, "-c", update, addresses["trainer"]], check=True, timeout=200)

        assert not traces.processes("dashboard/dashboard.py")
        for process in traces.processes():
            for connection in process.net_connections("inet"):
                for end in filter(None, (connection.laddr, connection.raddr)):
                    address = ipaddress.ip_address(end.ip)
                    assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, (
                        process.cmdline(),
                        connection,
                    )
        for role in ("coordinator", "balancer"):
            [process] = traces.processes(f"baton_launcher {role}")
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()

        def generate():
            with contextlib.suppress(httpx.TransportError):
                body = {"prompt_ids": PROMPT, "sampling_params": {"max_tokens": 2}}
                return HTTP.post(f"http://{addresses['balancer_http']}/generate", json=body).json().get("spans")

        # The only holder of the weights dies, so the trainer must publish again by itself.
        for role in ("rollout", "coordinator", "balancer"):
            [process] = traces.processes(f"baton_launcher {role}")
            process.kill()
            [span] = up.wait_for(generate)
            assert (span["replica"], span["global_steps"]) == ("r0.1", 3)

        up.signal(signal.SIGTERM)
        up.finish()
        traces.assert_gone()
        assert "Traceback" not in up.log
