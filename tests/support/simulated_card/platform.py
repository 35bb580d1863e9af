"""vLLM's CUDA platform, with the host for a device. vLLM still takes every branch that it takes for CUDA."""

from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.support.simulated_card import runtime


class SimulatedPlatform(NonNvmlCudaPlatform):
    """Wherever vLLM has a choice of kernels, this takes the one in torch or in Triton."""

    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.device_config.device = runtime.DEVICE
        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.SimulatedWorker"

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)  # It may refuse the model.
        return AttentionBackendEnum.TRITON_ATTN.get_path()

    @classmethod
    def get_vit_attn_backend(cls, head_size, dtype, backend=None):
        return AttentionBackendEnum.TORCH_SDPA

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def device_count(cls):
        return runtime.CARDS

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def is_arch_support_pdl(cls):
        return False

    @classmethod
    def use_custom_op_collectives(cls):
        return False
