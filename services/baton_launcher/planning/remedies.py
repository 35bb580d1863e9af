"""What would make a run fit, in the order in which an expert would try it.

A remedy has one idea, such as LoRA. To that it adds those settings that change nothing of what is learned, and another
layout, as far as it needs them.
"""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.types import GB
from baton_launcher.config.overrides import validated, with_dotted
from baton_launcher.config.run_config import RunConfig
from baton_launcher.planning.choice import any_fits, choose
from baton_launcher.planning.fit import Hardware
from baton_launcher.planning.layouts import OpenKeys
from baton_launcher.planning.workload import Workload
from baton_trainer.backend.lora import targets_for
from baton_trainer.backend.probe import require_packing
from baton_trainer.config import EXPERTS

Settings = dict[str, Any]

_LORA_RANK = 32
_SMALL_MICRO_BATCH = 2048
_SMALL_BATCH = 64
_SHORTEST_RESPONSE = 256
_POWERS = (2, 4, 8, 16)
_SHARE = "rollout.vllm.gpu_memory_utilization"
_SHARES = (0.9, 0.85, 0.8, 0.6, 0.4, 0.2)


@dataclass(frozen=True)
class Remedy:
    """Settings with which a run fits, and what they cost."""

    settings: Settings
    price: str
    host_memory: float

    def __str__(self) -> str:
        return f"{as_arguments(self.settings)} ({self.price}; the host needs {self.host_memory / GB:.0f} GB)"


def as_arguments(settings: Settings) -> str:
    """Returns the settings as they are typed after `baton train CONFIG`."""
    arguments = []
    for key, value in settings.items():
        arguments.append(shlex.quote(f"{key}={value if isinstance(value, str) else json.dumps(value)}"))
    return " ".join(arguments)


