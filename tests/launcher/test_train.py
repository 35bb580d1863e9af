"""Whole training runs on a tiny model."""

import json
import os
import signal
from collections import Counter

import peft
import pytest
import torch

from baton import RolloutClient
from baton_trainer.run.checkpoints import RunCheckpoints
from tests.support import models, parity
from tests.support.checks import PROMPT
from tests.support.runs import REWARD, Launch, reward_gain, train, write_config
from tests.support.services import BATON, Fleet, Process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def export(run, *options):
    process = Process([*BATON, "export", run.run_dir, *options], run.run_dir.parent)
    assert process.popen.wait(200) == 0, process.log
    return process.log.splitlines()[-1]


@pytest.mark.vllm
def test_asynchronous_grpo_on_vllm_and_two_ranks_raises_reward(llama, tmp_path):
    overrides = ["rollout.engine=vllm", "trainer.ranks=2", "steps=32", "max_staleness=2"]
    run = train(
        write_config(tmp_path, llama), *overrides, "update.interrupt=keep", "validation.every=16", "checkpoint.every=16"
    )
    rows = run.rows()
    assert [row["step"] for row in rows] == list(range(1, 33))
    assert reward_gain(rows) > 0.3
    assert 1 <= max(row["staleness/max"] for row in rows) <= 2
    assert (rows[0]["logprob_gap/mean"], rows[0]["ratio/first"]) == pytest.approx((0, 1), abs=parity.TOLERANCE)
    assert [row["groups/dropped"] for row in rows] == [0] * 32
    assert all(row["tokens/computed"] < 0.6 * row["tokens/total"] and row["update/bytes"] > 0 for row in rows)
    validations = run.rows("validation")
    assert [(row["step"], row["version"]) for row in validations[1:]] == [(s, rows[s - 1]["version"]) for s in (16, 32)]
    assert "held-out, before training: accuracy" in run.log
    final, exported = models.load(run.run_dir / "model"), models.load(export(run, "--step", "32"))
    torch.testing.assert_close(exported.state_dict(), final.state_dict(), atol=0, rtol=0)
    with Launch("eval", tmp_path / "config.yaml", f"model={run.run_dir / 'model'}") as evaluation:
        assert f"reward {validations[-1]['reward/mean']:.3f}" in evaluation.finish().log


@pytest.mark.vllm
@pytest.mark.long
def test_lora_raises_reward_and_exports_for_stock_vllm_and_peft(qwen3, tmp_path):
    overrides = ["trainer.lora.rank=8", "optimizer.learning_rate=4e-3", "kl.coefficient=0.001", "steps=80"]
    run = train(write_config(tmp_path, qwen3), *overrides)
    assert reward_gain(run.rows()) > 0.2
    assert run.rows()[0]["kl/mean"] < 1e-6 < run.rows()[-1]["kl/mean"]
    adapted = peft.PeftModel.from_pretrained(models.load(qwen3), export(run, "--adapter", "--step", "best"))
    with Fleet(tmp_path, export(run), "vllm").with_replicas(1) as fleet:  # At version 0, vLLM reads the files itself.
        [response] = RolloutClient(fleet.balancer.grpc).generate_batch(
            [[{"role": "user", "content": "hi"}]], {"max_tokens": 16}
        )
    parity.assert_parity(response, {0: adapted})
    parity.assert_no_parity(response, models.load(qwen3))


@pytest.mark.long
def test_a_run_survives_a_dead_rank_then_sigkill_in_a_save_then_fewer_ranks(llama, tmp_path):
    """Rows whose answer ends in 0 never get a score, so that some prompts are dropped."""
    reward = REWARD.replace("    letters =", "    if case['ground_truth'].endswith('0'): return None\n    letters =")
    config = write_config(tmp_path, llama, rows=60, reward=reward, epochs=2, checkpoint={"every": 2, "keep": 1})
    with Launch("train", config, "trainer.ranks=2") as run:
        run.wait_for(lambda: len(run.rows()) >= 5)  # The save after step 4 has waited for the one after step 2.
        replica = run.descendant("baton_launcher rollout")
        ranks = [each for each in run.descendants() if "ray::Host" in each.name() and each.memory_info().rss > 4e8]
        ranks[-1].kill()
        run.wait_for(lambda: "resuming from step" in run.log)
        assert "died; the trainer started again from" in run.log
        assert replica.is_running()

        def frozen_in_a_save():
            run.signal(signal.SIGSTOP)
            partial = [
                each for each in run.run_dir.glob("checkpoints/*partial") if not (each / "checkpoint.json").exists()
            ]
            if not (partial and int(partial[0].stem[5:]) > RunCheckpoints(run.run_dir).last().notes["step"]):
                return os.kill(run.pid, signal.SIGCONT)
            return partial[0]

        partial, survivors = run.wait_for(frozen_in_a_save), run.descendants()
        run.kill()
        wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in survivors), 30)
    saved = int(partial.stem[5:]) - 2

    run = train(config, "trainer.ranks=1")
    assert f"resuming from step {saved}\n  changed: trainer.ranks: 2 -> 1\n" in run.log
    rows = run.rows()
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert (rows[saved]["staleness/max"], rows[saved]["logprob_gap/mean"]) == pytest.approx(
        (0, 0), abs=parity.TOLERANCE
    )
    settled = [each for row in run.rows("prompts") for each in row["trained"] + row["dropped"]]
    assert Counter((each["epoch"], each["row"]) for each in settled) == {(e, r): 1 for e in range(2) for r in range(60)}
    assert {each["row"] for each in settled if "reason" in each} == set(range(0, 60, 10))
    assert not list(run.run_dir.glob("checkpoints/*partial"))


@pytest.mark.long
def test_a_reward_that_breaks_ends_the_command_with_its_traceback(llama, tmp_path):
    with Launch("train", write_config(tmp_path, llama, reward="def score(case): raise OSError('down')")) as run:
        run.finish(1)
    assert 'reward.py", line 1' in run.log
    assert run.log.endswith("in a row: OSError: down\n")


@pytest.mark.long
def test_training_against_a_running_fleet_then_more_steps(llama, qwen3, tmp_path):
    config = write_config(tmp_path, llama)
    with Launch("up", config) as up:
        addresses = up.addresses()
        settings = [f"coordinator={addresses['coordinator']}", f"run_dir={tmp_path / 'job'}"]
        train(config, *settings, "steps=2")
        assert "changed: steps: 2 -> 3" in train(config, *settings, "steps=3").log
        with Launch("train", config, settings[0], f"run_dir={tmp_path / 'other'}", f"model={qwen3}") as other:
            assert "model: the fleet's trainer has" in other.finish(1).log
        [response] = RolloutClient(addresses["balancer_grpc"]).generate_batch([PROMPT], {"max_tokens": 8})
    assert [json.loads(line)["step"] for line in (tmp_path / "job/metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
    assert response.global_steps == 3
    parity.assert_parity(response, {response.spans[0].version: models.load(tmp_path / "job/model")})
