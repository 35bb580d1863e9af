"""The update protocol and the resume logic under random orders of events.

The ledger, the stores, the packing and the dispatcher are the real ones. The network is a list of messages
that may be delayed, repeated or lost, and the engines are a function of version and position.
"""

import asyncio
import contextlib
import functools

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton import BatonError
from baton.runtime.limits import timeouts
from baton.serving.call import Call
from baton.serving.dispatcher import Dispatcher
from baton.v1 import rollout_pb2
from baton.v1.rollout_pb2 import Progress
from baton.weights.snapshot.layout import Layout, TensorSpec
from baton_coordinator.ledger import Ledger
from baton_rollout.store import SnapshotStore
from tests.support.snapshots import Sender, seal, write

LAYOUT = Layout([TensorSpec("a", (64,), torch.int64), TensorSpec("b", (64,), torch.int64)])
BUDGET = 4
any_index = st.integers(0, 1000)


def weights_of(version):
    """Versions differ in few elements, so that they travel as deltas."""
    return {
        name: torch.zeros(64, dtype=torch.int64).index_fill(0, torch.tensor(version % 64), version) for name in "ab"
    }


class SimulatedReplica:
    def __init__(self, name):
        self.id, self.store = name, SnapshotStore(LAYOUT)
        self.attempts, self.outbox, self.heard_of = {}, [], 0

    def start(self, attempt):
        if self.store.version < attempt.request.min_version:
            self.outbox.append(Progress(attempt=attempt.id, end=Progress.HANDED_BACK))
        else:
            self.attempts[attempt.id] = len(attempt.request.generated_ids)
            self.outbox.append(Progress(attempt=attempt.id, version=self.store.version))

    def cancel(self, attempt_id):
        """Lost on the way: the dispatcher must cope with whatever still comes."""

    def step(self):
        for attempt, place in list(self.attempts.items()):
            self.attempts[attempt] += 1
            end = Progress.LENGTH if place + 1 == BUDGET else Progress.RUNNING
            version = self.store.version
            self.outbox.append(
                Progress(attempt=attempt, version=version, token_ids=[place], text=f"{version},", end=end)
            )
            if end:
                del self.attempts[attempt]

    def load(self, version):
        self.store.require_sealed(version)
        self.outbox += [
            Progress(attempt=a, version=self.store.version, end=Progress.INTERRUPTED) for a in self.attempts
        ]
        self.attempts.clear()
        self.store.promote(version)


