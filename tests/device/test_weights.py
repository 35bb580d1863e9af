"""Capture, page-locking and a helper's collective."""

import math
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

from baton import BatonError
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.snapshot.buffers import Mappings, SharedBuffer
from baton.weights.snapshot.packing import Run
from baton.weights.transports.collective import _Helper
from tests.support import models
from tests.support.snapshots import Sender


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
        mappings.keep(0)
        assert not mapped.is_pinned()


def test_a_helper_forms_a_group_of_one_broadcasts_and_forms_another(slot, device, rate):
    size, digest = len(slot.array) // 4, hash(slot.array.tobytes())
    helper = _Helper("nccl" if device.is_gpu else "gloo", 0, size)
    try:
        for group in ("first", "second"):  # Leaving the first is how a group with a dead member is left.
            helper.join(group, helper.open_store("127.0.0.1"), 0, 1)
            helper.broadcast(slot, [Run(0, 0, size)], size)
            with rate("a helper's broadcast to itself", 4 * size / 1e9, "GB/s"):
                for bucket in range(4):
                    helper.broadcast(slot, [Run(bucket * size, 0, size)], size)
        assert helper.process.alive
        assert hash(slot.array.tobytes()) == digest
    finally:
        helper.process.kill()


def test_the_ranks_own_group_takes_tensors_of_the_device_and_of_the_host(rank_of, device):
    for where in {"cpu", "cuda" if device.is_gpu else "cpu"}:
        sent = torch.arange(8.0, device=where)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        dist.all_reduce(received)
        assert received.tolist() == list(range(8))
