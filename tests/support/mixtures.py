"""Tiny mixtures with each kind of router, and plain passes that are forced onto given experts."""

import contextlib

import torch
import transformers

from tests.support import models
from tests.support.backend import check_against_plain

_SIZES = models.SIZES | {"pad_token_id": None, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": None, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
_LATENT_SIZES = {name: size for name, size in _SIZES.items() if name != "head_dim"} | {"num_key_value_heads": 4}
_SETTINGS = {
    # It has a selection bias, groups of experts, and a first layer without experts.
    "glm4_moe": _SIZES | _GROUPS | {"num_hidden_layers": 3, "first_k_dense_replace": 1},
    "deepseek_v2": _LATENT_SIZES | _GROUPS | _LATENT | {"topk_method": "group_limited_greedy"},
    "qwen3_moe": _SIZES | {"num_experts": 8, "norm_topk_prob": True},
    "gpt_oss": _SIZES | {"num_local_experts": 8},
    "phimoe": _SIZES | {"num_local_experts": 4},
}


def _summing_to_one(weights):
    return weights / weights.sum(1, keepdim=True)


# Each family's weights for the chosen experts, from the router's logits.
GATES = {
    "glm4_moe": lambda logits, chosen: 1.5 * _summing_to_one(logits.sigmoid().gather(1, chosen)),
    "deepseek_v2": lambda logits, chosen: 1.5 * logits.softmax(1).gather(1, chosen),
    "qwen3_moe": lambda logits, chosen: _summing_to_one(logits.softmax(1).gather(1, chosen)),
    "gpt_oss": lambda logits, chosen: logits.gather(1, chosen).softmax(1),
}


def save(kind, folder, bias_seed=0):
    """Two copies with another `bias_seed` differ in nothing but their routers' selection bias."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **_SETTINGS[kind]))
    torch.manual_seed(bias_seed)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(std=0.2)
    model.save_pretrained(folder)
    models.tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def _routers(model):
    for layer, block in enumerate(model.model.layers):
        for module in block.modules():
            if type(module).__name__.endswith("Router"):
                yield layer, module


@contextlib.contextmanager
def forced(model, segments):
    """Each pass of the model over one of these sequences, in order, uses that sequence's routes."""
    gate = GATES[model.config.model_type]
    remaining = iter(segments)
    current = []

    def force(layer, logits, own_choices):
        routes = current[-1].routes
        chosen = own_choices.clone()
        chosen[routes.start : routes.end] = torch.tensor(routes.experts[:, layer])
        return logits, gate(logits, chosen), chosen

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: current.append(next(remaining))))
        for layer, router in _routers(model):
            hook = router.register_forward_hook(lambda _, __, output, layer=layer: force(layer, output[0], output[2]))
            hooks.enter_context(hook)
        yield model


@torch.no_grad()
def own_routes(model, token_ids):
    """Returns the experts that a plain pass chooses, sorted, as [positions, layers, choices]."""
    routes = torch.zeros(len(token_ids), len(model.model.layers), 2, dtype=torch.uint8)

    def note(layer, chosen):
        routes[:, layer] = chosen.sort().values

    with contextlib.ExitStack() as hooks:
        for layer, router in _routers(model):
            hooks.enter_context(router.register_forward_hook(lambda _, __, output, layer=layer: note(layer, output[2])))
        model(torch.tensor([token_ids]))
    return routes.numpy()


async def check_against_forced_pass(backend, folder, batch):
    """The backend's log-probs and gradients are those of plain passes that are forced onto the batch's routes."""
    with forced(models.load(folder), 2 * batch.segments) as plain:
        await check_against_plain(backend, folder, batch, plain)
