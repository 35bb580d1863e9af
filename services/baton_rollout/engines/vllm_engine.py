"""The vLLM engine, through `AsyncLLM`. A cache salt keeps weight versions from sharing a prefix cache."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from baton.errors import one_line
from baton.model.adapter import base_of, holder_of
from baton.model.mixtures import is_mixture
from baton.runtime import tasks
from baton.runtime.device import has_gpu
from baton.weights.capturing import lora
from baton_rollout.config import LORA_RANKS, NO_SPECULATION_ON_CPU, ReplicaConfig
from baton_rollout.engines import EngineListener, EngineRequest, require_all_loaded, vllm_routes
from baton_rollout.engines.cuda_compiler import prepare_compiler
from baton_rollout.engines.vllm_kept_sets import MAX_LOGPROBS, logprobs_needed, why_no_kept_sets
from baton_rollout.engines.vllm_outputs import Outputs
from baton_rollout.engines.vllm_releases import REQUIRED_ENVIRONMENT, uses_v1_runner
from baton_rollout.served_model import BaseWeights, ServedModel
from baton_rollout.snapshot import Snapshot
from baton_rollout.weight_files import WeightFiles

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Loopback is enough, since a replica runs on a single node.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # Forking is unsafe once gRPC has started threads.
    "VLLM_LOGGING_LEVEL": "WARNING",
    "GLOO_SOCKET_IFNAME": "lo",
}
_CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_CPU_BATCH = 256
_SHUTDOWN_SECONDS = 3
_PROBE_TOLERANCE = 1e-2
_CANNOT_ADAPT = (
    "model {!r} is an adapter, and vLLM could not start with it: {}; "
    "merge it with peft's merge_and_unload, and set model to the result"
)


def prepare_environment() -> None:
    """Sets vLLM's environment variables, unless they are already set. Call this before importing vLLM."""
    for name, value in (_ENVIRONMENT | ({} if has_gpu() else _CPU_ENVIRONMENT)).items():
        os.environ.setdefault(name, value)
    prepare_compiler()
    os.environ.update(REQUIRED_ENVIRONMENT)


