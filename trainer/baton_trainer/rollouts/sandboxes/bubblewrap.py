"""The default sandbox: new namespaces from bubblewrap, around this machine's programs and one Python environment."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

from pydantic import DirectoryPath

from baton.runtime.limits import timeouts
from baton_trainer.config import Arguments
from baton_trainer.rollouts.sandboxes import keeper
from baton_trainer.rollouts.sandboxes.base import FOLDER, MEGABYTE, SandboxUnavailable
from baton_trainer.rollouts.sandboxes.kept import HOME, USER, VARIABLES, WRITABLE, Channel, KeptSandbox
from baton_trainer.rollouts.sandboxes.seccomp import compiled_filter
from baton_trainer.rollouts.sandboxes.views import View, views

# If this variable names the socket of `baton sandboxes`, that service starts the sandboxes.
SERVICE_SOCKET = "BATON_SANDBOX_SOCKET"

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
# The rest of /etc may hold keys.
_SYSTEM_SETTINGS = ("alternatives", "fonts", "java*", "ld.so.*", "localtime", "mime.types", "os-release", "ssl/certs")
# The rest of an environment's folder may be a project, or a home.
_OF_A_PYTHON = ("bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg")
_OWN_FILES = {
    "/etc/passwd": f"sandbox:x:{USER}:{USER}::{HOME}:/bin/bash\n",
    "/etc/group": f"sandbox:x:{USER}:\n",
    "/etc/hosts": f"127.0.0.1 localhost {os.uname().nodename}\n",
}
_NOBODY = 65534
_INSTALL = "install bubblewrap 0.8 or later, as with apt-get install bubblewrap, or from conda-forge"
_ALLOW_NAMESPACES = (
    "This machine must let its users make namespaces. With compose, add the overlay compose.sandbox.yaml or "
    "compose.train.sandbox.yaml. On Ubuntu 24.04, load AppArmor's profile bwrap-userns-restrict. "
    "Or set sandbox.function to docker"
)


class Bubblewrap(KeptSandbox):
    """Each sandbox has its own users, processes, mounts and network. Its folders are in memory."""

    class Settings(Arguments):
        # The virtual or conda environment whose `python` commands get. Unset, Baton's own.
        python_environment: DirectoryPath | None = None

    async def open_channel(self) -> Channel:
        service = os.environ.get(SERVICE_SOCKET)
        return await self._ask_service(service) if service else await self.start_here()

    async def start_here(self) -> Channel:
        program = shutil.which("bwrap")
        if program is None:
            raise SandboxUnavailable(f"bwrap was not found; {_INSTALL}")
        python = self._python()
        with contextlib.ExitStack() as exits:
            descriptors = []

            def holding(content: bytes) -> str:
                descriptors.append(os.memfd_create("sandbox"))
                exits.callback(os.close, descriptors[-1])
                os.pwrite(descriptors[-1], content, 0)
                return str(descriptors[-1])

            words = [program, "--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc"]
            words += ["--as-pid-1", "--new-session", "--die-with-parent", "--cap-drop", "ALL"]
            words += ["--seccomp", holding(compiled_filter())]
            for path, content in _OWN_FILES.items():
                words += ["--perms", "0444", "--ro-bind-data", holding(content.encode()), path]
            words += self._file_system(python)
            for name, value in self._variables(python).items():
                words += ["--setenv", name, value]
            command = self.keeper_command(str(python), has_own_user_namespace=True)
            if os.getuid() == 0:
                return await _start_as_root(words, command, descriptors)
            words += ["--uid", str(USER), "--gid", str(USER)]
            return await Channel.to_command([*words, "--", *command], env={}, pass_fds=descriptors)

    def explain(self, errors: str) -> str:
        if "Unknown option" in errors:
            return f"{errors}; {_INSTALL}"
        is_forbidden = any(word in errors for word in ("namespace", "not permitted", "Permission denied"))
        return f"{errors}. {_ALLOW_NAMESPACES}" if errors.startswith("bwrap:") and is_forbidden else errors

    async def _ask_service(self, socket_path: str) -> Channel:
        try:
            reader, writer = await asyncio.open_unix_connection(socket_path)
        except OSError as error:
            raise SandboxUnavailable(f"{SERVICE_SOCKET}: no `baton sandboxes` is at {socket_path}: {error}") from None
        spec = {
            "config": self.config.model_dump(mode="json"),
            "hidden": [str(path) for path in self.spec.hidden],
            "lifetime_seconds": self.spec.lifetime_seconds,
        }
        writer.write(keeper.frame(spec))
        return Channel(reader, writer)

    def _python(self) -> Path:
        folder = self.settings.python_environment or Path(sys.prefix)
        python = Path(folder, "bin", "python3").absolute()
        if not python.exists():
            raise SandboxUnavailable(f"sandbox.arguments.python_environment: there is no {python}")
        return python

    def _file_system(self, python: Path) -> list[str]:
        words = ["--proc", "/proc", "--dev", "/dev"]
        for folder in WRITABLE:
            words += ["--size", str(self.config.disk_megabytes * MEGABYTE), "--tmpfs", folder]
        links = [Path("/", name) for name in _SYSTEM if Path("/", name).is_symlink()]
        shown = [Path("/", name) for name in _SYSTEM if Path("/", name) not in links]
        shown += [path for pattern in _SYSTEM_SETTINGS for path in Path("/etc").glob(pattern)]
        for prefix in {python.parents[1], python.resolve().parents[1]} - {Path("/")}:
            shown += [prefix / name for name in _OF_A_PYTHON]
        shown += [*_added_packages(), *self.config.mounts]
        hidden = list(self.spec.hidden)
        # A project may lie below a folder that is shown, as /usr/src/app does.
        if Path.cwd() not in (path.resolve() for path in shown):
            hidden.append(Path.cwd())
        mounted = views(shown, hidden)
        for link in links:
            words += ["--symlink", str(link.readlink()), str(link)]
        for view in mounted:
            words += _mount(view)
        # An environment's `python` may lead to the program through links in folders that are not shown.
        step = python
        while step.is_symlink():
            step = Path(os.path.normpath(step.parent / step.readlink()))
            if not any(step.is_relative_to(path) for path in (*shown, *links)):
                words += ["--dir", str(step.parent), "--symlink", str(python.resolve()), str(step)]
        covers = [str(view.path) for view in mounted if view.is_cover and view.source.is_dir()]
        for folder in (*covers, "/dev", "/"):
            words += ["--remount-ro", folder]
        return [*words, "--chdir", FOLDER]

    def _variables(self, python: Path) -> dict[str, str]:
        variables = VARIABLES | {"PATH": f"{python.parent}:/usr/local/bin:/usr/bin:/bin"}
        if _added_packages() and self.settings.python_environment is None:
            variables["PYTHONPATH"] = os.pathsep.join(map(str, _added_packages()))
        return variables


def _mount(view: View) -> list[str]:
    # bubblewrap would make the folders on the way for their owner alone.
    words = ["--dir", str(view.path.parent)]
    if view.is_cover and view.source.is_dir():
        return [*words, "--tmpfs", str(view.path)]
    return [*words, "--ro-bind", os.devnull if view.is_cover else str(view.source), str(view.path)]


def _added_packages() -> list[Path]:
    """Returns the folders of installed packages on `PYTHONPATH`, where compose puts a project's requirements."""
    folders = map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [folder for folder in folders if folder.name == "site-packages"]


