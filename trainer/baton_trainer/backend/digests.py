"""The digests of files: those of a checkpoint, and those of the models that it rests on."""

import functools
import hashlib
from pathlib import Path

import xxhash

READERS = 8  # So many files are read at a time.


def digest_of(path: Path) -> str:
    """A file is read again only if it has changed, because a run checks the same large files several times."""
    status = path.stat()
    return _digest_of(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(4096)
def _digest_of(path: Path, _state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
