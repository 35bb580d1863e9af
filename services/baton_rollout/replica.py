"""A replica's engine and its state. The engine only ever serves one whole version.

Whatever goes wrong with it (a failed load, a death, a stall), recovery is the same: return the requests
for a retry, start a new engine, and load the current weights.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable

from baton import wire
from baton.clients.fleet import SleepOrders
from baton.errors import BatonError, Code, one_line
from baton.runtime import events, phases, tasks
from baton.runtime.limits import timeouts
from baton.serving.load import SPARE_REQUESTS
from baton.types import Interrupt, ReplicaState
from baton.v1 import common_pb2
from baton.weights.capturing import lora
from baton.weights.snapshot.layout import Layout
from baton_rollout.demands import FleetDemands
from baton_rollout.engines import Engine, EngineListener, cannot_update, require_all_loaded
from baton_rollout.jobs import Jobs
from baton_rollout.lifecycle import REPORTED, Event, State, state_after
from baton_rollout.served_model import ServedModel
from baton_rollout.snapshot import Snapshot
from baton_rollout.store import SnapshotStore

log = logging.getLogger(__name__)

_ENGINE_LOST = "its engine stopped during the commit"
_MAPPING_POLL_SECONDS = 0.02


class Replica:
    """Starts, updates, sleeps and replaces one engine. Its `state` changes only by the table in `lifecycle.py`."""

    def __init__(
        self,
        identity: common_pb2.ReplicaStatus,
        model: ServedModel,
        store: SnapshotStore,
        make_engine: Callable[[EngineListener], Engine],
        floor: int | None,
        check_reload: bool = False,
    ) -> None:
        """`floor` is the lowest weight version that may be served. While it is None, nothing is served."""
        self.state = State.STARTING
        self.identity = identity
        self.store = store
        self.jobs = Jobs(model, self.refusal)
        self.demands = FleetDemands(floor, base_digest="" if floor is None else None)
        self.sleep_orders = SleepOrders()
        self.changed = tasks.Signal()
        # This lock keeps a weight buffer from being overwritten while the engine loads from it.
        self.engine_lock = asyncio.Lock()
        self._model = model
        self._make_engine = make_engine
        self._must_check_reload = check_reload
        self._engine: Engine | None = None  # An engine is here only once it has started.
        self._engine_exit = contextlib.AsyncExitStack()  # This closes the latest engine, started or not.
        self._batch_size = 0
        self._tokenless_engines = 0
        self._tokens_before = 0

    @property
    def reported_state(self) -> ReplicaState:
        return self.demands.reported_state(REPORTED[self.state], self.jobs.version, self.identity.base_digest)

    @property
    def quarantine(self) -> str:
        """Why the replica must not serve the weights that it holds, if it must not."""
        if self.demands.rejects_files(self.jobs.version, self.identity.base_digest):
            return f"its files of model {self._model.source.name!r} are not those that the fleet started from"
        return self.demands.quarantine

    @property
    def dtype(self) -> str:
        return str(self._model.dtype).removeprefix("torch.")

    @property
    def can_force_tokens(self) -> bool:
        return self._engine is not None and self._engine.can_force_tokens

    def refusal(self, is_comparison: bool) -> str | None:
        state = self.reported_state
        if state is ReplicaState.SERVING or (is_comparison and state is ReplicaState.QUARANTINED):
            return None
        return f"replica {self.identity.id} is {state}"

    def status(self) -> common_pb2.ReplicaStatus:
        reported_state = self.reported_state
        status = common_pb2.ReplicaStatus(
            state=reported_state,
            version=self.jobs.version,
            global_steps=self.jobs.global_steps,
            in_flight=len(self.jobs),
            load_tokens=sum(load.tokens for load in self.jobs.loads.values()),
            tokens_generated=self.jobs.tokens_generated,
            max_requests=self._batch_size + SPARE_REQUESTS,
            decoding=self.jobs.decoding,
            paused=reported_state is ReplicaState.SERVING and self.state is State.COMMITTING,
            layout_digest=self.store.layout.digest,
            asleep=self.state is State.ASLEEP,
            sleep_order=self.sleep_orders.number,
            floor=self.demands.floor or 0,
            quarantine=self.quarantine,
        )
        status.MergeFrom(self.identity)
        return status

    def raise_floor(self, floor: int) -> None:
        if self.demands.floor is None or floor > self.demands.floor:
            self.demands.floor = floor
            self.changed.notify()

    def expect_base(self, digest: str) -> None:
        if digest and digest != self.demands.base_digest:
            self.demands.base_digest = digest
            self.changed.notify()
            if self.quarantine and not self.demands.floor:
                log.error("it serves nothing before an update: %s", self.quarantine)

    def set_quarantine(self, cause: str) -> None:
        """With a cause, the replica stops serving and loads its weights into a new engine. Without, it serves again."""
        self.demands.quarantine = cause
        if cause and self._is_engine_running:
            self._give_up_engine(cause)
        self.changed.notify()

    def on_sleep_order(self, order: common_pb2.SleepOrder) -> None:
        if self.sleep_orders.adopt(order):
            self.changed.notify()

    async def run(self) -> None:
        """Keeps an engine running until cancelled. Raises if an engine cannot start."""
        try:
            while True:
                # No engine starts while the replica is told to sleep, since the trainer is using the GPU memory.
                if self._is_told_to_sleep or self.state is State.FALLING_ASLEEP:
                    await self._sleep_without_engine()
                async with self.engine_lock:
                    await self._start_engine()
                await self._watch_engine()
        finally:
            self._advance(Event.SHUTDOWN)
            self.jobs.hand_back_all(f"replica {self.identity.id}: it is shutting down")

    async def close(self) -> None:
        self._engine = None
        self.changed.notify()
        await self._engine_exit.aclose()

    async def why_adapter_is_refused(self, adapter: Layout) -> str | None:
        if not adapter.base_checksum:
            return None
        ranks = lora.ranks_in(adapter, self.store.layout, self._model.expert_matrices)
        engine = self._engine
        if engine is None and self._is_sleeping:
            return None  # With no engine to ask, the LoRA adapter is accepted now, and checked when the replica wakes.
        if engine is None:
            raise BatonError("its engine is starting", Code.TRANSFER_FAILED)
        reason = engine.why_adapter_is_refused(ranks) or engine.base_weights.why_unreadable
        if reason:
            return reason
        if await engine.base_weights.checksum != adapter.base_checksum:
            return f"the weights under the adapter are not those of its model, {self._model.source.name!r}"
        return None

    async def require_servable(self, layout: Layout) -> None:
        reason = await self.why_adapter_is_refused(layout)
        if reason:
            raise BatonError(f"it cannot apply the adapter: {reason}", Code.REFUSED)

    async def prepare_engine(self, snapshot: Snapshot) -> None:
        """Has the engine page-lock the snapshot's slot while it still serves, so that the commit's pause need not.

        A failure here fails nothing, since the load would do the same work, and knows how to recover.
        """
        engine = self._engine
        if engine is None:
            return

        async def until_mapped() -> bool:
            while not await asyncio.wait_for(engine.has_mapped(snapshot), timeouts().stall):
                await self.changed.next(_MAPPING_POLL_SECONDS)
            return True

        try:
            await tasks.race(until_mapped(), self.changed.until(lambda: self._engine is not engine, timeouts().load))
        except Exception as error:
            log.warning("its engine could not prepare for version %d: %r", snapshot.info.version, error)

    async def commit(self, version: int, interrupt: Interrupt) -> float:
        """Switches to the received and verified weights. Returns the seconds that the engine was paused."""
        async with self.engine_lock:
            snapshot = await self.store.in_thread(self.store.require_sealed, version)
            await self.require_servable(snapshot.layout)
            if self._is_sleeping:  # A sleeping engine loads the new weights when it wakes.
                await self.store.in_thread(self.store.promote, version)
                self._take_version()
                return 0.0
            if self.state is not State.SERVING:
                raise BatonError(f"it is {self.reported_state}", Code.TRANSFER_FAILED)
            self._advance(Event.COMMIT_BEGAN)
            try:
                return await tasks.race(self._swap_weights(snapshot, interrupt), self._engine_loss())
            except Exception as error:
                cause = "it timed out" if isinstance(error, TimeoutError) else one_line(error)
                if self._is_engine_running:
                    self._give_up_engine(f"loading version {version} failed: {cause}")
                message = f"{cause}; it restarts its engine on version {self.store.version}"
                # The weight store already holds the new version, so the restarted engine may still load it.
                if self.store.version == version:
                    raise BatonError(message, Code.OUTCOME_UNKNOWN) from error
                refused = isinstance(error, BatonError) and error.code is Code.REFUSED
                raise BatonError(message, Code.REFUSED if refused else Code.TRANSFER_FAILED) from error

    @property
    def _is_engine_running(self) -> bool:
        return REPORTED[self.state] is ReplicaState.SERVING

    @property
    def _is_sleeping(self) -> bool:
        return REPORTED[self.state] is ReplicaState.SLEEPING

    @property
    def _is_told_to_sleep(self) -> bool:
        return self.sleep_orders.keeps_asleep(self.identity)

    def _advance(self, event: Event) -> None:
        """The one place where the state changes, and with it whether requests may enter the engine."""
        self.state = state_after(self.state, event)
        phases.reach("replica state", self.state)
        if self.state is State.SERVING:
            assert self._engine is not None
            self._take_version()
            self.jobs.open_admission(self._engine)
        else:
            self.jobs.close_admission()
        self.changed.notify()

    async def _swap_weights(self, snapshot: Snapshot, interrupt: Interrupt) -> float:
        engine = self._engine
        assert engine is not None
        if interrupt is Interrupt.DRAIN:
            await self.jobs.changed.until(lambda: not self.jobs.running, timeouts().drain)
        async with asyncio.timeout(timeouts().stall):
            await engine.pause()
        paused_at = time.monotonic()
        if interrupt is Interrupt.KEEP:
            self.jobs.requeue_tokenless()
        else:
            self.jobs.interrupt_running()
        async with asyncio.timeout(timeouts().load):
            await engine.load(snapshot)
            await self.store.in_thread(self.store.promote, snapshot.info.version)
            if self.state is not State.COMMITTING:
                raise BatonError(_ENGINE_LOST)
            self._advance(Event.COMMIT_ENDED)
            await engine.resume()
        return time.monotonic() - paused_at

    async def _engine_loss(self) -> float:
        await self.changed.until(lambda: not self._is_engine_running, None)
        raise BatonError(_ENGINE_LOST)

    async def _start_engine(self) -> None:
        await self.close()
        engine = self._make_engine(self.jobs)
        self._engine_exit.push_async_callback(engine.close)
        try:
            async with asyncio.timeout(timeouts().startup):
                await engine.start()
                self._engine = engine
                await self._discard_if_damaged()
                self._take_base(engine.weight_files.digest)
                if self._must_check_reload:
                    await self._check_reload(engine)
                if self.store.served is not None:
                    await self.require_servable(self.store.served.layout)
                    await engine.pause()
                    await engine.load(self.store.served)
                    await engine.resume()
        except TimeoutError:
            raise BatonError(f"the engine did not start within {timeouts().startup:g} s") from None
        self._batch_size = engine.batch_size
        self._advance(Event.ENGINE_READY)
        log.info("engine %s is ready on version %d", self.identity.engine, self.store.version)
        events.report("engine_ready")

    async def _discard_if_damaged(self) -> None:
        """A replica without its snapshot is below the floor, and so copies the weights from a peer."""
        damage = await self._damage()
        if not damage:
            return
        log.error("%s, and is discarded", damage)
        self.raise_floor(self.store.version)
        await self.store.in_thread(self.store.discard_served)
        # The coordinator lets a replica's version fall only when the replica has restarted.
        self.identity.incarnation = secrets.randbits(32)
        self._take_version()

    def _take_base(self, digest: str) -> None:
        serves_files = self.store.served is None and not self.demands.floor
        if serves_files and self.identity.base_digest not in ("", digest):
            raise BatonError(f"the files of model {self._model.source.name!r} have changed since the replica started")
        self.identity.base_digest = digest

    async def _damage(self) -> str | None:
        served = self.store.served
        return await self.store.in_thread(served.damage) if served else None

    async def _require_intact(self) -> None:
        damage = await self._damage()
        if damage:
            raise BatonError(damage)

    async def _check_reload(self, engine: Engine) -> None:
        self._must_check_reload = False
        reason = engine.base_weights.why_unreadable
        if reason:
            log.info("a reload cannot be tried before the first update: %s", reason)
            return
        try:
            require_all_loaded(self._model, await engine.check_reload())
        except Exception as error:
            if engine.failure:
                raise ValueError(f"the engine died on its first work: {type(error).__name__}") from error
            cause = one_line(error) if isinstance(error, BatonError) else cannot_update(self._model, one_line(error))
            raise ValueError(f"{cause}; to serve it all the same, set check_reload to false") from error

    def _take_version(self) -> None:
        served = self.store.served
        global_steps = wire.global_steps_of(served.info) if served else None
        self.jobs.take_version(self.store.version, global_steps)
        self.changed.notify()

    async def _watch_engine(self) -> None:
        assert self._engine is not None
        interval = timeouts().heartbeat_interval / 2
        stalled_for = 0.0
        seen = 0.0
        while self._is_engine_running:
            if await self.changed.until(self._must_stop, interval):
                await self._sleep_and_wake(self._engine)
                continue
            waiting = self.jobs.running and self.state is State.SERVING and self.jobs.last_progress == seen
            stalled_for = stalled_for + interval if waiting else 0.0
            seen = self.jobs.last_progress
            if self._engine.failure:
                self._give_up_engine(self._engine.failure, engine_died=True)
            elif stalled_for > timeouts().stall:
                cause = f"its engine made no token for {timeouts().stall:g} s"
                self._give_up_engine(cause, engine_died=True)

    def _must_stop(self) -> bool:
        """Returns whether the engine must sleep or be replaced. Sleep is put off until a commit has ended."""
        must_sleep = self._is_told_to_sleep and self.state is State.SERVING
        return must_sleep or not self._is_engine_running

    async def _sleep_and_wake(self, engine: Engine) -> None:
        """Sleeps until told to wake. If the engine cannot sleep or wake, this returns early, and `run` replaces it."""
        try:
            async with self.engine_lock, asyncio.timeout(timeouts().load):
                if self.state is not State.SERVING:
                    return
                self._advance(Event.SLEEP_BEGAN)
                cause = f"replica {self.identity.id} went to sleep"
                self.jobs.interrupt_running(cause)
                self.jobs.hand_back_all(cause)
                if not engine.can_sleep:
                    return
                await engine.sleep()
            await self._stay_asleep()
            async with self.engine_lock, asyncio.timeout(timeouts().load):
                # The snapshot is hashed while the engine loads it, so that the check adds little to a wake.
                await tasks.all_of([engine.wake(self.store.served), self._require_intact()])
                self._advance(Event.ENGINE_READY)
        except Exception as error:
            _report_restart(f"it failed to sleep or wake: {one_line(error)}", tokenless_engines=0)

    async def _sleep_without_engine(self) -> None:
        async with self.engine_lock:
            if self.state is not State.FALLING_ASLEEP:
                self._advance(Event.SLEEP_BEGAN)
            await self.close()
        await self._stay_asleep()

    async def _stay_asleep(self) -> None:
        self._advance(Event.MEMORY_FREED)
        while self._is_told_to_sleep:
            await self.changed.next(self.sleep_orders.seconds_left)
        self._advance(Event.SLEEP_ENDED)

    def _give_up_engine(self, cause: str, engine_died: bool = False) -> None:
        """Hands all requests back. `run` then starts a new engine."""
        self._advance(Event.ENGINE_FAILED)
        made_tokens = self.jobs.tokens_generated != self._tokens_before
        self._tokenless_engines = 0 if made_tokens else self._tokenless_engines + 1
        self._tokens_before = self.jobs.tokens_generated
        _report_restart(cause, self._tokenless_engines)
        self.jobs.suspect_tokenless()
        self.jobs.hand_back_all(f"replica {self.identity.id}: {cause}", engine_died)


def _report_restart(cause: str, tokenless_engines: int) -> None:
    message = f"restarting the engine: {cause}"
    if tokenless_engines > 1:
        message += f"; {tokenless_engines} engines in a row made no token"
    log.error("%s", message)
    events.report("engine_restart", message=message, tokenless_engines=tokenless_engines)
