"""Tokens a second through a balancer and a replica, beside vLLM's `AsyncLLM` called directly.

Both engines have the same settings, and both return ids, log-probabilities and text. No prompt is used twice.
"""

import asyncio
import itertools
import time
import uuid

import httpx
import torch

from baton.model import pretrained
from baton_rollout.engines import vllm_engine
from benchmarks.figures import compare, in_turns
from benchmarks.streams import MAX_TOKENS, PATIENCE_SECONDS, PROMPT_TOKENS, random_prompts, vllm_fleet

REQUESTS = 64
TOKENS_IN = 32
TOKENS_OUT = 48
SAMPLING = {"max_tokens": TOKENS_OUT, "ignore_eos": True}


async def start_vllm(setting):
    vllm_engine.prepare_environment()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    dtype = str(pretrained.compute_dtype("auto", pretrained.load_config(setting.model))).removeprefix("torch.")
    options = {"enforce_eager": not torch.cuda.is_available(), "disable_log_stats": True, "max_num_seqs": 256}
    arguments = AsyncEngineArgs(setting.model, dtype=dtype, max_model_len=PROMPT_TOKENS + MAX_TOKENS, **options)
    return AsyncLLM.from_engine_args(arguments)


async def ask_vllm(llm, prompt_ids):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = SamplingParams(**SAMPLING, logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY)
    [answer] = [output async for output in llm.generate({"prompt_token_ids": prompt_ids}, sampling, uuid.uuid4().hex)]
    return answer.outputs[0].token_ids


async def ask_baton(http, prompt_ids):
    answer = await http.post("/generate", json={"prompt_ids": prompt_ids, "sampling_params": SAMPLING})
    return answer.raise_for_status().json()["token_ids"]


async def tokens_a_second(ask, server, seed):
    prompts = random_prompts(REQUESTS, TOKENS_IN, seed)
    began = time.perf_counter()
    answers = await asyncio.wait_for(asyncio.gather(*(ask(server, prompt) for prompt in prompts)), PATIENCE_SECONDS)
    return sum(map(len, answers)) / (time.perf_counter() - began)


def run(setting, folder):
    seeds = itertools.count()
    with vllm_fleet(setting, folder) as fleet, asyncio.Runner() as loop:
        http = httpx.AsyncClient(base_url=fleet.balancer.url, timeout=PATIENCE_SECONDS, trust_env=False)
        llm = loop.run(start_vllm(setting))
        speeds = {
            "Baton": lambda: loop.run(tokens_a_second(ask_baton, http, next(seeds))),
            "AsyncLLM": lambda: loop.run(tokens_a_second(ask_vllm, llm, next(seeds))),
        }
        try:
            found = in_turns(setting, speeds)
        finally:
            llm.shutdown()
            loop.run(http.aclose())
    compare("tokens a second", found, *speeds, at_least=0.95)