async def _start_as_root(words: list[str], command: list[str], descriptors: list[int]) -> Channel:
    """Root is exempt from the limit on processes, so the sandbox's user is mapped to `nobody`.

    bubblewrap itself stays root, since the Python environment may be in root's home. The keeper changes its user.
    """
    info_reader, info_writer = os.pipe()
    gate_reader, gate_writer = os.pipe()
    with os.fdopen(info_reader, "rb") as info, os.fdopen(gate_writer, "wb"):
        words = [*words, "--info-fd", str(info_writer), "--userns-block-fd", str(gate_reader)]
        words += ["--cap-add", "CAP_CHOWN", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        try:
            passed = [*descriptors, info_writer, gate_reader]
            channel = await Channel.to_command([*words, "--", *command], env={}, pass_fds=passed)
        finally:
            os.close(info_writer)
            os.close(gate_reader)
        reader = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), info)
        try:
            started = await asyncio.wait_for(reader.readuntil(b"}"), timeouts().startup)
            for name in ("uid_map", "gid_map"):
                _write_map(Path("/proc", str(json.loads(started)["child-pid"]), name))
        except asyncio.IncompleteReadError:
            pass  # bubblewrap has failed, and the caller reads why.
        except BaseException:
            assert channel.process is not None
            channel.process.kill()
            raise
        finally:
            transport.close()
    return channel


def _write_map(path: Path) -> None:
    try:
        path.write_text(f"0 0 1\n{USER} {_NOBODY} 1\n")
    except OSError as error:
        raise SandboxUnavailable(f"root may not act as the user nobody here ({error}); run as another user") from None
