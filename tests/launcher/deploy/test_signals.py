"""However a run is told to stop, it gets to save."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from baton_trainer.run.checkpoints import RunCheckpoints
from tests.support.runs import Launch, write_config
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# This command says something as it stops, waits for the file `go`, and then asks a Ray worker, if it has one.
COMMAND = """
import asyncio, contextlib, sys
from pathlib import Path
from baton.cluster import ResourcePool, WorkerGroup, connect
from baton_launcher.deploy import lifetime
from baton_trainer.run.display import Display

async def work():
    with contextlib.ExitStack() as exits:
        worker = None
        if "ray" in sys.argv:
            exits.enter_context(connect())
            worker = WorkerGroup(ResourcePool([1], gpus=False), "builtins:str", "saved", distributed=False)
            await worker.ready
        display = Display()
        try:
            Path("ready").touch()
            await asyncio.Event().wait()
        finally:
            display.say("stopping")
            Path("stopping").touch()
            while not Path("go").exists():
                await asyncio.sleep(0.01)
            Path(await worker.on_first("lower") if worker else "saved").touch()

lifetime.run(work(), spawns=True, service=False)
"""


def heed_hangups():
    """When the tests themselves run under `nohup`, their children inherit SIGHUP as ignored."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@contextlib.contextmanager
def command(folder, *arguments, wrapper=(), **streams):
    line = [*wrapper, sys.executable, "-c", COMMAND, *arguments]
    process = subprocess.Popen(line, cwd=folder, preexec_fn=heed_hangups, **streams)
    try:
        wait_until((folder / "ready").exists, 300)
        yield process
    finally:
        process.kill()
        process.wait()


def signal_all(pid, number):
    parent = psutil.Process(pid)
    processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return processes


def assert_saves(process, folder, number):
    (folder / "go").touch()
    assert process.wait(100) == 128 + number
    assert (folder / "saved").exists()


def assert_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, processes)), 60)


def test_ray_and_its_workers_outlast_a_signal_to_every_process(tmp_path):
    with command(tmp_path, "ray") as process:
        processes = signal_all(process.pid, signal.SIGTERM)
        wait_until((tmp_path / "stopping").exists)
        signal_all(process.pid, signal.SIGHUP)
        assert_saves(process, tmp_path, signal.SIGTERM)
    assert_gone(processes)


def test_a_closed_terminal_ends_nothing_early(tmp_path):
    ours, theirs = pty.openpty()
    with command(tmp_path, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        wait_until((tmp_path / "stopping").exists)
        process.send_signal(signal.SIGHUP)
        assert_saves(process, tmp_path, signal.SIGHUP)


def test_nor_do_a_closed_pipe_a_signals_echo_or_a_hangup_under_nohup(tmp_path):
    with command(tmp_path, wrapper=["nohup"], stdout=subprocess.PIPE) as process:
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        assert_saves(process, tmp_path, signal.SIGINT)


def test_a_later_signal_exits_at_once(tmp_path):
    def interrupt_again():
        process.send_signal(signal.SIGINT)
        return process.poll()

    with command(tmp_path) as process:
        assert wait_until(interrupt_again, 30) == 128 + signal.SIGINT
    assert not (tmp_path / "saved").exists()


@pytest.mark.long
@pytest.mark.parametrize("colocate", ["false", "true"])
def test_a_whole_run_saves_its_last_step_after_sigterm_to_every_process(llama, tmp_path, colocate):
    with Launch("train", write_config(tmp_path, llama, steps=5000), f"colocate={colocate}") as run:
        run.wait_for(lambda: len(run.rows()) >= 3)
        processes = signal_all(run.pid, signal.SIGTERM)
        run.finish(128 + signal.SIGTERM, seconds=60)
    checkpoint, _ = RunCheckpoints(run.run_dir).latest_intact()
    assert checkpoint.notes["step"] == len(run.rows())
    assert_gone(processes)
