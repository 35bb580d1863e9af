"""A copy of a run's checkpoints in object storage, from which a fresh machine can resume.

    URL/baton_run.json                    whose copy it is
    URL/checkpoints/step-N/...            the checkpoint's files, of which checkpoint.json is sent last
    URL/checkpoints/step-N/records/...    the run's JSONL files and row digests, as they were after that step

So a copy without its checkpoint.json was cut off. One that is fetched is also checked against its digests.
"""

import asyncio
import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec
from fsspec.callbacks import Callback

from baton.errors import BatonError, one_line
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.backend.checkpoint import INDEX
from baton_trainer.run import identity
from baton_trainer.run.checkpoints import RunCheckpoints, copy_history

RECORDS = "records"


class Mirror:
    """The storage at one URL. Its methods block, and raise ValueError with the storage's own complaint."""

    def __init__(self, url: str, key: str = "checkpoint.mirror") -> None:
        self.name = url
        self.progressed_at = time.monotonic()  # This is when it last sent something.
        self._key = key
        with self._reaching():
            self._storage, root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        self._root = root.rstrip("/")

    def owner(self) -> identity.RunIdentity | None:
        path = f"{self._root}/{identity.FILE_NAME}"
        with self._reaching():
            text = self._storage.cat_file(path) if self._storage.exists(path) else None
        return None if text is None else identity.RunIdentity.parse(text, f"{self.name}/{identity.FILE_NAME}")

    def is_a_runs_own_folder(self) -> bool:
        with self._reaching():
            return bool(self._storage.exists(f"{self._root}/metrics.jsonl"))

    def claim(self, run_dir: Path) -> None:
        with self._reaching():
            self._put(run_dir / identity.FILE_NAME, f"{self._root}/{identity.FILE_NAME}")

    def whole_steps(self) -> list[int]:
        with self._reaching():
            return sorted(_steps_in(self._storage.glob(f"{self._root}/checkpoints/step-*/{INDEX}")))

    def send(self, run_dir: Path, step: int) -> None:
        folder = RunCheckpoints(run_dir).folder(step)
        remote = self._folder(step)
        owner = self.owner()
        own = identity.RunIdentity.read(run_dir)
        if owner is None:
            self.claim(run_dir)
        elif own is None or own.id != owner.id:
            raise ValueError(f"{self._key}: another run has started with {self.name}; name another place")
        with self._reaching(), tempfile.TemporaryDirectory(prefix="baton-records-") as records:
            copy_history(run_dir, Path(records), step)
            self._remove(step)
            for local, prefix in ((folder, remote), (Path(records), f"{remote}/{RECORDS}")):
                for path in sorted(local.rglob("*")):
                    if path.is_file() and path != folder / INDEX:
                        self._put(path, f"{prefix}/{path.relative_to(local)}")
            # A plain file system shows a file before it is whole.
            self._put(folder / INDEX, f"{remote}/index.partial")
            self._storage.mv(f"{remote}/index.partial", f"{remote}/{INDEX}")

    def fetch(self, step: int, folder: Path) -> None:
        remote = self._folder(step)
        with self._reaching():
            for name in self._storage.find(remote):
                path = folder / name.removeprefix(remote).lstrip("/")
                if not path.resolve().is_relative_to(folder.resolve()):
                    raise OSError(f"the name {name!r} leads out of its folder")
                path.parent.mkdir(parents=True, exist_ok=True)
                self._storage.get_file(name, str(path))

    def prune(self, newest: int, keep: int, scores: dict[int, float]) -> None:
        """Keeps the last `keep` whole copies up to `newest`, and the best. Copies that were cut off go too."""
        whole = [step for step in self.whole_steps() if step <= newest]
        best = max((step for step in reversed(whole) if step in scores), key=scores.__getitem__, default=None)
        with self._reaching():
            for step in _steps_in(self._storage.find(f"{self._root}/checkpoints")):
                if step < newest and step != best and step not in whole[-keep:]:
                    self._remove(step)

    def _folder(self, step: int) -> str:
        return f"{self._root}/checkpoints/step-{step:06}"

    def _put(self, path: Path, remote: str) -> None:
        if "file" in self._storage.protocol or "ssh" in self._storage.protocol:  # Object stores have no folders.
            self._storage.makedirs(remote.rpartition("/")[0], exist_ok=True)
        self._storage.put_file(str(path), remote, callback=Callback(hooks={"progress": self._note_progress}))
        self._note_progress()

    def _note_progress(self, *_: object, **__: object) -> None:
        self.progressed_at = time.monotonic()

    def _remove(self, step: int) -> None:
        """The index goes first, so that a half-removed copy never looks whole."""
        folder = self._folder(step)
        for path in (f"{folder}/{INDEX}", folder):
            if self._storage.exists(path):
                self._storage.rm(path, recursive=True)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each kind of storage has exceptions of its own.
            raise ValueError(f"{self._key}: {self.name}: {one_line(error)}") from error


