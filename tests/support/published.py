"""Tiny random copies of today's families, with the files, tensor names, shapes and dtypes of their real checkpoints.

`save_pretrained` writes something else for most of them, so the tensors are laid out here.
"""

import base64
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import families, models, vision

_SIZES = models.SIZES | {"pad_token_id": models.EOS}
_HIDDEN = _SIZES["hidden_size"]
_ROUTED = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_ROUTER_BIAS = "e_score_correction_bias"
_GEMMA_MARKS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
    "video_token": "<|video|>",
}
_PIXTRAL_MARKS = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}


def tensors_in(folder):
    """The tensors of the files that transformers reads."""
    tensors = {}
    for path in Path(folder).glob("model*.safetensors"):
        tensors.update(safetensors.torch.load_file(path))
    return tensors


def _random_tensors(config):
    """Under the names in memory. Norms, scales and biases differ from their start, or losing one would not show."""
    torch.manual_seed(0)
    has_tower = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    config.architectures = [type(model).__name__]
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            tensors[name] = tensor + 0.1 * torch.randn_like(tensor) if tensor.ndim == 1 else tensor
    return tensors


def _write(folder, config, tokenizer, tensors, float32=()):
    """Writes two shards and their index. Tensors are bfloat16, unless their names end with one of `float32`."""
    folder = Path(folder)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files = {}
    for number in (1, 2):
        file = f"model-{number:05}-of-00002.safetensors"
        shard = {}
        for name in sorted(tensors)[number - 1 :: 2]:
            dtype = torch.float32 if name.endswith(float32) else torch.bfloat16
            shard[name] = tensors[name].to(dtype, copy=True).contiguous()
            files[name] = file
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return str(folder)


def _renamed(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def _under(tensors, prefix, new_prefix):
    """The tensors whose names begin with `prefix`, under `new_prefix`."""
    chosen = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return _renamed(chosen, f"^{prefix}", new_prefix)


def _with_separate_experts(tensors):
    result = {}
    for name, tensor in tensors.items():
        owner, _, kind = name.rpartition(".")
        if not owner.endswith(".experts"):
            result[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for number, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                result[f"{owner}.{number}.{part}.weight"] = matrix
    return result


def _tokenizer_with(marks):
    plain = models.tiny_tokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, **plain.special_tokens_map, **marks
    )
    tokenizer.chat_template = (
        "{{ bos_token }}{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{{ image_token if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant: "
    )
    return tokenizer


def _gemma4_parts(text_changes, tower_changes, audio):
    tokenizer = _tokenizer_with(_GEMMA_MARKS)
    ids = {f"{mark}_id": tokenizer.convert_tokens_to_ids(token) for mark, token in _GEMMA_MARKS.items()}
    ids["eoa_token_index"] = ids["eoa_token_id"]
    text = {"sliding_window": 8, "global_head_dim": 64, "final_logit_softcapping": 30.0, "pad_token_id": 0}
    tower = {"num_key_value_heads": 2, "position_embedding_size": 64, "default_output_length": 70}
    config = transformers.Gemma4Config(
        text_config=_SIZES | text | text_changes,
        vision_config=_TOWER | tower | tower_changes,
        audio_config=audio,
        initializer_range=0.1,
        **ids,
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        tokenizer.chat_template,
        image_seq_length=70,
    )
    return config, processor


def _write_gemma4(folder, config, processor, tensors):
    """The published config has keys of its own for the full layers' heads, where transformers writes a table."""
    _write(folder, config, processor, tensors)
    full = config.text_config.per_layer_config[1]
    path = Path(folder) / "config.json"
    saved = json.loads(path.read_text())
    del saved["text_config"]["per_layer_config"]
    saved["text_config"] |= {"global_head_dim": full.head_dim, "num_global_key_value_heads": full.num_key_value_heads}
    path.write_text(json.dumps(saved))
    return str(folder)


def _save_gemma4(folder):
    """As E2B: it hears, each layer has its own embeddings, and the last layers share earlier keys and values."""
    text = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": models.VOCAB_SIZE,
        "hidden_size_per_layer_input": 32,
    }
    audio = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 64}
    config, processor = _gemma4_parts(text, {"use_clipped_linears": True}, audio)
    tensors = _random_tensors(config)
    for name, tensor in tensors.items():
        if name.endswith(("put_min", "put_max")):
            tensor.clamp_(-2, 2)
    # The sharing layers have projections for keys and values too, which nothing reads.
    attention = "model.language_model.layers.{}.self_attn.{}.weight"
    for layer in (2, 3):
        for part in ("k_proj", "v_proj", "k_norm"):
            tensors[attention.format(layer, part)] = -tensors[attention.format(layer - 2, part)]
    return _write_gemma4(folder, config, processor, tensors)


