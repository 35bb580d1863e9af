"""A real vLLM replica under 16 long streams, and the ways to update it. `stall` and `updating` time those."""

import asyncio
import contextlib
import json
import random
import time
import uuid

import httpx

from baton import WeightPublisher
from baton.model import pretrained
from tests.support.services import Fleet
from tests.support.waiting import until

REQUESTS = 16
PROMPT_TOKENS = 512
MAX_TOKENS = 7000
BUCKET_MEGABYTES = 32
PATIENCE_SECONDS = 600


def random_prompts(count, length, seed=0):
    choices = random.Random(seed)
    return [[choices.randrange(100, 10_000) for _ in range(length)] for _ in range(count)]


def vllm_fleet(setting, folder):
    fleet = Fleet(folder, setting.model, "vllm", {"BATON_HEARTBEAT_SECONDS": "30", "VLLM_CPU_KVCACHE_SPACE": "3"})
    fleet.vllm_options = {}
    return fleet.with_replicas(1, "--dtype", "auto", "--max-model-len", PROMPT_TOKENS + MAX_TOKENS)


class Stream:
    """One request, which can be stopped and continued. `arrivals` has the time of each token."""

    def __init__(self, http, prompt_ids):
        self.token_ids = []
        self.arrivals = []
        self._http = http
        self._prompt_ids = prompt_ids
        self._id = uuid.uuid4().hex
        self.start()

    def start(self):
        self._reading = asyncio.create_task(self._read())

    async def stop(self):
        await self._http.post("/abort", json={"request_id": self._id})
        await self._reading

    def has(self, count):
        assert not self._reading.done(), self._reading.exception() or "a stream reached max_tokens"
        return len(self.token_ids) >= count

    async def _read(self):
        request = {"request_id": self._id, "prompt_ids": self._prompt_ids, "generated_ids": self.token_ids}
        request |= {"stream": True, "sampling_params": {"max_tokens": MAX_TOKENS, "ignore_eos": True}}
        async with self._http.stream("POST", "/generate", json=request) as answer:
            async for line in answer.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    token_ids = json.loads(line.removeprefix("data: "))["token_ids"]
                    self.token_ids += token_ids
                    self.arrivals += [time.perf_counter()] * len(token_ids)


async def advance(streams, tokens):
    """Until each stream has that many more."""
    goals = [len(stream.token_ids) + tokens for stream in streams]
    await until(lambda: all(map(Stream.has, streams, goals)), PATIENCE_SECONDS)


class Updater:
    """Publishes weights in several ways while responses are being streamed."""

    def __init__(self, url, publisher, model):
        self._url = url
        self._publisher = publisher
        self._tensors = dict(model.named_parameters())
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors.values())

    @contextlib.asynccontextmanager
    async def streams(self):
        """Yields once every prompt is computed and every stream is making tokens."""
        async with httpx.AsyncClient(base_url=self._url, timeout=PATIENCE_SECONDS, trust_env=False) as http:
            streams = [Stream(http, prompt) for prompt in random_prompts(REQUESTS, PROMPT_TOKENS)]
            await advance(streams, 3)
            yield streams
            await asyncio.gather(*map(Stream.stop, streams))

    async def update(self, interrupt, over_seconds=0):
        """The replica's part of the report. With `over_seconds`, the bytes trickle out as on a slow link."""
        report = await asyncio.to_thread(self._publisher.update_weights, self._paced(over_seconds), None, interrupt)
        return report.replicas[0]

    async def stop_the_world(self, streams):
        """Abort all, transfer, load, resume."""
        await asyncio.gather(*map(Stream.stop, streams))
        outcome = await self.update("abort")
        for stream in streams:
            stream.start()
        return outcome

    def _paced(self, seconds):
        due = time.perf_counter()
        for name, tensor in self._tensors.items():
            due += seconds * tensor.nbytes / self.nbytes
            time.sleep(max(due - time.perf_counter(), 0))
            yield name, tensor


@contextlib.contextmanager
def updater(setting, folder):
    """Its first updates, which form the group and touch both slots, are behind it."""
    dtype = pretrained.compute_dtype("auto", pretrained.load_config(setting.model))
    model = pretrained.load_model(setting.model, dtype).to(setting.device)
    with (
        vllm_fleet(setting, folder) as fleet,
        WeightPublisher(fleet.address, setting.transport, BUCKET_MEGABYTES) as publisher,
    ):
        for _ in range(2):
            publisher.update_weights(model)
        print(f"  the model is {dtype}", flush=True)
        yield Updater(fleet.balancer.url, publisher, model)
