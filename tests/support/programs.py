"""Programs from outside Python that tests drive."""

import contextlib
import os
import shutil
import socket

import pytest
from playwright.sync_api import sync_playwright


def program(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def free_ports(count):
    """Consecutive ones, below the range from which the system hands out its own."""
    for first in range(20_000 + os.getpid() % 100 * 100, 32_000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as bound:
            for port in range(first, first + count):
                bound.enter_context(socket.create_server(("127.0.0.1", port)))
            return list(range(first, first + count))
    raise AssertionError("no ports are free")


@contextlib.contextmanager
def browser_page():
    """Headless Chromium, which can reach only loopback. The page lists its `requested` URLs and its `errors`."""
    arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    executable = program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=arguments) as browser,
    ):
        page = browser.new_page(viewport={"width": 1120, "height": 800})
        page.set_default_timeout(120_000)
        page.requested, page.errors = [], []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda message: "Security Policy" in message.text and page.errors.append(message.text))
        yield page
