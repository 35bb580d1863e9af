"""Trains a tiny model for `baton doctor`, on a real replica and trainer ranks with default settings.

On a GPU the defaults use bfloat16, CUDA graphs and flash attention.
"""

import asyncio
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from baton import Generation, Sample
from baton.errors import BatonError, one_line
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy.attach import attach
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.plan import Plan, plan
from baton_launcher.planning.workload import Workload
from baton_trainer.config import LossConfig
from baton_trainer.train import Fleet
from baton_trainer.types import Array, Loss, TokenBatch

Report = Callable[[str, str], None]

_PROMPT = list(range(5, 45))
_GROUP_SIZE = 4
# The trainer's and the replica's log-probs may differ by this much on average. GPUs round to bfloat16.
_GPU_TOLERANCE = 0.05
_CPU_TOLERANCE = 1e-3
_FP8_TOLERANCE = 0.2  # Rounding this model's weights and activations to FP8 gives about 0.07.
_LEARNING_RATE = 0.02  # One step at this rate changes the log-probs by far more than the tolerances above.


def trial_run(like: RunConfig | None, machine: Machine, report: Report) -> None:
    for name in [name for name in os.environ if name.startswith("BATON_TLS_")]:
        del os.environ[name]  # The trial runs without TLS, since the user's certificate may not be valid for localhost.
    folder = Path(tempfile.mkdtemp(prefix="baton-doctor-"))

    async def run() -> None:
        planned = trial_plan(like, machine, folder)
        _save_tiny_model(folder / "model", planned.replica.tensor_parallel_size)
        async with attach(planned, trains=True) as fleet:
            await fleet.watching(_one_step(planned, fleet, report))

    try:
        asyncio.run(run())
    except Exception as error:
        raise BatonError(f"{one_line(error)}; the trial's files are kept in {folder}") from error
    shutil.rmtree(folder)


def trial_plan(like: RunConfig | None, machine: Machine, folder: Path) -> Plan:
    """Plans one replica and a trainer, with those settings of `like` that choose kernels and ways to communicate."""
    config = RunConfig(model=str(folder / "model"), run_dir=folder)
    rollout = config.rollout
    rollout.replicas = 1
    if like is not None:
        config.update.transport = like.update.transport
        config.colocate = like.colocate
        rollout.engine = like.rollout.engine
        if machine.gpus:
            rollout.quantization = like.rollout.quantization
            rollout.vllm = _fp8_options(like.rollout.vllm)
        rollout.tensor_parallel_size = like.rollout.vllm_options["tensor_parallel_size"]
        if like.ray.address or like.coordinator:  # Its replicas run elsewhere, perhaps on larger machines.
            rollout.tensor_parallel_size = min(rollout.tensor_parallel_size, max(machine.gpus, 1))
    if machine.gpus:
        rollout.vllm |= {"gpu_memory_utilization": 0.2, "max_num_seqs": 16}
    trainer_gpus = machine.gpus if config.colocate else machine.gpus - rollout.gpus
    config.trainer.ranks = 2 if trainer_gpus > 1 else 1  # With two ranks the trial also tests NCCL.
    return plan(config, [machine], Workload.of(config, len(_PROMPT)))


async def _one_step(planned: Plan, fleet: Fleet, report: Report) -> None:
    config = planned.config
    tolerance = _GPU_TOLERANCE if planned.placement.gpus else _CPU_TOLERANCE
    if _fp8_options(planned.replica.vllm_options):
        tolerance = _FP8_TOLERANCE
    backend = fleet.backend
    client = fleet.client
    colocation = fleet.colocation
    assert backend is not None and client is not None

    async def generate() -> tuple[list[Generation], TokenBatch, Array]:
        if colocation is not None:
            await colocation.to_replicas(backend.offload)
        sampling = {"max_tokens": 24, "ignore_eos": True}
        responses = await asyncio.gather(
            *(client.generate(prompt_ids=_PROMPT, sampling_params=sampling) for _ in range(_GROUP_SIZE))
        )
        if colocation is not None:
            await colocation.to_trainer()
        sampled = np.concatenate([response.log_probs for response in responses], dtype=np.float32)
        batch = TokenBatch.of(Sample(response.prompt_ids, response.token_ids) for response in responses)
        return responses, batch, sampled

    _, batch, sampled = await generate()
    report("generation", f"{_describe_replica(planned)} made {len(sampled)} tokens")
    ones = np.ones_like(sampled)
    columns = {"log_probs": sampled, "advantages": ones, "loss_mask": ones > 0, "loss_weights": ones / len(ones)}
    metrics = await backend.forward_backward(batch.with_columns(**columns), Loss(LossConfig(), "policy", 1.0))
    # The trainer computes a shared prompt twice only if packed attention failed its start-up check.
    if metrics["tokens/computed"] > metrics["tokens/total"] - len(_PROMPT):
        raise BatonError("the trainer's packed attention disagrees with the model's own")
    gap = metrics["logprob_gap/mean"]
    if not gap < tolerance:
        raise BatonError(f"the trainer's log-probabilities are {gap:.2g} from the replica's, for the same weights")
    if (await backend.optim_step(_LEARNING_RATE))["skipped"]:
        raise BatonError("the trainer's gradient is not finite")
    ranks = f"{config.trainer.ranks} rank{'s' if config.trainer.ranks > 1 else ''}"
    report("trainer", f"{ranks} took a step with packed attention, {gap:.1g} from the replica's log-probabilities")

    moved = np.abs(await backend.forward(batch) - sampled).mean()
    # The first weight update also negotiates with the replicas, so two are sent.
    await (await backend.publish(0, "abort"))
    update = await (await backend.publish(1, "abort"))
    responses, batch, sampled = await generate()
    gap = np.abs(await backend.forward(batch) - sampled).mean()
    versions = {span.version for response in responses for span in response.spans}
    if not gap < tolerance < moved or versions != {update.version}:
        raise BatonError(f"after an update over {update.transport}, the replica is {gap:.2g} from the new weights")
    report(
        "update",
        f"over {update.transport}{', with a sleep and a wake' if config.colocate else ''}; "
        f"the step moved log-probabilities by {moved:.1f}, and the replica is {gap:.1g} from the new weights",
    )


def _fp8_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns those of vLLM's options that ask for FP8. Other methods need a checkpoint that is quantized already."""
    return {name: options[name] for name in ("quantization", "kv_cache_dtype") if "fp8" in str(options.get(name))}


def _describe_replica(planned: Plan) -> str:
    width = planned.replica.tensor_parallel_size
    traits = [f"tensor parallelism {width}"] if width > 1 else []
    traits += [f"{name} {value}" for name, value in _fp8_options(planned.replica.vllm_options).items()]
    return f"a replica with {' and '.join(traits)}" if traits else "a replica"


def _save_tiny_model(folder: Path, tensor_parallel_size: int) -> None:
    """Each size that vLLM splits is a multiple of `tensor_parallel_size`."""
    torch.manual_seed(0)
    key_heads = math.lcm(2, tensor_parallel_size)
    vocabulary = 128 * key_heads
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=math.lcm(256, 2 * key_heads),
        intermediate_size=128 * key_heads,
        num_hidden_layers=2,
        num_attention_heads=2 * key_heads,
        num_key_value_heads=key_heads,
        head_dim=64,
        max_position_embeddings=256,
        initializer_range=0.05,
    )
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(vocabulary)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
