"""Publishing weights from any PyTorch program.

Rank 0 talks to the fleet and tells the other ranks what comes next: read or capture the model, return, or raise.
Every read is finished on every rank, even after a failure, so no rank is left in a collective.
"""

import contextlib
import functools
import logging
import threading
from collections import deque
from dataclasses import asdict
from typing import Any, Self

import torch

from baton import addresses, wire
from baton.access import Keys
from baton.errors import BatonError, Code, one_line
from baton.types import Interrupt, UpdateReport
from baton.v1 import common_pb2, weights_pb2
from baton.weights import ranks
from baton.weights.buffers import Bytes, Mappings, SharedBuffer
from baton.weights.capture import capture
from baton.weights.layout import Layout, align
from baton.weights.sending import Sending
from baton.weights.session import UpdateSession
from baton.weights.sources import TensorReader, Weights, is_one_shot
from baton.weights.transports import TRANSPORTS, shared

log = logging.getLogger(__name__)

_TRIES = 3


class WeightPublisher:
    """Sends weights to every replica of a fleet. Under `torch.distributed`, every rank makes the same calls.

    With `delta`, it keeps one host copy of the weights and sends only the elements that changed. Within a
    node `shared` is faster, so `auto` sends no deltas there.
    `key` is the control key; by default, `BATON_CONTROL_KEY`.
    """

    def __init__(
        self,
        coordinator: str,
        transport: str = "auto",
        bucket_megabytes: float = 256,
        delta: bool = False,
        *,
        key: str | None = None,
    ) -> None:
        addresses.split(coordinator)
        if transport != "auto" and transport not in TRANSPORTS:
            raise ValueError(f"transport must be auto, {', '.join(TRANSPORTS)}, not {transport!r}")
        if not 0 < bucket_megabytes <= 16384:
            raise ValueError(f"bucket_megabytes must be above 0 and at most 16384, not {bucket_megabytes}")
        self._coordinator = coordinator
        self._transport = transport
        self._bucket_bytes = align(max(int(bucket_megabytes * 2**20), 1))
        self._delta = delta
        self._keys = Keys.of_caller(key)
        self._reader = TensorReader()
        self._sending: Sending | None = None
        # Every rank has these two, for `shared`.
        self._layout = Layout([])
        self._mappings: Mappings | None = None
        self._one_at_a_time = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._sending is not None:
            self._sending.close()
            self._sending = None
        if self._mappings is not None:
            self._mappings.keep(0)

    def update_weights(self, model: Weights, global_steps: int | None = None, interrupt: str = "abort") -> UpdateReport:
        """Stages, verifies and commits. Once it returns, no new request sees older weights.

        `model` is a module, or (name, tensor) pairs named as `save_pretrained` names them.
        """
        wire.check_label(global_steps)
        Interrupt.parse(interrupt)
        if not self._one_at_a_time.acquire(blocking=False):
            raise BatonError("busy: another thread is publishing through this WeightPublisher", Code.BUSY)
        try:
            if not ranks.is_leader():
                return self._follow(model)
            try:
                report = self._lead(model, global_steps, interrupt)
            except Exception as error:
                common = error if isinstance(error, BatonError) else BatonError(f"rank 0 failed: {one_line(error)}")
                ranks.from_leader({"error": str(common), "code": common.code})
                raise
            ranks.from_leader({"report": asdict(report)})
            return report
        finally:
            self._one_at_a_time.release()

    def _follow(self, model: Weights) -> UpdateReport:
        while not {"error", "report"} & (order := ranks.from_leader()).keys():
            if "ticket" in order:
                with contextlib.suppress(Exception):  # Rank 0 has the same failure, and decides what comes next.
                    capture(self._reader, model, self._learn_layout(order), self._map_slot(order), lambda: None)
                continue
            try:
                deque(self._reader.read(model, order["read_as"] and getattr(torch, order["read_as"])), maxlen=0)
                failure = None
            except Exception as error:
                failure = one_line(error)
            ranks.from_all(failure)
        if "error" in order:
            raise BatonError(order["error"], Code(order["code"]))
        return wire.decode_report(common_pb2.UpdateReport(**order["report"]))

    def _lead(self, model: Weights, global_steps: int | None, interrupt: str) -> UpdateReport:
        if self._sending is None:
            self._sending = Sending(self._coordinator, self._bucket_bytes, self._delta, self._keys)
        sending, failure, failed_over = self._sending, None, list[str]()
        for tries_left in reversed(range(_TRIES)):
            # After two failures, the fault may be the transport's own.
            transport = "grpc" if self._transport == "auto" and not tries_left else self._transport
            was_read = False
            try:
                with sending.begin(retry=failure is not None) as session:
                    sending.connect(session, transport)
                    was_read = True
                    if sending.transport == "shared":
                        sending.share(functools.partial(self._capture, sending.layout, session, model))
                    else:
                        self._stage(sending, session, model)
                    report = wire.decode_report(sending.commit(session, global_steps, interrupt))
                if len(failed_over) > 1 and len(set(failed_over)) == 1 and failed_over[0] != report.transport:
                    sending.give_up(failed_over[0])
                return report
            except BatonError as error:
                if error.code is Code.NO_REPLICA and failure is not None:
                    raise failure from None  # It says what became of the replicas.
                if error.code not in (Code.TRANSFER_FAILED, Code.SUPERSEDED):
                    raise
                if was_read and is_one_shot(model):
                    raise BatonError(f"{error}; call again with a fresh iterator", error.code) from None
                failure = error
                if error.code is Code.TRANSFER_FAILED:
                    failed_over.append(sending.transport)
                log.warning("the update failed, %d more tries: %s", tries_left, error)
        assert failure is not None
        raise failure

    def _capture(
        self, layout: Layout, session: UpdateSession, model: Weights, slot: SharedBuffer, ticket: str
    ) -> list[int]:
        mapped, order = self._own_mappings().of(slot.path), {"ticket": ticket, "node": shared.own_node()}
        if layout.digest != self._layout.digest:
            self._layout, order["manifest"] = layout, layout.to_manifest().SerializeToString().hex()
        ranks.from_leader(order)
        return capture(self._reader, model, layout, mapped, session.note_progress)

    def _learn_layout(self, order: dict[str, Any]) -> Layout:
        if "manifest" in order:
            self._layout = Layout.from_manifest(weights_pb2.Manifest.FromString(bytes.fromhex(order["manifest"])))
        return self._layout

    def _map_slot(self, order: dict[str, Any]) -> Bytes | None:
        """It must not raise, since the other ranks are about to wait for this one."""
        try:
            if order["node"] == shared.own_node():
                return self._own_mappings().of(shared.fetch_slot(order["ticket"]))
        except Exception as error:
            log.warning("rank %d cannot write its own shards, so they are gathered: %s", ranks.own(), one_line(error))
        return None

    def _own_mappings(self) -> Mappings:
        self._mappings = self._mappings or Mappings(lock_pages=torch.cuda.is_initialized())
        return self._mappings

    def _stage(self, sending: Sending, session: UpdateSession, model: Weights) -> None:
        dtype = sending.layout.float_dtype
        ranks.from_leader({"read_as": dtype and str(dtype).removeprefix("torch.")})
        tensors = self._reader.read(model, dtype)
        try:
            sending.stage(session, tensors)
        except Exception:
            try:
                if ranks.count() > 1:
                    deque(tensors, maxlen=0)
            finally:
                ranks.from_all(None)
            raise
        for rank, failure in enumerate(ranks.from_all(None)):
            if failure is not None:
                raise BatonError(f"stage: rank {rank} could not read the weights: {failure}", Code.REFUSED)
