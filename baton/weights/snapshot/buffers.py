"""Memory that several processes map. The files have no name, so a killed process leaks none."""

import fcntl
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import numpy.typing as npt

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


def map_bytes(fd: int) -> Bytes:
    return np.frombuffer(mmap.mmap(fd, 0), dtype=np.uint8)
