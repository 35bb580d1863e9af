"""Bytes that several processes map. They have no name, so a kill leaks none."""

import mmap
import os
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch

Bytes = npt.NDArray[np.uint8]


class SharedBuffer:
    """Anonymous memory, or an unlinked file: in `folder` if one is named, or where there is no memfd."""

    def __init__(self, size: int, folder: Path | None = None) -> None:
        if folder is None and hasattr(os, "memfd_create"):
            self._file = os.fdopen(os.memfd_create("baton"), "r+b")
        else:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.truncate(max(size, 1))
        if folder is not None and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.fd, 0, max(size, 1))  # A full disk is an error now, not a SIGBUS later.
        self.array = map_bytes(self.fd)

    @property
    def fd(self) -> int:
        return self._file.fileno()

    @property
    def path(self) -> str:
        """How a process that is not our child opens it, on Linux."""
        return f"/proc/{os.getpid()}/fd/{self.fd}"

    def close(self) -> None:
        """The memory goes with the last view of it."""
        self._file.close()


def map_bytes(fd: int) -> Bytes:
    return np.frombuffer(mmap.mmap(fd, 0), dtype=np.uint8)


def page_lock(array: Bytes) -> None:
    """Lets the GPU copy to and from this memory at full speed."""
    status = torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0)
    torch.cuda.check_error(int(status))
