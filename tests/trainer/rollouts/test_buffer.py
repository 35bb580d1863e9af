"""The buffer between generation and training, and validation, on made-up groups."""

import asyncio
import math
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton import BatonError
from baton_trainer.data.mixture import Mixture
from baton_trainer.rollouts import summaries
from baton_trainer.rollouts.buffer import Buffer
from baton_trainer.rollouts.validation import validate
from baton_trainer.types import Group, Trajectory
from tests.support.groups import TASK, config, group, trajectory


def buffer_of(settings, generate_group, size=1000):
    """`generate_group` gets the position in its dataset. Prompts have lengths 0, 7, 4, 1, 8 and so on."""
    settings.steps = 100
    mixture = Mixture(settings, dict.fromkeys(settings.sources, size))
    return Buffer(
        settings, mixture, lambda place, version: generate_group(place[1], version), lambda place: place[1] * 7 % 10
    )


@pytest.mark.parametrize("max_staleness", [1, 3])
async def test_steps_go_on_within_the_bound_when_most_groups_are_filtered_and_one_is_slow(max_staleness):
    release = asyncio.Event()

    async def generate_group(position, version):
        await (release.wait() if position == 0 else asyncio.sleep(0))
        return group(1, position % 10 > 0, versions=(version, buffer.versions.latest))

    settings = config(
        max_staleness=max_staleness, slow_groups="drop", batch={"prompts": 2}, filter={"equal_rewards": True}
    )
    buffer, dropped = buffer_of(settings, generate_group), {}
    for step in range(12):
        buffer.advance(version=100 + step, step=step)
        if step == 6:
            release.set()
        batch = await asyncio.wait_for(buffer.take(), 10)
        assert [position % 10 for _, position in batch.trained] == [0, 0]
        assert all(step - (min(each.versions) - 100) <= max_staleness for each in batch.trained.values())
        dropped |= {position: reason for (_, position), (_, reason) in batch.dropped.items()}
    await buffer.close()
    assert (dropped[0], dropped[1]) == ("stale", "filtered")


async def nothing():
    pass


async def steps_with_random_delays(seed, **settings):
    """Twelve steps. A group takes a log-normal number of turns of the event loop, and has as many tokens."""
    chance = random.Random(seed)

    async def generate_group(place, version):
        for _ in range(length := 1 + int(chance.lognormvariate(3, 1.5))):
            await asyncio.sleep(0)
        return group(1, chance.random() < 0.2, versions=(version,), token_ids=[5] * length)

    settings, steps = config(steps=12, **settings), []
    buffer = Buffer(settings, Mixture(settings, dict.fromkeys(settings.sources, 1000)), generate_group, None)
    for step in range(12):
        buffer.advance(100 + step, step)
        async with asyncio.timeout(10):
            early = [prompt async for part in buffer.arriving(0.1, nothing) for prompt in part.trained]
            steps.append(await buffer.take())
        assert len(set(early)) == len(early) < len(steps[-1].trained)
        assert set(early) <= steps[-1].trained.keys()
        steps[-1].early = early
    await buffer.close()
    return steps


@given(
    st.integers(), st.integers(0, 3), st.integers(1, 5), st.integers(1, 5), st.booleans(), st.booleans(), st.booleans()
)
def test_no_group_is_dropped_for_being_slow_and_none_is_too_old(seed, bound, prompts, mini, filtered, mixed, carries):
    settings = {"batch": {"prompts": prompts, "mini_batch_prompts": mini}, "filter": {"equal_rewards": filtered}}
    settings["datasets"] = {"a": {"ratio": 3}, "b": {"ratio": 2}} if mixed else {}
    settings["max_staleness"] = bound
    if carries and bound:
        settings |= {"slow_groups": "carry", "max_carry": 4}
        bound = 4
    for number, step in enumerate(asyncio.run(steps_with_random_delays(seed, **settings))):
        assert (len(step.trained), len(step.first)) == (prompts, min(mini, prompts))
        assert all(number - (min(own.versions) - 100) <= bound for own in step.trained.values())
        assert {reason for _, reason in step.dropped.values()} <= {"filtered"}


