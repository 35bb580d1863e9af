"""Trains on a step's groups as they arrive, and gives the same gradient as training on them at once.

A group's advantages need only that group. Its tokens' losses are summed with no divisor, and the optimizer step
divides the gradient. Only the first mini-batch is computed early, so the weights change only when the whole batch has
arrived, and a run that stops while it waits can still be saved.
"""

import contextlib
from dataclasses import dataclass

import numpy as np

from baton_trainer.algorithms import skipping
from baton_trainer.algorithms.method import Method, MiniBatch, PreparedStep
from baton_trainer.types import Backend, Loss, Metrics, PromptIndex, Segment, StepGroups, TokenBatch

_SUMMED = ("loss", "tokens", "tokens/total", "tokens/computed", "samples/skipped", "trainer/seconds")


@dataclass(frozen=True)
class _Pass:
    """The metrics of one call to the backend, and how many tokens its means cover."""

    metrics: Metrics
    tokens: int


class HeadStart:
    """The work that is done on one step before its last group arrives."""

    def __init__(self, step: int, method: Method, backend: Backend) -> None:
        self._step = step
        self._method = method
        self._backend = backend
        self._prompts: set[PromptIndex] = set()
        self._parts: list[PreparedStep] = []
        self._passes: list[_Pass] = []
        self._computed: set[int] = set()  # The `id` of each segment that the backend's gradient holds.
        self._has_kept_one_back = False

    async def train_on(self, groups: StepGroups) -> None:
        """Prepares the groups, and adds those of the first mini-batch to the gradient."""
        part = await self._method.prepare(self._step, groups)
        self._prompts.update(groups.trained)
        self._parts.append(part)
        if not part.first_groups:
            return
        async with contextlib.aclosing(self._method.mini_batches(part)) as mini_batches:  # type: ignore[type-var]
            first = await anext(mini_batches)
        sequences = skipping.sequences_with_gradient(first.batch, first.loss)
        if sequences and not self._has_kept_one_back:
            # The last call counts the sequences that give no gradient. Given only those, it would compute one of them.
            sequences.remove(min(sequences, key=lambda index: len(first.batch.segments[index].response_ids)))
            self._has_kept_one_back = True
        if sequences:
            await self._add(first, sequences, self._method.first_divisor(part))
            segments = _first_segments(part)
            self._computed.update(id(segments[index]) for index in sequences)

    async def complete(self, groups: StepGroups) -> PreparedStep:
        """Takes the step's whole batch. If a group that came early was dropped since, the step starts over."""
        if self._prompts and self._prompts <= groups.trained.keys():
            late = groups.without(self._prompts)
            if late.trained:
                self._parts.append(await self._method.prepare(self._step, late))
            # A replica that quantizes may have joined in mid-step, which gives the later parts another anchor.
            if len({frozenset(part.batch.columns) for part in self._parts}) == 1:
                return PreparedStep.joined(self._step, groups, self._parts)
        if self._passes:
            await self._backend.discard_gradient()
            self._passes = []
        return await self._method.prepare(self._step, groups)

    async def forward_backward(self, step: PreparedStep, mini_batch: MiniBatch) -> tuple[Metrics, float]:
        """Computes what the gradient lacks of `mini_batch`. Returns the metrics of all of it, and its divisor."""
        if not self._passes:
            return await self._backend.forward_backward(mini_batch.batch, mini_batch.loss), 1.0
        divisor = self._method.first_divisor(step)
        rest = [index for index, segment in enumerate(_first_segments(step)) if id(segment) not in self._computed]
        await self._add(mini_batch, rest, divisor)
        metrics = _merged(self._passes)
        metrics["loss"] /= divisor
        self._passes = []
        return metrics, divisor

    async def _add(self, mini_batch: MiniBatch, sequences: list[int], divisor: float) -> None:
        """Adds these sequences to the gradient, with the mini-batch's divisor taken out of their weights."""
        batch = mini_batch.batch.select(sequences)
        batch = batch.with_columns(loss_weights=batch.columns["loss_weights"] * np.float32(divisor))
        metrics = await self._backend.forward_backward(batch, mini_batch.loss)
        self._passes.append(_Pass(metrics, _computed_tokens(batch, mini_batch.loss)))


def _first_segments(step: PreparedStep) -> list[Segment]:
    return [step.table.segments[index] for index in step.sequences_of(step.first_groups)]


def _computed_tokens(batch: TokenBatch, loss: Loss) -> int:
    tokens = batch.token_indices(skipping.needed_sequences(batch, loss))
    return max(int(batch.columns["loss_mask"][tokens].sum()), 1)


def _merged(passes: list[_Pass]) -> Metrics:
    """A mean that a pass does not report, such as that of a replica with no token in it, is 0 there."""
    merged = {}
    for name in set().union(*(one.metrics for one in passes)):
        values = [one.metrics.get(name, 0.0) for one in passes]
        if name in _SUMMED:
            merged[name] = float(sum(values))
        elif name == "trainer/mfu":
            merged[name] = float(np.average(values, weights=[one.metrics["trainer/seconds"] for one in passes]))
        else:
            merged[name] = float(np.average(values, weights=[one.tokens for one in passes]))
    return merged
