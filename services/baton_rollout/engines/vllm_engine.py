"""The vLLM engine, through `AsyncLLM`. A cache salt keeps weight versions from sharing a prefix cache."""

import asyncio
import contextlib
import gc
from collections.abc import Mapping
from typing import Any, NoReturn

import psutil
import torch

from baton.errors import BatonError, one_line
from baton.model.mixtures import is_mixture
from baton.runtime import tasks
from baton.runtime.device import has_gpu
from baton.weights.capturing import lora
from baton_rollout.config import LORA_RANKS, NO_SPECULATION_ON_CPU, ReplicaConfig
from baton_rollout.engines import EngineListener, EngineRequest, require_all_loaded, vllm_failures, vllm_routes
from baton_rollout.engines.vllm_kept_sets import why_no_kept_sets
from baton_rollout.engines.vllm_options import build_llm, engine_options
from baton_rollout.engines.vllm_outputs import Outputs
from baton_rollout.engines.vllm_requests import sampling_params
from baton_rollout.engines.vllm_start import Attempt, StartHistory, give_way
from baton_rollout.served_model import BaseWeights, ServedModel
from baton_rollout.snapshot import Snapshot
from baton_rollout.weight_files import WeightFiles

_SHUTDOWN_SECONDS = 3
_PROBE_TOLERANCE = 1e-2
_CANNOT_ADAPT = (
    "model {!r} is an adapter, and vLLM could not start with it: {}; "
    "merge it with peft's merge_and_unload, and set model to the result"
)
_NO_FLOAT32_LORA = "vLLM's LoRA kernels for a GPU take no float32; set rollout.dtype to bfloat16 or float16"


