"""The core of Qwen's linear attention in plain torch, a token at a time, on the state that vLLM keeps for a request."""

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

functional = torch.nn.functional


def install():
    QwenGatedDeltaNetAttention._forward_core = _core
    QwenGatedDeltaNetAttention._fused_gdn_decode_unsupported_reason = lambda *_: "the card is simulated"


def _core(layer, mixed_qkv, b, a, core_attn_out):
    metadata = get_forward_context().attn_metadata[layer.prefix]
    assert metadata.spec_sequence_masks is None, "the simulated card has no speculation on a hybrid"
    assert metadata.checkpoint is None, "the simulated card saves no state from within a chunk"
    windows = layer.kv_cache[0].transpose(1, 2) if is_conv_state_dim_first() else layer.kv_cache[0]
    memories = layer.kv_cache[1]
    decays = torch.exp(-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias))
    rates = layer.beta_scale * b.float().sigmoid()
    starts = metadata.non_spec_query_start_loc.tolist()
    for request in range(metadata.num_decodes + metadata.num_prefills):
        slot = int(metadata.non_spec_state_indices_tensor[request])
        if metadata.has_initial_state is not None and not metadata.has_initial_state[request]:
            windows[slot] = 0
            memories[slot] = 0
        for row in range(starts[request], starts[request + 1]):
            query, key, value = _convolve(layer, mixed_qkv[row], windows[slot])
            memory = memories[slot].float() * decays[row, :, None, None]  # [heads, value size, key size]
            surprise = value - torch.einsum("hvk,hk->hv", memory, key)
            memory += torch.einsum("h,hv,hk->hvk", rates[row], surprise, key)
            memories[slot] = memory
            core_attn_out[row] = torch.einsum("hvk,hk->hv", memory, query) * layer.head_k_dim**-0.5


def _convolve(layer, inputs, window):
    """Returns a token's query, key and value for each value head, and moves `window` on."""
    recent = torch.cat([window, inputs[None]])
    window.copy_(recent[1:])
    mixed = functional.silu((recent.float() * layer.conv1d.weight[:, 0].T).sum(0))
    key_size = layer.key_dim // layer.tp_size
    group = layer.num_v_heads // layer.num_k_heads
    query_and_key = mixed[: 2 * key_size].view(2, -1, layer.head_k_dim).repeat_interleave(group, 1)
    query, key = query_and_key * torch.rsqrt(query_and_key.square().sum(-1, keepdim=True) + 1e-6)
    return query, key, mixed[2 * key_size :].view(-1, layer.head_v_dim)
