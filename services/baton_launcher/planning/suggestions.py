"""The smallest change to a config that makes its run fit.

Changes come in tiers: those that cost little speed, then offloading, then those that alter what is learned. A tier is
tried only if the earlier ones cannot help, and within it the fewest changes win.
"""

import json
import math
import shlex
from collections.abc import Iterator
from typing import Any

from baton_launcher.config.overrides import validated, with_dotted
from baton_launcher.config.run_config import RunConfig
from baton_launcher.planning.fit import Fit, Hardware
from baton_launcher.planning.workload import Workload
from baton_trainer.backend.lora import targets_for
from baton_trainer.config import EXPERTS

Change = dict[str, Any]

_BEAM_WIDTH = 6
_MAX_CHANGES = 6
_POWERS = (2, 4, 8, 16)


def explain_shortage(config: RunConfig, work: Workload, hardware: Hardware) -> str:
    findings = "; ".join(shortage.finding for shortage in Fit(config, work, hardware).shortages)
    change = smallest_change(config, work, hardware)
    if change is None:
        return f"this does not fit {hardware}: {findings}. No setting helps enough; take more GPUs or a smaller model"
    settings = " ".join(shlex.quote(f"{key}={json.dumps(value)}") for key, value in change.items())
    return f"this does not fit {hardware}: {findings}. It would with {settings}"


def smallest_change(config: RunConfig, work: Workload, hardware: Hardware) -> Change | None:
    settings = config.model_dump(exclude_unset=True)

    def missing(change: Change) -> float:
        changed = with_dotted(settings, _completed(config, change))
        try:
            shortages = Fit(validated(RunConfig, changed), work, hardware).shortages
        except ValueError:
            return math.inf
        return sum(shortage.missing for shortage in shortages)

    options: list[Change] = []
    for tier in (_cheap_changes, _offloading, _changes_to_learning):
        options += tier(config, work, hardware)
        beam: list[Change] = [{}]
        for _ in range(_MAX_CHANGES):
            tried: dict[frozenset[Any], tuple[float, Change]] = {}
            for change in _extended(beam, options):
                key = frozenset(change.items())
                if key not in tried:
                    tried[key] = missing(change), change
                    if not tried[key][0]:
                        return _completed(config, change)
            # Where several changes leave the same memory shortage, only the first is kept: the others add settings that
            # do not help.
            by_missing = {left: change for left, change in reversed(tried.values()) if left < math.inf}
            beam = [by_missing[left] for left in sorted(by_missing)[:_BEAM_WIDTH]]
    return None


def _extended(beam: list[Change], options: list[Change]) -> Iterator[Change]:
    """Yields each change of the beam with one more option, whose keys it does not set yet."""
    for chosen in beam:
        for option in options:
            if not option.keys() & chosen:
                yield chosen | option


def _completed(config: RunConfig, change: Change) -> Change:
    """Adds fewer `rollout.replicas` to a config change that widens tensor parallelism, to use as many GPUs."""
    rollout = config.rollout
    change = dict(change)
    width = change.get("rollout.tensor_parallel_size")
    if width:
        gpus = change.get("rollout.replicas", rollout.replicas) * rollout.tensor_parallel_size
        change["rollout.replicas"] = max(gpus // width, 1)
    present = {"rollout.replicas": rollout.replicas, "trainer.ranks": config.trainer.ranks}
    return {key: value for key, value in change.items() if key not in present or value != present[key]}


def _cheap_changes(config: RunConfig, work: Workload, hardware: Hardware) -> Iterator[Change]:
    trainer = config.trainer
    rollout = config.rollout
    samples = work.samples(config)
    gpus = sum(hardware.gpus_per_node)
    width = rollout.gpus
    longest = samples.prompt + max(samples.response, config.validation.max_tokens or 0)
    # The longest prompt's length is an estimate, so `max_model_len` gets 1024 to 2048 spare tokens.
    context = 1024 * (longest // 1024 + 2)
    if work.replicas and samples.prompt and context < work.context(config):
        yield {"rollout.max_model_len": context}
    if work.trainer:
        budgets = (trainer.micro_batch_tokens // divisor for divisor in _POWERS)
        yield from ({"trainer.micro_batch_tokens": budget} for budget in budgets if budget >= 1024)
        if trainer.gradient_checkpointing is False:
            yield {"trainer.gradient_checkpointing": "auto"}
        if trainer.shard_size:
            yield {"trainer.shard_size": None}
        experts = work.sizes["policy"].experts
        if experts:
            sizes = (size for size in _POWERS if size > trainer.expert_parallel)
            yield from ({"trainer.expert_parallel": size} for size in sizes if experts % size == 0)
        reserved = width if work.replicas and not config.colocate else 0
        for ranks in range(trainer.ranks + 1, gpus - reserved + 1):
            room = (gpus - ranks) // width if reserved else rollout.replicas
            yield {"trainer.ranks": ranks, "rollout.replicas": min(rollout.replicas, room)}
        yield from ({"trainer.context_parallel": size} for size in _POWERS if size > trainer.context_parallel)
    if work.replicas:
        # Colocation is suggested only under `baton train`, the one command that sets `longest_prompt`.
        if work.trainer and work.longest_prompt and not config.colocate:
            yield {"colocate": True, "trainer.ranks": gpus, "rollout.replicas": gpus // width}
        if work.served_sizes.recurrent_layers:
            yield from ({"rollout.vllm.max_num_seqs": batch} for batch in (512, 256, 128, 64, 32, 16))
        shares = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)
        yield from ({"rollout.vllm.gpu_memory_utilization": share} for share in shares)
        heads = getattr(work.model.get_text_config(), "num_attention_heads", 1)
        sizes = (size for size in _POWERS if size > rollout.tensor_parallel_size)
        yield from ({"rollout.tensor_parallel_size": size} for size in sizes if heads % size == 0)


def _offloading(config: RunConfig, work: Workload, _: Hardware) -> Iterator[Change]:
    for role, settings in reversed(config.backend_spec().roles.items()):
        if work.trainer and not settings.cpu_offload:
            yield {"trainer.cpu_offload" if role == "policy" else f"trainer.{role}.cpu_offload": True}


def _changes_to_learning(config: RunConfig, work: Workload, _: Hardware) -> Iterator[Change]:
    if work.trainer and not config.trainer.lora.rank:
        yield {"trainer.lora.rank": 32}
    lora = config.trainer.lora
    if work.trainer and work.sizes["policy"].experts and lora.adapts(EXPERTS):
        targets = targets_for(work.spec.source_of("policy"), lora.model_copy(update={"rank": lora.rank or 32}))
        yield {"trainer.lora.targets": tuple(target for target in targets if target != EXPERTS)}
    for divisor in _POWERS:
        tokens = config.sampling.max_tokens // divisor
        if tokens >= 256:
            yield {"sampling.max_tokens": tokens}
        context = work.context(config) // divisor
        if context > work.longest_prompt + config.sampling.max_tokens:
            yield {"rollout.max_model_len": context}
