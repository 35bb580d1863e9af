"""Tiny random models, with a byte-level tokenizer in which many characters take several tokens."""

import copy
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE

BOS, EOS, SECOND_EOS = 0, 1, 2
VOCAB_SIZE = 320  # The rows past the tokenizer's last id are padding.
CONTEXT = 8192

_SPECIALS = ["<s>", "</s>", "<|end|>"]
_MERGES = [("a", "b"), ("t", "h"), ("th", "e")]
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools: {{ tools | map(attribute='function.name') | join(',') }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: "
    "{% if enable_thinking is false %}(brief) {% endif %}{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_KINDS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"tie_word_embeddings": False},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
_REMOTE_CONFIG = """
from transformers import LlamaConfig


class GainConfig(LlamaConfig):
    model_type = "gain"
"""
_REMOTE_MODEL = """
import torch
from transformers import LlamaForCausalLM, LlamaModel

from .configuration_gain import GainConfig


class GainModel(LlamaModel):
    config_class = GainConfig

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.post_init()

    def forward(self, input_ids=None, inputs_embeds=None, position_ids=None, return_dict=True, **kwargs):
        output = super().forward(input_ids, inputs_embeds=inputs_embeds, position_ids=position_ids, **kwargs)
        output.last_hidden_state = output.last_hidden_state + self.gain(output.last_hidden_state)
        return output if return_dict else output.to_tuple()


class GainForCausalLM(LlamaForCausalLM):
    config_class = GainConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = GainModel(config)
        self.post_init()
"""


def tiny_tokenizer():
    """Tokenizer and template both add BOS, and pad is EOS, as in many real models."""
    tokens = [*_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in _MERGES)]
    backend = Tokenizer(BPE({token: index for index, token in enumerate(tokens)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=["<|end|>"],
        chat_template=_TEMPLATE,
    )


def tiny_model(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | _KINDS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    return model


def save_tiny(kind, folder, template=_TEMPLATE, **changes):
    tiny_model(kind, **changes).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_remote_code(folder):
    """A Llama with one more layer, `model.gain`, which only the code in its folder knows."""
    folder, model = Path(folder), tiny_model("llama", tie_word_embeddings=False)
    model.model.gain = torch.nn.Linear(SIZES["hidden_size"], SIZES["hidden_size"], bias=False)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "configuration_gain.py").write_text(_REMOTE_CONFIG)
    (folder / "modeling_gain.py").write_text(_REMOTE_MODEL)
    classes = {
        "AutoConfig": "configuration_gain.GainConfig",
        "AutoModel": "modeling_gain.GainModel",
        "AutoModelForCausalLM": "modeling_gain.GainForCausalLM",
    }
    own = {"model_type": "gain", "architectures": ["GainForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return str(folder)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).eval()


@torch.no_grad()
def perturbed(model, seed, only="", share=1.0):
    """A copy in which `share` of the elements differ, in every tensor whose name holds `only`."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if only in name:
            chosen = torch.rand(parameter.shape, generator=generator) < share
            parameter += 0.05 * chosen * torch.randn(parameter.shape, generator=generator)
    return model


def taught(model, answers, sureness=0.9):
    """A copy that has learned to follow each prompt's ids with its text, and then to end."""
    model, tokenizer = copy.deepcopy(model), tiny_tokenizer()
    pairs = [(list(ids), [*tokenizer.encode(text, add_special_tokens=False), EOS]) for ids, text in answers.items()]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(1000):
        losses = torch.cat(
            [
                torch.nn.functional.cross_entropy(
                    model(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :],
                    torch.tensor(answer),
                    reduction="none",
                )
                for prompt, answer in pairs
            ]
        )
        if (-losses).exp().min() > sureness:
            return model
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    raise AssertionError("the model did not learn its answers")


def tossing_coins(model, prompts, sides, tosses, head_only=False):
    """A copy that follows each prompt's ids with so many of the characters `sides`, each as likely as another.

    With `head_only`, the rest of the model still tells the prompts apart.
    """
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    prompts, side_ids = torch.tensor([*prompts] * 4), torch.tensor(tiny_tokenizer().convert_tokens_to_ids(list(sides)))
    optimizer = torch.optim.Adam((model.lm_head if head_only else model).parameters(), 2e-2 if head_only else 3e-3)
    for _ in range(150):
        tossed = side_ids[torch.randint(len(sides), (len(prompts), tosses - 1), generator=generator)]
        log_probs = model(torch.cat([prompts, tossed], 1)).logits[:, -tosses:].log_softmax(-1)
        optimizer.zero_grad()
        (-log_probs[..., side_ids].mean()).backward()
        optimizer.step()
    return model
