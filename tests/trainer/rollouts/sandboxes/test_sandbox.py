"""What code in a sandbox can and cannot do. Every attempt is bounded, and aims at what the test itself has set up."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from baton.runtime import tasks
from baton_trainer.config import SandboxConfig
from baton_trainer.rollouts.sandboxes import service
from baton_trainer.rollouts.sandboxes.base import SandboxEnded, SandboxSpec
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from baton_trainer.rollouts.sandboxes.views import views
from tests.support.programs import program
from tests.support.services import ROOT
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _has_bubblewrap():
    program("bwrap")


def use_docker_stand_in(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    docker = tmp_path / "bin" / "docker"
    docker.write_text(f'#!/bin/sh\nexec {sys.executable} -P {ROOT}/tests/support/docker_stand_in.py "$@"\n')
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", f"{docker.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "docker.log"))


@pytest.fixture(params=["bubblewrap", "service", "docker stand-in"])
async def opener(request, tmp_path, monkeypatch):
    """Makes an opener of each provider, from the sandbox's settings."""
    function = "docker" if request.param == "docker stand-in" else "bubblewrap"

    def make(hidden=(), lifetime=600, **settings):
        return SandboxOpener(SandboxSpec(SandboxConfig(function=function, **settings), tuple(hidden), lifetime))

    if function == "docker":
        use_docker_stand_in(tmp_path, monkeypatch)
    if request.param != "service":
        yield make
        return
    path = Path(f"/tmp/baton-test-{uuid.uuid4().hex}")  # A socket's path must be short.
    monkeypatch.setenv("BATON_SANDBOX_SOCKET", str(path))
    serving = asyncio.create_task(service.serve(path))
    await until(path.exists)
    yield make
    await tasks.cancel(serving)
    path.unlink()


def running(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or ())]


def new_mark():
    """An argument of `sleep` that no other process has."""
    return f"300.{uuid.uuid4().int % 10**12}"


async def test_commands_share_a_private_folder_and_take_text_as_text(opener):
    odd = "a b/$(touch x) 'é'\n-n.txt"
    async with opener()() as first, opener()() as second:
        await first.write(odd, b"\x00\xff")
        await first.run("echo $WORD > note; cat >> note", env={"WORD": "one"}, input="two")
        assert (await first.read(odd), await first.read("note")) == (b"\x00\xff", b"one\ntwo")
        assert (await second.run("ls -A . /tmp ~ | grep -c -e note -e 'a b'")).stdout == "0\n"
        done = await first.run(["sh", "-c", "echo out; echo err >&2; exit 3"])
        assert (done.status, done.stdout, done.stderr) == (3, "out\n", "err\n")
        assert (await first.run(["no-such-program"])).status == 127
        assert (await first.run("kill -9 $$")).status == -9
        with pytest.raises(OSError, match="cannot read gone"):
            await first.read("gone")


async def test_a_planted_key_and_the_answers_are_out_of_reach_even_below_a_mount(opener, tmp_path, monkeypatch):
    project = tmp_path / "project, mine"
    (project / "run").mkdir(parents=True)
    for path in (project / "answers.jsonl", project / "run" / "keys.env", tmp_path / "key"):
        path.write_text("s3cret")
    (project / "agent.py").write_text("visible")
    for name in ("BATON_API_KEY", "HF_TOKEN", "ANYTHING"):
        monkeypatch.setenv(name, "s3cret")
    async with opener([project / "answers.jsonl", project / "run"], mounts=[project])() as sandbox:
        found = await sandbox.run(f"env; cat /proc/*/environ /proc/*/cmdline; grep -rh '' {tmp_path}; ls /etc")
    assert "visible" in found.stdout
    assert "s3cret" not in found.stdout
    assert "shadow" not in found.stdout


async def test_of_a_python_environment_only_its_programs_and_packages_are_shown(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True, timeout=120)
    (tmp_path / ".env").write_text("s3cret")
    async with SandboxOpener()(python_environment=tmp_path) as sandbox:
        done = await sandbox.run(f"python -c 'import sys; print(sys.prefix)'; cat {tmp_path}/.env")
    assert done.stdout == f"{tmp_path}\n"


async def test_nothing_outside_its_folders_can_be_written(opener, tmp_path):
    shown = tmp_path / "shown"
    shown.mkdir()
    shown.chmod(0o777)
    async with opener(mounts=[shown])() as sandbox:
        for folder in ("/", "/usr", "/etc", sys.prefix, shown):
            with pytest.raises(OSError, match="cannot write"):
                await sandbox.write(f"{folder}/baton-test", "x")
        await sandbox.run(["touch", str(tmp_path / "beside")])  # That is in its own /tmp, if it succeeds.
    assert not list(shown.iterdir())
    assert not (tmp_path / "beside").exists()