def _steps_in(paths: list[str]) -> set[int]:
    found = (re.search(r".*/checkpoints/step-(\d+)/", path) for path in paths)
    return {int(step[1]) for step in found if step}


class Mirroring:
    """Sends checkpoints one at a time, behind training. One that is pruned before its turn is not sent."""

    def __init__(self, url: str, run_dir: Path, keep: int, say: Callable[[str], None]) -> None:
        self.sending: int | None = None  # This step's checkpoint must not be pruned meanwhile.
        self._url = url
        self._run_dir = run_dir
        self._keep = keep
        self._say = say
        self._waiting: list[int] = []
        self._task: asyncio.Task[None] | None = None
        self._failed_step: int | None = None
        self._failure = ""
        self._mirror: Mirror | None = None

    async def resume(self, step: int) -> None:
        """Sends the checkpoint that the run starts from, unless the mirror has it."""
        with contextlib.suppress(ValueError):  # If it is out of reach, the sending will say so.
            if step in await tasks.in_daemon_thread(lambda: Mirror(self._url).whole_steps()):
                return
        self.add(step)

    def add(self, step: int) -> None:
        self._waiting.append(step)
        if self._task is None or self._task.done():
            self._task = tasks.detached(self._send_waiting())

    async def finish(self) -> None:
        """Tries a newest checkpoint that failed once more, and raises if the mirror then still lacks it."""
        await self._wait()
        if self._failed_step is not None:
            self.add(self._failed_step)
            await self._wait()
        if self._failed_step is not None:
            raise BatonError(f"step {self._failed_step} is saved, but is not in the mirror: {self._failure}")

    async def _wait(self) -> None:
        if self._task is not None and not self._task.done():
            self._say("waiting for the mirror to get the last checkpoint")
            while not self._task.done():
                await asyncio.wait([self._task], timeout=timeouts().heartbeat)
                if self._mirror and time.monotonic() - self._mirror.progressed_at > timeouts().startup:
                    raise BatonError(f"checkpoint.mirror: {self._url} has taken nothing for {timeouts().startup:g} s")
            self._task.result()

    async def _send_waiting(self) -> None:
        while self._waiting:
            step = self.sending = self._waiting.pop(0)
            try:
                await tasks.in_daemon_thread(self._send)
                self._failed_step = None
            except ValueError as error:
                self._failed_step = step
                self._failure = str(error)
                self._say(f"warning: step {step} is not mirrored, and training goes on: {error}")
            finally:
                self.sending = None

    def _send(self) -> None:
        assert self.sending is not None
        checkpoints = RunCheckpoints(self._run_dir)
        if checkpoints.folder(self.sending).exists():
            mirror = self._mirror = Mirror(self._url)
            mirror.send(self._run_dir, self.sending)
            mirror.prune(self.sending, self._keep, checkpoints.scores())
