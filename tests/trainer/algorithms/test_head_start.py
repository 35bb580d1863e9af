"""Training on groups as they arrive gives the gradient and the metrics of training on them at once."""

import random

import pytest
import pytest_asyncio
import torch

from baton_trainer.algorithms.advantages.grpo import Grpo
from baton_trainer.algorithms.distillation import Distillation
from baton_trainer.algorithms.head_start import HeadStart
from baton_trainer.algorithms.policy_gradient import PolicyGradient
from baton_trainer.parts import ADVANTAGES
from baton_trainer.types import Group, StepGroups
from tests.support.backend import backend_of
from tests.support.groups import TASK, config, of_turns, trajectory

pytestmark = pytest.mark.asyncio(loop_scope="module")
ARRIVALS = [[4], [1, 5], [0], [6, 2]]  # Groups 3 and 7 come last. Groups 4 and 7 have equal rewards.
ON_ARRIVAL = [name for name in ADVANTAGES if config(advantage={"function": name}).trains_on_arrival]


def made_up_groups():
    chance = random.Random(0)
    groups = {}
    for number in range(8):
        scores = [1, 1, 1] if number in (4, 7) else [1, 0, chance.random()]
        samples = [
            trajectory(score, token_ids=chance.choices(range(3, 250), k=chance.randint(1, 20))) for score in scores
        ]
        if number == 1:
            samples.append(of_turns(0.3, ([0], [5, 6]), ([0, 9], [8])))
        for sample in samples:
            for segment in sample.segments:
                segment.log_probs[:] = [chance.uniform(-6.5, -5) for _ in segment.log_probs]
        groups["", number] = Group(TASK, samples, greedy_scores={"": 1})
    return groups


def step_of(groups, numbers, first):
    return StepGroups({("", number): groups["", number] for number in sorted(numbers)}, [0] * len(numbers), first=first)


class Watched:
    """A backend that notes each gradient and applies none. Its reference and teacher are a little off the policy."""

    def __init__(self, backend):
        self.backend = backend
        self.gradients = []
        self.calls = 0
        self.discard_gradient = backend.discard_gradient

    async def forward(self, batch, role="policy", temperature=1.0):
        return await self.backend.forward(batch, "policy", temperature if role == "policy" else 1.3)

    async def forward_backward(self, batch, loss):
        self.calls += 1
        return await self.backend.forward_backward(batch, loss)

    async def optim_step(self, divisor):
        parameters = self.backend.worker().model.parameters()
        self.gradients.append(torch.cat([weight.grad.full_tensor().flatten() for weight in parameters]) / divisor)
        return await self.backend.optim_step(0, divisor=divisor)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def backend(llama):
    async with backend_of(llama) as backend:
        yield backend


async def train_step(backend, kind, settings, arrivals, whole):
    """Makes the calls that the training loop makes."""
    watched = Watched(backend)
    method = kind(settings, watched, 10)
    head_start = HeadStart(1, method, watched)
    for groups in arrivals:
        await head_start.train_on(groups)
    watched.early_calls = watched.calls
    step = await head_start.complete(whole)
    await method.review(step)
    async for part in method.mini_batches(step):
        metrics, divisor = await head_start.forward_backward(step, part)
        await method.observe(step, part, metrics)
        await method.observe(step, part, await watched.optim_step(divisor))
    watched.row = method.finish(step) | {"advantages": sum(step.mean_advantages().values())}
    del watched.row["tokens/computed"]  # Prompts that begin alike are shared only within a call.
    return watched


def assert_same(found, expected):
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    assert found.row == pytest.approx(expected.row, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "batch", "settings"),
    [
        *((PolicyGradient, {}, {"advantage": {"function": name}}) for name in ON_ARRIVAL),
        *(
            (PolicyGradient, {"mini_batch_prompts": 4}, {"advantage": {"function": name}, "kl": {"coefficient": 0.1}})
            for name in ON_ARRIVAL
        ),
        (PolicyGradient, {"mini_batch_prompts": 4, "ppo_epochs": 2}, {"loss": {"average": "sequence"}}),
        (PolicyGradient, {"anchor": "trainer"}, {"kl": {"coefficient": 0.1, "into": "reward"}}),
        (PolicyGradient, {"mini_batch_prompts": 4}, {"loss": {"function": "gspo", "entropy_bonus": 0.01}}),
        (Distillation, {}, {}),
    ],
)
async def test_each_gradient_is_that_of_the_same_groups_at_once(backend, kind, batch, settings):
    settings = config(batch={"prompts": 8, "max_logprob_gap": None} | batch, **settings)
    groups = made_up_groups()
    first = {("", number) for number in ((0, 1, 3, 4) if settings.batch.mini_batch_prompts else range(8))}
    whole = step_of(groups, range(8), first)
    found = await train_step(backend, kind, settings, [step_of(groups, own, first) for own in ARRIVALS], whole)
    assert found.early_calls >= 2
    assert_same(found, await train_step(backend, kind, settings, [], whole))


async def test_a_group_that_is_dropped_after_it_came_leaves_nothing_in_the_gradient(backend):
    settings = config(batch={"max_logprob_gap": None})
    groups = made_up_groups()
    whole = step_of(groups, [0, 2, 3], set(groups))
    found = await train_step(backend, PolicyGradient, settings, [step_of(groups, [0, 1], set(groups))], whole)
    assert found.early_calls == 1
    assert_same(found, await train_step(backend, PolicyGradient, settings, [], whole))


async def test_only_a_class_that_says_so_gets_a_part_of_a_batch():
    class Centred(Grpo):
        def __call__(self, batch):
            return super().__call__(batch) - batch.scores.mean()

    class Halved(Grpo):
        def of_group(self, scores):
            return super().of_group(scores) / 2

    class OwnMethod(PolicyGradient):
        pass

    assert ON_ARRIVAL == ["grpo", "grpo_passk", "rloo", "remax"]
    assert (Centred.needs_whole_batch, Halved.needs_whole_batch, OwnMethod.needs_whole_batch) == (True, False, True)