async def test_only_a_forwarded_listener_can_be_reached(opener):
    async def shout(reader, writer):
        writer.write((await reader.readexactly(300_000)).upper())
        writer.close()

    fetch = "import socket, sys; s = socket.create_connection(('127.0.0.1', int(sys.argv[1])), 5)"
    fetch += "; s.sendall(b'a' * 300_000); print(s.makefile().read().count('A'))"
    name = f"baton-test-{uuid.uuid4().hex}"
    async with await asyncio.start_server(shout, "127.0.0.1", 0) as server, opener()() as sandbox:
        port = server.sockets[0].getsockname()[1]
        assert "ConnectionRefusedError" in (await sandbox.run(["python3", "-c", fetch, str(port)])).stderr
        with socket.socket(socket.AF_UNIX) as abstract:
            abstract.bind(f"\0{name}")
            abstract.listen()
            knock = f"import socket; socket.socket(socket.AF_UNIX).connect('\\0{name}')"
            assert "ConnectionRefusedError" in (await sandbox.run(["python3", "-c", knock])).stderr
        inside = str(await sandbox.forward(port))
        answers = await asyncio.gather(*(sandbox.run(["python3", "-c", fetch, inside]) for _ in range(3)))
    assert [answer.stdout for answer in answers] == ["300000\n"] * 3


EXCESSES = {
    "processes": "for _ in $(seq 40); do sleep 20 & done; wait",
    "memory_megabytes": "for _ in 1 2 3; do"
    " python3 -c 'import time; x = b\"1\" * (40 << 20); time.sleep(20)' & done; wait",
    "disk_megabytes": "head -c 6M /dev/zero > a; head -c 6M /dev/zero > /dev/shm/b",
}


@pytest.mark.parametrize("limit", EXCESSES)
async def test_passing_a_limit_ends_that_sandbox_and_not_its_neighbour(opener, limit):
    limited = opener(processes=20, memory_megabytes=100, disk_megabytes=10)
    async with limited() as greedy, limited() as neighbour:
        await neighbour.run("for _ in $(seq 15); do sleep 300 & done; head -c 6M /dev/zero > mine")
        with pytest.raises(SandboxEnded, match=rf"\(sandbox.{limit}\)"):
            await greedy.run(EXCESSES[limit])
        with pytest.raises(SandboxEnded, match=limit):
            await greedy.run("true")
        assert (await neighbour.run("wc -c < mine")).stdout == f"{6 << 20}\n"


async def test_empty_files_count_as_disk_and_pages_that_forks_share_count_once():
    limited = SandboxOpener(SandboxSpec(SandboxConfig(memory_megabytes=150, disk_megabytes=1)))
    forks = "import os, time; x = b'1' * (60 << 20); os.fork(); os.fork(); time.sleep(0.3)"
    async with limited() as sandbox:
        assert (await sandbox.run(["python3", "-c", forks])).status == 0
        with pytest.raises(SandboxEnded, match="disk"):
            await sandbox.run("touch $(seq 2000)")


async def test_time_and_output_are_bounded_and_a_background_process_holds_nothing_up(opener):
    mark = new_mark()
    async with opener(output_megabytes=0.01)() as sandbox:
        done = await sandbox.run("echo first; head -c 5M /dev/zero; echo last")
        assert (done.stdout[:5], done.stdout[-5:], done.truncated) == ("first", "last\n", True)
        assert len(done.stdout) < 11_000
        await sandbox.write("large", b"x" * 20_000)
        with pytest.raises(OSError, match=r"larger than sandbox\.output_megabytes"):
            await sandbox.read("large")
        done = await sandbox.run(f"sleep {mark} & sleep {mark}", timeout=0.2)
        assert done.timed_out
        await until(lambda: not running(mark))
        assert (await sandbox.run(f"setsid sleep {mark} & echo started")).stdout == "started\n"
        await until(lambda: running(mark))
        await sandbox.end_processes()
        await until(lambda: not running(mark))
        await sandbox.run(f"setsid sleep {mark} &")
        await until(lambda: running(mark))
    await until(lambda: not running(mark))


async def test_a_sandbox_that_nobody_closes_ends_by_itself(opener):
    async with opener(lifetime=0.3)() as sandbox:
        with pytest.raises(SandboxEnded):
            await sandbox.run("sleep 60")


HOLDER = """
import asyncio, sys
from baton_trainer.config import SandboxConfig
from baton_trainer.rollouts.sandboxes.base import SandboxSpec
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener

async def main():
    async with SandboxOpener(SandboxSpec(SandboxConfig(function=sys.argv[1])))() as sandbox:
        await sandbox.run(f"env -i setsid sleep {input()} & sleep 300", timeout=300)
asyncio.run(main())
"""


