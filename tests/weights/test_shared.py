"""Slots that a publisher fills and several stores map, with no network between."""

import os
import socket

import pytest
import torch

from baton import BatonError
from baton.weights.snapshot import sharing
from baton.weights.snapshot.layout import Layout, TensorSpec
from baton_rollout.store import SnapshotStore
from tests.support.services import assert_same_bits
from tests.support.snapshots import Sender, seal, stage, write

LAYOUT = Layout([TensorSpec("w", (1000,), torch.float32)])


def share(sender, stores, version):
    """Every value of a version is its number. Returns what seals it, and its slot's inode."""
    slot = sender.capture(LAYOUT, {"w": torch.full((1000,), float(version))}).slot
    with sharing.offering(slot) as ticket:
        for store in stores:
            store.open(version)
            store.staging(version).adopt(sharing.fetch_slot(ticket))
    return sender.info(version), os.fstat(slot.fd).st_ino


def update(sender, stores, version):
    info, inode = share(sender, stores, version)
    for store in stores:
        seal(store, info)
        store.promote(version)
    return inode


def held(snapshot):
    return LAYOUT.tensor_of(snapshot.slot.array, 0).unique().tolist()


def test_a_store_that_lags_keeps_its_snapshots_and_holds_up_no_other():
    sender, (quick, slow) = Sender(), [SnapshotStore(LAYOUT) for _ in range(2)]
    assert len({update(sender, [quick, slow], version) for version in range(1, 6)}) == 2
    seal(slow, share(sender, [quick, slow], 6)[0])
    assert len({update(sender, [quick], version) for version in range(7, 14)}) == 2
    assert [held(each) for each in (slow.served, slow.sealed, quick.served)] == [[5], [6], [13]]


def test_a_slot_that_is_or_was_overwritten_before_the_seal_is_refused():
    sender, store = Sender(), SnapshotStore(LAYOUT)
    info, _ = share(sender, [store], 1)
    slot = sender._capturer._slots.take(LAYOUT.nbytes)
    slot.array[5] ^= 1
    with pytest.raises(BatonError, match="being overwritten"):
        seal(store, info)
    slot.unlock()
    with pytest.raises(BatonError, match="'w' did not arrive whole"):
        seal(store, info)


def test_a_store_never_writes_into_a_slot_that_its_neighbour_serves():
    sender, (moved_on, neighbour) = Sender(), [SnapshotStore(LAYOUT) for _ in range(2)]
    update(sender, [moved_on, neighbour], 1)
    for version in (2, 3):
        stage(moved_on, [("w", torch.full((1000,), float(version)))], version)
        moved_on.promote(version)
    assert (held(moved_on.served), held(neighbour.served)) == ([3], [1])


def test_neighbours_map_the_slots_of_the_replica_that_receives_and_it_spares_one_that_lags():
    sender, (head, quick, slow) = Sender(), [SnapshotStore(LAYOUT) for _ in range(3)]

    def relay(version, neighbours):
        sender.capture(LAYOUT, {"w": torch.full((1000,), float(version))})
        for store in (head, *neighbours):
            store.open(version)
        [write(head, bucket) for bucket in sender.buckets(version)]
        ticket = head.staging(version).offer()
        for store in neighbours:
            store.staging(version).adopt(sharing.fetch_slot(ticket))
        for store in (*neighbours, head):
            seal(store, sender.info(version))
            store.promote(version)
        return os.fstat(quick.served.slot.fd).st_ino

    assert len({relay(version, [quick, slow]) for version in range(1, 6)}) == 2
    assert len({relay(version, [quick]) for version in range(6, 12)}) == 2
    assert [held(each.served) for each in (head, quick, slow)] == [[11], [11], [5]]


def test_the_socket_file_of_a_killed_process_is_removed(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BATON_SOCKET_DIR", str(folder := tmp_path_factory.mktemp("s")))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dead:
        dead.bind(sharing._address("dead"))
    with sharing.offering(slot := sharing.Slots().take(10)) as ticket:
        for path in folder.iterdir():
            os.utime(path, (0, 0))
        with sharing.offering(slot):
            os.close(sharing.fetch_slot(ticket))
    assert not list(folder.iterdir())


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_only_the_ticket_gets_the_slot_and_a_silent_caller_blocks_nobody(in_a_folder, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("BATON_SOCKET_DIR", str(folder) if in_a_folder else "")
    with sharing.offering(slot := sharing.Slots().take(10)) as ticket:
        name = ticket.partition("/")[0]
        with pytest.raises(BatonError, match="did not hand over"):
            sharing.fetch_slot(f"{name}/{'0' * 32}")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
            silent.connect(sharing._address(name))
            with os.fdopen(sharing.fetch_slot(ticket)) as file:
                assert os.path.sameopenfile(file.fileno(), slot.fd)
    with pytest.raises(BatonError, match="did not hand over"):
        sharing.fetch_slot(ticket)
    assert not list(folder.iterdir())


def test_tensors_of_every_kind_are_captured_by_value():
    tensors = {
        "scalar": torch.tensor(3.0),
        "empty": torch.ones(0, 4),
        "transposed": torch.randn(5, 3).T,
        "several pieces": torch.randn(700, 1000).bfloat16(),
        "finite, though its sum is not": torch.full((9,), 60000.0).half(),
        "counts": torch.tensor([2**62 + 1, -1]),
    }
    layout = Layout(TensorSpec(name, tuple(each.shape), each.dtype) for name, each in tensors.items())
    slot = Sender().capture(layout, tensors).slot
    assert_same_bits(dict(layout.tensors(slot.array)), {name: each.contiguous() for name, each in tensors.items()})