@pytest.mark.parametrize("max_staleness", [0, 1])
async def test_the_first_mini_batch_does_not_depend_on_when_groups_arrive(max_staleness):
    settings = {"max_staleness": max_staleness, "batch": {"prompts": 8, "mini_batch_prompts": 3}}
    runs = [await steps_with_random_delays(seed, **settings) for seed in range(3)]
    assert len({tuple(step.early) for run in runs for step in run[:1]}) == 3
    for run in runs:
        assert set().union(*(step.first for step in run)) == {("", place) for place in range(96) if place % 8 < 3}


@pytest.mark.parametrize(
    "settings", [{"batch": {"train_on_arrival": False}}, {"advantage": {"function": "reinforce_plus_plus"}}]
)
async def test_nothing_comes_early_where_the_whole_batch_is_needed(settings):
    steps = await steps_with_random_delays(0, **settings)
    assert not any(step.early or step.first for step in steps)


async def test_a_carried_group_holds_up_no_step_until_max_carry_and_is_then_trained():
    release = asyncio.Event()

    async def generate_group(position, version):
        await (release.wait() if position == 0 else asyncio.sleep(0))
        return group(1, 0, versions=(version, buffer.versions.latest), token_ids=(5, 6, 7, 8))

    async def let_it_end():
        if step == 3:
            for _ in range(50):  # Every other group ends meanwhile.
                await asyncio.sleep(0)
            release.set()

    buffer = buffer_of(config(slow_groups="carry", max_carry=3, batch={"prompts": 2}), generate_group)
    steps = []
    for step in range(4):
        buffer.advance(100 + step, step)
        steps.append(await asyncio.wait_for(buffer.take(let_it_end), 10))
    await buffer.close()
    assert [[position for _, position in step.trained] for step in steps] == [[1, 2], [3, 4], [5, 6], [0, 7]]
    assert steps[3].ages == [3, 1]
    assert not any(step.dropped for step in steps)
    metrics = summaries.age_metrics(steps[3], buffer.versions.step_of, 3, 1)
    assert (metrics["groups/carried"], metrics["staleness/carried_tokens"]) == (1, 1 / 8)


async def test_a_synchronous_run_carries_no_group():
    assert config(slow_groups="carry", max_staleness=0).max_age == 0
    steps = await steps_with_random_delays(0, slow_groups="carry", max_staleness=0, batch={"prompts": 8})
    assert {age for step in steps for age in step.ages} == {0}


async def test_dropping_loses_the_long_responses_and_the_metrics_show_it():
    steps = await steps_with_random_delays(0, slow_groups="drop", batch={"prompts": 8})
    rows = [summaries.step_metrics(step) for step in steps if step.dropped]
    assert rows
    assert all(row["dropped/response/length"] > row["response/length"] for row in rows)


async def test_a_group_that_grew_old_in_the_buffer_is_dropped_when_it_is_taken():
    async def generate_group(position, version):
        return group(1, 0, versions=(version,))

    buffer = buffer_of(config(max_staleness=1, batch={"prompts": 1}), generate_group)
    buffer.advance(100, 0)
    assert (await buffer.take()).ages == [0]
    buffer.advance(102, 2)
    batch = await buffer.take()
    assert (batch.ages, [reason for _, reason in batch.dropped.values()]) == ([0], ["stale"])
    await buffer.close()


async def test_a_slow_group_is_trained_on_before_younger_ones_that_arrived_earlier():
    release = asyncio.Event()

    async def generate_group(position, version):
        if position == 1:
            await release.wait()
        return group(1, 0, versions=(version,))

    buffer = buffer_of(config(max_staleness=2, batch={"prompts": 1}), generate_group)
    for step in range(2):
        buffer.advance(100 + step, step)
        await buffer.take()
    await asyncio.sleep(0)  # Position 3 has run, on version 101.
    release.set()
    buffer.advance(102, 2)
    await asyncio.wait_for(buffer._changed.until(lambda: not buffer.is_generating, None), 10)
    batch = await buffer.take()
    assert (list(batch.trained), batch.ages) == ([("", 1)], [2])
    await buffer.close()


