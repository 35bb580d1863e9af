"""The run page, served and as a file, and made-up run folders for it."""

import contextlib
import json
import re

from baton_trainer.run.archive.files import StepFiles
from baton_trainer.run.identity import RunIdentity
from baton_trainer.run.page.report import render
from baton_trainer.run.records import Records
from tests.support.services import BATON, Process
from tests.support.waiting import wait_until


@contextlib.contextmanager
def viewing(*run_dirs, env=None):
    """Runs `baton view`, and yields the address that it prints."""
    server = Process([*BATON, "view", *run_dirs], run_dirs[0].parent, env, "view")

    def address():
        assert server.alive, server.log
        return re.search(r"http://\S+", server.log)

    try:
        yield wait_until(address)[0]
    finally:
        server.stop()


def report_content(*run_dirs, megabytes=40):
    page = render(run_dirs, megabytes).decode()
    return json.loads(re.search(r'id="content">(.*?)</script>', page)[1])


def made_up_run(run_dir, **config):
    run_dir.mkdir(parents=True)
    RunIdentity(config=config).write(run_dir)
    return run_dir


def made_up_step(run_dir, step, rewards, text="an answer", metrics=None, **columns):
    """`rewards` has a list for each group."""
    rows = []
    for group, own in enumerate(rewards):
        for sample, reward in enumerate(own):
            row = {"step": step, "group": group, "sample": sample, "row": group, "reward": reward, "length": 3}
            row |= {"question": f"question {group}", "prompt": f"user: question {group}", "response": text}
            rows.append(row | {"turns": [{"text": text, "version": 7, "step": step - 1, "replica": "r0"}]} | columns)
    StepFiles(run_dir / "rollouts").write(step, rows, keeps_text=True)
    scored = [row["reward"] for row in rows if row["reward"] is not None]
    Records(run_dir).append("metrics", {"step": step, "reward/mean": sum(scored) / len(scored)} | (metrics or {}))
