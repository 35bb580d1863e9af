"""The whole loop on one device: a new model learns a task by SFT, and RL through real services raises its reward.

A digit is scattered through a line of letters, and the task is to give that digit's code name. Half of the
demonstrations give a random name, so SFT levels off near a sampled accuracy of 0.55, and the reward adds the rest.
"""

import asyncio
import json
import random
import statistics
import string
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
import yaml

from baton import Sample
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainerConfig
from benchmarks import roofline
from tests.support import models
from tests.support.backend import unmasked_batch_of
from tests.support.in_process import Job
from tests.support.services import Fleet

# No two begin alike, so the first token decides the answer.
NAMES = ["ant", "bee", "cow", "duck", "elk", "fox", "goat", "hen", "ibis", "jay"]
REWARD = """
def score(case):
    return float(case["response"].strip() == case["ground_truth"])
"""
SEED = 0
HELD_OUT_ROWS = 128
JOB_SECONDS = 400  # A job's rank may first have to compile.


@dataclass(frozen=True)
class Scale:
    model: dict[str, Any]
    longest_prompt: int
    sft_steps: int
    sft_prompts: int
    sft_learning_rate: float
    rl_steps: int
    rl_prompts: int
    rl_learning_rate: float


ON_A_CPU = Scale(
    model={"initializer_range": 0.02},
    longest_prompt=12,
    sft_steps=150,
    sft_prompts=32,
    sft_learning_rate=3e-3,
    rl_steps=24,
    rl_prompts=16,
    rl_learning_rate=4e-4,
)
ON_A_GPU = Scale(
    model={
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "initializer_range": 0.02,
    },
    longest_prompt=48,
    sft_steps=60,
    sft_prompts=256,
    sft_learning_rate=2e-4,
    rl_steps=30,
    rl_prompts=32,
    rl_learning_rate=2e-5,
)


def write_rows(path: Path, count: int, longest_prompt: int) -> str:
    generator = random.Random(f"{SEED}/{path.name}")
    with path.open("w") as file:
        for _ in range(count):
            digit = generator.randrange(10)
            length = generator.randint(longest_prompt // 2, longest_prompt)
            characters = generator.choices(string.ascii_uppercase, k=length)
            for position in generator.sample(range(length), length // 2):
                characters[position] = str(digit)
            demonstrated = NAMES[digit] if generator.random() < 0.5 else generator.choice(NAMES)
            row = {"prompt": "".join(characters), "answer": NAMES[digit], "response": demonstrated}
            file.write(json.dumps(row) + "\n")
    return str(path)


def train(name: str, folder: Path, fleet: Fleet | None, settings: dict[str, Any]) -> Job:
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(settings | {"run_dir": str(folder / name), "seed": SEED}))
    job = Job(fleet, path)
    try:
        return asyncio.run(asyncio.wait_for(job.run(), JOB_SECONDS))
    except BaseException:
        print(job.log)
        raise


def measured_mfu(job: Job) -> str:
    """Only a known GPU reports an MFU."""
    measured = [row["trainer/mfu"] for row in job.rows() if "trainer/mfu" in row]
    return f"{statistics.median(measured):.1%} on {torch.cuda.get_device_name()}" if measured else "not measured"


def estimated_mfu(job: Job) -> float:
    """By counts, for a micro-batch with as many samples and tokens as the job's first step."""
    samples = job.config.batch.prompts
    token_ids = np.random.default_rng(SEED).integers(3, 250, (samples, job.rows()[0]["tokens/computed"] // samples + 1))
    batch = unmasked_batch_of([Sample(row[:-4], row[-4:]) for row in token_ids.tolist()])
    return roofline.estimate(BackendSpec(job.config.model, TrainerConfig(dtype="bfloat16")), batch).mfu


@pytest.mark.slow
def test_sft_teaches_a_task_in_part_and_rl_raises_its_reward(device: SimpleNamespace, tmp_path: Path) -> None:
    scale = ON_A_GPU if device.is_gpu else ON_A_CPU
    base = models.save_tiny("qwen3", tmp_path / "base", models.TOOL_TEMPLATE, **scale.model)
    demonstrations = write_rows(tmp_path / "sft.jsonl", scale.sft_steps * scale.sft_prompts, scale.longest_prompt)
    prompts = write_rows(tmp_path / "rl.jsonl", scale.rl_steps * scale.rl_prompts, scale.longest_prompt)
    held_out = write_rows(tmp_path / "held_out.jsonl", HELD_OUT_ROWS, scale.longest_prompt)
    (tmp_path / "reward.py").write_text(REWARD)
    trainer = {"dtype": device.dtype, "micro_batch_tokens": 16_384}

    # A replica that is starting CUDA can be silent for longer than the other tests' short heartbeat allows.
    with Fleet(tmp_path, base, env={"BATON_HEARTBEAT_SECONDS": "10"}) as fleet:
        # The replica loads the untrained model, so all that it knows of the task comes through weight updates.
        replica = fleet.add_replica("--dtype", device.dtype)
        sft_settings = {
            "method": "sft",
            "model": base,
            "data": {"train": demonstrations, "validation": held_out},
            "batch": {"prompts": scale.sft_prompts},
            "optimizer": {"learning_rate": scale.sft_learning_rate, "schedule": "cosine", "warmup_steps": 5},
            "trainer": trainer,
        }
        sft = train("sft", tmp_path, None, sft_settings)
        fleet.wait_serving(replica)
        rl_settings = {
            "model": str(sft.run_dir / "model"),
            "data": {"train": prompts, "validation": held_out},
            "reward": {"function": "reward.py:score", "workers": 1},
            "sampling": {"max_tokens": 8},
            "validation": {"temperature": 1, "samples": 4},
            "logging": {"rollouts_gigabytes": 0},  # So pyarrow need not be there.
            "batch": {"prompts": scale.rl_prompts, "group_size": 8},
            "optimizer": {"learning_rate": scale.rl_learning_rate, "warmup_steps": 2},
            "trainer": trainer,
        }
        rl = train("rl", tmp_path, fleet, rl_settings)

    loss_before, loss_after = (row["loss"] for row in sft.rows("validation"))
    before, after = rl.rows("validation")
    steps = rl.rows()
    gaps = [row["logprob_gap/mean"] for row in steps]
    print(f"\n  SFT: the held-out loss went from {loss_before:.2f} to {loss_after:.2f}")
    print(f"  RL: the held-out reward went from {before['reward/mean']:.2f} to {after['reward/mean']:.2f}")
    print(f"  RL: the log-probability gap was {gaps[0]:.1e} at first, and {max(gaps):.1e} at most")
    print(f"  SFT: the median MFU was {measured_mfu(sft)}; the estimate for an H100 is {estimated_mfu(sft):.1%}")
    print(f"  RL: the median MFU was {measured_mfu(rl)}")

    assert loss_after < loss_before / 5
    # A policy that ignores the prompt gets 0.1.
    assert 0.25 < before["reward/mean"] < 0.7
    assert after["reward/mean"] > before["reward/mean"] + 0.15

    # Only the first step's tokens are sure to come from the trainer's own weights. Later ones may be a step old.
    assert gaps[0] < device.gap
    assert statistics.median(gaps) < 0.1

    versions = [before["version"], *(row["version"] for row in steps)]
    assert len(steps) == scale.rl_steps
    assert versions == sorted(set(versions))
    assert after["version"] == versions[-1]
    assert all(row["update/failed_replicas"] == 0 for row in steps)
