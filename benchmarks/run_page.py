"""`baton view` in Chromium, on a made-up run of 2,000 steps.

Every step's rollouts are a link to one file, so they are read from the page cache and not from a disk.
"""

import itertools
import random
import re
import time

import psutil

from baton_trainer import timeline
from baton_trainer.run.archive.files import StepFiles
from baton_trainer.run.records import Records
from benchmarks import long_run
from benchmarks.figures import show
from benchmarks.resident import peak_bytes
from tests.support.programs import browser_page
from tests.support.run_page import made_up_run, viewing

STEPS = 2000
REPLICAS = 6
CHARTED = ["reward/mean", "reward/min", "reward/max", "loss", "response/length", "entropy", "grad_norm", "time/train"]
METRICS = CHARTED + [f"another/metric_{number}" for number in range(52)]


def write_run(run_dir, model):
    files = StepFiles(made_up_run(run_dir) / "rollouts")
    files.write(1, long_run.rows_of_a_step(model)(True), keeps_text=True)
    records = Records(run_dir)
    draw = random.Random(0).random
    for step in range(1, STEPS + 1):
        if step > 1:
            files.path(step).hardlink_to(files.path(1))
        records.append("metrics", {"step": step} | {name: draw() for name in METRICS})
        at = step * 30
        intervals = [
            [timeline.TRAINER, timeline.WAITING, at, at + 5],
            [timeline.TRAINER, timeline.TRAINING, at + 5, at + 30],
        ]
        for replica in range(REPLICAS):
            intervals.append([f"r{replica}", timeline.LOADING, at, at + 1])
            intervals.append([f"r{replica}", timeline.GENERATING, at + 1, at + 20 + draw()])
        records.append("timeline", {"step": step, "intervals": intervals})


def peak_megabytes():
    [server] = [child for child in psutil.Process().children() if "view" in child.cmdline()]
    return peak_bytes(server.pid) / 1e6


def visit(run_dir):
    marks = []

    def seen(selector):
        page.wait_for_selector(selector, state="attached")
        marks.append(time.perf_counter())

    with browser_page() as page:
        marks.append(time.perf_counter())
        with viewing(run_dir) as url:
            marks.append(time.perf_counter())
            page.goto(url)
            seen("#charts .js-line")
            page.locator("#summary a").first.click()
            seen(".sample")
            page.locator("#time").scroll_into_view_if_needed()
            seen("#lanes .point")
            page.fill("#words", "what no response holds")
            page.press("#words", "Enter")
            seen("#found:text-matches('down to step 19[0-4]')")
            searched = STEPS + 1 - int(re.search(r"step (\d+)", page.inner_text("#found"))[1])
            starting, opening, step, lanes, search = (b - a for a, b in itertools.pairwise(marks))
            return {
                "seconds until it listens": starting,
                "seconds from there to the first chart": opening,
                "seconds from the command to the first chart": starting + opening,
                "seconds to open a step": step,
                "seconds to draw the timeline": lanes,
                "steps searched a second": searched / search,
                "the server's peak MB": peak_megabytes(),
            }


def run(setting, folder):
    write_run(folder / "run", setting.model)
    rounds = [visit(folder / "run") for _ in range(1 + setting.rounds)][1:]
    targets = {"seconds from the command to the first chart": 3, "the server's peak MB": 1000}
    for name in rounds[0]:
        show(name, [figures[name] for figures in rounds], at_most=targets.get(name))
