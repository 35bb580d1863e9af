"""Trains a tiny model for `baton doctor`, on a real replica and trainer ranks with default settings.

On a GPU the defaults use bfloat16, CUDA graphs and flash attention.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from baton import Generation, Sample
from baton.errors import BatonError, one_line
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy.attach import attach
from baton_launcher.machine import preflight
from baton_trainer.config import LossConfig
from baton_trainer.train import Fleet
from baton_trainer.types import Array, Loss, TokenBatch

Report = Callable[[str, str], None]

_VOCABULARY = 256
_PROMPT = list(range(5, 45))
_GROUP_SIZE = 4
# The trainer's and the replica's log-probs may differ by this much on average. GPUs round to bfloat16.
_GPU_TOLERANCE = 0.05
_CPU_TOLERANCE = 1e-3
_LEARNING_RATE = 0.02  # One step at this rate changes the log-probs by far more than the tolerances above.


def trial_run(like: RunConfig | None, report: Report) -> None:
    for name in [name for name in os.environ if name.startswith("BATON_TLS_")]:
        del os.environ[name]  # The trial runs without TLS, since the user's certificate may not be valid for localhost.
    folder = Path(tempfile.mkdtemp(prefix="baton-doctor-"))
    _save_tiny_model(folder / "model")
    config = RunConfig(model=str(folder / "model"), run_dir=folder)
    if like is not None:
        config.rollout.engine = like.rollout.engine
        config.update.transport = like.update.transport
        config.colocate = like.colocate
    gpus = preflight.count_gpus()
    trainer_gpus = gpus if config.colocate else gpus - 1
    config.trainer.ranks = 2 if trainer_gpus > 1 else 1  # With two ranks the trial also tests NCCL.
    config.rollout.vllm = {"gpu_memory_utilization": 0.2, "max_num_seqs": 16} if gpus else {}

    async def run() -> None:
        async with attach(config, True, len(_PROMPT)) as fleet:
            await fleet.watching(_one_step(config, fleet, _GPU_TOLERANCE if gpus else _CPU_TOLERANCE, report))

    try:
        asyncio.run(run())
    except Exception as error:
        raise BatonError(f"{one_line(error)}; the trial's files are kept in {folder}") from error
    shutil.rmtree(folder)


async def _one_step(config: RunConfig, fleet: Fleet, tolerance: float, report: Report) -> None:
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
        sampled = np.concatenate([each.log_probs for each in responses], dtype=np.float32)
        return responses, TokenBatch.of(Sample(each.prompt_ids, each.token_ids) for each in responses), sampled

    _, batch, sampled = await generate()
    report("generation", f"a replica made {len(sampled)} tokens")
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
    versions = {span.version for each in responses for span in each.spans}
    if not gap < tolerance < moved or versions != {update.version}:
        raise BatonError(f"after an update over {update.transport}, the replica is {gap:.2g} from the new weights")
    report(
        "update",
        f"over {update.transport}{', with a sleep and a wake' if config.colocate else ''}; "
        f"the step moved log-probabilities by {moved:.1f}, and the replica is {gap:.1g} from the new weights",
    )


def _save_tiny_model(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY, max_position_embeddings=256, initializer_range=0.05, **sizes, **heads
    )
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(_VOCABULARY)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