class VllmEngine:
    """An `Engine` that drives vLLM's engine core, whose workers read snapshots from the replica's shared memory."""

    def __init__(self, served: ServedModel, config: ReplicaConfig, listener: EngineListener) -> None:
        self._served = served
        # A model that is an adapter's folder needs room for that adapter.
        self._own_ranks = {layer: up.shape[-1] for layer, _, up in lora.pairs(served.own_adapter())}
        rank = min(max([config.lora_rank, *self._own_ranks.values()]), LORA_RANKS[-1])
        self._config = config.model_copy(update={"lora_rank": rank})
        self._listener = listener
        self._llm: Any = None
        self._lora_request: Any = None
        self._version = 0
        self._has_base_weights = True
        self._max_lora_rank = 0
        self._adaptable = set[str]()
        self._without_lora = ""
        self._without_experts = config.why_vllm_adapts_no_experts(has_gpu())
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._flushing: list[asyncio.Task[None]] = []

    @property
    def failure(self) -> str | None:
        return "vLLM's engine core died" if self._llm is not None and self._llm.errored else None

    @property
    def batch_size(self) -> int:
        config = self._llm.vllm_config
        return int(config.scheduler_config.max_num_seqs * self._config.vllm.get("data_parallel_size", 1))

    @property
    def can_force_tokens(self) -> bool:
        return not self._llm.vllm_config.speculative_config

    async def start(self) -> None:
        if not has_gpu() and self._config.speculates:
            raise ValueError(NO_SPECULATION_ON_CPU)
        try:
            await self._start_with_lora()
        except Exception as error:
            if self._own_ranks:
                raise ValueError(_CANNOT_ADAPT.format(self._served.source.name, one_line(error))) from error
            if not self._config.lora_rank:
                raise
            log.warning("vLLM cannot run this model with LoRA, and is tried without: %s", one_line(error))
            await self.close()
            self._lora_request = None
            await self._start({})
            self._without_lora = "vLLM cannot run this model with LoRA here; the replica's log says why"

    async def check_reload(self) -> list[str]:
        """Returns the parameters that a test reload missed.

        On a CPU, where vLLM repacks the weights, the model's output must also stay the same.
        """
        before = None if has_gpu() else await self._probe("before")
        unrestored = [name for names in await self._llm.collective_rpc("baton_check_reload") for name in names]
        if unrestored or before is None or torch.allclose(before, await self._probe("after"), atol=_PROBE_TOLERANCE):
            return unrestored
        return ["its matrices rightly: the model's output changed"]

    def why_adapter_is_refused(self, ranks: Mapping[str, int]) -> str | None:
        if self._max_lora_rank < max(ranks.values()):
            return self._without_lora or f"its lora_rank is below the adapter's, {max(ranks.values())}"
        others = ranks.keys() - self._adaptable
        if others & self._served.expert_matrices.keys():
            cause = self._without_experts or f"vLLM cannot adapt {min(others)}"
            return f"{cause} (a new run can leave experts out of trainer.lora.targets)"
        return f"vLLM cannot adapt {min(others)}" if others else None

    def submit(self, request: EngineRequest) -> None:
        task = self._requests[request.id] = asyncio.create_task(self._generate(request, self._version))
        task.add_done_callback(lambda _: self._requests.pop(request.id))

    def cancel(self, request_id: int) -> None:
        self._outputs.forget(request_id)
        task = self._requests.get(request_id)
        if task:
            task.cancel()

    async def has_mapped(self, snapshot: Snapshot) -> bool:
        return all(await self._llm.collective_rpc("baton_has_mapped", args=(snapshot.slot.path,)))

    async def pause(self) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        self._outputs.flush()

    async def load(self, snapshot: Snapshot) -> None:
        adapter = snapshot.layout.to_manifest().SerializeToString() if snapshot.layout.base_checksum else b""
        if adapter and not self._has_base_weights:
            await asyncio.to_thread(self.weight_files.require_unchanged)
        self._has_base_weights = bool(adapter)
        by_worker = await self._llm.collective_rpc("baton_load", args=(snapshot.slot.path, adapter))
        require_all_loaded(self._served, [name for unloaded in by_worker for name in unloaded])
        # Loading weights cleared the worker's cache of image embeddings, so vLLM's scheduler must forget them too.
        if self._served.prompts.processor:
            await self._llm.reset_encoder_cache()
        await self._llm.update_weight_version(str(snapshot.info.version))
        self._version = snapshot.info.version

    async def resume(self) -> None:
        await self._llm.resume_generation()

    @property
    def can_sleep(self) -> bool:
        return self._config.sleep_mode

    @property
    def _sleep_keeps_weights(self) -> bool:
        """Whether sleep must keep a copy of the weights.

        No stored update holds version 0, or the base weights under a LoRA adapter.
        """
        return not self._version or bool(self._max_lora_rank)

    async def sleep(self) -> None:
        """At level 1 vLLM copies its weights to the host, and at level 2 it discards them."""
        await self._llm.sleep(level=1 if self._sleep_keeps_weights else 2)

    async def wake(self, snapshot: Snapshot | None) -> None:
        """The KV cache is allocated after the weights are loaded, since loading needs spare GPU memory."""
        await self._llm.wake_up(["weights"])
        if snapshot is not None and (snapshot.info.version != self._version or not self._sleep_keeps_weights):
            await self.load(snapshot)
        await self._llm.wake_up(["kv_cache"])

    async def close(self) -> None:
        llm = self._llm
        self._llm = None
        processes = _engine_processes()
        gc.unfreeze()
        await tasks.cancel(*self._requests.values(), *self._flushing)
        if llm is not None:
            await tasks.in_daemon_thread(lambda: llm.shutdown(_SHUTDOWN_SECONDS))
        for process in processes:  # A frozen worker ignores the shutdown and would keep its GPU.
            with contextlib.suppress(psutil.Error):
                process.kill()
        await asyncio.to_thread(psutil.wait_procs, processes, 10 * _SHUTDOWN_SECONDS)

    async def _start_with_lora(self) -> None:
        """If vLLM cannot wrap the model's experts, it may still adapt its linear layers."""
        if self._adapts_experts:
            try:
                await self._start(self._lora_options())
                return
            except Exception as error:
                log.warning("vLLM cannot adapt this model's experts, and is tried without: %s", one_line(error))
                await self.close()
                self._without_experts = "vLLM cannot adapt this model's experts, and the replica's log says why"
        await self._start(self._lora_options())

    @property
    def _adapts_experts(self) -> bool:
        return bool(self._config.lora_rank and self._served.expert_matrices and not self._without_experts)

    async def _start(self, lora_options: dict[str, Any]) -> None:
        self._llm = await tasks.in_daemon_thread(lambda: self._build(lora_options))
        await self._llm.update_weight_version("0")
        self._outputs = Outputs(self._llm.output_processor, self._listener)
        self._flushing = [asyncio.create_task(self._outputs.run())]
        served = self._served
        options = self._config.vllm
        # With quantization or dummy weights, vLLM's parameters differ from those in the model's files.
        is_plain = not options.get("quantization") and options.get("load_format") != "dummy"
        self.base_weights = (
            await asyncio.to_thread(served.open_base_weights) if is_plain else BaseWeights(served.layout, {})
        )
        self.weight_files = await asyncio.to_thread(WeightFiles.of, served.source)
        manifest = served.layout.to_manifest().SerializeToString()
        lock_pages = self._config.store_dir is None
        setup = (manifest, lock_pages, self.base_weights.files, served.linear_layers, served.expert_matrices)
        self._adaptable = {
            name for names in await self._llm.collective_rpc("baton_attach", args=setup) for name in names
        }
        self._max_lora_rank = getattr(self._llm.vllm_config.lora_config, "max_lora_rank", 0)
        if self._max_lora_rank:
            from baton_rollout.engines.vllm_adapter import REQUEST

            self._lora_request = REQUEST
            await self._probe("lora")  # Some of vLLM's LoRA kernels fail only when they are first used.
        if self._own_ranks:
            await self._apply_own_adapter()
        gc.freeze()  # This keeps the garbage collector from rescanning the objects that vLLM's imports made.

    async def _apply_own_adapter(self) -> None:
        reason = self.why_adapter_is_refused(self._own_ranks)
        if reason:
            raise ValueError(reason)
        await self._llm.collective_rpc("baton_adapt", args=(self._served.source.name,))

    async def _probe(self, name: str) -> torch.Tensor:
        """Returns the top log-probs after a short prompt, computed with no prefix cache."""
        from vllm.sampling_params import SamplingParams

        token_ids = self._served.tokenizer.encode("A trial")[: self._served.max_len - 1]
        prompt = {"prompt_token_ids": token_ids, "cache_salt": name}
        sampling = SamplingParams(max_tokens=1, logprobs=5, temperature=0, detokenize=False)
        stream = self._llm.generate(prompt, sampling, name, lora_request=self._lora_request)
        outputs = [output async for output in stream]
        likeliest = outputs[-1].outputs[0].logprobs[0]
        return torch.tensor(sorted(token.logprob for token in likeliest.values()))

    def _lora_options(self) -> dict[str, Any]:
        if not self._config.lora_rank:
            return {}
        targets = {name.rpartition(".")[2] for name in self._served.linear_layers}
        if self._adapts_experts:
            targets.add("experts")
        return {
            "enable_lora": True,
            "max_lora_rank": next(rank for rank in LORA_RANKS if rank >= self._config.lora_rank),
            # By default vLLM also adds LoRA to the experts, embeddings and LM head, which costs memory and time.
            "lora_target_modules": sorted(targets),
        }

    def _build(self, lora_options: dict[str, Any]) -> Any:
        prepare_environment()
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        from baton_rollout.engines.vllm_grammars import enable_grammars

        known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
        unknown = sorted(self._config.vllm.keys() - known)
        if unknown:
            raise ValueError(f"vLLM has no option {unknown[0]!r}")
        options = {
            "enforce_eager": not has_gpu(),
            "enable_sleep_mode": self._config.sleep_mode and has_gpu(),
            "disable_log_stats": True,
            "max_logprobs": MAX_LOGPROBS,
            "max_num_seqs": None if has_gpu() else _CPU_BATCH,
            # vLLM's default seed is fixed, so all replicas would draw the same samples.
            "seed": int.from_bytes(os.urandom(3)),
            # vLLM would prefer the copies in Mistral's own format, which the trainer does not read.
            "config_format": "hf",
            "load_format": "hf",
            "tokenizer_mode": "hf",
            **lora_options,
            **self._config.vllm_options,
            **_model_options(self._served, self._config),
            "dtype": str(self._served.dtype).removeprefix("torch."),
            "max_model_len": self._served.max_len,
            "mm_processor_kwargs": self._config.image_options or None,
            "logprobs_mode": "processed_logprobs",
            "worker_extension_cls": "baton_rollout.engines.vllm_worker.SnapshotLoader",
        }
        # Only with OPENAI_API_SERVER does vLLM choose its batch limits by GPU size, as `vllm serve` does.
        usage = UsageContext.OPENAI_API_SERVER
        with_routes = not vllm_routes.why_no_routes(options, has_gpu()) and is_mixture(self._served.config)
        config = vllm_routes.engine_config(options, usage, with_routes)
        # A model's own config can turn speculation on, and the CPU build can be installed beside a GPU.
        if config.speculative_config and config.device_config.device_type == "cpu":
            raise ValueError(NO_SPECULATION_ON_CPU)
        if not config.speculative_config:  # Baton's logits processor does not support speculative decoding.
            processor = "RequestProcessor" if uses_v1_runner(config) else "SlotProcessor"
            own = config.model_config.logits_processors or ()
            config.model_config.logits_processors = [*own, f"{__package__}.vllm_logit_rules:{processor}"]
            enable_grammars(config)
        return AsyncLLM.from_vllm_config(config, usage_context=usage, disable_log_stats=options["disable_log_stats"])

    async def _generate(self, request: EngineRequest, version: int) -> None:
        from vllm.exceptions import VLLMClientError

        refusal = why_no_kept_sets(request.top_k) if request.returns_kept_sets else None
        if refusal:
            self._listener.on_request_failed(request.id, refusal, True)
            return
        llm = self._llm
        name = self._outputs.expect(request)
        finished = False
        prompt: dict[str, Any] = {"prompt_token_ids": request.token_ids, "cache_salt": f"v{version}"}
        if request.with_images:
            prompt["multi_modal_data"] = {"image": request.with_images.images}
        else:
            prompt["type"] = "token"
        try:
            sampling = _sampling_params(request, self._served)
            if sampling.extra_args and llm.vllm_config.speculative_config:
                cause = "with speculative decoding, vLLM has no structured output, and cannot resume with penalties"
                self._listener.on_request_failed(request.id, cause, True)
                return
            outputs = await llm.add_request(name, prompt, sampling, lora_request=self._lora_request)
            [completion] = (await outputs.get()).outputs
            finished = True
            if completion.finish_reason not in ("stop", "length"):
                self._listener.on_request_failed(request.id, f"vLLM ended it with {completion.finish_reason!r}", False)
        except Exception as error:
            # If the whole engine died, no request is blamed: all of them are retried on other replicas.
            if not llm.errored:
                self._listener.on_request_failed(request.id, one_line(error), isinstance(error, VLLMClientError))
        finally:
            if not finished and not llm.errored:
                await llm.abort(name)


