"""The training loop, in this process, with a real replica and the real backend."""

import asyncio
import json
from collections import Counter

import peft
import pytest
import torch

from baton import BatonError, TrainerClient
from baton.errors import Code
from baton_trainer.backend.ranks import RankBackend
from baton_trainer.backend.service.server import trainer_service
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainerConfig
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.export import export, find_checkpoint
from tests.support import models, parity
from tests.support.backend import weights_of
from tests.support.checks import PROMPT, assert_serves
from tests.support.in_process import Job, backend_over_grpc, before_call
from tests.support.local_rank import in_process
from tests.support.phases import acting_at
from tests.support.runs import REWARD, reward_gain, write_config
from tests.support.services import ROOT, Fleet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
IN_ORDER = {"train": "train.jsonl", "shuffle": False}


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama).with_replicas(1) as fleet:
        yield fleet


def reward_that(line):
    return REWARD.replace("    letters =", f"    row = int(case['ground_truth'])\n    {line}\n    letters =")


def saved_steps(job):
    return [each.notes["step"] for each in RunCheckpoints(job.run_dir).all()]


def assert_same_metrics(ours, theirs):
    for one, other in zip(ours.rows(), theirs.rows(), strict=True):
        same = [key for key in one if not key.startswith(("time/", "update/", "version", "tokens/computed"))]
        assert {key: other[key] for key in same} == pytest.approx({key: one[key] for key in same}, abs=1e-3)
        assert other["reward/mean"] == one["reward/mean"]


async def test_ppo_with_a_critic_and_a_reference_raises_reward(fleet, llama, tmp_path):
    overrides = ["advantage.function=gae", "trainer.critic={warmup_steps: 2, optimizer: {learning_rate: 2e-3}}"]
    overrides += ["kl={coefficient: 0.001, into: reward}", "batch.anchor=trainer", "batch.mini_batch_prompts=2"]
    rows = (await Job(fleet, write_config(tmp_path, llama), *overrides, "steps=30", "max_staleness=0").run()).rows()
    assert [row["optimizer/steps"] for row in rows[:3]] == [0, 0, 2]
    assert rows[0]["version"] == rows[1]["version"] < rows[2]["version"]
    assert rows[0]["kl/mean"] < 1e-6 < rows[-1]["kl/mean"]
    assert rows[-1]["critic/value/mean"] > rows[0]["critic/value/mean"] + 0.2
    assert reward_gain(rows) > 0.2


async def test_the_example_of_a_users_own_method_raises_reward(fleet, llama, tmp_path):
    overrides = [f"method={ROOT}/examples/algorithms/best_of_n.py:BestOfN", "method_arguments.keep=2", "steps=12"]
    rows = (await Job(fleet, write_config(tmp_path, llama), *overrides, "max_staleness=0").run()).rows()
    assert rows[0]["tokens/total"] < 4 * 2 * 40  # Four prompts give two samples each, of under 40 tokens.
    assert reward_gain(rows) > 0.1


async def test_a_lora_run_serves_what_it_exports_merged_and_as_an_adapter(fleet, llama, tmp_path):
    overrides = ["trainer.lora.rank=8", "optimizer.learning_rate=4e-3", "kl.coefficient=0.001", "steps=4"]
    job = await Job(fleet, write_config(tmp_path, llama), *overrides).run()
    assert job.rows()[0]["kl/mean"] < 1e-6 < job.rows()[-1]["kl/mean"]
    for name in ("merged", "adapter"):
        export(find_checkpoint(job.run_dir, "best"), tmp_path / name, "auto", adapter=name == "adapter")
    async with fleet.client() as client:
        response = await client.generate(prompt_ids=PROMPT, sampling_params={"max_tokens": 16, "ignore_eos": True})
    adapted = peft.PeftModel.from_pretrained(models.load(llama), tmp_path / "adapter")
    for model in (adapted, models.load(tmp_path / "merged"), models.load(job.run_dir / "model")):
        parity.assert_parity(response, {job.rows()[-1]["version"]: model})
    parity.assert_no_parity(response, models.load(llama))


async def test_neither_an_interrupt_nor_a_dead_rank_changes_a_synchronous_run(fleet, llama, tmp_path):
    """It also has a user's own loss, a schedule and an adaptive KL coefficient, whose state must be restored."""
    (tmp_path / "loss.py").write_text("def plain(batch): return -batch.advantages * batch.log_probs")
    config = write_config(tmp_path, llama, loss={"function": "loss.py:plain"}, steps=6, max_staleness=0, seed=5)
    settings = ["optimizer.schedule=cosine", "kl={coefficient: 0.01, target: 0.001, horizon: 100}"]
    plain = await Job(fleet, config, *settings, f"run_dir={tmp_path / 'plain'}").run()

    async def interrupt(_):
        running.cancel()

    stopped = Job(fleet, config, *settings, hook=before_call("optim_step", 2, interrupt))
    with pytest.raises(asyncio.CancelledError):
        await (running := asyncio.ensure_future(stopped.run()))
    assert (saved_steps(stopped), len(stopped.rows())) == ([2], 2)

    async def kill(backend):
        backend._roles["policy"].group.kill()

    resumed = await Job(fleet, config, *settings, hook=before_call("optim_step", 3, kill)).run()
    assert resumed.log.count("resuming from step 2") == 2
    assert_same_metrics(plain, resumed)
    assert [json.loads(line)["step"] for line in (resumed.run_dir / "discarded/1/metrics.jsonl").open()] == [3, 4]


