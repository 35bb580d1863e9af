"""A clean Debian root that stands in for a container."""

import os
import shutil
import subprocess
import time
from pathlib import Path

from tests.image import machine

# What the official Python image sets.
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
}
_ENTER = Path(__file__).with_name("enter.sh")


class Root:
    """Runs commands in a root under `folder`, until a deadline.

    Each command has its own mounts and processes, which end with it. No mount ever shows outside, so the folder can be
    deleted at any time.
    """

    def __init__(self, folder: Path, seconds: float) -> None:
        self.environment = dict(_ENVIRONMENT)
        self.user = "root"
        self.workdir = "/"
        self._path = folder / "root"
        self._deadline = time.monotonic() + seconds
        self._download_variables, self._download_mounts = machine.download_settings(folder / "machine")

    def bootstrap(self, python: str, release: str) -> None:
        """Stands in for the image python:VERSION-slim-RELEASE, with Debian's own Python linked into /usr/local."""
        debootstrap = ["debootstrap", "--variant=minbase", release, str(self._path), *machine.debian_mirror(release)]
        self._isolated(debootstrap, dict(os.environ))
        for name in ("/etc/hosts", "/etc/resolv.conf"):
            shutil.copyfile(name, self.file(name))
        packages = f"ca-certificates netbase tzdata python{python}-venv libpython{python}-dev"
        script = (
            f"apt-get update && apt-get install --yes --no-install-recommends {packages} && apt-get clean"
            f" && rm -r /var/lib/apt/lists/* && python{python} -m venv /usr/local"
        )
        self.run(["/bin/sh", "-c", script], {"DEBIAN_FRONTEND": "noninteractive"}, online=True)

    def file(self, path: str) -> Path:
        """Returns where a path of the root lies on this machine."""
        return self._path / Path(self.workdir, path).relative_to("/")

    def run(
        self,
        command: list[str],
        variables: dict[str, str] | None = None,
        mounts: dict[str, Path] | None = None,
        *,
        online: bool = False,
    ) -> None:
        """The mounts are read-only. A command that is not online has a loopback interface of its own, and no other."""
        uid, gid, home = self._account()
        environment = {"HOME": home, **self.environment, **(variables or {})}
        mounts = dict(mounts or {})
        if online:
            environment |= self._download_variables
            mounts |= self._download_mounts
        enter = ["sh", str(_ENTER), str(self._path), f"{uid}:{gid}", self.workdir, "online" if online else "offline"]
        for target, source in mounts.items():
            enter += [str(source), target]
        self._isolated([*([] if online else ["--net"]), *enter, "--", *command], environment)

    def size(self) -> int:
        usage = subprocess.check_output(["du", "--summarize", "--block-size=1", self._path], timeout=600)
        return int(usage.split()[0])

    def _account(self) -> tuple[str, str, str]:
        for line in self.file("/etc/passwd").read_text().splitlines():
            name, _, uid, gid, _, home, _ = line.split(":")
            if self.user in (name, uid):
                return uid, gid, home
        raise ValueError(f"the image has no user {self.user}")

    def _isolated(self, arguments: list[str], environment: dict[str, str]) -> None:
        unshare = ["unshare", "--mount", "--propagation=private", "--ipc", "--pid", "--fork", "--kill-child"]
        seconds = self._deadline - time.monotonic()
        subprocess.run([*unshare, *arguments], env=environment, stdin=subprocess.DEVNULL, timeout=seconds, check=True)
