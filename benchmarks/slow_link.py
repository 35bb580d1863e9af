"""A relay that holds what is sent to a port to some bytes a second, from 127.0.0.2 to the same port of 127.0.0.1."""

import contextlib
import socket
import sys
import threading
import time

HOST = "127.0.0.2"
BURST_SECONDS = 0.005


def pump(source, target, bytes_a_second):
    due = time.monotonic()
    with contextlib.suppress(OSError):
        for data in iter(lambda: source.recv(1 << 18), b""):
            due = max(due, time.monotonic() - BURST_SECONDS) + len(data) / bytes_a_second
            time.sleep(max(due - time.monotonic(), 0))
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def relay(port, bytes_a_second):
    with socket.create_server((HOST, port)) as listener:
        while True:
            caller, _ = listener.accept()
            with contextlib.suppress(ConnectionRefusedError):
                server = socket.create_connection(("127.0.0.1", port))
                for source, target in ((caller, server), (server, caller)):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pump, args=(source, target, bytes_a_second), daemon=True).start()


if __name__ == "__main__":
    relay(int(sys.argv[1]), float(sys.argv[2]))