async def test_an_interrupted_step_is_saved_without_an_update_that_replicas_may_be_gone_for(fleet, llama, tmp_path):
    async def interrupt(backend):
        backend.publish = lambda *_: asyncio.Event().wait()
        running.cancel()

    job = Job(fleet, write_config(tmp_path, llama), hook=before_call("optim_step", 2, interrupt))
    running = asyncio.ensure_future(job.run())
    await asyncio.wait([running], timeout=120)
    assert running.cancelled()
    first, second = job.rows()
    assert (saved_steps(job), second["version"]) == ([2], first["version"])


async def test_a_crash_costs_only_the_steps_since_the_clock_last_asked_for_a_save(fleet, llama, tmp_path):
    """Each step takes six minutes. Rows whose answer ends in 0 never get a score, so some prompts are dropped."""

    async def crash(_):
        raise OSError("the machine is gone")

    config = write_config(tmp_path, llama, rows=20, reward=reward_that("if row % 10 == 0: return None"), epochs=2)
    job = Job(fleet, config, hook=before_call("optim_step", 6, crash), clock=lambda: 360 * job.backend.optimizer_steps)
    with pytest.raises(OSError, match="the machine is gone"):
        await job.run()
    assert (saved_steps(job), len(job.rows())) == ([3], 5)
    resumed = await Job(fleet, config).run()
    assert f"after step 3; their records were moved to {job.run_dir / 'discarded/1'}" in resumed.log
    assert [row["step"] for row in resumed.rows()] == list(range(1, 10))
    prompts = resumed.rows("prompts")
    settled = Counter((each["epoch"], each["row"]) for row in prompts for each in row["trained"] + row["dropped"])
    assert settled == {(epoch, row): 1 for epoch in range(2) for row in range(20)}
    dropped = [(each["row"], each["reason"], len(each["lengths"])) for row in prompts for each in row["dropped"]]
    assert sorted(dropped) == [(0, "unscored", 8)] * 2 + [(10, "unscored", 8)] * 2
    with pytest.raises(ValueError, match="was trained from model"):
        await Job(fleet, config, f"model={job.run_dir / 'model'}").run()


async def test_a_step_is_trained_while_the_update_before_it_is_on_its_way(fleet, llama, tmp_path):
    """Each update stops before its commit until the next optimizer step is over, if that step can have a batch."""
    job = Job(fleet, write_config(tmp_path, llama), "steps=4", "max_staleness=1")
    overlaps = []

    def wait_for_next_step(update):
        _, global_steps = update
        if 0 < global_steps < 4:
            overlaps.append(wait_until(lambda: job.backend.optimizer_steps == global_steps + 1))

    with acting_at("commit", wait_for_next_step):
        rows = (await job.run()).rows()
    assert overlaps == [True] * 3
    assert [row["staleness/max"] for row in rows] == [0, 1, 1, 1]
    assert [row["version"] for row in rows] == sorted({row["version"] for row in rows})
    assert all(row["time/publish"] < row["time/commit"] for row in rows)
    await asyncio.to_thread(
        assert_serves, fleet.replicas["r0"], rows[-1]["version"], models.load(job.run_dir / "model")
    )


@pytest.mark.parametrize("code", [Code.OUTCOME_UNKNOWN, Code.REFUSED])
async def test_an_update_that_fails_behind_the_loop_is_sent_again_or_stops_it(fleet, llama, tmp_path, code):
    job = Job(fleet, write_config(tmp_path, llama), "steps=4", "max_staleness=1")
    sent = []

    def fail_once(update):
        capture, global_steps = update
        if global_steps == 2:
            wait_until(lambda: job.backend.optimizer_steps == 3)
            sent.append(capture.array.tobytes())
            if len(sent) == 1:
                raise BatonError("the commit broke", code)

    if code is Code.REFUSED:
        with acting_at("commit", fail_once), pytest.raises(BatonError, match="the commit broke"):
            await job.run()
        assert (saved_steps(job), [row["update/bytes"] > 0 for row in job.rows()]) == ([3], [True, False, False])
    else:
        with acting_at("commit", fail_once):
            assert len((await job.run()).rows()) == 4
        assert "will be tried again: the commit broke" in job.log
        assert sent == [sent[0]] * 2


