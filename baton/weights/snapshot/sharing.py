"""Sharing within a node: one process writes a snapshot into memory that the node's replicas then map.

A slot (one snapshot's buffer) is a memfd, so a process that dies leaks nothing. A replica locks the slots that it still
needs. If a hung replica keeps them locked, the trainer makes a new one.
"""

import contextlib
import errno
import hmac
import os
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from baton.errors import BatonError, Code, invalid
from baton.runtime.limits import timeouts
from baton.v1 import weights_pb2
from baton.weights.snapshot.buffers import SharedBuffer

_FOLDER_VARIABLE = "BATON_SOCKET_DIR"


def own_node() -> str:
    """Returns an id that processes share if they can reach each other's sockets, or "" if the OS lacks memfd."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return ""
    try:  # Processes reach each other's sockets if they share BATON_SOCKET_DIR or, without it, a network namespace.
        stat = Path(os.environ.get(_FOLDER_VARIABLE) or "/proc/self/ns/net").stat()
    except OSError as error:
        raise ValueError(f"{_FOLDER_VARIABLE}: {error}") from None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{stat.st_dev}/{stat.st_ino}"


def why_unshared(node: str, receivers: Sequence[weights_pb2.Receiver]) -> str | None:
    for receiver in receivers:
        if not node or receiver.node != node:
            return f"replica {receiver.id} is on another node, has another {_FOLDER_VARIABLE}, or has a store_dir"
    return None


class Slots:
    """A publisher's shared-memory snapshot buffers.

    A second buffer is allocated only while a replica reads the first, or a delta is computed against it.
    """

    def __init__(self) -> None:
        self._slots: list[SharedBuffer] = []

    def take(self, size: int, keep_latest: bool = False) -> SharedBuffer:
        """Returns a buffer locked for writing: an earlier one that no replica still uses, or else a new one."""
        free = self._slots[:-1] if keep_latest else self._slots
        for buffer in free:
            buffer.unlock()
        fitting = (buffer for buffer in reversed(free) if len(buffer.array) == max(size, 1))
        slot = next((buffer for buffer in fitting if buffer.try_lock(writing=True)), None)
        if slot is None:
            slot = SharedBuffer.create(size)
            slot.try_lock(writing=True)
        others = [buffer for buffer in self._slots if buffer is not slot]
        self._slots = [*others[-1:], slot]
        return slot


@contextlib.contextmanager
def offering(slot: SharedBuffer, with_lock: bool = False) -> Iterator[str]:
    """Serves the buffer's file descriptor on a Unix socket, and yields the ticket that `fetch_slot` needs to get it.

    The ticket is the socket's name plus a secret, since any local user can connect.
    With `with_lock`, the fetching process shares this process's lock on the buffer.
    """
    _remove_dead_sockets()
    name = secrets.token_hex(8)
    secret = secrets.token_hex(16)

    def hand_over(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(timeouts().control)
            if hmac.compare_digest(connection.recv(len(secret)), secret.encode()):
                with Path(slot.path).open("r+b") as reopened:
                    socket.send_fds(connection, [b"."], [slot.fd if with_lock else reopened.fileno()])

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=hand_over, args=(listener.accept()[0],), daemon=True).start()

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, contextlib.ExitStack() as exits:
        address = _address(name)
        try:
            listener.bind(address)
        except OSError as error:
            raise BatonError(
                f"stage: cannot make a socket ({_FOLDER_VARIABLE}): {error}", Code.TRANSFER_FAILED
            ) from None
        if not address.startswith("\0"):
            exits.callback(Path(address).unlink, missing_ok=True)
        listener.listen()
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        exits.callback(acceptor.join)
        exits.callback(listener.shutdown, socket.SHUT_RDWR)
        yield f"{name}/{secret}"


def fetch_slot(ticket: str) -> int:
    """Returns a file descriptor for the shared buffer that `ticket` names. The caller must close it."""
    parts = re.fullmatch(r"([0-9a-f]+)/([0-9a-f]+)", ticket)
    if not parts:
        raise invalid("the ticket is not one that a publisher gave")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(timeouts().control)
            connection.connect(_address(parts[1]))
            connection.send(parts[2].encode())
            [fd] = socket.recv_fds(connection, 1, 1)[1]
    except (OSError, ValueError) as error:
        raise BatonError(f"its owner did not hand over the slot: {error}", Code.TRANSFER_FAILED) from None
    os.set_inheritable(fd, False)
    return fd


def _remove_dead_sockets() -> None:
    """Deletes the socket files of killed processes.

    A recent file is kept, since its owner may not be listening yet.
    """
    folder = os.environ.get(_FOLDER_VARIABLE)
    for path in Path(folder).glob("baton-*.sock") if folder else ():
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            probe.setblocking(False)
            is_old = time.time() - path.stat().st_mtime > timeouts().control
            if is_old and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()


def _address(name: str) -> str:
    folder = os.environ.get(_FOLDER_VARIABLE)
    return f"{folder}/baton-{name}.sock" if folder else f"\0baton-{name}"