class Remedies:
    """The remedies for one run that does not fit. `keys` are those of the layout that the run chooses by itself."""

    def __init__(self, config: RunConfig, work: Workload, hardware: Hardware, keys: OpenKeys) -> None:
        self._config = config
        self._work = work
        self._hardware = hardware
        self._keys = keys

    def __iter__(self) -> Iterator[Remedy]:
        """Yields the one remedy that costs nothing, if there is one, and otherwise each that has a price."""
        free = self._first([{}, *self._splits()], "the same is learned")
        if free:
            yield free
            return
        remedies = [
            self._first(self._adapters(), "only an adapter is trained"),
            self._first(self._offloads(), "the same is learned, more slowly"),
            self._first(self._shorter_samples(), "samples are cut shorter"),
        ]
        if not any(remedies):
            lora = next(iter(self._adapters()), {})
            both = [lora | other for other in (*self._offloads(), *self._shorter_samples()) if lora]
            remedies = [self._first(both, "only an adapter is trained, and that is not all")]
        yield from filter(None, remedies)

    def _first(self, ideas: list[Settings], price: str) -> Remedy | None:
        """Returns the first of the ideas that can be made to fit."""
        everything = OpenKeys.all_of(self._work)
        for idea in ideas:
            for share in self._shares():
                extras = {key: value for key, value in (self._savings() | share).items() if key not in idea}
                if self._fits(idea | extras, everything):
                    keys = self._keys if self._fits(idea | extras, self._keys) else everything
                    return self._trimmed(idea, extras, keys, price)
        return None

    def _trimmed(self, idea: Settings, extras: Settings, keys: OpenKeys, price: str) -> Remedy:
        """Leaves out the extras that it can do without, from the last on, and names a layout that the run lacks."""
        settings = idea | extras
        for extra in reversed(extras):
            without = {key: value for key, value in settings.items() if key != extra}
            if self._fits(without, keys):
                settings = without
        chosen = choose(self._changed(settings, keys), self._work, self._hardware, keys)
        assert chosen is not None
        if keys != self._keys:
            settings |= chosen.layout.settings(self._config, self._work)
        return Remedy(settings, price, chosen.fit.host_peak())

    def _changed(self, settings: Settings, keys: OpenKeys) -> RunConfig:
        if keys.ranks:  # The ranks that the config has need not suit the other settings.
            settings = settings | {"trainer.ranks": "auto"}
        config = validated(RunConfig, with_dotted(self._config.model_dump(exclude_unset=True), settings))
        config.pin(self._work.spec.commits)
        if not keys.ranks:
            config.trainer.require_divisible()
        return config

    def _fits(self, settings: Settings, keys: OpenKeys) -> bool:
        try:
            config = self._changed(settings, keys)
        except ValueError:
            return False
        return any_fits(config, self._work, self._hardware, keys)

    def _savings(self) -> Settings:
        """Returns the settings that save memory and cost little or no speed, the cheapest first."""
        config = self._config
        work = self._work
        savings: Settings = {}
        samples = work.samples(config)
        longest = samples.prompt + max(samples.response, config.validation.max_tokens or 0)
        # The longest prompt's length is an estimate, so `max_model_len` gets 1024 to 2048 spare tokens.
        context = 1024 * (longest // 1024 + 2)
        if work.replicas and samples.prompt and context < work.context(config):
            savings["rollout.max_model_len"] = context
        if work.trainer and config.trainer.gradient_checkpointing is False:
            savings["trainer.gradient_checkpointing"] = "auto"
        if work.trainer and config.trainer.micro_batch_tokens > _SMALL_MICRO_BATCH:
            savings["trainer.micro_batch_tokens"] = _SMALL_MICRO_BATCH
        if work.trainer and config.trainer.shard_size:
            savings["trainer.shard_size"] = None
        if work.replicas and (config.rollout.vllm.get("max_num_seqs") or _SMALL_BATCH + 1) > _SMALL_BATCH:
            savings["rollout.vllm.max_num_seqs"] = _SMALL_BATCH
        return savings

    def _shares(self) -> list[Settings]:
        """vLLM's default share is right, unless a replica has too few GPUs to spread over."""
        is_set = "gpu_memory_utilization" in self._config.rollout.vllm
        if self._work.replicas and (is_set or sum(self._hardware.gpus_per_node) <= 2):
            return [{}, *({_SHARE: share} for share in _SHARES)]
        return [{}]

    def _splits(self) -> list[Settings]:
        """Returns the ways to spread a layer's experts or a sample's tokens over several ranks."""
        if not self._work.trainer:
            return []
        trainer = self._config.trainer
        sizes = [size for size in _POWERS if size <= max(self._hardware.gpus_per_node)]
        experts = self._work.sizes["policy"].experts
        spread = [size for size in sizes if experts and experts % size == 0 and size > trainer.expert_parallel]
        of_experts = [{"trainer.expert_parallel": size} for size in spread[-1:]]
        try:
            require_packing(self._work.model)
        except ValueError:
            return of_experts
        of_tokens = [{"trainer.context_parallel": size} for size in sizes if size > trainer.context_parallel]
        return [*of_experts, *of_tokens, *(first | second for first in of_experts for second in of_tokens[-1:])]

    def _adapters(self) -> list[Settings]:
        if not self._work.trainer:
            return []
        lora = self._config.trainer.lora
        switch: Settings = {} if lora.rank else {"trainer.lora.rank": _LORA_RANK}
        ideas = [switch] if switch else []
        if self._work.sizes["policy"].experts and lora.adapts(EXPERTS):
            with_rank = lora.model_copy(update={"rank": lora.rank or _LORA_RANK})
            targets = targets_for(self._work.spec.source_of("policy"), with_rank)
            ideas.append(switch | {"trainer.lora.targets": [target for target in targets if target != EXPERTS]})
        return ideas

    def _offloads(self) -> list[Settings]:
        """Returns more and more roles on the host, the policy last."""
        ideas = []
        offloaded: Settings = {}
        for role, settings in reversed(self._config.backend_spec().roles.items()):
            if self._work.trainer and not settings.cpu_offload:
                key = "trainer.cpu_offload" if role == "policy" else f"trainer.{role}.cpu_offload"
                offloaded = offloaded | {key: True}
                ideas.append(offloaded)
        return ideas

    def _shorter_samples(self) -> list[Settings]:
        """A conversation, and a request to `baton up`, may be as long as the context."""
        config = self._config
        work = self._work
        response = work.samples(config).response
        ideas = []
        for divisor in _POWERS if config.generates else ():
            context = work.context(config) // divisor
            if response != config.sampling.max_tokens or not work.longest_prompt:
                if context > work.longest_prompt + config.sampling.max_tokens:
                    ideas.append({"rollout.max_model_len": context})
            elif response // divisor >= _SHORTEST_RESPONSE:
                ideas.append({"sampling.max_tokens": response // divisor})
        return ideas
