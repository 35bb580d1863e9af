"""In plain torch: the wheel's compiled operators that tiny models call, and the Triton kernels too slow to interpret.

If a test fails with "Could not run '_C::name' with arguments from the 'CPU' backend", add that operator here.
"""

import torch
import vllm._moe_C_stable_libtorch  # noqa: F401  It declares the operators of mixtures.
from vllm import _custom_ops
from vllm.lora.ops.triton_ops import fused_moe_lora_op
from vllm.lora.punica_wrapper import punica_gpu
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.utils import flashinfer
from vllm.v1.attention.backends import triton_attn
from vllm.v1.sample.ops import topk_topp_sampler

from tests.support.simulated_card.runtime import PROPERTIES

_OPERATORS = {}
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def install():
    # Without a compiler vLLM leaves FlashInfer's kernels out.
    flashinfer._flashinfer_nvcc_path = lambda: None
    flashinfer.has_flashinfer.cache_clear()
    for name, function in _OPERATORS.items():
        torch.library.impl(name, "CPU", function)
    triton_attn.unified_attention = paged_attention
    triton_attn.triton_reshape_and_cache_flash = write_cache
    triton_moe.invoke_fused_moe_triton_kernel = expert_products
    GateLinear.forward = router_logits
    topk_topp_sampler.HAS_TRITON = False  # So it takes its version in torch.
    punica_gpu.lora_shrink = lora_shrink
    punica_gpu.lora_expand = lora_expand
    # The kernels for LoRA on experts are interpreted, so without Hopper's dependent launches and tensor descriptors.
    fused_moe_lora_op.supports_pdl = lambda device: False
    fused_moe_lora_op.supports_tma = lambda device: False
    _custom_ops.get_max_shared_memory_per_block_device_attribute = lambda _: PROPERTIES.shared_memory_per_block_optin


def _operator(library):
    def register(function):
        _OPERATORS[f"{library}::{function.__name__}"] = function
        return function

    return register


def write_cache(keys, values, key_cache, value_cache, slots, cache_dtype, *_):
    assert not cache_dtype.startswith("fp8"), "the simulated card has no FP8 KV cache"
    rows = (slots >= 0).nonzero()[:, 0]
    blocks = slots[rows] // key_cache.shape[1]
    places = slots[rows] % key_cache.shape[1]
    key_cache[blocks, places] = keys[rows]
    value_cache[blocks, places] = values[rows]