def _save_gemma4_moe(folder):
    """As 26B-A4B: stacked experts beside each MLP, and full layers whose values come from the keys' projection."""
    text = {
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    }
    config, processor = _gemma4_parts(text, {"standardize": True}, None)
    return _write_gemma4(folder, config, processor, _random_tensors(config))


def _save_with_next_token_layer(config, folder):
    """DeepSeek and GLM store their layer for multi-token prediction as one more after the last."""
    tensors = _with_separate_experts(_random_tensors(config))
    extra = f"model.layers.{config.num_hidden_layers}."
    tensors |= _under(tensors, f"model.layers.{config.num_hidden_layers - 1}.", extra)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{extra}{norm}.weight"] = torch.rand(_HIDDEN)
    tensors[f"{extra}eh_proj.weight"] = torch.randn(_HIDDEN, 2 * _HIDDEN)
    tensors[f"{extra}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors[f"{extra}shared_head.head.weight"] = tensors["lm_head.weight"]
    return _write(folder, config, models.tiny_tokenizer(), tensors, float32=(_ROUTER_BIAS,))


def _save_glm4_moe(folder):
    own = {"first_k_dense_replace": 1, "attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
    return _save_with_next_token_layer(transformers.Glm4MoeConfig(**_SIZES | _ROUTED | own), folder)


def _save_deepseek_v3(folder):
    """As the bfloat16 conversion that people train. The heads have their real sizes, which vLLM's kernels need."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
    own = {
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "num_key_value_heads": _SIZES["num_attention_heads"],
        "head_dim": 64,
        "q_lora_rank": 32,
        "rope_parameters": yarn | {"rope_theta": 10000.0, "original_max_position_embeddings": models.CONTEXT // 4},
    }
    return _save_with_next_token_layer(transformers.DeepseekV3Config(**_SIZES | _ROUTED | own), folder)


def save_nemotron(pattern, folder):
    """Each layer is one of Mamba (M), attention (*), an MLP (-) and experts (E)."""
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
    own = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    if "E" in pattern:
        own |= _ROUTED | {"moe_shared_expert_intermediate_size": 64, "mtp_hybrid_override_pattern": "*E"}
    config = transformers.NemotronHConfig(**_SIZES | mamba | own)
    tensors = _renamed(_with_separate_experts(_random_tensors(config)), r"^model\.", "backbone.")
    if "E" in pattern:
        tensors |= _under(tensors, f"backbone.layers.{pattern.index('*')}.", "mtp.layers.0.")
        tensors |= _under(tensors, f"backbone.layers.{pattern.index('E')}.", "mtp.layers.1.")
        tensors["mtp.layers.0.eh_proj.weight"] = torch.randn(_HIDDEN, 2 * _HIDDEN)
    _write(folder, config, models.tiny_tokenizer(), tensors, float32=(_ROUTER_BIAS,))
    # The published config names its layers by a pattern, which transformers reads and never writes.
    path = Path(folder) / "config.json"
    saved = json.loads(path.read_text())
    del saved["layers_block_type"], saved["mtp_layers_block_type"]
    path.write_text(json.dumps(saved | own))
    return str(folder)


_MISTRAL_NAMES = {
    r"^language_model\.": "",
    "model.embed_tokens": "tok_embeddings",
    r"^model\.": "",
    "lm_head": "output",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "vision_tower": "vision_encoder",
}


def _add_mistrals_own_format(folder, config):
    """Mistral's repositories hold weights, config and tokenizer twice, and the libraries prefer these copies.

    The weights are zeros, so that it shows if they are used.
    """
    folder = Path(folder)
    tensors = {name: torch.zeros_like(tensor) for name, tensor in tensors_in(folder).items()}
    for pattern, replacement in _MISTRAL_NAMES.items():
        tensors = _renamed(tensors, pattern, replacement)
    safetensors.torch.save_file(tensors, folder / "consolidated.safetensors")
    text = config.get_text_config()
    parameters = {
        "dim": text.hidden_size,
        "n_layers": text.num_hidden_layers,
        "head_dim": text.head_dim,
        "hidden_dim": text.intermediate_size,
        "n_heads": text.num_attention_heads,
        "n_kv_heads": text.num_key_value_heads,
        "norm_eps": text.rms_norm_eps,
        "vocab_size": text.vocab_size,
    }
    (folder / "params.json").write_text(json.dumps(parameters))
    vocabulary = []
    for byte in range(256):
        vocabulary.append({"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None})
    settings = {"pattern": r"\S+|\s+", "default_vocab_size": 320, "default_num_special_tokens": 64, "version": "v7"}
    (folder / "tekken.json").write_text(json.dumps({"config": settings, "vocab": vocabulary}))
    return str(folder)


def _save_mistral(folder):
    config = transformers.MistralConfig(**_SIZES | {"sliding_window": None})
    _write(folder, config, models.tiny_tokenizer(), _random_tensors(config))
    return _add_mistrals_own_format(folder, config)


def _save_mistral3(folder):
    """As Mistral Small 3.1, with Pixtral's tower."""
    tokenizer = _tokenizer_with(_PIXTRAL_MARKS)
    config = transformers.Mistral3Config(
        text_config=_SIZES | {"model_type": "mistral", "sliding_window": None},
        vision_config=_TOWER | {"model_type": "pixtral", "image_size": 112, "patch_size": 14},
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    tensors = _renamed(_random_tensors(config), "^lm_head", "language_model.lm_head")
    tensors = _renamed(tensors, r"^model\.language_model", "language_model.model")
    tensors = _renamed(tensors, r"^model\.", "")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    processor = transformers.PixtralProcessor(
        images, tokenizer, patch_size=14, spatial_merge_size=2, chat_template=tokenizer.chat_template
    )
    _write(folder, config, processor, tensors)
    return _add_mistrals_own_format(folder, config)


def _save_qwen3_vl_moe(folder):
    """Its experts are stacked as [experts, in, out]. No matrix is square, or transformers could not tell."""
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
    text = experts | {"rope_parameters": rope}
    config, processor = vision.tiny_qwen_parts("qwen3_vl_moe", text, {"deepstack_visual_indexes": [0]})
    tensors = _random_tensors(config)
    for name, tensor in tensors.items():
        if ".experts." in name:
            tensors[name] = tensor.mT
    return _write(folder, config, processor, tensors)


def _save_qwen3_5_moe(folder):
    """Its experts are stacked as [experts, out, in], but those for multi-token prediction are separate."""
    text = families.qwen3_5_text_settings() | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "shared_expert_intermediate_size": 32,
        "mtp_num_hidden_layers": 1,
    }
    config, processor = vision.tiny_qwen_parts("qwen3_5_moe", text, {})
    tensors = _random_tensors(config)
    tensors |= _with_separate_experts(_under(tensors, "model.language_model.layers.1.", "mtp.layers.0."))
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.rand(_HIDDEN)
    tensors["mtp.fc.weight"] = torch.randn(_HIDDEN, 2 * _HIDDEN)
    return _write(folder, config, processor, tensors, float32=(".A_log", "linear_attn.norm.weight"))


PUBLISHED: dict[str, Callable[[Path], str]] = {
    "gemma4": _save_gemma4,
    "gemma4_moe": _save_gemma4_moe,
    "glm4_moe": _save_glm4_moe,
    "deepseek_v3": _save_deepseek_v3,
    "nemotron_h": functools.partial(save_nemotron, "M-*-"),
    "nemotron_h_moe": functools.partial(save_nemotron, "ME*E"),
    "mistral": _save_mistral,
    "mistral3": _save_mistral3,
    "qwen3_vl_moe": _save_qwen3_vl_moe,
    "qwen3_5_moe": _save_qwen3_5_moe,
}
