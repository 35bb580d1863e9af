"""Maps other processes' slots, and page-locks them so that a GPU copies to and from them at full speed.

Locking a large slot can take a minute. So it happens in a thread, and whoever must not stand still for that long asks
`is_ready` until it is done. If CUDA refuses, the slot is used unlocked, which only makes the copies slower.
"""

import concurrent.futures
import contextlib
import ctypes
import logging
import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from baton.errors import BatonError, Code
from baton.runtime import phases, tasks
from baton.runtime.limits import timeouts
from baton.types import GB
from baton.weights.snapshot.buffers import Bytes, map_bytes

log = logging.getLogger(__name__)

_KEPT = 2


@dataclass(frozen=True)
class _Mapping:
    """A slot's bytes in this process."""

    array: Bytes
    is_locked: bool

    def unlock(self) -> None:
        """This must come before the unmapping, or CUDA would refuse to lock a later mapping at that address."""
        if self.is_locked:
            torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(self.array.ctypes.data)))


class Mappings:
    """Keeps the two latest slots mapped. Each method takes a path, or a file descriptor, which it closes."""

    def __init__(self, lock_pages: bool, read_only: bool = False) -> None:
        """With `read_only`, writing to a mapped slot crashes the process with a segmentation fault."""
        self._lock_pages = lock_pages
        self._read_only = read_only
        self._mappings: dict[tuple[int, int], tasks.Pending[_Mapping]] = {}

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # CUDA may be gone already when the program exits.
            for mapping in self._mappings.values():
                if mapping.done():  # At an exit, the thread of any other would never end.
                    _release(mapping)

    def of(self, path_or_fd: str | int, note_progress: Callable[[], None] = lambda: None) -> Bytes:
        """Returns the slot's bytes, once it is ready."""
        mapping = self._begin(path_or_fd)
        wait_for_mapping(lambda seconds: _is_done(mapping, seconds), note_progress)
        return mapping.result().array

    def is_ready(self, path_or_fd: str | int, seconds: float = 0) -> bool:
        """Begins to map the slot if it is new. Returns whether `of` would not wait, after waiting up to `seconds`."""
        return _is_done(self._begin(path_or_fd), seconds)

    def clear(self) -> None:
        while self._mappings:
            _, mapping = self._mappings.popitem()
            _release(mapping)

    def _begin(self, path_or_fd: str | int) -> tasks.Pending[_Mapping]:
        with open(path_or_fd, "r+b") as file:  # noqa: PTH123
            status = os.fstat(file.fileno())
            key = (status.st_dev, status.st_ino)
            mapping = self._mappings.pop(key, None)
            if mapping is None:
                mapping = self._prepare_in_thread(map_bytes(file.fileno()))
        self._mappings[key] = mapping
        return mapping

    def _prepare_in_thread(self, array: Bytes) -> tasks.Pending[_Mapping]:
        """The thread also keeps a refusal to itself: CUDA would report it again at that thread's next kernel."""
        oldest = None
        if len(self._mappings) == _KEPT:
            oldest = self._mappings.pop(next(iter(self._mappings)))
        device = torch.cuda.current_device() if self._lock_pages else None
        read_only = self._read_only

        def prepare() -> _Mapping:
            phases.reach("mapping")
            if device is not None:
                torch.cuda.set_device(device)
            if oldest is not None:
                _release(oldest)
            is_locked = device is not None and _try_to_lock(array)
            if read_only:  # This comes last, since CUDA can lock only writable pages.
                _forbid_writes(array)
            return _Mapping(array, is_locked)

        return tasks.in_daemon_thread(prepare)


def wait_for_mapping(is_ready: Callable[[float], bool], note_progress: Callable[[], None] = lambda: None) -> None:
    """Asks `is_ready(seconds)` until it is true, for as long as a load may take."""
    deadline = time.monotonic() + timeouts().load
    while not is_ready(timeouts().heartbeat_interval):
        note_progress()
        if time.monotonic() > deadline:
            message = f"a slot was not page-locked within {timeouts().load:g} s (BATON_LOAD_SECONDS)"
            raise BatonError(message, Code.TRANSFER_FAILED)


def _is_done(mapping: tasks.Pending[_Mapping], seconds: float) -> bool:
    concurrent.futures.wait([mapping], seconds)
    return mapping.done()


def _release(mapping: tasks.Pending[_Mapping]) -> None:
    if mapping.exception(timeouts().load) is None:
        mapping.result().unlock()


def _try_to_lock(array: Bytes) -> bool:
    status = int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0))
    if status:
        log.warning(
            "CUDA refused to page-lock %.3g GB (error %d), so updates copy more slowly; check the memlock limit",
            array.nbytes / GB,
            status,
        )
    return not status


def _forbid_writes(array: Bytes) -> None:
    address = ctypes.c_void_p(array.ctypes.data)
    size = ctypes.c_size_t(array.nbytes)
    if ctypes.CDLL(None, use_errno=True).mprotect(address, size, mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), "cannot make the snapshot read-only")
