"""`POST /v1/completions`: OpenAI's text completions."""

from collections import Counter
from typing import Annotated, Any

from baton.errors import invalid
from baton.request import Count, GenerateRequest, Many, Text, TokenIds
from baton.runtime import limits
from baton.serving.api.base import Json, OnlyEmpty, OnlyFalse, Reply, only
from baton.serving.api.choices import ChoicesAnswer, ChoicesRequest, TopCount, token_text
from baton.serving.call import Delta, Extras
from baton.v1.rollout_pb2 import TokenDetail


class CompletionRequest(ChoicesRequest):
    """One or more prompts to continue, as text or as token ids."""

    ID_PREFIX = "cmpl-"

    prompt: Text | TokenIds | Many[Text] | Many[TokenIds]
    max_tokens: Count | None = 16
    logprobs: TopCount | None = None
    echo: OnlyFalse = False
    suffix: OnlyEmpty = ""
    best_of: Annotated[int, only(1)] = 1

    def choices(self, response_id: str) -> list[list[GenerateRequest]]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        batch: Any = self.prompt if is_batch else [self.prompt]
        if len(batch) > limits.CHOICES:
            raise invalid(f"prompt: {len(batch)} prompts are more than {limits.CHOICES}")
        prompts = [{"prompt" if isinstance(prompt, str) else "prompt_ids": prompt} for prompt in batch]
        schema = self.response_format.enforced
        return self._choices(
            prompts, response_id, structured_outputs=None if schema is None else {"json_schema": schema}
        )

    @property
    def extras(self) -> Extras:
        return Extras(top_logprobs=self.logprobs, prompt_logprobs=self.prompt_logprobs)

    def answer(self, reply: Reply) -> "CompletionAnswer":
        return CompletionAnswer(self, reply)


class CompletionAnswer(ChoicesAnswer):
    """Formats each choice as text, with log-probs in OpenAI's older form."""

    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, request: CompletionRequest, reply: Reply) -> None:
        super().__init__(request, reply)
        self._has_logprobs = request.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def _own_fields(self, index: int, delta: Delta, streaming: bool) -> Json:
        if not self._has_logprobs:
            return {"text": delta.text, "logprobs": None}
        offsets = []
        top_logprobs = []
        for detail in delta.details:
            top_logprobs.append({token_text(top): top.log_prob for top in _ranked(detail)})
            offsets.append(self._offsets[index])
            # Offsets are in characters, so only the first byte of each UTF-8 character counts.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in detail.piece)
        logprobs = {
            "tokens": [token_text(detail) for detail in delta.details],
            "token_logprobs": delta.log_probs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }
        return {"text": delta.text, "logprobs": logprobs}


def _ranked(detail: TokenDetail) -> list[TokenDetail]:
    """Returns the likeliest tokens and the sampled one.

    Of tokens with the same bytes, only the likeliest is kept.
    """
    first: dict[bytes, TokenDetail] = {}
    for token in (*detail.likeliest, detail):
        first.setdefault(token.piece, token)
    return list(first.values())
