"""Turns a replica's settings into vLLM's environment and config."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from baton.model.adapter import base_of, holder_of
from baton.runtime.device import has_gpu
from baton_rollout.config import LORA_RANKS, NO_SPECULATION_ON_CPU, ReplicaConfig
from baton_rollout.engines import vllm_routes
from baton_rollout.engines.cuda_compiler import prepare_compiler
from baton_rollout.engines.vllm_kept_sets import MAX_LOGPROBS
from baton_rollout.engines.vllm_releases import REQUIRED_ENVIRONMENT, graphs_up_to, uses_v1_runner
from baton_rollout.engines.vllm_start import Attempt, StartHistory
from baton_rollout.memory import DEFAULT_SHARE
from baton_rollout.served_model import ServedModel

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
_DOWNLOADS_KERNELS = 100  # Compute capability 10.x.
_CPU_BATCH = 256
# With a cache of a given size, vLLM uses its share only to refuse a card on which less than that is free.
_NOMINAL_SHARE = 0.01


def prepare_environment() -> None:
    """Sets vLLM's environment variables, unless they are already set. Call this before importing vLLM."""
    for name, value in (_ENVIRONMENT | ({} if has_gpu() else _CPU_ENVIRONMENT)).items():
        os.environ.setdefault(name, value)
    prepare_compiler()
    os.environ.update(REQUIRED_ENVIRONMENT)
    if has_gpu():
        _keep_from_calling_nvidia()


def _keep_from_calling_nvidia() -> None:
    """vLLM asks a server of NVIDIA's whether FlashInfer can download kernels, which only a B200's generation needs.

    It has no switch for that, but makes no request to an address that is not a URL.
    """
    from vllm.platforms import current_platform

    if not current_platform.is_device_capability_family(_DOWNLOADS_KERNELS):
        os.environ.setdefault("FLASHINFER_CUBINS_REPOSITORY", "switched-off-by-baton")


def engine_options(
    served: ServedModel, config: ReplicaConfig, attempt: Attempt, history: StartHistory
) -> dict[str, Any]:
    """Returns vLLM's engine arguments. The user's override those before them, and not those after."""
    options = {
        "enforce_eager": not has_gpu(),
        "enable_sleep_mode": config.sleep_mode and has_gpu(),
        "disable_log_stats": True,
        "max_logprobs": MAX_LOGPROBS,
        "max_num_seqs": None if has_gpu() else _CPU_BATCH,
        # Left alone, 0.36 fills the card, and a reload finds no room for the layer that it is replacing.
        "gpu_memory_utilization": DEFAULT_SHARE,
        # vLLM's default seed is fixed, so all replicas would draw the same samples.
        "seed": int.from_bytes(os.urandom(3)),
        # vLLM would prefer the copies in Mistral's own format, which the trainer does not read.
        "config_format": "hf",
        "load_format": "hf",
        "tokenizer_mode": "hf",
        **_lora_options(served, attempt),
        **config.vllm_options,
        **_model_options(served, config),
        "dtype": str(served.dtype).removeprefix("torch."),
        "max_model_len": served.max_len,
        "mm_processor_kwargs": config.image_options or None,
        "logprobs_mode": "processed_logprobs",
        "worker_extension_cls": "baton_rollout.engines.vllm_worker.SnapshotLoader",
        # No update holds a draft model's weights, so a sleep must keep them.
        "sleep_preserve_parameter_names": [*config.vllm.get("sleep_preserve_parameter_names", ()), "draft.*"],
    }
    if history.max_batch:
        options["max_num_seqs"] = history.max_batch
    if history.cache_bytes:
        # vLLM would size the cache by measuring the whole card, where a trainer may now be at work.
        options["kv_cache_memory_bytes"] = history.cache_bytes
        options["gpu_memory_utilization"] = _NOMINAL_SHARE
        options.pop("enable_extensible_kv_cache", None)
    return options


def build_llm(options: Mapping[str, Any], with_routes: bool) -> Any:
    """Starts vLLM's processes, and returns its `AsyncLLM`."""
    config = engine_config(options, with_routes)
    from vllm.v1.engine.async_llm import AsyncLLM

    return AsyncLLM.from_vllm_config(config, usage_context=_usage(), disable_log_stats=options["disable_log_stats"])


def engine_config(options: Mapping[str, Any], with_routes: bool) -> Any:
    prepare_environment()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.platforms import current_platform

    from baton_rollout.engines.vllm_grammars import enable_grammars

    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    unknown = sorted(options.keys() - known)
    if unknown:
        raise ValueError(f"vLLM has no option {unknown[0]!r}")
    config = vllm_routes.engine_config(options, _usage(), with_routes)
    if _has_batches_without_graphs(config) and not _chooses_graphs(options):
        compilation = {**options.get("compilation_config", {}), **graphs_up_to(config)}
        config = vllm_routes.engine_config({**options, "compilation_config": compilation}, _usage(), with_routes)
    # A model's own config can turn speculation on, and the CPU build can be installed beside a GPU.
    if config.speculative_config and current_platform.is_cpu():
        raise ValueError(NO_SPECULATION_ON_CPU)
    if not config.speculative_config:  # Baton's logits processor does not support speculative decoding.
        processor = "RequestProcessor" if uses_v1_runner(config) else "SlotProcessor"
        own = config.model_config.logits_processors or ()
        config.model_config.logits_processors = [*own, f"{__package__}.vllm_logit_rules:{processor}"]
        enable_grammars(config)
    return config


def _usage() -> Any:
    """Only in this context does vLLM choose its batch limits by GPU size, as `vllm serve` does."""
    from vllm.usage.usage_lib import UsageContext

    return UsageContext.OPENAI_API_SERVER


def _has_batches_without_graphs(config: Any) -> bool:
    """On an H100 vLLM runs 1,024 requests at once, and captures CUDA graphs for up to 512."""
    largest_graph = config.compilation_config.max_cudagraph_capture_size or 0
    return 0 < largest_graph < config.scheduler_config.max_num_seqs


def _chooses_graphs(options: Mapping[str, Any]) -> bool:
    compilation = options.get("compilation_config", {})
    if not isinstance(compilation, dict):
        return True
    return any("cudagraph_capture" in name for name in (*options, *compilation))


def _lora_options(served: ServedModel, attempt: Attempt) -> dict[str, Any]:
    if not attempt.lora_rank:
        return {}
    targets = {name.rpartition(".")[2] for name in served.linear_layers}
    if attempt.adapts_experts:
        targets.add("experts")
    return {
        "enable_lora": True,
        "max_lora_rank": next(rank for rank in LORA_RANKS if rank >= attempt.lora_rank),
        # By default vLLM also adds LoRA to the experts, embeddings and LM head, which costs memory and time.
        "lora_target_modules": sorted(targets),
    }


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
