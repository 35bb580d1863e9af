"""The tokens that one replica passes on for each second of its own processor time, if its engine takes none.

Only vLLM's engine core is simulated: it gives every running request a token whenever it is asked. The decoding of its
messages, vLLM's `AsyncLLM`, the real tokenizer, the replica and its stream to a real balancer all run and are counted.
Responses have log-probabilities and text.
"""

import asyncio
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np

from benchmarks.figures import show
from benchmarks.load import Target, closed_loop, module
from tests.support.services import Fleet
from tests.support.waiting import wait_until

TOKENS = 1000


class InstantCore:
    """Stands in for vLLM's engine core and answers at once, so that only the replica's own work is timed."""

    def __init__(self, **_):
        from vllm.v1.engine import EngineCoreOutputs
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        self.resources = SimpleNamespace(engine_dead=False)
        self._encoder = MsgpackEncoder()
        self._decoder = MsgpackDecoder(EngineCoreOutputs)
        self._step_of = EngineCoreOutputs
        self._step = 0
        self._has_work = asyncio.Event()
        self._running = {}
        self._ending = {}

    def __getattr__(self, name):
        return mock.AsyncMock(return_value=[]) if name.endswith("_async") else mock.Mock()

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def add_request_async(self, request):
        self._running[request.request_id] = self._output(request.request_id, ends=False)
        self._ending.setdefault(self._step + request.sampling_params.max_tokens, []).append(request.request_id)
        self._has_work.set()

    async def get_output_async(self):
        await asyncio.sleep(0)
        while not self._running:
            self._has_work.clear()
            await self._has_work.wait()
        self._step += 1
        ending = self._ending.pop(self._step, ())
        for name in ending:
            self._running[name] = self._output(name, ends=True)
        frames = self._encoder.encode(self._step_of(outputs=list(self._running.values()), weight_version="0"))
        for name in ending:
            del self._running[name]
        return self._decoder.decode(frames)

    def _output(self, name, ends):
        """Encoding is the core's own work, so a request's part of a step is encoded once and used again."""
        from vllm.v1.engine import EngineCoreOutput, FinishReason
        from vllm.v1.outputs import LogprobsLists

        token = 1000 + int(name.partition("-")[0]) % 9000
        log_probs = LogprobsLists(np.array([[token]], np.int32), np.array([[-1.5]], np.float32), np.array([1]))
        output = EngineCoreOutput(name, [token], log_probs, finish_reason=FinishReason.LENGTH if ends else None)
        return msgspec.Raw(bytes(self._encoder.encode(output)[0]))


def run(setting, folder):
    with Fleet(folder, None, env={"BATON_HEARTBEAT_SECONDS": "30"}) as fleet:
        options = [f"--model={setting.model}", "--engine=vllm", "--vllm=max_num_seqs=1024", "--no-check-reload"]
        replica = module(folder, "replica", "rollout", f"--coordinator={fleet.address}", *options)
        fleet.processes.append(replica)
        wait_until(lambda: [status["state"] for status in fleet.replica_statuses().values()] == ["serving"], pause=0.5)
        target = Target(fleet.balancer.url.removeprefix("http://"), "/generate", replica)
        request = target.request([5, 6, 7], TOKENS)

        def tokens_a_second(requests):
            before = target.cpu_seconds()
            asyncio.run(closed_loop(target, requests, [request] * requests))
            return requests * TOKENS / (target.cpu_seconds() - before)

        tokens_a_second(16)
        for requests in (64, 256, 1024):
            rounds = [tokens_a_second(requests) for _ in range(setting.rounds)]
            show(f"tokens a second of one core, {requests} requests at once", rounds, at_least=50_000)


if __name__ == "__main__":
    from baton_launcher.cli.app import main
    from baton_rollout.engines.vllm_engine import prepare_environment

    prepare_environment()
    with mock.patch("vllm.v1.engine.core_client.EngineCoreClient.make_async_mp_client", InstantCore):
        main()
