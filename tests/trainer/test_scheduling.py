"""Whole runs that train on arrival, carry slow groups and retire prompts, with a real replica and the real backend."""

import asyncio
import json
from collections import Counter

import pytest

from baton_trainer.data.retirement import RETRY_EPOCHS
from baton_trainer.run.checkpoints import RunCheckpoints
from tests.support.in_process import Job, backend_over_grpc, before_call, own_backend
from tests.support.runs import write_config
from tests.support.services import Fleet

pytestmark = pytest.mark.slow
IN_ORDER = {"train": "train.jsonl", "shuffle": False}


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama).with_replicas(1) as fleet:
        yield fleet


def config_with_slow_row(gate, model, row, **changes):
    """The row's episodes end only once the file `gate` exists.

    They wait in the environment. A reward that waited would hold the worker that the other groups need.
    """
    environment = f"""
import asyncio, os

async def play(task, policy):
    await policy.generate()
    while task.row_number == {row} and not os.path.exists({str(gate)!r}):
        await asyncio.sleep(0.01)
"""
    (gate.parent / "slow.py").write_text(environment)
    return write_config(gate.parent, model, environment={"function": "slow.py:play"}, data=IN_ORDER, **changes)


def trained_rows(job):
    return [[prompt["row"] for prompt in row["trained"]] for row in job.rows("prompts")]


@pytest.mark.parametrize("backend", [own_backend, backend_over_grpc])
async def test_a_synchronous_step_is_trained_before_its_last_group_ends(fleet, llama, tmp_path, backend):
    gate = tmp_path / "gate"

    async def open_gate(_):
        gate.touch()

    config = config_with_slow_row(gate, llama, row=3, max_staleness=0, steps=2)
    early = await Job(fleet, config, backend=backend, hook=before_call("forward_backward", 1, open_gate)).run()
    at_once = await Job(fleet, config, "batch.train_on_arrival=false", f"run_dir={tmp_path / 'at_once'}").run()
    assert trained_rows(early) == trained_rows(at_once) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert early.rows()[0]["time/train_on_arrival"] > 0 == at_once.rows()[0]["time/train_on_arrival"]
    for ours, theirs in zip(early.rows(), at_once.rows(), strict=True):
        for name in ("reward/mean", "grad_norm", "loss", "entropy", "tokens/total", "staleness/max"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5)


async def test_a_rank_that_dies_in_mid_step_leaves_no_part_of_a_gradient(fleet, llama, tmp_path):
    gate = tmp_path / "gate"

    def hook(backend):
        forward_backward = backend.forward_backward

        async def then_die(*arguments):
            metrics = await forward_backward(*arguments)
            if not gate.exists():
                backend._roles["policy"].group.kill()
                gate.touch()
            return metrics

        backend.forward_backward = then_die

    config = config_with_slow_row(gate, llama, row=3, max_staleness=0, steps=1)
    killed = await Job(fleet, config, hook=hook).run()
    plain = await Job(fleet, config, f"run_dir={tmp_path / 'plain'}").run()
    assert "the trainer started again" in killed.log
    assert trained_rows(killed) == [[0, 1, 2, 3]]
    assert killed.rows()[0]["grad_norm"] == pytest.approx(plain.rows()[0]["grad_norm"], rel=1e-4)


async def test_a_run_that_is_stopped_while_it_waits_for_a_group_saves_the_step_before(fleet, llama, tmp_path):
    gate = tmp_path / "gate"

    def hook(backend):
        forward_backward = backend.forward_backward

        async def then_interrupt(*arguments):
            metrics = await forward_backward(*arguments)
            if backend.optimizer_steps:
                running.cancel()
            return metrics

        backend.forward_backward = then_interrupt

    config = config_with_slow_row(gate, llama, row=7, max_staleness=0, steps=2)
    job = Job(fleet, config, "batch.mini_batch_prompts=4", hook=hook)
    running = asyncio.ensure_future(job.run())
    await asyncio.wait([running], timeout=120)
    assert running.cancelled()
    assert [checkpoint.notes["step"] for checkpoint in RunCheckpoints(job.run_dir).all()] == [1]
    gate.touch()
    assert trained_rows(await Job(fleet, config).run()) == [[0, 1, 2, 3], [4, 5, 6, 7]]


async def test_a_slow_group_is_carried_and_every_prompt_is_trained_once(fleet, llama, tmp_path):
    gate = tmp_path / "gate"

    async def open_gate(_):
        gate.touch()

    config = config_with_slow_row(gate, llama, row=0, rows=24)
    settings = ["slow_groups=carry", "batch.group_size=2"]
    job = await Job(fleet, config, *settings, hook=before_call("optim_step", 3, open_gate)).run()
    steps = trained_rows(job)
    assert sorted(row for step in steps for row in step) == list(range(24))
    [late] = [number for number, step in enumerate(steps) if 0 in step]
    row = job.rows()[late]
    assert row["staleness/max"] == late >= 3
    assert row["groups/carried"] >= 1
    assert 0 < row["staleness/carried_tokens"] < 1


async def test_prompts_that_teach_nothing_are_retired_also_after_a_resume_on_reordered_rows(fleet, llama, tmp_path):
    """The first four of the eight rows always get the same reward."""
    reward = "def score(case): return 1 if int(case['ground_truth']) < 4 else hash(case['response']) % 1000 / 1000"
    config = write_config(
        tmp_path, llama, rows=8, reward=reward, data=IN_ORDER, max_staleness=0, sampling={"max_tokens": 4}
    )
    settings = ["filter.retire_after=2", "batch.group_size=3", "optimizer.learning_rate=1e-6"]
    first = await Job(fleet, config, *settings, "epochs=2").run()
    assert [row["prompts/retired"] for row in first.rows()] == [0, 0, 4, 4]
    lines = (tmp_path / "train.jsonl").read_text().splitlines(keepends=True)[::-1]
    (tmp_path / "train.jsonl").write_text("".join(lines))
    resumed = await Job(fleet, config, *settings, f"epochs={2 + RETRY_EPOCHS}").run()
    answers = Counter(int(json.loads(lines[row])["answer"]) for step in trained_rows(resumed)[4:] for row in step)
    assert answers == {answer: 1 if answer < 4 else RETRY_EPOCHS for answer in range(8)}
