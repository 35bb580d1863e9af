"""A replica's settings."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator

from baton.runtime.paths import LocalPath
from baton.types import ModelSource

# Users may not set these vLLM options: Baton either depends on their values or has its own keys for them.
_RESERVED_OPTIONS = {"model", "dtype", "max_model_len", "logprobs_mode", "worker_extension_cls", "mm_processor_kwargs"}
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM has kernels for these LoRA ranks.
_SPECULATION_OPTIONS = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
NO_SPECULATION_ON_CPU = (
    "with speculative decoding, vLLM's CPU build samples from the wrong distribution; "
    "remove speculative_config and the spec_* options from the vllm options"
)


class ReplicaConfig(BaseModel, extra="forbid"):
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_model_len: PositiveInt | None = None
    default_max_tokens: PositiveInt | None = None
    # Balancers queue requests beyond this limit. Default: the engine's batch size, plus a few.
    max_requests: int | None = Field(default=None, gt=0, lt=2**31)
    tensor_parallel_size: PositiveInt = 1
    vllm: dict[str, Any] = Field(default_factory=dict)
    image_options: dict[str, Any] = Field(default_factory=dict)
    # If set, the served and the incoming weights are kept in files in this folder, not in memory.
    store_dir: LocalPath | None = None
    # vLLM reserves memory for LoRA adapters up to this rank. The transformers engine accepts any rank.
    lora_rank: int = Field(default=0, ge=0, le=LORA_RANKS[-1])
    # At startup, test that a weight update would replace every parameter, and refuse the model if not.
    check_reload: bool = True
    # If true, vLLM frees its GPU memory with its own sleep mode. Otherwise the engine is shut down to sleep, and
    # restarted to wake.
    sleep_mode: bool = False

    @field_validator("vllm")
    @classmethod
    def _not_reserved(cls, options: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(options.keys() & _RESERVED_OPTIONS):
            raise ValueError(f"{reserved[0]} is set by Baton")
        if not isinstance(options.get("hf_overrides", {}), dict):
            raise ValueError("hf_overrides must be a mapping")
        return options

    def model_source(self, model: str | ModelSource) -> ModelSource:
        """Applies the `vllm` options that affect loading, such as `revision`, so all engines read the same model."""
        source = ModelSource.of(model)
        revision = source.revision or self.vllm.get("revision")
        return ModelSource(
            source.name,
            str(revision) if revision else None,
            source.trust_remote_code or self.vllm.get("trust_remote_code") is True,
            {**source.overrides, **self.vllm.get("hf_overrides", {})},
        )

    @property
    def vllm_options(self) -> dict[str, Any]:
        return {"tensor_parallel_size": self.tensor_parallel_size, **self.vllm}

    @property
    def speculates(self) -> bool:
        return any(self.vllm.get(option) for option in _SPECULATION_OPTIONS)

    @property
    def gpus(self) -> int:
        sizes = [self.vllm_options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline", "data")]
        return int(sizes[0] * sizes[1] * sizes[2])

    def as_flags(self) -> list[str]:
        plain = self.model_dump(
            include=ReplicaConfig.model_fields.keys() - {"vllm", "image_options", "check_reload", "sleep_mode"},
            exclude_none=True,
        )
        return [
            *(f"--{name.replace('_', '-')}={value}" for name, value in plain.items()),
            *([] if self.check_reload else ["--no-check-reload"]),
            *(["--sleep-mode"] if self.sleep_mode else []),
            *(f"--vllm={name}={json.dumps(value)}" for name, value in self.vllm.items()),
            *(f"--image-option={name}={json.dumps(value)}" for name, value in self.image_options.items()),
        ]
