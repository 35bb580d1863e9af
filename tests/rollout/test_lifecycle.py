"""The table of a replica's states, and a real replica's ways through it."""

import asyncio
import contextlib
import itertools
from pathlib import Path

import pytest

from baton import BatonError
from baton.runtime import phases
from baton_rollout.config import ReplicaConfig
from baton_rollout.demands import FleetDemands
from baton_rollout.lifecycle import REPORTED, TRANSITIONS, Event, State, state_after
from tests.support import models
from tests.support.lone_replica import lone_replica
from tests.support.waiting import until

PROMPT = [0, 11, 12]


def reachable_from(state, without=None):
    found = {state}
    for _ in State:
        for known in list(found):
            found.update(after for event, after in TRANSITIONS[known].items() if event is not without)
    return found


def test_a_transition_that_the_table_lacks_is_an_error():
    for state, event in itertools.product(State, Event):
        if event in TRANSITIONS[state]:
            assert state_after(state, event) is not state
        else:
            with pytest.raises(RuntimeError, match=f"is {state} has no transition for '{event}'"):
                state_after(state, event)


def test_only_a_shutdown_keeps_a_replica_from_serving_again():
    assert reachable_from(State.STARTING) == set(State)
    assert reachable_from(State.STOPPED) == {State.STOPPED}
    for state in set(State) - {State.STOPPED}:
        assert state_after(state, Event.SHUTDOWN) is State.STOPPED
        assert State.SERVING in reachable_from(state)


def test_an_engine_that_failed_or_slept_serves_only_once_it_is_ready_again():
    for state in (State.STARTING, State.RECOVERING, State.FALLING_ASLEEP):
        assert State.SERVING not in reachable_from(state, without=Event.ENGINE_READY)


def test_the_manual_shows_the_table():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    for state in set(State) - {State.STOPPED}:
        changes = [f"{event}: {after}" for event, after in TRANSITIONS[state].items() if event is not Event.SHUTDOWN]
        assert f"| {state} | `{REPORTED[state]}` | {'; '.join(changes)} |" in manual


@pytest.mark.parametrize(
    ("demands", "version", "awake", "asleep"),
    [
        (FleetDemands(0, None), 0, "serving", "sleeping"),
        (FleetDemands(None, ""), 0, "starting", "starting"),
        (FleetDemands(0, ""), 0, "starting", "sleeping"),
        (FleetDemands(0, "own"), 0, "serving", "sleeping"),
        (FleetDemands(0, "other"), 0, "quarantined", "sleeping"),
        (FleetDemands(5, "other"), 5, "serving", "sleeping"),
        (FleetDemands(5, "own"), 4, "catching_up", "catching_up"),
        (FleetDemands(5, "own", "it departs"), 4, "catching_up", "catching_up"),
        (FleetDemands(5, "own", "it departs"), 5, "quarantined", "sleeping"),
    ],
)
def test_the_report_says_why_the_fleet_does_not_accept_the_weights(demands, version, awake, asleep):
    assert demands.reported_state(REPORTED[State.SERVING], version, "own") == awake
    assert demands.reported_state(REPORTED[State.ASLEEP], version, "own") == asleep
    assert demands.reported_state(REPORTED[State.RECOVERING], version, "own") == "recovering"


@contextlib.contextmanager
def states_entered():
    entered = []

    def listen(phase, state):
        if phase == "replica state":
            entered.append(state)

    phases.listeners.append(listen)
    try:
        yield entered
    finally:
        phases.listeners.remove(listen)


async def test_a_replica_goes_through_an_update_a_sleep_and_a_quarantine(llama):
    with states_entered() as entered:
        async with lone_replica(llama, ReplicaConfig(engine="transformers")) as lone:
            replica = lone.replica
            await lone.update(models.load(llama))
            replica.sleep_orders.give(600)
            replica.changed.notify()
            await until(lambda: replica.status().asleep)
            await lone.update(models.load(llama))
            waiting = asyncio.create_task(lone.generate(PROMPT, max_tokens=2))
            replica.sleep_orders.give(0)
            replica.changed.notify()
            assert [span.version for span in (await waiting).spans] == [2]
            replica.set_quarantine("it departs")
            await until(lambda: replica.reported_state == "quarantined")
    assert entered == [
        *["serving", "committing", "serving"],
        *["falling asleep", "asleep", "waking", "serving"],
        *["recovering", "serving", "stopped"],
    ]


async def test_a_commit_does_not_bring_back_an_engine_that_was_given_up_meanwhile(llama, monkeypatch):
    async with lone_replica(llama, ReplicaConfig(engine="transformers")) as lone:
        loop = asyncio.get_running_loop()

        def quarantine_once(tensors):
            del phases.alterations["snapshot tensors"]
            loop.call_soon_threadsafe(lone.replica.set_quarantine, "it departs")
            return tensors

        monkeypatch.setattr(phases, "alterations", {"snapshot tensors": quarantine_once})
        with states_entered() as entered:
            with pytest.raises(BatonError, match="stopped during the commit"):
                await lone.update(models.load(llama))
            await until(lambda: lone.replica.reported_state == "quarantined")
        assert entered == ["committing", "recovering", "serving"]
