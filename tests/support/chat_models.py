"""Tiny models with real chat templates, as TRL ships them, and one that always gives the same reply."""

import importlib.metadata
import re

import torch
import transformers

from baton import Generation
from baton.model.prompts import PromptEncoder
from baton_trainer.config import DataConfig
from baton_trainer.data.formatter import PromptFormatter
from tests.support import models

# For each template, the tokens at which its models stop.
ENDS = {
    "qwen3": ["<|im_end|>"],
    "qwen3_thinking_2507": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3": ["<|eot_id|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "mistral_v3": [],
    "mistral_large_4": [],
    "gemma3": ["<end_of_turn>"],
    "gemma4_v10": ["<turn|>", "<|tool_response>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "lfm2_2_5": ["<|im_end|>"],
    "deepseek_r1_distill": [],
    "olmo3_instruct": ["<|im_end|>"],
    "qwen2_5": ["<|im_end|>"],
}
_SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"


def real_template(name):
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def save_with_template(name, folder, reply=()):
    """Every mark in the template is a special token. The model answers anything with the tokens of `reply`."""
    tokenizer, template = models.tiny_tokenizer(), real_template(name)
    special = sorted({*re.findall(_SPECIAL, template), *ENDS[name], "<|constrain|>"})
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    tokenizer.add_tokens([each for each in reply if each not in special and each != "</s>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ends, script = ([tokenizer.convert_tokens_to_ids(each) for each in tokens] for tokens in (ENDS[name], reply))
    model = models.tiny_model("llama", vocab_size=len(tokenizer) + 8, tie_word_embeddings=False)
    model.generation_config = transformers.GenerationConfig(eos_token_id=[models.EOS, *ends])
    with torch.no_grad():
        for weight_name, weight in model.named_parameters():
            weight.fill_("norm" in weight_name)
        # The residual stream is one axis for each place in the reply, so no token may occur twice in it.
        table, head = model.model.embed_tokens.weight, model.lm_head.weight
        table[:, 0] = 1
        for place, token in enumerate(script):
            head[token, place], table[token, 0], table[token, place + 1] = 5, 0, 1
    model.save_pretrained(folder)
    return str(folder)


def formatter_of(folder):
    return PromptFormatter(PromptEncoder(folder), DataConfig(), context=8192)


def reply_of(formatter, text, prompt="Hi"):
    """As a replica gives it, with no special tokens in its text."""
    tokenizer = formatter.encoder.tokenizer
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    plain = tokenizer.decode(token_ids, skip_special_tokens=True)
    return Generation("", token_ids, [], plain, "stop", None, None, None, [], formatter.encode(prompt))
