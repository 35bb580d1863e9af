"""Acting at an exact phase of an update, in whichever process reaches it."""

import contextlib
import os
import socketserver
import threading
from pathlib import Path

from baton.runtime import phases

PHASES = ("begin", "capture", "stage", "verify", "load", "return")


@contextlib.contextmanager
def acting_at(phase, action):
    """Calls `action(subject)` whenever the test's own process reaches this point of `baton.runtime.phases`."""

    def listen(reached, subject):
        if reached == phase:
            action(subject)

    phases.listeners.append(listen)
    try:
        yield
    finally:
        phases.listeners.remove(listen)


class Phases(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.armed = {}
        self.unaware = set()  # The replicas with these process ids do not hear that the floor has risen.
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @staticmethod
    def hooks_env():
        paths = [str(Path(__file__).parent / "hooks"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(paths)}

    @property
    def env(self):
        return self.hooks_env() | {"PHASES_PORT": str(self.server_address[1])}

    def once(self, phase, action):
        """The next process in `phase` waits for `action(pid)`, and fails if it returns "fail".

        Returns an event that is set when it has happened.
        """
        done = threading.Event()
        self.armed[phase] = action, done
        return done


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        words = self.rfile.readline().decode().split()
        action, done = self.server.armed.pop(words[0], (None, None)) if words else (None, None)
        answer = action and action(int(words[1]))
        if words[:1] == ["floor"] and int(words[1]) in self.server.unaware:
            answer = "fail"
        if done:
            done.set()
        with contextlib.suppress(OSError):
            self.wfile.write(b"fail" if answer == "fail" else b"go")
