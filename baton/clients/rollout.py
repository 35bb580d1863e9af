"""The client for generation. A request is retried if its balancer dies."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import grpc

from baton import wire
from baton.errors import BatonError, Code
from baton.request import RpcGenerateRequest, SamplingParams
from baton.runtime import addresses, rpc, tasks
from baton.runtime.access import Keys
from baton.runtime.limits import timeouts
from baton.types import Generation
from baton.v1 import common_pb2, rollout_pb2, rollout_pb2_grpc

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

_RETRY_PAUSE_SECONDS = 0.1
# A call that lasted this long before failing is assumed to have reached a balancer, so the reconnect timeout restarts.
_ACCEPTED_SECONDS = 2
_MAX_OUTAGES = 20
_BATCH_CONCURRENCY = 1024


class RolloutClient:
    """Generates through a balancer's gRPC address, or any of several, or one replica's.

    `key` is the generation key; by default, `BATON_API_KEY`.
    """

    def __init__(self, address: str | Sequence[str], *, key: str | None = None) -> None:
        self._keys = Keys.of_caller(key)
        self._addresses = [address] if isinstance(address, str) else list(address)
        if not self._addresses:
            raise ValueError("RolloutClient needs at least one address")
        for balancer_address in self._addresses:
            addresses.split(balancer_address)
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._stubs: dict[str, rollout_pb2_grpc.RolloutAsyncStub] = {}
        self._turn = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._stubs.clear()
        while self._channels:
            await self._channels.popitem()[1].close()

    async def generate(
        self,
        *,
        request_id: str | None = None,
        session_id: str | None = None,
        prompt_ids: Sequence[int] | None = None,
        prompt: str | None = None,
        messages: Messages | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        images: Sequence[bytes | str] = (),
        generated_ids: Sequence[int] = (),
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        resume: bool = True,
        min_version: int = 0,
        routes_from: int | None = None,
        return_kept_sets: bool = False,
    ) -> Generation:
        """Returns the whole response. If the balancer dies, the request restarts on a live balancer."""
        request = RpcGenerateRequest.parse(
            {
                "request_id": request_id or uuid.uuid4().hex,
                "session_id": session_id,
                "prompt_ids": prompt_ids,
                "prompt": prompt,
                "messages": messages,
                "tools": tools,
                "chat_template_kwargs": chat_template_kwargs or {},
                "images": images,
                "generated_ids": generated_ids,
                "sampling_params": sampling_params or {},
                "resume": resume,
                "min_version": min_version,
                "routes_from": routes_from,
                "return_kept_sets": return_kept_sets,
            }
        )
        return wire.decode_generation(await self._send(wire.encode_request(request)))

    async def abort(self, request_id: str) -> bool:
        """Makes a running `generate` return its tokens so far. Returns False if the request was not in flight."""
        request = rollout_pb2.AbortRequest(request_id=request_id)
        replies = await asyncio.gather(
            *(self._stub(address).Abort(request, timeout=timeouts().control) for address in self._addresses),
            return_exceptions=True,
        )
        answers = [reply.aborted for reply in replies if not isinstance(reply, BaseException)]
        if not answers and isinstance(replies[0], BaseException):
            with rpc.calling(f"balancer {self._addresses[0]}"):
                raise replies[0]
        return any(answers)

    async def status(self) -> dict[str, Any]:
        """Returns the same fields as `GET /status`, from the first of the client's server addresses."""
        with rpc.calling(f"balancer {self._addresses[0]}"):
            stub = self._stub(self._addresses[0])
            return wire.to_dict(await stub.Status(common_pb2.Empty(), timeout=timeouts().control))

    def generate_batch(
        self, prompts: Sequence[Prompt], sampling_params: SamplingParams | Mapping[str, Any] | None = None
    ) -> list[Generation]:
        """Blocks until every prompt (text, token ids or chat messages) has its response, in order."""
        if isinstance(prompts, str):
            raise ValueError("prompts must be a list of prompts, not one string")

        async def generate_all() -> list[Generation]:
            slots = asyncio.Semaphore(_BATCH_CONCURRENCY)

            async def generate_one(prompt: Prompt) -> Generation:
                async with slots:
                    return await client.generate(sampling_params=sampling_params, **_as_argument(prompt))

            async with RolloutClient(self._addresses, key=self._keys.generation) as client:
                return await tasks.all_of(map(generate_one, prompts))

        with ThreadPoolExecutor(1) as thread:  # `asyncio.run` fails in a thread that already runs an event loop.
            return thread.submit(asyncio.run, generate_all()).result()

    async def _send(self, request: rollout_pb2.GenerateRequest) -> rollout_pb2.GenerateResponse:
        self._turn += 1
        turn = self._turn
        failures = 0
        outages = 0
        sent_at = 0.0
        give_up_at = 0.0

        async def attempt() -> rollout_pb2.GenerateResponse:
            nonlocal sent_at
            if failures and failures % len(self._addresses) == 0:
                await asyncio.sleep(_RETRY_PAUSE_SECONDS)
            address = self._addresses[(turn + failures) % len(self._addresses)]
            sent_at = time.monotonic()
            with rpc.calling(f"balancer {address}"):
                return await self._stub(address).Generate(request)

        def should_retry(error: BatonError) -> bool:
            nonlocal failures, outages, give_up_at
            failures += 1
            now = time.monotonic()
            if failures == 1 or now - sent_at > _ACCEPTED_SECONDS:
                outages += 1
                give_up_at = now + timeouts().reconnect
            # A retry may be refused as a duplicate while the balancer still runs the earlier attempt.
            own_duplicate = failures > 1 and error.code is Code.DUPLICATE_REQUEST
            return (error.code is Code.UNREACHABLE or own_duplicate) and now <= give_up_at and outages <= _MAX_OUTAGES

        return await tasks.retried(attempt, when=should_retry, pause=0)

    def _stub(self, address: str) -> "rollout_pb2_grpc.RolloutAsyncStub":
        if address not in self._stubs:
            self._channels[address] = rpc.channel(address)
            self._stubs[address] = rollout_pb2_grpc.RolloutStub(rpc.keyed(self._channels[address], self._keys))
        return self._stubs[address]


def _as_argument(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages" if len(prompt) and isinstance(prompt[0], Mapping) else "prompt_ids": prompt}
