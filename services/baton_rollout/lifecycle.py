"""A replica's one state, and the table of all the ways in which it may change."""

from enum import StrEnum

from baton.types import ReplicaState


class State(StrEnum):
    """What a replica is doing with its engine. Requests enter the engine only while it is `SERVING`."""

    STARTING = "starting"
    SERVING = "serving"
    COMMITTING = "committing"  # New requests wait while the engine takes a new version.
    FALLING_ASLEEP = "falling asleep"
    ASLEEP = "asleep"  # The engine's memory is free.
    WAKING = "waking"
    RECOVERING = "recovering"  # A new engine is taking the place of one that failed.
    STOPPED = "stopped"


class Event(StrEnum):
    """What makes a replica change its state."""

    ENGINE_READY = "engine ready"
    ENGINE_FAILED = "engine failed"  # It died, stalled, failed to load, or was quarantined.
    COMMIT_BEGAN = "commit began"
    COMMIT_ENDED = "commit ended"
    SLEEP_BEGAN = "sleep began"
    MEMORY_FREED = "memory freed"
    SLEEP_ENDED = "sleep ended"
    SHUTDOWN = "shutdown"


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.STARTING: {
        Event.ENGINE_READY: State.SERVING,
        Event.SLEEP_BEGAN: State.FALLING_ASLEEP,
        Event.SHUTDOWN: State.STOPPED,
    },
    State.SERVING: {
        Event.COMMIT_BEGAN: State.COMMITTING,
        Event.SLEEP_BEGAN: State.FALLING_ASLEEP,
        Event.ENGINE_FAILED: State.RECOVERING,
        Event.SHUTDOWN: State.STOPPED,
    },
    State.COMMITTING: {
        Event.COMMIT_ENDED: State.SERVING,
        Event.ENGINE_FAILED: State.RECOVERING,
        Event.SHUTDOWN: State.STOPPED,
    },
    State.FALLING_ASLEEP: {Event.MEMORY_FREED: State.ASLEEP, Event.SHUTDOWN: State.STOPPED},
    State.ASLEEP: {Event.SLEEP_ENDED: State.WAKING, Event.SHUTDOWN: State.STOPPED},
    State.WAKING: {
        Event.ENGINE_READY: State.SERVING,
        Event.SLEEP_BEGAN: State.FALLING_ASLEEP,
        Event.SHUTDOWN: State.STOPPED,
    },
    State.RECOVERING: {
        Event.ENGINE_READY: State.SERVING,
        Event.SLEEP_BEGAN: State.FALLING_ASLEEP,
        Event.SHUTDOWN: State.STOPPED,
    },
    State.STOPPED: {},
}

# What `status` says in each state, of a replica whose weights the fleet accepts. Requests wait for one that reports
# `sleeping`, so an engine that fails in its sleep is replaced without leaving these states.
REPORTED: dict[State, ReplicaState] = {
    State.STARTING: ReplicaState.STARTING,
    State.SERVING: ReplicaState.SERVING,
    State.COMMITTING: ReplicaState.SERVING,
    State.FALLING_ASLEEP: ReplicaState.SLEEPING,
    State.ASLEEP: ReplicaState.SLEEPING,
    State.WAKING: ReplicaState.SLEEPING,
    State.RECOVERING: ReplicaState.RECOVERING,
    State.STOPPED: ReplicaState.DRAINING,
}


def state_after(state: State, event: Event) -> State:
    if event not in TRANSITIONS[state]:
        raise RuntimeError(f"a replica that is {state} has no transition for '{event}'")
    return TRANSITIONS[state][event]
