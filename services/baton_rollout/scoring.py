"""Gives the log-probs of fixed tokens, so that a run can compare this replica with its trainer.

The engine decodes the tokens one by one, as it does when it samples. Scoring them as a prompt would miss a fault
that only decoding has, since engines use other kernels there, and for some layers other copies of the weights.
"""

import asyncio
import math
from collections.abc import Sequence

from baton.errors import BatonError, Code, invalid
from baton.v1 import rollout_pb2, weights_pb2
from baton.v1.rollout_pb2 import Progress
from baton_rollout.engines.logit_rules import forced_log_prob
from baton_rollout.replica import Replica

_MAX_RESPONSES = 64


async def score(replica: Replica, request: weights_pb2.ScoreRequest) -> weights_pb2.Scores:
    """Raises unless one version of the weights gave every log-prob."""
    if not 0 < len(request.responses) <= _MAX_RESPONSES or not all(row.token_ids for row in request.responses):
        raise invalid(f"responses: give 1 to {_MAX_RESPONSES}, each with a token or more")
    if not replica.jobs.admitting:
        raise BatonError(f"it is {replica.reported_state}, and its engine is not running", Code.BUSY)
    status = replica.status()
    scores = weights_pb2.Scores(status=status, dtype=replica.dtype)
    can_force = replica.can_force_tokens
    make_attempt = _forced_attempt if can_force else _prompt_attempt
    attempts = [make_attempt(request.prompt_ids, row.token_ids) for row in request.responses]
    for row, messages in zip(request.responses, await _run(replica, attempts), strict=True):
        ending = messages[-1]
        if ending.end == Progress.INVALID:
            raise invalid(ending.error)
        if ending.end != Progress.LENGTH or any(message.version != status.version for message in messages):
            raise BatonError(ending.error or "an update came first", Code.BUSY)
        read = _read_forced if can_force else _read_prompt
        scores.log_probs.extend(read(row.token_ids, messages))
    return scores


async def _run(replica: Replica, attempts: Sequence[rollout_pb2.Attempt]) -> list[list[Progress]]:
    """Runs the attempts together, and returns the messages of each."""
    messages: list[list[Progress]] = [[] for _ in attempts]
    endings: asyncio.Queue[Progress] = asyncio.Queue()

    def sink(progress: Progress) -> None:
        messages[progress.attempt].append(progress)
        if progress.end:
            endings.put_nowait(progress)

    try:
        for number, attempt in enumerate(attempts):
            attempt.id = number
            replica.jobs.start(attempt, sink)
        for _ in attempts:
            await endings.get()  # The caller's deadline cancels this wait.
    finally:
        replica.jobs.cancel_all(sink)
    return messages


def _attempt(prompt_ids: Sequence[int], max_tokens: int) -> rollout_pb2.Attempt:
    sampling = rollout_pb2.SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    request = rollout_pb2.GenerateRequest(request_id="comparison", prompt_ids=prompt_ids, sampling_params=sampling)
    return rollout_pb2.Attempt(request=request, is_comparison=True)


def _forced_attempt(prompt_ids: Sequence[int], token_ids: Sequence[int]) -> rollout_pb2.Attempt:
    attempt = _attempt(prompt_ids, len(token_ids))
    attempt.forced_ids.extend(token_ids)
    attempt.top_logprobs = 2
    return attempt


def _read_forced(token_ids: Sequence[int], messages: Sequence[Progress]) -> list[float]:
    decoded: list[int] = []
    log_probs = []
    for message in messages:
        decoded += message.token_ids
        for detail in message.details:
            likeliest = [other.log_prob for other in detail.likeliest]
            log_probs.append(forced_log_prob(*likeliest) if len(likeliest) == 2 else math.nan)
    if decoded != list(token_ids):
        raise BatonError("its engine did not decode the tokens that it was given")
    return log_probs


def _prompt_attempt(prompt_ids: Sequence[int], token_ids: Sequence[int]) -> rollout_pb2.Attempt:
    attempt = _attempt([*prompt_ids, *token_ids], 1)
    attempt.prompt_logprobs = 0
    return attempt


def _read_prompt(token_ids: Sequence[int], messages: Sequence[Progress]) -> list[float]:
    return [detail.log_prob for detail in messages[-1].prompt_details[-len(token_ids) :]]
