"""Capture, page-locking and a helper's collective."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from baton import BatonError
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.snapshot.buffers import SharedBuffer
from baton.weights.snapshot.mappings import Mappings
from baton.weights.snapshot.packing import ByteRun
from baton.weights.transports.collective import _Helper
from tests.support import models
from tests.support.snapshots import Sender

BUCKETS = 4


def test_a_capture_has_every_weight_bit_for_bit_and_refuses_one_that_is_not_finite(rank_of, timed_model, rate):
    model, sender = rank_of(timed_model).model.model, Sender()
    layout, expected = SavedNames(model.config).layout(torch.bfloat16), models.load(timed_model).state_dict()
    sender.capture(layout, model)  # The first one maps and page-locks the slot.
    with rate("capture and digest", layout.nbytes / 1e9, "GB/s"):
        capture = sender.capture(layout, model)
    assert [name for name, each in layout.tensors(capture.array) if not each.equal(expected[name].bfloat16())] == []
    with torch.no_grad():
        model.model.norm.weight.to_local()[-1] = math.nan
    with pytest.raises(BatonError, match=r"model\.norm\.weight"):
        sender.capture(layout, model)


@pytest.fixture
def slot(device):
    slot = SharedBuffer.create(1 << (30 if device.is_gpu else 22))
    slot.array[:] = np.frombuffer(np.random.default_rng(0).bytes(len(slot.array)), np.uint8)
    yield slot
    slot.close()


@pytest.mark.parametrize("read_only", [False, True], ids=["as a rank", "as an engine"])
def test_a_slot_is_page_locked_and_can_be_locked_again(read_only, slot, device, rate):
    for _ in range(2):
        mappings = Mappings(lock_pages=device.is_gpu, read_only=read_only)
        with rate("mapping and page-locking", len(slot.array) / 1e9, "GB/s"):
            mapped = torch.from_numpy(mappings.of(os.dup(slot.fd)))
        assert mapped.is_pinned() == device.is_gpu
        with rate("copying a slot to the device", len(mapped) / 1e9, "GB/s"):
            copy = mapped.to("cuda" if device.is_gpu else "cpu", non_blocking=True, copy=True)
        assert np.array_equal(copy.cpu(), slot.array)
        mappings.clear()
        assert not mapped.is_pinned()


@pytest.fixture
def empty_slot(slot: SharedBuffer) -> Iterator[SharedBuffer]:
    empty_slot = SharedBuffer.create(len(slot.array))
    yield empty_slot
    empty_slot.close()


@pytest.fixture
def start_helper() -> Iterator[Callable[[str, int], _Helper]]:
    with contextlib.ExitStack() as exits:

        def start(backend: str, bucket_bytes: int) -> _Helper:
            helper = _Helper(backend, 0, bucket_bytes)
            exits.callback(helper.process.kill)
            return helper

        yield start


def halves_of(bucket: int, size: int) -> list[ByteRun]:
    """A bucket in two runs, since gloo would send a single run straight from the slot, past the helper's buffer."""
    half = size // 2
    return [ByteRun(bucket * size, half, half), ByteRun(bucket * size + half, 0, half)]


def test_a_group_of_one_carries_a_slot_into_another_and_so_does_the_next_group(
    slot, empty_slot, start_helper, device, rate
):
    """NCCL allows one rank on a GPU. So the helper plays both ends, and receives what its own send left on the wire."""
    size = len(slot.array) // BUCKETS
    helper = start_helper("nccl" if device.is_gpu else "gloo", size)

    def carry(bucket: int) -> None:
        helper.broadcast(slot, halves_of(bucket, size), size, is_sender=True)
        helper.broadcast(empty_slot, halves_of(bucket, size), size, is_sender=False)

    sent = slot.array.copy()
    for group in ("first", "second"):  # Leaving the first is how a group with a dead member is left.
        helper.join(group, helper.open_store("127.0.0.1"), 0, 1)
        carry(0)  # The first one maps and page-locks the slots.
        empty_slot.array[:] = 0
        with rate("a helper's broadcast to itself and back", len(sent) / 1e9, "GB/s"):
            for bucket in range(BUCKETS):
                carry(bucket)
        assert np.array_equal(empty_slot.array, sent)
    assert np.array_equal(slot.array, sent)


def test_a_gloo_group_of_two_carries_a_bucket_and_nothing_else(slot, empty_slot, start_helper):
    """In a group of one the collective itself moves nothing, so only this test needs it."""
    size = 1 << 20
    sender = start_helper("gloo", size)
    receiver = start_helper("gloo", size)
    expected = slot.array[size : 2 * size].copy()
    store = sender.open_store("127.0.0.1")
    with ThreadPoolExecutor(1) as thread:  # Every call to a helper has its own deadline.
        joined = thread.submit(receiver.join, "pair", store, 1, 2)
        sender.join("pair", store, 0, 2)
        joined.result()
        received = thread.submit(receiver.broadcast, empty_slot, halves_of(1, size), size, is_sender=False)
        sender.broadcast(slot, halves_of(1, size), size, is_sender=True)
        received.result()
    assert np.array_equal(empty_slot.array[size : 2 * size], expected)
    assert np.count_nonzero(empty_slot.array) == np.count_nonzero(expected)


def test_the_ranks_own_group_takes_tensors_of_the_device_and_of_the_host(rank_of, device):
    for where in {"cpu", "cuda" if device.is_gpu else "cpu"}:
        sent = torch.arange(8.0, device=where)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        dist.all_reduce(received)
        assert received.tolist() == list(range(8))