async def test_nothing_outlives_a_run_that_is_killed(opener):
    mark = new_mark()
    with subprocess.Popen([sys.executable, "-c", HOLDER, opener().spec.config.function], stdin=subprocess.PIPE) as run:
        try:
            run.stdin.write(f"{mark}\n".encode())
            run.stdin.flush()
            await until(lambda: running(mark))
            started = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.kill()
    await until(lambda: not running(mark))
    await until(lambda: not any(process.is_running() and process.status() != "zombie" for process in started))


async def test_code_is_not_root_and_cannot_touch_the_keeper_or_get_around_the_limits():
    mark = new_mark()
    async with SandboxOpener()() as sandbox:
        await sandbox.run(f"sleep {mark} &")
        [process] = await until(lambda: running(mark))
        assert 0 not in (*process.uids(), *process.gids())
        for attempt in (
            "cat /proc/1/environ",
            "ls /proc/1/fd",
            "ulimit -u unlimited",
            "unshare --user true",
            "python3 -c 'import os; os.memfd_create(\"x\")'",
            "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)'",
        ):
            assert (await sandbox.run(attempt)).status, attempt
        await sandbox.run("for name in STOP INT TERM KILL; do kill -$name 1; done")
        assert (await sandbox.run("echo alive")).stdout == "alive\n"


async def test_where_no_sandbox_can_start_the_fix_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"needs a sandbox.*apt-get install bubblewrap"):
        await SandboxOpener().require()
    refusing = tmp_path / "bwrap"
    refusing.write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    refusing.chmod(0o755)
    with pytest.raises(ValueError, match=r"No permissions.*compose\.sandbox\.yaml.*Ubuntu"):
        await SandboxOpener().require()
    with pytest.raises(ValueError, match=r"sandbox\.arguments: image: unknown key"):
        await SandboxOpener(SandboxSpec(SandboxConfig(arguments={"image": "x"}))).require()
    monkeypatch.setenv("BATON_SANDBOX_SOCKET", str(tmp_path / "none"))
    with pytest.raises(ValueError, match="no `baton sandboxes` is at"):
        await SandboxOpener().require()


async def test_a_container_is_asked_for_every_restriction_and_a_missing_image_is_named(tmp_path, monkeypatch):
    use_docker_stand_in(tmp_path, monkeypatch)
    opener = SandboxOpener(SandboxSpec(SandboxConfig(function="docker", arguments={"runtime": "runsc"})))
    async with opener(image="mine:1"):
        asked = json.loads((tmp_path / "docker.log").read_text())
    expected = {"image": "mine:1", "runtime": "runsc", "rm": True, "cap_drop": "ALL", "user": "1000:1000"}
    expected |= {"pids_limit": "520", "memory": "3136m", "memory_swap": "3136m", "security_opt": "no-new-privileges"}
    assert asked.items() >= expected.items()
    with pytest.raises(ValueError, match="Unable to find image"):
        await SandboxOpener(SandboxSpec(SandboxConfig(function="docker", arguments={"image": "missing"}))).require()


PROVIDER = """
from baton_trainer.config import Arguments
from baton_trainer.rollouts.sandboxes.base import Completed, Sandbox

class Remote(Sandbox):
    class Settings(Arguments):
        user: str

    async def start(self): pass
    async def close(self): pass
    async def execute(self, command):
        return Completed(0, self.settings.user.encode(), b"")
"""


@pytest.mark.parametrize("user", ["0", "1000"])
async def test_a_users_provider_is_used_unless_it_runs_code_as_root(tmp_path, user):
    (tmp_path / "remote.py").write_text(PROVIDER)
    config = SandboxConfig(function=f"{tmp_path}/remote.py:Remote", arguments={"user": user})
    with pytest.raises(ValueError, match="as root") if user == "0" else contextlib.nullcontext():
        await SandboxOpener(SandboxSpec(config)).require()


def test_a_hidden_folder_is_covered_wherever_it_shows_but_not_what_is_shown_below_it(tmp_path):
    (tmp_path / "usr/app/venv").mkdir(parents=True)
    (tmp_path / "usr/app/venv/data").touch()
    (tmp_path / "usr/app/data").touch()
    (tmp_path / "link").symlink_to(tmp_path / "usr")
    shown = [tmp_path / name for name in ("usr", "link", "usr/app/venv", "missing")]
    hidden = [tmp_path / name for name in ("usr/app", "usr/app/data", "usr/app/venv/data", "elsewhere")]
    assert [(str(view.path.relative_to(tmp_path)), view.is_cover) for view in views(shown, hidden)] == [
        ("usr", False),
        ("link", False),
        ("usr/app", True),
        ("link/app", True),
        ("usr/app/venv", False),
        ("usr/app/venv/data", True),
    ]
