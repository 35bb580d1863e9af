"""The simulation in `benchmarks/simulation`, at a small size, so that it keeps up with the loop and the balancer."""

import asyncio
import dataclasses

import pytest

from benchmarks.simulation.automatic import automatic_split
from benchmarks.simulation.clock import VirtualLoop, now
from benchmarks.simulation.engine import BlockEngine, EngineCounts, Sequence
from benchmarks.simulation.node import Split, all_splits, costs_of
from benchmarks.simulation.runs import simulate
from benchmarks.simulation.workloads import BLOCK

SMALL = {"steps": 2, "batch": {"prompts": 2}}


def test_the_virtual_clock_jumps_over_a_sleep():
    async def sleep_for_a_day():
        await asyncio.sleep(86_400)
        return now()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(sleep_for_a_day()) == pytest.approx(86_400)


def test_a_preempted_request_computes_again_what_was_evicted():
    costs = dataclasses.replace(costs_of(Split(2, 6)), cache_blocks=101)
    counts = EngineCounts()
    engine = BlockEngine(costs, counts)
    engine.waiting.extend(Sequence(number, row=0, sample=number, prompt=1, own=0, left=70) for number in (1, 2))
    ended = []
    while engine:
        engine.begin_tick()
        ended += engine.end_tick()
    assert [(sequence.attempt, sequence.generated) for sequence in ended] == [(1, 70), (2, 70)]
    assert counts.preemptions == 1
    # The cache is full at 50 blocks each. The first request then takes 20 of the second's.
    prompt = costs.serving.prefill_seconds(BLOCK)
    evicted = costs.serving.prefill_seconds(20 * BLOCK, cached=31 * BLOCK)
    assert counts.prefill_seconds == pytest.approx(prompt + evicted)


@pytest.mark.parametrize(
    ("workload", "split"), [("maths", Split(4, 1, 4)), ("tail", Split(8, 2, 4)), ("agents", Split(4, 2, 4))]
)
def test_a_run_takes_longer_than_its_work_and_keeps_to_its_staleness(workload, split):
    outcome = simulate(workload, split, **SMALL)
    assert outcome.step_seconds > outcome.needed_seconds > 0
    assert 0 < outcome.training_share + outcome.decode_share + outcome.prefill_share <= 1
    assert outcome.max_age <= 1
    assert (outcome.handovers > 0) == (split.kind != "apart")


def test_lent_gpus_train_while_the_last_groups_are_generated():
    on_policy = {"steps": 2, "max_staleness": 0}
    early = simulate("tail", Split(4, 4, 2), batch={"prompts": 8}, **on_policy)
    late = simulate("tail", Split(4, 4, 2), batch={"prompts": 8, "train_on_arrival": False}, **on_policy)
    assert early.step_seconds < late.step_seconds
    assert early.max_age == 0


def test_the_automatic_split_is_the_one_that_the_simulation_finds_fastest():
    split = automatic_split("tail")
    assert split in all_splits()
    assert split == Split(ranks=4, replicas=2, tensor_parallel=4)


def test_a_run_is_the_same_each_time():
    assert simulate("tail", Split(4, 2, 2), **SMALL) == simulate("tail", Split(4, 2, 2), **SMALL)
