"""A tiny random copy of each family of models in use today, saved in the form of its real checkpoints."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import transformers

from tests.support import models, vision

_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = models.SIZES | _WINDOWS | {"query_pre_attn_scalar": 32, "pad_token_id": models.EOS}
_GEMMA_MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ':\n' }}{% for part in message.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant: "
)


def _random_model(config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return kind.from_config(config)


def _save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def qwen3_5_text_settings():
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    return {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    }


def _save_qwen3_5(folder):
    """Every real Qwen3.5 checkpoint has a vision tower. vLLM's CPU kernel refuses linear heads of size 32."""
    return vision.save_tiny_qwen("qwen3_5", folder, qwen3_5_text_settings(), {})


def _save_gemma3(folder):
    return _save(folder, _random_model(transformers.Gemma3TextConfig(**_GEMMA)), models.tiny_tokenizer())


def _save_gemma3_vision(folder):
    backend = models.tiny_tokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend.backend_tokenizer, **backend.special_tokens_map, **_GEMMA_MARKS
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM expects these, as in the real one.
    tokenizer.chat_template = _GEMMA_TEMPLATE
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=_GEMMA,
        vision_config=tower | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = _random_model(config, transformers.AutoModelForImageTextToText)
    # It starts at zero, which would hide the images.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    _save(folder, model, transformers.Gemma3Processor(images, tokenizer, _GEMMA_TEMPLATE, image_seq_length=4))
    # Real checkpoints have this level in their names, and a model that is made from a config is saved without it.
    weights = Path(folder) / "model.safetensors"
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in safetensors.torch.load_file(weights).items()
    }
    safetensors.torch.save_file(tensors, weights, {"format": "pt"})
    return str(folder)


def save_gpt_oss(folder, **changes):
    """The experts are not quantized, as in the copies that people train."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072}
    model = _random_model(transformers.GptOssConfig(**models.SIZES | _WINDOWS | experts | changes))
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "bias")):
            torch.nn.init.normal_(parameter, std=1.0 if name.endswith("sinks") else 0.1)
    return _save(folder, model, models.tiny_tokenizer())


def save_glm4_moe(folder, **changes):
    """Its router has a selection bias and groups of experts, as DeepSeek-V3's has. The first layer is dense."""
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    routing = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    model = _random_model(transformers.Glm4MoeConfig(**models.SIZES | experts | routing | changes))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    return _save(folder, model, models.tiny_tokenizer())


FAMILIES: dict[str, Callable[[Path], str]] = {
    "llama": functools.partial(models.save_tiny, "llama"),
    "qwen3": functools.partial(models.save_tiny, "qwen3"),
    "qwen3_moe": functools.partial(models.save_tiny, "qwen3_moe"),
    "qwen3_5": _save_qwen3_5,
    "gemma3": _save_gemma3,
    "gemma3_vision": _save_gemma3_vision,
    "gpt_oss": save_gpt_oss,
    "qwen3_vl": vision.save_tiny_qwen3_vl,
}
# The engines are tested on one more.
SERVED_FAMILIES = FAMILIES | {"glm4_moe": save_glm4_moe}

_VLLM = ["rollout.engine=vllm", "rollout.dtype=float32"]
_EMBEDDED = ["rollout.engine=transformers", "rollout.dtype=float32"]
# The overrides of `baton train` with which each family is served and updated with parity on a CPU. vLLM is named
# wherever it can do that. The embedded engine can do it for every family, in float32.
ENGINE_SETTINGS: dict[str, list[str]] = {
    "llama": _VLLM,
    "qwen3": _VLLM,
    "qwen3_moe": _VLLM,
    # vLLM's CPU kernel for linear attention takes only bfloat16, so log-probabilities are off by up to 0.08.
    "qwen3_5": ["rollout.engine=vllm", "rollout.dtype=bfloat16"],
    "gemma3": _VLLM,
    # vLLM's CPU attention is causal within an image, where Gemma 3's looks both ways. Text alone has parity.
    "gemma3_vision": _EMBEDDED,
    "glm4_moe": _VLLM,
    "gpt_oss": _VLLM,
    "qwen3_vl": _VLLM,
}


_SMALL = {"vocab_size": models.VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES = models.SIZES | {"pad_token_id": None}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
# Further models, which only the trainer is tested on. For each, its config and whether it can be packed.
ODD_MODELS = {
    "opt": (_SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.1}, True),
    "gpt2": (_SMALL | {"initializer_range": 0.1}, True),
    "bloom": (_SMALL, False),
    "mpt": (_SMALL, False),
    "falcon": (_SMALL, False),
    "gptj": (_SMALL | {"rotary_dim": 8}, False),
    "rwkv": (_SMALL | {"attention_hidden_size": 64, "intermediate_size": 64}, False),
    "hyperclovax": (_SIZES | {"logits_scaling": 4.0}, True),
    "granite": (_SIZES | {"logits_scaling": 4.0}, True),
    "cohere": (_SIZES, True),
    "gemma2": (_SIZES | {"sliding_window": 8, "final_logit_softcapping": 2.0}, False),
    "mistral": (_SIZES | {"sliding_window": 8}, True),
    "mixtral": (_SIZES | {"num_local_experts": 4}, True),
    "phi": (_SIZES, True),
    "phi3": (_SIZES, True),
    "qwen3_next": (_SIZES | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}, True),
    "qwen3_5_moe_text": (_SIZES | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}, True),
    "olmo_hybrid": (_SIZES | _HYBRID, False),
    "minimax_m2": (_SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2}, True),
    "glm4_moe": (_SIZES | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, True),
    "olmo2": (_SIZES, True),
    "qwen2": (_SIZES | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, True),
}


def save_odd(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ODD_MODELS[kind][0])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    models.tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def reference_kernels():
    """Keeps Qwen3.5 on transformers' own delta rule. Where flash-linear-attention is installed, it needs a GPU."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as module

    reference = inspect.unwrap(module.torch_chunk_gated_delta_rule)
    return mock.patch.object(module, "torch_chunk_gated_delta_rule", reference)


def load(folder):
    """The plain transformers model, in float32."""
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    return vision.load(folder) if has_tower else models.load(folder)
