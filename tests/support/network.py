"""A fleet whose services reach each other through relays on loopback, which a test can cut."""

import contextlib
import socket
import threading

from baton.runtime import addresses
from tests.support.programs import free_ports
from tests.support.services import Fleet

RELAY_HOST = "127.0.0.2"


class Relay:
    """While it is cut it holds bytes back and answers nothing, as a broken network does."""

    def __init__(self, target, port=0):
        self._target, self._is_whole = addresses.split(target), threading.Event()
        self._is_whole.set()
        self._listener = socket.create_server((RELAY_HOST, port))
        self.address = addresses.join(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_whole.clear()

    def mend(self):
        self._is_whole.set()

    def close(self):
        self.mend()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, caller):
        with caller, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            (back := threading.Thread(target=self._pump, args=(server, caller), daemon=True)).start()
            self._pump(caller, server)
            back.join()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self._is_whole.wait()
                target.sendall(data)
        self._is_whole.wait()
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class RelayedFleet(Fleet):
    """Each member has a relay `to_coordinator`, and each replica one `from_callers`."""

    address = None

    def __init__(self, *arguments, **options):
        self._relays = {}
        super().__init__(*arguments, **options)

    def __exit__(self, *failure):
        for relay in self._relays.values():
            relay.mend()
        super().__exit__(*failure)
        for relay in self._relays.values():
            relay.close()

    def start(self, role, *arguments, env=None):
        if role != "coordinator":  # One that is started again has its relay's address already.
            arguments = [self._relay(each).address if each == self.address else each for each in arguments]
        to_coordinator, from_callers = next(filter(None, map(self._relays.get, arguments)), None), None
        if role == "rollout":
            port = next(
                each for each in free_ports(len(self._relays) + 1) if f"{RELAY_HOST}:{each}" not in self._relays
            )
            from_callers = self._relay(f"127.0.0.1:{port}", port)
            arguments = [*arguments, "--grpc", f"127.0.0.1:{port}", "--advertise", RELAY_HOST]
        service = super().start(role, *arguments, env=env)
        service.to_coordinator, service.from_callers = to_coordinator, from_callers
        return service

    def _relay(self, target, port=0):
        relay = Relay(target, port)
        return self._relays.setdefault(relay.address, relay)