def paged_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **options):
    """`k` and `v` are [blocks, block size, heads, head size]."""
    starts = cu_seqlens_q.tolist()
    group = q.shape[1] // k.shape[2]
    for request, length in enumerate(seqused_k.tolist()):
        rows = slice(starts[request], starts[request + 1])
        blocks = block_table[request, : -(-length // k.shape[1])].long()
        keys = k[blocks].flatten(0, 1)[:length].float().repeat_interleave(group, 1)
        values = v[blocks].flatten(0, 1)[:length].float().repeat_interleave(group, 1)
        scores = softmax_scale * q[rows].float().transpose(0, 1) @ keys.permute(1, 2, 0)
        if options["softcap"]:
            scores = options["softcap"] * torch.tanh(scores / options["softcap"])
        images = [] if options["mm_prefix_range"] is None else options["mm_prefix_range"][request].tolist()
        visible = _visible(scores.shape[1], length, options["window_size"][0], images)
        scores = scores.masked_fill(~visible, -torch.inf)
        # Blocks that have left the window may hold anything, and the kernel leaves their values out too.
        values = values.masked_fill(~visible.any(0)[:, None, None], 0)
        if options["sinks"] is not None:
            sinks = options["sinks"].float()[:, None, None].expand(-1, scores.shape[1], 1)
            scores = torch.cat([scores, sinks], -1)
        out[rows] = (scores.softmax(-1)[..., :length] @ values.transpose(0, 1)).transpose(0, 1)


def _visible(query_count, key_count, window, images):
    """The queries are the last tokens. The tokens of one image see each other both ways."""
    keys = torch.arange(key_count)
    queries = keys[key_count - query_count :, None]
    visible = keys <= queries
    if window >= 0:
        visible &= queries - keys <= window
    for first, last in images:
        if first < last:
            visible |= (first <= queries) & (queries <= last) & (first <= keys) & (keys <= last)
    return visible


def router_logits(gate, inputs):
    """vLLM chooses among half a dozen compiled kernels for this product."""
    bias = None if gate.bias is None else gate.bias.float()
    logits = torch.nn.functional.linear(inputs.float(), gate.weight.float(), bias)
    logits = logits.to(gate.out_dtype or gate.weight.dtype)
    return (logits, None) if gate.return_bias else logits


def expert_products(inputs, weights, out, input_scales, weight_scales, gates, *assignment, **options):
    """Multiplies the input of each choice of an expert by that expert's weights. A token makes `top_k` choices."""
    sorted_choices, block_experts, total, applies_gates, top_k, config = assignment
    assert not options["block_shape"], "the simulated card has no block quantization"
    out = out.view(-1, out.shape[-1])
    if sorted_choices is None:  # A small batch has a block for each choice.
        choices = torch.arange(len(block_experts))
        experts = block_experts
    else:
        choices = sorted_choices[: int(total)].long()
        experts = block_experts.repeat_interleave(config["BLOCK_SIZE_M"])[: int(total)]
    is_real = choices < len(inputs) * top_k
    inputs = inputs.float() if input_scales is None else inputs.float() * input_scales
    assert not options.get("A_is_sorted") and not options.get("C_is_sorted")
    out[choices[is_real]] = 0
    for expert in range(len(weights)):
        rows = choices[is_real & (experts == expert)]
        product = inputs[rows // top_k] @ weights[expert].float().T
        if weight_scales is not None:
            product *= weight_scales[expert].flatten()
        if options["B_bias"] is not None:
            product += options["B_bias"][expert]
        if applies_gates:
            product *= gates.flatten()[rows, None]
        out[rows] = product.to(out.dtype)


def lora_shrink(inputs, weights, out, adapter_of_token, *metadata_and_scale, **_):
    assert inputs.dtype in (torch.float16, torch.bfloat16)  # So does the kernel.
    out.zero_()
    for part, stacked in enumerate(weights):
        for adapter, down in enumerate(stacked):
            rows = adapter_of_token == adapter
            product = inputs[rows].float() @ down.flatten(0, -2).float().T
            out[part, rows] = (metadata_and_scale[-1] * product).to(out.dtype)


def lora_expand(inputs, weights, out, adapter_of_token, *_, offset_start=0, add_inputs=False):
    for part, stacked in enumerate(weights):
        columns = slice(offset_start, offset_start + stacked.shape[-2])
        offset_start = columns.stop
        for adapter, up in enumerate(stacked):
            rows = adapter_of_token == adapter
            product = inputs[part, rows].float() @ up.flatten(0, -2).float().T
            if add_inputs:
                product += out[rows, columns]
            out[rows, columns] = product.to(out.dtype)


@_operator("_C")
def silu_and_mul(out, inputs):
    gate, up = inputs.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


@_operator("_C")
def gelu_tanh_and_mul(out, inputs):
    gate, up = inputs.chunk(2, -1)
    out.copy_(torch.nn.functional.gelu(gate, approximate="tanh") * up)


@_operator("_C")
def swigluoai_and_mul(out, inputs, alpha=1.702, limit=7.0):
    gate = inputs[..., ::2].clamp(max=limit)
    up = inputs[..., 1::2].clamp(-limit, limit)
    out.copy_((up + 1) * gate * torch.sigmoid(alpha * gate))


@_operator("_C")
def vocab_parallel_embedding(out, token_ids, weight, first_id, end_id, *_):
    """Gives the rows of the tokens that this worker holds, and zeros for the others."""
    is_own = (first_id <= token_ids) & (token_ids < end_id)
    out.zero_()
    out[is_own] = weight[token_ids[is_own] - first_id]


@_operator("_C")
def static_scaled_fp8_quant(out, inputs, scale, *_):
    out.copy_((inputs.float() / scale).clamp(-_FP8_MAX, _FP8_MAX))


@_operator("_C")
def dynamic_scaled_fp8_quant(out, inputs, scale):
    scale.copy_(inputs.float().abs().max().clamp(min=1e-9) / _FP8_MAX)
    static_scaled_fp8_quant(out, inputs, scale)


@_operator("_C")
def dynamic_per_token_scaled_fp8_quant(out, inputs, scales, *_):
    scales.copy_(inputs.float().abs().amax(-1, keepdim=True).clamp(min=1e-9) / _FP8_MAX)
    static_scaled_fp8_quant(out, inputs, scales)


@_operator("_C")
def cutlass_scaled_mm(out, left, right, left_scales, right_scales, bias=None):
    product = (left.float() * left_scales) @ (right.float() * right_scales.view(1, -1))
    out.copy_(product if bias is None else product + bias)


def _route(scores, ranking, count, renormalize, scale, is_padding):
    """Experts are chosen by `ranking`, which holds any selection bias, and weighted by their plain `scores`."""
    experts = ranking.topk(count).indices
    weights = scores.gather(1, experts)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if is_padding is not None:
        weights[is_padding] = 0
        experts[is_padding] = -1
    return scale * weights, experts.int()


def _route_into(weights_out, experts_out, scores, renormalize, bias, scale, is_padding):
    ranking = scores if bias is None else scores + bias
    weights, experts = _route(scores, ranking, weights_out.shape[1], renormalize, scale, is_padding)
    weights_out.copy_(weights)
    experts_out.copy_(experts)


@_operator("_moe_C")
def topk_softmax(weights, experts, _, logits, renormalize, bias=None, is_padding=None):
    _route_into(weights, experts, logits.float().softmax(-1), renormalize, bias, 1.0, is_padding)


@_operator("_moe_C")
def topk_sigmoid(weights, experts, _, logits, renormalize, bias=None, scale=1.0, is_padding=None):
    _route_into(weights, experts, logits.float().sigmoid(), renormalize, bias, scale, is_padding)


@_operator("_moe_C")
def grouped_topk(scores, group_count, kept_groups, count, renormalize, scale, bias, are_logits, is_padding=None):
    """As in DeepSeek-V3: a group is ranked by its two best experts, and only the best groups' experts are chosen."""
    scores = scores.float().sigmoid() if are_logits else scores.float()
    ranking = (scores + bias).unflatten(1, (group_count, -1))
    best_groups = ranking.topk(2).values.sum(-1).topk(kept_groups).indices
    is_dropped = torch.ones(ranking.shape[:2], dtype=torch.bool).scatter(1, best_groups, False)
    ranking = ranking.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    return _route(scores, ranking, count, renormalize, scale, is_padding)


@_operator("_moe_C")
def moe_sum(outputs, out, *_):
    out.copy_(outputs.sum(1))


@_operator("_moe_C")
def moe_align_block_size(choices, expert_count, block_size, sorted_out, experts_out, total_out, expert_map=None, *_):
    """Sorts the choices by expert, and pads each expert's to whole blocks."""
    sorted_out.fill_(choices.numel())
    experts_out.fill_(-1)
    block = 0
    for expert in range(expert_count):
        places = (choices.flatten() == expert).nonzero()[:, 0]
        block_count = -(-len(places) // block_size)
        sorted_out[block * block_size :][: len(places)] = places
        experts_out[block : block + block_count] = expert if expert_map is None else expert_map[expert]
        block += block_count
    total_out.fill_(block * block_size)


@_operator("_moe_C")
def moe_lora_align_block_size(choices, adapter_of_token, expert_count, block_size, adapter_count, *arguments):
    """As `moe_align_block_size`, once for the tokens of each adapter. vLLM's own Triton kernels then apply it."""
    _, _, sorted_out, experts_out, totals_out, is_enabled, _, expert_map = arguments
    for adapter in range(adapter_count):
        is_own = (adapter_of_token[: len(choices), None] == adapter) & is_enabled[adapter].bool()
        outputs = [out.view(adapter_count, -1)[adapter] for out in (sorted_out, experts_out, totals_out)]
        moe_align_block_size(choices.where(is_own, -1), expert_count, block_size, *outputs, expert_map)