def _model_options(served: ServedModel, config: ReplicaConfig) -> dict[str, Any]:
    source = base_of(served.source)
    overrides = dict(source.overrides)
    # vLLM would complete partial RoPE overrides from its own defaults, and then differ from the trainer.
    rope_keys = overrides.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}
    rope = getattr(served.config, "rope_parameters", None)
    if rope_keys and rope:
        overrides = {key: overrides[key] for key in overrides.keys() - rope_keys} | {"rope_parameters": dict(rope)}
    # An `auto_map` entry "repo--Class" names code in another repository, where the model's revision does not exist.
    code_is_elsewhere = "--" in str(getattr(served.config, "auto_map", ""))
    return {
        "model": source.name,
        "tokenizer": config.vllm.get("tokenizer", holder_of(served.source, "tokenizer_config.json").name),
        "revision": source.revision,
        "tokenizer_revision": config.vllm.get("tokenizer_revision", source.revision),
        "code_revision": config.vllm.get("code_revision", None if code_is_elsewhere else source.revision),
        "trust_remote_code": source.trust_remote_code,
        "hf_overrides": overrides,
    }


def _sampling_params(request: EngineRequest, served: ServedModel) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    from baton_rollout.engines.vllm_logit_rules import options_for

    return SamplingParams(
        max_tokens=request.max_tokens,
        min_tokens=request.min_tokens,
        stop_token_ids=sorted(request.stop_ids),
        # vLLM's own EOS handling is off, since `stop_ids` already includes EOS unless the request ignores it.
        ignore_eos=True,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        min_p=request.min_p,
        logit_bias={**request.logit_bias, **dict.fromkeys(served.prompts.placeholder_ids, -100.0)} or None,
        prompt_logprobs=request.prompt_logprobs,
        **options_for(request.rules, served.eos_ids) if request.rules else {},
        logprobs=logprobs_needed(request),
        routed_experts_prompt_start=_first_route(request),
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _first_route(request: EngineRequest) -> int:
    """vLLM sends routes from a position of the prompt on, even to a request that wants none."""
    prompt = request.with_images.token_ids if request.with_images else request.token_ids
    last = len(prompt) - 1
    return last if request.routes_from is None else min(request.routes_from, last)


def _engine_processes() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name().startswith("VLLM::"):
                found.append(process)
    return found