class VllmEngine:
    """An `Engine` that drives vLLM's engine core, whose workers read snapshots from the replica's shared memory."""

    def __init__(
        self, served: ServedModel, config: ReplicaConfig, listener: EngineListener, history: StartHistory | None = None
    ) -> None:
        self._served = served
        self._history = history or StartHistory()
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
        """Tries again only after vLLM has refused something that a replica can do without."""
        if not has_gpu() and self._config.speculates:
            raise ValueError(NO_SPECULATION_ON_CPU)
        if self._own_ranks and self._why_no_lora:
            raise ValueError(f"model {self._served.source.name!r} is an adapter, and {self._why_no_lora}")
        while True:
            attempt = self._next_attempt()
            with vllm_failures.collecting() as failures:
                try:
                    await self._start(attempt)
                    break
                except Exception as error:
                    failure = failures.cause_of(error)
                    if not give_way(attempt, failure, self._history):
                        self._raise_start_error(error, failure)
            await self.close()
        if self._own_ranks:
            await self._apply_own_adapter()
        gc.freeze()  # This keeps the garbage collector from rescanning the objects that vLLM's imports made.

    async def check_reload(self) -> list[str]:
        """Returns the parameters that a test reload missed.

        On a CPU, where vLLM repacks the weights, the model's output must also stay the same.
        """
        before = None if has_gpu() else await self._probe("before")
        unrestored = await self._unloaded_after("baton_check_reload")
        if unrestored or before is None or torch.allclose(before, await self._probe("after"), atol=_PROBE_TOLERANCE):
            return unrestored
        return ["its matrices rightly: the model's output changed"]

    def why_adapter_is_refused(self, ranks: Mapping[str, int]) -> str | None:
        if self._max_lora_rank < max(ranks.values()):
            return self._why_no_lora or f"its lora_rank is below the adapter's, {max(ranks.values())}"
        others = ranks.keys() - self._adaptable
        if others & self._served.expert_matrices.keys():
            cause = self._why_no_expert_lora or f"vLLM cannot adapt {min(others)}"
            return f"{cause} (a new run can leave experts out of trainer.lora.targets)"
        return f"vLLM cannot adapt {min(others)}" if others else None

    def submit(self, request: EngineRequest) -> None:
        task = asyncio.create_task(self._generate(request, self._version))
        self._requests[request.id] = task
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
        require_all_loaded(self._served, await self._unloaded_after("baton_load", snapshot.slot.path, adapter))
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
        if not self._sleep_keeps_weights:
            await self._llm.collective_rpc("baton_save_loose_tensors")
        await self._llm.sleep(level=1 if self._sleep_keeps_weights else 2)

    async def wake(self, snapshot: Snapshot | None) -> None:
        """The KV cache is allocated after the weights are loaded, since loading needs spare GPU memory."""
        await self._llm.wake_up(["weights"])
        if not self._sleep_keeps_weights:
            await self._llm.collective_rpc("baton_restore_loose_tensors")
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

    @property
    def _why_no_lora(self) -> str:
        if has_gpu() and self._served.dtype == torch.float32:
            return _NO_FLOAT32_LORA
        return self._history.why_no_lora

    @property
    def _why_no_expert_lora(self) -> str:
        return self._config.why_vllm_adapts_no_experts(has_gpu()) or self._history.why_no_expert_lora

    def _next_attempt(self) -> Attempt:
        lora_rank = 0 if self._why_no_lora else self._config.lora_rank
        can_record = not self._history.refuses_routes and not vllm_routes.why_no_routes(self._config.vllm, has_gpu())
        return Attempt(
            lora_rank=lora_rank,
            adapts_experts=bool(lora_rank and self._served.expert_matrices and not self._why_no_expert_lora),
            records_routes=can_record and is_mixture(self._served.config),
            needs_lora=bool(self._own_ranks),
        )

    def _raise_start_error(self, error: Exception, failure: vllm_failures.Failure) -> NoReturn:
        if self._own_ranks and failure.is_about_lora:
            raise ValueError(_CANNOT_ADAPT.format(self._served.source.name, failure.message)) from error
        if failure.message == one_line(error):
            raise error
        raise BatonError(f"vLLM could not start: {failure.message}") from error

    async def _start(self, attempt: Attempt) -> None:
        options = engine_options(self._served, self._config, attempt, self._history)
        self._llm = await tasks.in_daemon_thread(lambda: build_llm(options, attempt.records_routes))
        await self._llm.update_weight_version("0")
        self._outputs = Outputs(self._llm.output_processor, self._listener)
        self._flushing = [asyncio.create_task(self._outputs.run())]
        served = self._served
        # With quantization or dummy weights, vLLM's parameters differ from those in the model's files.
        is_plain = not self._config.vllm.get("quantization") and options.get("load_format") != "dummy"
        self.base_weights = (
            await asyncio.to_thread(served.open_base_weights) if is_plain else BaseWeights(served.layout, {})
        )
        self.weight_files = await asyncio.to_thread(WeightFiles.of, served.source)
        manifest = served.layout.to_manifest().SerializeToString()
        lock_pages = self._config.store_dir is None
        setup = (manifest, lock_pages, self.base_weights.files, served.linear_layers, served.expert_matrices)
        by_worker = await self._llm.collective_rpc("baton_attach", args=setup)
        self._adaptable = set().union(*by_worker)
        self._max_lora_rank = getattr(self._llm.vllm_config.lora_config, "max_lora_rank", 0)
        self._lora_request = None
        if self._max_lora_rank:
            from baton_rollout.engines.vllm_adapter import REQUEST

            self._lora_request = REQUEST
            await self._probe("lora")  # Some of vLLM's LoRA kernels fail only when they are first used.
        if has_gpu():
            await self._llm.collective_rpc("baton_warm_up_sampler")
            if self._history.cache_bytes is None:
                self._history.cache_bytes = max(await self._llm.collective_rpc("baton_cache_bytes"))

    async def _unloaded_after(self, method: str, *arguments: Any) -> list[str]:
        """Has every worker load weights. Returns the parameters that one of them missed."""
        try:
            await self._llm.collective_rpc(method, args=arguments)
        except Exception as error:
            unloaded = vllm_failures.unloaded_parameters(error)
            if not unloaded:
                raise
            return unloaded
        return []

    async def _apply_own_adapter(self) -> None:
        reason = self.why_adapter_is_refused(self._own_ranks)
        if reason:
            raise ValueError(_CANNOT_ADAPT.format(self._served.source.name, reason))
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
            sampling = sampling_params(request, self._served, bool(llm.vllm_config.speculative_config))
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


def _engine_processes() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name().startswith("VLLM::"):
                found.append(process)
    return found
