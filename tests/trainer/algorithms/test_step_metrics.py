"""What a step computes and reports when samples are skipped, and its model FLOPs utilization."""

import contextlib

import numpy as np
import pytest

from baton import BatonError
from baton_trainer.algorithms.distillation import Distillation
from baton_trainer.algorithms.policy_gradient import PolicyGradient
from baton_trainer.backend.ranks import RankBackend
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainerConfig
from baton_trainer.types import Group, StepGroups
from tests.support.backend import NO_COORDINATOR, backend_of
from tests.support.groups import TASK, config, group, of_turns, trajectory
from tests.support.local_rank import in_process

ANY_GAP = {"max_logprob_gap": None}


async def train_step(backend, groups, kind=PolicyGradient, **settings):
    """Returns the step's metrics, from the calls that the training loop makes."""
    method = kind(config(**settings), backend, 10)
    step = await method.prepare(1, StepGroups(dict(enumerate(groups)), [0] * len(groups)))
    await method.review(step)
    async for part in method.mini_batches(step):
        await method.observe(step, part, await backend.forward_backward(part.batch, part.loss))
        await method.observe(step, part, await backend.optim_step(part.learning_rate, part.loss.role))
    return method.finish(step)


def forward_sizes(backend):
    """Returns a list that gets the number of sequences of each of the policy's forward passes."""
    sizes, forward = [], backend.forward

    async def counted(batch, role="policy", temperature=1.0):
        if role == "policy":
            sizes.append(len(batch))
        return await forward(batch, "policy", temperature)

    backend.forward = counted
    return sizes


async def test_a_row_counts_skipped_samples_once_however_many_epochs_there_are(llama):
    groups = [group(1, 0, token_ids=[5, 6]), group(1, 1, 1, token_ids=[7, 8, 9])]
    async with backend_of(llama) as backend:
        row = await train_step(backend, groups, batch=ANY_GAP | {"ppo_epochs": 2})
    assert (row["samples/skipped"], row["tokens/total"], row["tokens/computed"]) == (3, 2 * 4 + 3 * 5, 3)
    assert not [name for name in row if "trainer/" in name]


@pytest.mark.parametrize(
    ("kind", "settings", "sizes"),
    [
        (PolicyGradient, {}, [3]),
        (PolicyGradient, {"loss": {"function": "gspo"}}, [3, 3]),
        (PolicyGradient, {"loss": {"entropy_bonus": 0.1}}, [5]),
        (PolicyGradient, {"kl": {"coefficient": 0.1, "into": "reward"}}, [5]),
        (Distillation, {}, [5]),
    ],
)
async def test_the_anchor_and_gspos_ratios_leave_out_what_nothing_needs(llama, kind, settings, sizes):
    two_segments = of_turns(1, ([0], [5, 6]), ([0, 9], [8]))
    groups = [group(1, 1), Group(TASK, [two_segments, trajectory(0)])]
    async with backend_of(llama) as backend:
        found = forward_sizes(backend)
        row = await train_step(backend, groups, kind, batch=ANY_GAP | {"anchor": "trainer"}, **settings)
    assert found == sizes
    assert row["ratio/first"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("anchor", ["rollout", "trainer"])
async def test_a_gap_in_the_few_computed_tokens_stops_the_run_only_if_the_whole_batch_has_it(llama, anchor):
    groups = [group(1, 0, token_ids=[5]), group(1, 1, token_ids=range(10, 59))]
    async with backend_of(llama) as backend:
        method = PolicyGradient(config(), backend, 10)
        batch = (await method.prepare(1, StepGroups(dict(enumerate(groups)), [0, 0]))).batch
        exact = np.split(await backend.forward(batch), batch.offsets[1:-1])
        samples = [sample for own in groups for sample in own.trajectories]
        for sample, log_probs in zip(samples, exact, strict=True):
            sample.segments[0].log_probs[:] = log_probs - (len(log_probs) == 1)
        with pytest.raises(BatonError, match=r"0\.02 from the rollout's"):
            await train_step(backend, groups, batch={"anchor": anchor, "max_logprob_gap": 0.01})
        row = await train_step(backend, groups, batch={"anchor": anchor, "max_logprob_gap": 0.3})
    assert row["logprob_gap/mean"] == pytest.approx(2 / 100, abs=1e-4)


class TwoRanksOnGpus:
    """One real rank that takes both shares in turn. Each share reports half a second at a card's peak."""

    def __init__(self, role, spec):
        self._rank = in_process(NO_COORDINATOR)(role, spec)

    def __getattr__(self, name):
        return getattr(self._rank, name)

    def __len__(self):
        return 2

    async def on_each(self, method, shares, *arguments):
        answers = [(await self._rank.on_each(method, [share], *arguments))[0] for share in shares]
        return [answer | {"seconds_at_peak": 0.5} for answer in answers] if method == "forward_backward" else answers


async def test_mfu_is_the_policys_time_at_peak_over_the_time_that_it_took(llama):
    """The policy's two mini-batches take 1 s and 9 s, and the critic's 2 s each."""
    ticks = iter([0, 1, 10, 19, 20, 22, 30, 32])
    spec = BackendSpec(str(llama), TrainerConfig(dtype="float32"), needs_critic=True)
    with contextlib.closing(RankBackend(spec, TwoRanksOnGpus, clock=lambda: next(ticks))) as backend:
        await backend.start()
        settings = {"advantage": {"function": "gae"}, "batch": ANY_GAP | {"mini_batch_prompts": 1}}
        row = await train_step(backend, [group(1, 0), group(0, 1)], **settings)
    assert {name: row[name] for name in row if "trainer/" in name or "peak" in name} == {
        "trainer/mfu": pytest.approx(1 / 10)
    }
