"""The `shared` transport: ranks write a snapshot into memory that every replica of their node then maps.

No process is the store's keeper. A slot is a memfd, which lives as long as anyone has it open, and a replica holds a
lock on those that it still needs. So a process that dies leaks nothing, and one that hangs holds up nobody.
"""

import contextlib
import hmac
import os
import re
import secrets
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from baton.errors import BatonError, Code
from baton.timeouts import timeouts
from baton.v1 import weights_pb2
from baton.weights.buffers import SharedBuffer

_FOLDER_VARIABLE = "BATON_SOCKET_DIR"


def own_node() -> str:
    """It is equal for processes that can reach each other's sockets, and empty where there is no memfd."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return ""
    try:  # Without a folder, sockets are abstract, and belong to the network namespace.
        place = Path(os.environ.get(_FOLDER_VARIABLE) or "/proc/self/ns/net").stat()
    except OSError as error:
        raise ValueError(f"{_FOLDER_VARIABLE}: {error}") from None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{place.st_dev}/{place.st_ino}"


def obstacle(node: str, receivers: Sequence[weights_pb2.Receiver]) -> str | None:
    """Why a publisher on that node cannot share memory with these replicas."""
    for receiver in receivers:
        if not node or receiver.node != node:
            return f"replica {receiver.id} is on another node, has another {_FOLDER_VARIABLE}, or has a store_dir"
    return None


class Slots:
    """A publisher's two slots."""

    def __init__(self) -> None:
        self._slots: list[SharedBuffer] = []  # The latest last.

    @contextlib.contextmanager
    def writing(self, size: int) -> Iterator[SharedBuffer]:
        """A slot that no replica needs. If a replica lags and both are held, the older is left to that replica."""
        fitting = [each for each in self._slots if len(each.array) == max(size, 1)]
        slot = next((each for each in fitting if each.try_lock(writing=True)), None) or SharedBuffer.create(size)
        self._slots = [*(each for each in fitting if each is not slot), slot][-2:]
        try:
            yield slot
        finally:
            slot.unlock()


@contextlib.contextmanager
def offering(slot: SharedBuffer) -> Iterator[str]:
    """Yields a ticket for which `fetch_slot` gets the slot. Any local user can see the socket, so it has a secret."""
    name, secret = secrets.token_hex(8), secrets.token_hex(16)

    def hand_over(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(timeouts().control)
            if hmac.compare_digest(connection.recv(len(secret)), secret.encode()):
                with Path(slot.path).open("r+b") as file:  # Opened anew, since a duplicate would share our lock.
                    socket.send_fds(connection, [b"."], [file.fileno()])

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=hand_over, args=(listener.accept()[0],), daemon=True).start()

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, contextlib.ExitStack() as exits:
        try:
            listener.bind(address := _address(name))
        except OSError as error:
            raise BatonError(
                f"stage: cannot make a socket ({_FOLDER_VARIABLE}): {error}", Code.TRANSFER_FAILED
            ) from None
        if not address.startswith("\0"):
            exits.callback(Path(address).unlink, missing_ok=True)
        listener.listen()
        (acceptor := threading.Thread(target=accept, daemon=True)).start()
        exits.callback(acceptor.join)
        exits.callback(listener.shutdown, socket.SHUT_RDWR)
        yield f"{name}/{secret}"


def fetch_slot(ticket: str) -> int:
    """A descriptor of the slot, for the caller to close."""
    if not (parts := re.fullmatch(r"([0-9a-f]+)/([0-9a-f]+)", ticket)):
        raise BatonError("the ticket is not one that a publisher gave", Code.INVALID_REQUEST)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(timeouts().control)
            connection.connect(_address(parts[1]))
            connection.send(parts[2].encode())
            [fd] = socket.recv_fds(connection, 1, 1)[1]
    except (OSError, ValueError) as error:
        raise BatonError(f"the publisher did not hand over its slot: {error}", Code.TRANSFER_FAILED) from None
    os.set_inheritable(fd, False)
    return fd


def _address(name: str) -> str:
    folder = os.environ.get(_FOLDER_VARIABLE)
    return f"{folder}/baton-{name}.sock" if folder else f"\0baton-{name}"