async def test_if_every_group_is_filtered_the_run_stops_and_says_why():
    async def generate_group(position, version):
        return group(0, 0)

    buffer = buffer_of(config(filter={"low": 0.01}), generate_group)
    buffer.advance(1, 0)
    with pytest.raises(BatonError, match=r"in a row were dropped, the last as filtered with rewards \[0, 0\]"):
        await asyncio.wait_for(buffer.take(), 10)
    await buffer.close()


async def test_each_step_keeps_the_ratio_although_one_dataset_is_mostly_filtered():
    async def generate_group(place, version):
        return group(1, place[0] == "b" and place[1] % 4 > 0, versions=(version,))

    datasets = {"a": {"ratio": 3}, "b": {"ratio": 2}}
    settings = config(datasets=datasets, steps=10, batch={"prompts": 4}, filter={"equal_rewards": True})
    buffer, counts = Buffer(settings, Mixture(settings, {"a": 7, "b": 3}), generate_group, None), []
    for step in range(10):
        buffer.advance(100 + step, step)
        names = [name for name, _ in (await buffer.take()).trained]
        counts.append((names.count("a"), names.count("b")))
    await buffer.close()
    assert counts == [(3, 1), (3, 1), (2, 2), (2, 2), (2, 2)] * 2


def test_a_mixture_runs_until_its_last_dataset_has_made_its_passes():
    settings = config(datasets={"a": {"ratio": 3}, "b": {"ratio": 2}}, epochs=2, batch={"prompts": 4})
    mixture = Mixture(settings, {"a": 3, "b": 10})
    assert mixture.quota(0, mixture.total_steps - 1)["b"] < 20 <= mixture.quota(0, mixture.total_steps)["b"]


async def test_the_longest_prompts_of_each_step_start_first():
    started = []

    async def generate_group(position, version):
        started.append(position * 7 % 10)
        return group(1, 0)

    buffer = buffer_of(config(batch={"prompts": 3, "longest_first": True}), generate_group)
    buffer.advance(1, 0)
    await buffer.take()
    await buffer.close()
    assert started == [7, 4, 0, 8, 5, 1]


async def test_a_validation_that_met_two_versions_is_run_again():
    versions = iter([1, 2, 2, 2])

    async def generate_group(task, settings, min_version):
        version = next(versions)
        return group(1, 0, 0, 0, versions=(version,))

    class Rows(list):
        def sets_of(self, index):
            return ()

    environments = {"": SimpleNamespace(validation_group=generate_group)}
    result = await validate(config(validation={"samples": 4}), {"": Rows([TASK, TASK])}, environments, 1)
    assert result.version == 2
    assert [result.metrics[f"pass@{k}"] for k in (1, 2, 4)] == [0.25, 1 - math.comb(3, 2) / math.comb(4, 2), 1]


@pytest.mark.parametrize(("wrong", "mean"), [(0, 0.25), (-1, -0.5)])
def test_a_held_out_sample_without_a_reward_counts_as_the_worst(wrong, mean):
    samples = [trajectory(1, accuracy=1), trajectory(wrong, accuracy=0), trajectory(None), Trajectory.failed("oops")]
    metrics = summaries.validation_metrics([Group(TASK, samples)])
    assert [metrics[name] for name in ("reward/mean", "reward/accuracy/mean", "pass@1")] == [mean, 0.25, 0.25]


async def test_the_replicas_get_a_turn_only_when_a_batch_is_not_whole():
    has_turn, turns = asyncio.Event(), []

    async def generate_group(position, version):
        await has_turn.wait()
        return group(1, 0, versions=(version,))

    async def give_turn():
        turns.append(step)
        has_turn.set()

    buffer = buffer_of(config(max_staleness=1, batch={"prompts": 2}), generate_group)
    for step in range(4):
        buffer.advance(100 + step, step)
        assert len((await asyncio.wait_for(buffer.take(give_turn), 10)).trained) == 2
        has_turn.clear()
    await buffer.close()
    assert turns == [0, 2]
