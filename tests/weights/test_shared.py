"""Slots that a publisher fills and several stores map, with no network between."""

import os
import socket

import pytest
import torch

from baton import BatonError
from baton.v1 import weights_pb2
from baton.weights.capture import capture
from baton.weights.layout import Layout, TensorSpec
from baton.weights.sources import TensorReader
from baton.weights.transports import shared
from baton_rollout.store import SnapshotStore
from tests.support.services import assert_same_bits
from tests.support.snapshots import stage

LAYOUT = Layout([TensorSpec("w", (1000,), torch.float32)])


def share(slots, stores, version):
    """Every value of a version is its number. Returns what seals it, and its slot's inode."""
    with slots.writing(LAYOUT.nbytes) as slot, shared.offering(slot) as ticket:
        digests = capture(TensorReader(), {"w": torch.full((1000,), float(version))}, LAYOUT, slot.array, lambda: None)
        for store in stores:
            store.open(version)
            store.adopt(version, shared.fetch_slot(ticket))
    info = weights_pb2.SnapshotInfo(version=version, digests=digests, layout_digest=LAYOUT.digest)
    return info, os.fstat(slot.fd).st_ino


def update(slots, stores, version):
    info, inode = share(slots, stores, version)
    for store in stores:
        store.seal(info)
        store.promote(version)
    return inode


def held(snapshot):
    return LAYOUT.tensor_of(snapshot.slot.array, 0).unique().tolist()


def test_a_store_that_lags_keeps_its_snapshots_and_holds_up_no_other():
    slots, (quick, slow) = shared.Slots(), [SnapshotStore(LAYOUT) for _ in range(2)]
    assert len({update(slots, [quick, slow], version) for version in range(1, 6)}) == 2
    slow.seal(share(slots, [quick, slow], 6)[0])
    assert len({update(slots, [quick], version) for version in range(7, 14)}) == 2
    assert [held(each) for each in (slow.served, slow.sealed, quick.served)] == [[5], [6], [13]]


def test_a_slot_that_is_or_was_overwritten_before_the_seal_is_refused():
    slots, store = shared.Slots(), SnapshotStore(LAYOUT)
    info, _ = share(slots, [store], 1)
    with slots.writing(LAYOUT.nbytes) as slot:
        slot.array[5] ^= 1
        with pytest.raises(BatonError, match="being overwritten"):
            store.seal(info)
    with pytest.raises(BatonError, match="'w' did not arrive whole"):
        store.seal(info)


def test_a_store_never_writes_into_a_slot_that_its_neighbour_serves():
    slots, (moved_on, neighbour) = shared.Slots(), [SnapshotStore(LAYOUT) for _ in range(2)]
    update(slots, [moved_on, neighbour], 1)
    for version in (2, 3):
        stage(moved_on, [("w", torch.full((1000,), float(version)))], version)
        moved_on.promote(version)
    assert (held(moved_on.served), held(neighbour.served)) == ([3], [1])


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_only_the_ticket_gets_the_slot_and_a_silent_caller_blocks_nobody(in_a_folder, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("BATON_SOCKET_DIR", str(folder) if in_a_folder else "")
    with shared.Slots().writing(10) as slot, shared.offering(slot) as ticket:
        name = ticket.partition("/")[0]
        with pytest.raises(BatonError, match="did not hand over"):
            shared.fetch_slot(f"{name}/{'0' * 32}")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
            silent.connect(shared._address(name))
            with os.fdopen(shared.fetch_slot(ticket)) as file:
                assert os.path.sameopenfile(file.fileno(), slot.fd)
    with pytest.raises(BatonError, match="did not hand over"):
        shared.fetch_slot(ticket)
    assert not list(folder.iterdir())


def test_tensors_of_every_kind_are_captured_by_value():
    tensors = {
        "scalar": torch.tensor(3.0),
        "empty": torch.ones(0, 4),
        "transposed": torch.randn(5, 3).T,
        "several pieces": torch.randn(700, 1000).bfloat16(),
        "counts": torch.tensor([2**62 + 1, -1]),
    }
    layout = Layout(TensorSpec(name, tuple(each.shape), each.dtype) for name, each in tensors.items())
    with shared.Slots().writing(layout.nbytes) as slot:
        capture(TensorReader(), tensors, layout, slot.array, lambda: None)
    assert_same_bits(dict(layout.tensors(slot.array)), {name: each.contiguous() for name, each in tensors.items()})
