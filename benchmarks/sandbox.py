"""What a bubblewrap sandbox adds to a command, and whether 64 episodes run at once.

The episodes are the `terminal` environment's, on a scripted policy that answers at once. None gets its second reply
until all have had their first, so all sandboxes are alive together.
"""

import asyncio
import os
import subprocess
import time

import psutil

from baton_trainer.rollouts.rewards.code.scoring import score
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from benchmarks.figures import show
from tests.support.chat_models import save_with_template
from tests.support.scripted import call, in_turns, scripted

COMMANDS = 50
EPISODES = 64
TURNS = 8
COMMAND = ["bash", "-c", "true"]
CASE = {"content": "```python\ndef f(): return 1\n```", "row": {"tests": "assert f() == 1"}, "ground_truth": None}


def run(setting, folder):
    asyncio.run(commands(setting.rounds))
    model = save_with_template("qwen2_5", folder / "model")
    rounds = [asyncio.run(episodes(folder, model)) for _ in range(setting.rounds)]
    for name in rounds[0]:
        show(name, [figures[name] for figures in rounds])


async def mean_seconds(work):
    began = time.perf_counter()
    for _ in range(COMMANDS):
        await work()
    return (time.perf_counter() - began) / COMMANDS


async def commands(rounds):
    opener = SandboxOpener()

    async def plain():
        subprocess.run(COMMAND, check=True, timeout=60, env={"PATH": os.defpath})

    async def in_a_new_one():
        async with opener() as sandbox:
            await sandbox.run(COMMAND)

    async with opener() as open_sandbox:
        contenders = {"an open sandbox": lambda: open_sandbox.run(COMMAND), "a new sandbox, closed after": in_a_new_one}
        for name, work in contenders.items():
            added = [await mean_seconds(work) - await mean_seconds(plain) for _ in range(rounds)]
            show(f"seconds added to a command by {name}", added, at_most=0.15)
    show("seconds for the code reward", [await mean_seconds(lambda: score(CASE, opener)) for _ in range(rounds)])


async def episodes(folder, model):
    script = in_turns(*[call("bash", command="echo line >> lines")] * TURNS, "Done.")
    row = {"grade": f"[ $(wc -l < lines) = {TURNS} ]"}
    async with scripted(folder, model, script, {"function": "terminal"}, row, samples=EPISODES) as fleet:
        all_alive = asyncio.Barrier(EPISODES)
        generate = fleet.generate
        megabytes = []

        async def generate_together(**request):
            if request["session_id"] is None and await all_alive.wait() == 0:
                sandboxes = psutil.Process().children(recursive=True)
                kept = [process for process in sandboxes if "/workspace" in " ".join(process.cmdline())]
                megabytes.append(sum(process.memory_full_info().pss for process in kept) / 2**20 / EPISODES)
            return await generate(**request)

        fleet.generate = generate_together
        began = time.perf_counter()
        trajectories = await fleet.play()
        seconds = time.perf_counter() - began
    assert [trajectory.reward for trajectory in trajectories] == [1] * EPISODES
    return {f"seconds for {EPISODES} episodes of {TURNS} commands": seconds, "MB for an idle sandbox": megabytes[0]}
