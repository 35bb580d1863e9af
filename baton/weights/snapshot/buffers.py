"""Memory that several processes map. The files have no name, so a killed process leaks none."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import numpy.typing as npt
import torch

Bytes = npt.NDArray[np.uint8]


class SharedBuffer:
    """A memory-mapped file. Its file lock and its memory are freed when the last process closes it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.array = map_bytes(self.fd)
        weakref.finalize(self, file.close)

    @classmethod
    def create(cls, size: int, folder: Path | None = None) -> Self:
        if folder is None and hasattr(os, "memfd_create"):
            file = os.fdopen(os.memfd_create("baton"), "r+b")
        else:
            file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.truncate(max(size, 1))
        if folder is not None and hasattr(os, "posix_fallocate"):
            # Reserving the space makes a full disk an error now, rather than a SIGBUS at a later write.
            os.posix_fallocate(file.fileno(), 0, max(size, 1))
        return cls(file)

    @property
    def fd(self) -> int:
        return self._file.fileno()

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self.fd}"

    def try_lock(self, writing: bool) -> bool:
        try:
            fcntl.flock(self.fd, (fcntl.LOCK_EX if writing else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        fcntl.flock(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Closes the file. Its memory stays mapped for as long as an array or tensor refers to it."""
        self._file.close()
        self.array = np.empty(0, np.uint8)


class Mappings:
    """Keeps the two latest snapshot buffers mapped, since mapping and pinning one takes seconds."""

    def __init__(self, lock_pages: bool, read_only: bool = False) -> None:
        """With `read_only`, writing to a mapped buffer crashes the process with a segmentation fault."""
        self._lock_pages = lock_pages
        self._read_only = read_only
        self._arrays: dict[tuple[int, int], Bytes] = {}

    def of(self, path_or_fd: str | int) -> Bytes:
        """Maps the file. A file descriptor that is passed in is closed."""
        with open(path_or_fd, "r+b") as file:  # noqa: PTH123
            status = os.fstat(file.fileno())
            key = (status.st_dev, status.st_ino)
            array = self._arrays.pop(key, None)
            if array is None:
                self.keep(1)
                array = map_bytes(file.fileno())
                if self._lock_pages:
                    page_lock(array)
                if self._read_only:  # The mapping becomes read-only last, since CUDA can pin only writable pages.
                    _forbid_writes(array)
        self._arrays[key] = array
        return array

    def __del__(self) -> None:
        """Unpins the memory before it is unmapped, or CUDA would refuse to pin a later mapping at that address."""
        with contextlib.suppress(Exception):  # CUDA may be gone already when the program exits.
            self.keep(0)

    def keep(self, count: int) -> None:
        while len(self._arrays) > count:
            array = self._arrays.pop(next(iter(self._arrays)))
            if self._lock_pages:
                torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(array.ctypes.data)))


def map_bytes(fd: int) -> Bytes:
    return np.frombuffer(mmap.mmap(fd, 0), dtype=np.uint8)


def page_lock(array: Bytes) -> None:
    status = torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0)
    torch.cuda.check_error(int(status))


def _forbid_writes(array: Bytes) -> None:
    address = ctypes.c_void_p(array.ctypes.data)
    size = ctypes.c_size_t(array.nbytes)
    if ctypes.CDLL(None, use_errno=True).mprotect(address, size, mmap.PROT_READ):
        raise OSError(ctypes.get_errno(), "cannot make the snapshot read-only")