class Protocol(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.now, self.floor, self.returned = 1.0, 0, 0
        self.replicas = [SimulatedReplica(f"r{index}") for index in range(2)]
        self.every_replica = list(self.replicas)
        self.ledger, self.issued, self.committing = self.new_ledger(), [], set()
        self.sender, self.network, self.calls = Sender(delta=True), [], []
        self.dispatcher = Dispatcher(self, self.loop)

    def new_ledger(self):
        return Ledger(lambda: self.now, lambda: self.now)

    def choose(self, call):
        call.min_version = max(call.min_version, self.floor)
        fit = [each for each in self.replicas if each.store.version >= call.min_version]
        fit = [replica for replica in fit if call.may_run_on(replica.id)]
        return min(fit, key=lambda each: len(each.attempts), default=None)

    def live_replicas(self):
        return [replica.id for replica in self.replicas]

    def has_replica(self, call):
        return self.choose(call) is not None

    def explain_wait(self):
        return ""

    @rule(delta=st.booleans())
    def begin_and_send(self, delta):
        running = self.ledger.update
        try:
            version = self.ledger.begin().version
        except BatonError:
            assert running is not None
            return
        assert running is None
        assert version > max(self.issued, default=0)
        self.issued.append(version)
        self.now += 0.01
        self.sender.capture(LAYOUT, weights_of(version))
        buckets, self.info = self.sender.buckets(version, 512, delta), self.sender.info(version)
        for replica in self.replicas:
            replica.heard_of = version
            replica.store.open(version)
            self.network += [functools.partial(write, replica.store, bucket) for bucket in buckets]

    @precondition(lambda self: self.issued)
    @rule()
    def commit(self):
        with contextlib.suppress(BatonError):
            self.ledger.start_commit(self.info.version)
            self.committing.add(self.info.version)
            for replica in self.replicas:
                self.network += [
                    functools.partial(seal, replica.store, self.info),
                    functools.partial(replica.load, self.info.version),
                ]

    @precondition(lambda self: self.ledger.update and self.ledger.update.committing)
    @rule()
    def end_commit(self):
        version = self.ledger.update.version
        self.heartbeats()
        self.ledger.end(version)
        if any(replica.store.version == version for replica in self.replicas):
            self.tell_balancer()
            self.returned = version

    @precondition(lambda self: self.network)
    @rule(index=any_index, fate=st.sampled_from(["deliver", "repeat", "lose", "deliver all"]))
    def carry(self, index, fate):
        chosen = list(self.network) if fate == "deliver all" else [self.network[index % len(self.network)]]
        for message in chosen:
            if fate != "repeat":
                self.network.remove(message)
            if fate != "lose":
                with contextlib.suppress(BatonError):
                    message()

    @rule(delta=st.booleans())
    def whole_update(self, delta):
        """So that most runs get past several versions."""
        self.begin_and_send(delta)
        self.commit()
        self.carry(0, "deliver all")
        if self.ledger.update and self.ledger.update.committing:
            self.end_commit()

    @rule()
    def heartbeats(self):
        for replica in self.replicas:
            self.ledger.learn(replica.store.version, replica.heard_of)
        self.ledger.learn(self.floor)

    @rule()
    def tell_balancer(self):
        self.floor = max(self.floor, self.ledger.floor)
        self.dispatcher.on_backends_changed()

    @rule(index=any_index)
    def catch_up(self, index):
        replica = self.replicas[index % 2]
        holder = self.replicas[1 - index % 2].store
        if replica.store.version < self.ledger.floor <= holder.version and replica.heard_of <= self.ledger.settled:
            replica.store.open(holder.version)
            for bucket in holder.buckets(holder.served):
                write(replica.store, bucket)
            seal(replica.store, holder.served.info)
            replica.load(holder.version)

    @rule()
    def publisher_goes_silent(self):
        self.now += timeouts().update_idle + 1

    @rule()
    def restart_coordinator(self):
        self.ledger = self.new_ledger()
        self.heartbeats()

    @rule(index=any_index)
    def kill_replica(self, index):
        dead = self.replicas[index % 2]
        self.replicas[index % 2] = SimulatedReplica(f"r{len(self.every_replica)}")
        self.every_replica.append(self.replicas[index % 2])
        self.dispatcher.on_backend_lost(dead, "killed")

    @rule(resume=st.booleans())
    def request(self, resume):
        number = len(self.calls)
        request = rollout_pb2.GenerateRequest(request_id=str(number), prompt_ids=[number], resume=resume)
        call = Call(request)
        result = self.dispatcher.submit(call)
        self.calls.append({"call": call, "result": result, "floor": self.returned, "may_abort": not resume})

    @precondition(lambda self: self.calls)
    @rule(index=any_index)
    def abort(self, index):
        call = self.calls[index % len(self.calls)]
        running = not call["result"].done()
        assert self.dispatcher.abort(str(index % len(self.calls))) == running
        call["may_abort"] |= running

    @rule(index=any_index, frames=st.integers(0, 8))
    def step_and_report(self, index, frames):
        """Also a replica that was given up: a frozen one wakes and talks on."""
        replica = (self.replicas + self.every_replica)[index % (2 + len(self.every_replica))]
        replica.step()
        for _ in range(min(frames, len(replica.outbox))):
            self.dispatcher.on_progress(replica.outbox.pop(0))

    @invariant()
    def replicas_serve_only_whole_committed_snapshots(self):
        for store in (replica.store for replica in self.replicas if replica.store.served):
            assert store.version in self.committing
            for name, tensor in LAYOUT.tensors(store.served.slot.array):
                assert torch.equal(tensor, weights_of(store.version)[name])

    @invariant()
    def responses_are_whole_and_name_their_versions(self):
        for call in self.calls:
            if call["result"].done() and call["result"].exception():
                # Nothing tells it from a request that crashes replicas.
                assert call["call"].suspicion.deaths >= 4
                assert call["call"].suspicion.failed_trials == 2
            elif call["result"].done():
                response = call["result"].result()
                assert list(response.token_ids) == list(range(len(response.token_ids)))
                assert len(response.token_ids) == BUDGET or (call["may_abort"] and response.stop_reason == "aborted")
                versions = [span.version for span in response.spans for _ in range(span.start, span.end)]
                assert response.text == "".join(f"{version}," for version in versions)
                assert versions == sorted(versions)
                assert all(version >= call["floor"] for version in versions)

    def teardown(self):
        """Once faults stop and somebody publishes, every call ends."""
        self.network.clear()
        self.restart_coordinator()
        self.whole_update(delta=False)
        for _ in range((BUDGET + 3) * (len(self.calls) + 1)):  # Suspects are tried one at a time.
            if all(call["result"].done() for call in self.calls):
                break
            self.dispatcher.on_room()
            for index in range(2):
                self.step_and_report(index, frames=10_000)
        assert all(call["result"].done() for call in self.calls)
        self.responses_are_whole_and_name_their_versions()
        for replica in self.every_replica:
            for slot in replica.store.slots:
                slot.close()
        self.loop.close()


TestProtocol = Protocol.TestCase
TestProtocol.settings = settings(max_examples=150, stateful_step_count=60)
