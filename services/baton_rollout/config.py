"""A replica's settings."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from baton.runtime.paths import LocalPath
from baton.types import ModelSource

# Users may not set these vLLM options: Baton either depends on their values or has its own keys for them.
_RESERVED_OPTIONS = {"model", "dtype", "max_model_len", "logprobs_mode", "worker_extension_cls", "mm_processor_kwargs"}
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM has kernels for these LoRA ranks.
# vLLM adapts experts only with these values of its options. The first is the default.
_NEEDED_TO_ADAPT_EXPERTS: dict[str, tuple[object, ...]] = {
    "moe_backend": ("auto", "triton"),
    "all2all_backend": ("allgather_reducescatter",),
    "expert_placement_strategy": ("linear",),
    "enable_eplb": (False,),
    "enable_moe_shared_loras": (False,),
}
# A scale for each row of weights and for each token, so that a token's rounding does not depend on its batch.
_FP8_METHOD = "fp8_per_channel"
# This kernel takes LoRA too, and has no tensors of its own, which a reload would replace under a CUDA graph.
_FP8_EXPERT_KERNEL = "triton"
# Routers, the gates of linear attention and vision towers stay in 16 bits, as they do in published FP8 models.
_NOT_IN_FP8 = r"re:.*\b(gate|router|shared_expert_gate|in_proj_[ab]+|visual|vision_tower|vision_model)\b"
_SPECULATION_OPTIONS = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
NO_SPECULATION_ON_CPU = (
    "with speculative decoding, vLLM's CPU build samples from the wrong distribution; "
    "remove speculative_config and the spec_* options from the vllm options"
)


class ReplicaConfig(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """Each field is a key of a run's `rollout` section, and a flag of `baton rollout`."""

    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` is vLLM where it is installed and can run."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU, and for a bfloat16 model on a CPU that has it; else float32."""
    quantization: Literal["fp8"] | None = None
    """`fp8`: replicas quantize each snapshot as they load it. It needs vLLM, and a GPU with FP8 such as an H100."""
    max_model_len: PositiveInt | None = None
    """The most tokens of a prompt with its response. Unset, the model's context."""
    default_max_tokens: PositiveInt | None = None
    """For requests without `max_tokens`."""
    max_requests: int | None = Field(default=None, gt=0, lt=2**31)
    """Balancers queue the requests beyond this. Unset, it is 8 more than the engine's batch, which is 64 embedded, and
    on vLLM 256, or 1,024 on an H100.
    """
    tensor_parallel_size: PositiveInt = 1
    """The GPUs over which each layer is split."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Any of vLLM's engine arguments, such as `gpu_memory_utilization`. In a run, `hf_overrides` apply to the trainer
    too.
    """
    image_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the image processor."""
    store_dir: LocalPath | None = None
    """Keeps snapshots in files there, not in memory."""
    lora_rank: int = Field(default=0, ge=0, le=LORA_RANKS[-1])
    """The largest adapter that vLLM makes room for, up to 512. 0 makes it take merged weights. In a run, the default is
    `trainer.lora.rank`.
    """
    lora_experts: bool = True
    """Whether vLLM also makes room for an adapter on a mixture's experts. In a run, the default is whether the run
    adapts them.
    """
    check_reload: bool = True
    """Proves at the start that an update replaces every weight, which reads the model once more."""
    sleep_mode: bool = False
    """Lets vLLM sleep without a restart. With `colocate`, the default is `true` on the trainer's GPUs."""

    @field_validator("vllm")
    @classmethod
    def _not_reserved(cls, options: dict[str, Any]) -> dict[str, Any]:
        reserved = sorted(options.keys() & _RESERVED_OPTIONS)
        if reserved:
            raise ValueError(f"{reserved[0]} is set by Baton")
        if not isinstance(options.get("hf_overrides", {}), dict):
            raise ValueError("hf_overrides must be a mapping")
        return options

    @model_validator(mode="after")
    def _quantization_fits(self) -> Self:
        if self.quantization and self.vllm.get("quantization"):
            raise ValueError("quantization is set, and is also among the vllm options; leave it out of those")
        if self.quantization and self.dtype == "float32":
            raise ValueError("quantization: fp8 computes in 16 bits; leave out dtype: float32")
        return self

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
        options = {"tensor_parallel_size": self.tensor_parallel_size, **self.vllm}
        if self.quantization:
            options["quantization"] = _FP8_METHOD
            options.setdefault("moe_backend", _FP8_EXPERT_KERNEL)
            options.setdefault("quantization_config", {"ignore": [_NOT_IN_FP8]})
        return options

    @property
    def quantized_as(self) -> str:
        """`quantization`, or the method that vLLM's own option names. Empty if there is neither."""
        return str(self.quantization or self.vllm.get("quantization") or "")

    def why_vllm_adapts_no_experts(self, on_gpu: bool) -> str | None:
        """Returns why vLLM cannot apply an adapter to experts with these settings, or None."""
        options = self.vllm_options
        if not on_gpu:
            return "vLLM cannot adapt experts on a CPU"
        if not self.lora_experts:
            return "rollout.lora_experts is false"
        for name, allowed in _NEEDED_TO_ADAPT_EXPERTS.items():
            if options.get(name, allowed[0]) not in allowed:
                return f"vLLM cannot adapt experts with rollout.vllm.{name}: {options[name]}"
        widths = options["tensor_parallel_size"], options.get("data_parallel_size", 1)
        if options.get("enable_expert_parallel") and min(widths) > 1:
            return "vLLM cannot adapt experts that are spread over both tensor and data parallelism"
        return None

    @property
    def speculates(self) -> bool:
        return any(self.vllm.get(option) for option in _SPECULATION_OPTIONS)

    @property
    def gpus(self) -> int:
        sizes = [self.vllm_options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline", "data")]
        return int(sizes[0] * sizes[1] * sizes[2])

    def as_flag(self) -> str:
        """Returns the flag that gives `baton rollout` all of these settings."""
        return f"--config-json={self.model_dump_json(include=set(ReplicaConfig.model_fields))}"