async def test_a_rank_that_fails_in_update_weights_is_reported_by_that_call_alone(fleet, llama):
    def break_the_rank(_):
        raise RuntimeError("the rank broke")

    backend = RankBackend(BackendSpec(llama, TrainerConfig(dtype="float32")), in_process(fleet.address))
    async with (
        trainer_service(backend, fleet.address, "127.0.0.1:0", "127.0.0.1:0") as addresses,
        TrainerClient(addresses["grpc"]) as trainer,
    ):
        with acting_at("commit", break_the_rank), pytest.raises(BatonError, match="broke; the trainer started again"):
            await trainer.update_weights(1)
        assert (await trainer.update_weights(2)).global_steps == 2


async def test_a_start_without_a_checkpoint_keeps_the_earlier_records(fleet, llama, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text(earlier := '{"step": 1, "loss": 7}\n')
    job = await Job(fleet, write_config(tmp_path, llama), "steps=1").run()
    assert (job.run_dir / "discarded/1/metrics.jsonl").read_text() == earlier
    assert "their records were moved to" in job.log


async def test_a_reward_that_breaks_stops_the_run_with_its_traceback_and_a_checkpoint(fleet, llama, tmp_path):
    config = write_config(tmp_path, llama, reward=reward_that("assert row < 8, 'the judge is down'"), data=IN_ORDER)
    job = Job(fleet, config, "max_staleness=0")
    with pytest.raises(BatonError, match="in a row: AssertionError: the judge is down") as failure:
        await job.run()
    assert 'reward.py", line 4' in failure.value.__notes__[0]
    assert (saved_steps(job), len(job.rows())) == ([2], 2)


HANGS_ONCE = """
import os, signal
def score(case):
    if not os.path.exists(mark := __file__ + ".hung"):
        open(mark, "w").close()
        signal.pause()
    return -float("inf") if case["response_ids"][0] % 3 == 0 else -2 + case["response_ids"][0] % 2
"""


@pytest.mark.parametrize(
    "changes", ["seed=0", "advantage.function=remax", "environment={function: tree_search, arguments: {iterations: 2}}"]
)
async def test_a_timeout_and_minus_infinity_are_trained_as_the_worst(fleet, llama, tmp_path, changes):
    config = write_config(tmp_path, llama, reward=HANGS_ONCE, data=IN_ORDER, steps=1)
    job = await Job(fleet, config, "reward.timeout=2", changes).run()
    [row] = job.rows()
    assert (row["reward/failed"], row["reward/unscored"], row["optimizer/steps"]) == (1, 0, 1)
    samples = job.rollouts()
    assert {sample["reward"] for sample in samples} == {-1, -2}
    [hung] = [sample for sample in samples if sample["failure"]]
    group = [sample for sample in samples if sample["group"] == hung["group"]]
    assert hung["reward"] == min(sample["reward"] for sample in group)
    assert hung["advantage"] == pytest.approx(min(sample["advantage"] for sample in group))


@pytest.mark.parametrize(
    ("line", "changes", "cause"),
    [
        ("return None", {}, r"every group was dropped \(unscored\)"),
        ("return float('nan')", {}, r"every group was dropped \(unscored\)"),
        ("if row >= 4: return None", {}, "the last 8 groups had no reward but None or NaN"),
        ("pass", {"advantage": {"function": "mine.py:broken"}}, "all 3 optimizer steps were skipped"),
    ],
)
async def test_a_run_that_cannot_learn_fails_and_writes_no_model(fleet, llama, tmp_path, line, changes, cause):
    (tmp_path / "mine.py").write_text("def broken(batch): return batch.rewards / 0 * 0")
    config = write_config(tmp_path, llama, rows=12, reward=reward_that(line), data=IN_ORDER, **changes)
    with pytest.raises(BatonError, match=cause):
        await Job(fleet, config, "max_staleness=0").run()
    assert not (tmp_path / "run/model").exists()


async def test_a_gap_that_means_wrong_weights_stops_the_run_before_the_optimizer_steps(fleet, llama, tmp_path):
    seen = {}

    async def spoil(backend):
        seen["worker"] = worker = backend._roles["policy"].group._worker
        with torch.no_grad():
            worker.model.model.model.norm.weight.mul_(10)
        seen["weights"] = weights_of(worker)

    job = Job(fleet, write_config(tmp_path, llama), hook=before_call("forward_backward", 1, spoil))
    with pytest.raises(BatonError, match=r"from the rollout's.*other weights"):
        await job.run()
    torch.testing.assert_close(weights_of(seen["worker"]), seen["weights"], atol=0, rtol=0)
    assert (job.backend.optimizer_steps, saved_steps(job)) == (0, [])


async def test_a_run_on_a_fleets_trainer_is_the_same_as_on_its_own(fleet, llama, tmp_path):
    config = write_config(tmp_path, llama, max_staleness=0, kl={"coefficient": 0.1}, advantage={"function": "gae"})
    direct = await Job(fleet, config, "steps=3", f"run_dir={tmp_path / 'direct'}").run()
    for steps in (2, 3):
        remote_job = await Job(fleet, config, f"steps={steps}", backend=backend_over_grpc).run()
        assert remote_job.backend.steps_at_end == steps
    assert "changed: steps: 2 -> 3" in remote_job.log
    assert_same_metrics(direct, remote_job)
