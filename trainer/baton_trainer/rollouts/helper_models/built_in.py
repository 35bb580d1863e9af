"""The built-in helper models: a reward model, a judge and a reference model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from baton import Generation
from baton.model import pretrained
from baton.model.chat_format import Chat
from baton.runtime.device import own_device


class _HFModel:
    """What the built-in helper models share: a transformers model on this worker's device, and its tokenizer."""

    def __init__(self, name: str, network: Any) -> None:
        self._tokenizer = pretrained.load_tokenizer(name)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._device = own_device()
        self._model = network.to(self._device, pretrained.compute_dtype("auto", network.config)).eval()

    def _encode(self, items: Sequence[str | Chat], answering: bool, **options: Any) -> Any:
        rows = []
        for item in items:
            templated = not isinstance(item, str) and bool(self._tokenizer.chat_template)
            if templated:
                item = self._tokenizer.apply_chat_template(item, tokenize=False, add_generation_prompt=answering)
            text = item if isinstance(item, str) else "\n".join(message["content"] for message in item)
            rows.append(self._tokenizer.encode(text, add_special_tokens=not templated, **options))
        side = "left" if answering else "right"
        return self._tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt").to(self._device)


class Classifier(_HFModel):
    """Returns a classifier's single logit, or the probability of the class `label` (by default the last class)."""

    def __init__(self, model: str, label: str | None = None) -> None:
        super().__init__(model, pretrained.load_model(model, kind=transformers.AutoModelForSequenceClassification))
        config = self._model.config
        config.pad_token_id = self._tokenizer.pad_token_id if config.pad_token_id is None else config.pad_token_id
        if label is not None and label not in config.label2id:
            raise ValueError(f"label: {model} has {', '.join(config.label2id)}, not {label!r}")
        self._label = -1 if label is None else config.label2id[label]
        self._limit = min(self._tokenizer.model_max_length, pretrained.context_length(config) or 2**31)
        # A text that is too long loses the start of its prompt, not the response.
        self._tokenizer.truncation_side = "left"
        # A decoder scores its last non-padding token, so the tokenizer must use the model's padding id.
        self._tokenizer.pad_token_id = config.pad_token_id

    @torch.no_grad()
    def __call__(self, items: list[str | Chat]) -> list[float]:
        logits = self._model(**self._encode(items, answering=False, truncation=True, max_length=self._limit)).logits
        scores: list[float] = (logits if logits.shape[1] == 1 else logits.float().softmax(-1))[:, self._label].tolist()
        return scores


class Judge(_HFModel):
    """Returns a language model's greedy answer to each prompt."""

    def __init__(self, model: str, max_tokens: int = 256) -> None:
        super().__init__(model, pretrained.load_model(model))
        self._options = {"max_new_tokens": max_tokens, "do_sample": False, "pad_token_id": self._tokenizer.pad_token_id}

    def __call__(self, items: list[str | Chat]) -> list[str]:
        inputs = self._encode(items, answering=True)
        answers = self._model.generate(**inputs, **self._options)[:, inputs["input_ids"].shape[1] :]
        return list(self._tokenizer.batch_decode(answers, skip_special_tokens=True))


class Reference(_HFModel):
    """A helper model that returns the log-probs of each reply. It must share the policy's tokenizer."""

    def __init__(self, model: str) -> None:
        super().__init__(model, pretrained.load_model(model))

    @torch.no_grad()
    def __call__(self, replies: list[Generation]) -> list[list[float]]:
        rows: Mapping[str, Any] = {"input_ids": [reply.prompt_ids + reply.token_ids for reply in replies]}
        inputs = self._tokenizer.pad(rows, padding_side="right", return_tensors="pt").to(self._device)
        found = []
        for reply, logits in zip(replies, self._model(**inputs).logits, strict=True):
            own = logits[len(reply.prompt_ids) - 1 :][: len(reply.token_ids)].float().log_softmax(-1)
            found.append(own[range(len(own)), reply.token_ids].tolist())
        return found
