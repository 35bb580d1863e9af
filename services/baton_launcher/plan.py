"""What a run is about to do, and a rough estimate of what it will need."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch

from baton import models
from baton.weights.saved_names import SavedNames
from baton_launcher import preflight
from baton_launcher.config import RunConfig
from baton_launcher.placement import place
from baton_rollout.engines import choose_engine
from baton_rollout.served_model import served_length
from baton_trainer.backend.model import LOGITS_PER_CHUNK
from baton_trainer.data.mixture import Mixture
from baton_trainer.rollouts.inputs import Inputs


def describe_plan(config: RunConfig, inputs: Inputs, estimates: bool) -> Iterator[str]:
    """Raises ValueError if the run could not start on this machine."""
    batch = config.batch
    yield f"model: {config.model}"
    for split, datasets in {"train": inputs.train, "held-out": inputs.held_out}.items():
        for name, found in datasets.items():
            dropped = f", {found.overlong} overlong ones dropped" * bool(found.overlong)
            yield f"{split}{name and f' ({name})'}: {len(found)} prompts{dropped}"
    optimizer_steps = batch.ppo_epochs * math.ceil(batch.prompts / (batch.mini_batch_prompts or batch.prompts))
    yield (
        f"steps: {Mixture(config, inputs.sizes).total_steps}, each of {batch.prompts} prompts, "
        f"{batch.prompts * batch.group_size} samples and {optimizer_steps} optimizer step{'s' * (optimizer_steps > 1)}"
    )
    yield f"advantage: {config.advantage.function}; loss: {config.loss.function}; max_staleness: {config.max_staleness}"
    yield f"run_dir: {config.run_dir}"
    _require_writable(config)
    preflight.check_configured_listeners(config.listen)
    if config.coordinator is None or config.rollout.max_model_len:
        served_length(config.model, inputs.encoder.config, config.rollout)
    if estimates:
        yield from _estimates(config, inputs)
    if config.coordinator is not None:
        yield f"fleet: {config.coordinator}"
    elif config.ray.address is not None:
        yield f"placement: by the Ray cluster at {config.ray.address}"
    else:
        placement = place(config, [preflight.count_gpus()], replicas=True, trainer=True)
        preflight.check_placement(config, placement)
        yield f"placement: {'; '.join(placement.describe())}"
        budget = f", with {placement.vllm_budget:.0%} of a GPU unless set" if placement.vllm_budget else ""
        yield f"engine: {choose_engine(config.rollout)}{budget}"


def _require_writable(config: RunConfig) -> None:
    nearest = next(folder for folder in (config.run_dir, *config.run_dir.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"run_dir: {nearest} is not a folder that can be written to")


def _estimates(config: RunConfig, inputs: Inputs) -> Iterator[str]:
    """For GPUs in bfloat16. A trained weight takes 16 bytes: float32 value, gradient and two moments."""
    trainer, spec, weights = config.trainer, config.backend_spec(), _count_weights(inputs.encoder.config)
    yield f"estimate, {weights / 1e9:.2f} billion weights:"
    offloaded = all_trained = published = 0.0
    for role, each in spec.roles.items():
        model = models.load_config(spec.source_of(role))
        text, own, tokens = model.get_text_config(), _count_weights(model), trainer.micro_batch_tokens
        layers, hidden = text.num_hidden_layers, text.hidden_size
        trained = {"policy": 18 * hidden * trainer.lora.rank * layers or own, "reference": 0, "critic": own}[role]
        state = 16 * trained + (2 * own if trained != own else 0)
        per_layer = 40 * hidden * tokens
        activations = (
            (2 * hidden * tokens * layers + per_layer) if trainer.gradient_checkpointing else per_layer * layers
        )
        gathered = 4 * own / layers + 6 * 2 * text.vocab_size * hidden
        passing = activations + gathered + 12 * min(LOGITS_PER_CHUNK, tokens * text.vocab_size)
        ranks = each.ranks or trainer.ranks or 1
        shard_size = math.gcd(trainer.shard_size or ranks, ranks)
        all_trained, published = all_trained + trained, trained if role == "policy" else published
        offloaded += state * ranks / shard_size if each.cpu_offload or config.colocate else 0
        peak = (0 if each.cpu_offload else state / shard_size) + (gathered if role == "reference" else passing)
        yield f"  GPU memory, {role}: {_gb(peak)} on each of {ranks}"
    width = config.rollout.gpus
    yield f"  GPU memory, replica: {_gb(2 * weights / width)} on each of {width}, and the KV cache"
    # A node's replicas share two slots. The trainer has slots of its own too, except under `shared`.
    in_memory = not config.rollout.store_dir
    is_shared = in_memory and config.update.transport in ("auto", "shared") and config.ray.address is None
    snapshots = 2 * published * (2 * in_memory + (0 if is_shared else 1 + config.update.delta))
    checkpoint = 12 * all_trained
    yield (
        f"  host memory: {_gb(snapshots + offloaded)}, about 1 GB a process, "
        f"and {_gb(checkpoint)} more while a checkpoint is written"
    )
    saves = config.checkpoint.every or config.checkpoint.minutes
    kept = config.checkpoint.keep + 2 if saves else 1  # The best is kept too, and one may be being written.
    yield f"  disk: {_gb(checkpoint)} a checkpoint, {_gb(kept * checkpoint + 2 * weights)} at most"


def _count_weights(model_config: Any) -> float:
    return SavedNames(model_config).layout(torch.bfloat16).nbytes / 2


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
