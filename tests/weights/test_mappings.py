"""Page-locking, against a stand-in for CUDA's runtime that can be slow or refuse."""

import dataclasses
import os
import threading
from unittest import mock

import pytest
import torch

from baton import BatonError
from baton.runtime.limits import timeouts
from baton.weights.snapshot.buffers import SharedBuffer
from baton.weights.snapshot.mappings import Mappings

OUT_OF_MEMORY = 2
NOT_REGISTERED = 713


class Runtime:
    """The two calls of `torch.cuda.cudart()` that lock and unlock host memory."""

    def __init__(self):
        self.refuses = False
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.locked = set()
        self.locking_threads = []

    def cudaHostRegister(self, address, size, flags):
        self.locking_threads.append(threading.current_thread())
        assert self.may_answer.wait(60)
        if self.refuses:
            return OUT_OF_MEMORY
        self.locked.add(address)
        return 0

    def cudaHostUnregister(self, address):
        if address not in self.locked:
            return NOT_REGISTERED
        self.locked.remove(address)
        return 0


@pytest.fixture
def runtime(monkeypatch):
    def check_error(status):
        assert status == 0

    runtime = Runtime()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", check_error)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    return runtime


@pytest.fixture
def mappings(runtime):
    mappings = Mappings(lock_pages=True, read_only=True)
    yield mappings
    runtime.may_answer.set()
    mappings.clear()
    assert not runtime.locked


def slot_of(value):
    slot = SharedBuffer.create(4096)
    slot.array[:] = value
    return slot


def test_each_of_the_two_latest_slots_is_locked_once_on_the_callers_gpu(runtime, mappings):
    slots = [slot_of(value) for value in range(3)]
    arrays = [mappings.of(os.dup(slots[number].fd)) for number in (0, 1, 0, 1, 0, 2)]
    assert [array[0] for array in arrays] == [0, 1, 0, 1, 0, 2]
    assert runtime.locked == {array.ctypes.data for array in arrays[-2:]}
    assert torch.cuda.set_device.call_args_list == [mock.call(3)] * 3


def test_a_slot_that_cuda_refuses_to_lock_is_used_unlocked(runtime, mappings, caplog):
    runtime.refuses = True
    slots = [slot_of(value) for value in range(3)]
    for value in (0, 0, 1, 2):
        assert mappings.of(os.dup(slots[value].fd))[0] == value
    assert caplog.text.count("CUDA refused to page-lock") == 3
    # CUDA would report the refusal again at the next kernel that the same thread starts.
    assert threading.current_thread() not in runtime.locking_threads


def test_a_slow_lock_holds_up_nobody_who_only_asks_and_keeps_the_update_alive(runtime, mappings):
    runtime.may_answer.clear()
    slot = slot_of(7)
    assert not mappings.is_ready(os.dup(slot.fd))
    assert mappings.of(os.dup(slot.fd), note_progress=runtime.may_answer.set)[0] == 7
    assert mappings.is_ready(os.dup(slot.fd))
    assert len(runtime.locking_threads) == 1


def test_a_lock_that_hangs_fails_at_the_deadline_of_a_load(runtime, mappings):
    runtime.may_answer.clear()
    slot = slot_of(7)
    impatient = dataclasses.replace(timeouts(), load=0.05)
    with (
        mock.patch("baton.weights.snapshot.mappings.timeouts", return_value=impatient),
        pytest.raises(BatonError, match=r"not page-locked within 0\.05 s"),
    ):
        mappings.of(os.dup(slot.fd))
