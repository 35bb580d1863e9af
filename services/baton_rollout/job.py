"""One attempt: the part of a response that this replica generates, until it finishes or is interrupted.

`max_tokens`, `min_tokens`, stop strings and the seed all count from the start of the response, not of the attempt.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import xxhash

from baton import wire
from baton.errors import context_full, context_too_short
from baton.replay import Routes
from baton.request import GenerateRequest
from baton.runtime import limits
from baton.v1.rollout_pb2 import Attempt, Progress
from baton_rollout.engines import EngineRequest, PromptScore, Recorded, TopLogprobs
from baton_rollout.engines.logit_rules import LogitRules
from baton_rollout.served_model import ServedModel
from baton_rollout.text import TextStream

Sink = Callable[[Progress], None]

# vLLM raises any lower nonzero temperature to this value.
_MIN_TEMPERATURE = 0.01
# Any lower top_p also keeps only the likeliest token, and may underflow to 0 in float32.
_MIN_TOP_P = 1e-7


class Job:
    """Checks an attempt, makes the engine's request of it, and turns the engine's tokens into messages."""

    def __init__(self, attempt: Attempt, model: ServedModel, sink: Sink) -> None:
        request = wire.decode_request(attempt.request)
        self.attempt = attempt.id
        self.request_id = request.request_id or ""
        self.sink = sink
        self.is_comparison = attempt.is_comparison
        self._forced_ids = tuple(attempt.forced_ids)
        if max(self._forced_ids, default=0) >= model.vocab_size:
            raise ValueError(f"token id {max(self._forced_ids)} is outside the vocabulary of {model.vocab_size}")
        self.min_version = request.min_version
        self.tokenized_here = not request.prompt_ids
        self.prompt_ids = request.prompt_ids or _encode_prompt(request, model)
        self._top_logprobs = min(attempt.top_logprobs, limits.TOP_LOGPROBS)
        self._token_bytes = model.token_bytes
        self._has_details = attempt.HasField("top_logprobs")
        self._prompt_logprobs = attempt.prompt_logprobs if attempt.HasField("prompt_logprobs") else None
        # Prompt log-probs are held until the first response tokens are sent, so both share one weight version.
        self.prompt_scores: Sequence[PromptScore] = ()
        if self._prompt_logprobs is not None and request.images:
            raise ValueError("prompt_logprobs: a prompt with images cannot be scored")
        self._expanded = model.prompts.expand(self.prompt_ids, request.images)
        self.engine_id: int | None = None
        self.cache_version = 0  # The weight version that computed the prompt's KV cache.
        self.has_tokens = False
        params = request.sampling_params
        self._params = params
        self._routes_from = request.routes_from
        # A `top_k` that covers the vocabulary cuts nothing.
        self._top_k = params.top_k if params.top_k < model.vocab_size else 0
        truncates = params.truncates and bool(self._top_k or params.top_p < 1 or params.min_p)
        self._returns_kept_sets = request.return_kept_sets and truncates and not params.changes_logits
        self.constrained = params.changes_logits or (truncates and not self._returns_kept_sets)
        self._resumed = request.generated_ids
        self._count = len(self._resumed)
        self._max_tokens = 0 if attempt.only_encodes else _checked_budget(request, self._expanded.token_ids, model)
        if attempt.only_encodes:
            self.prompt_ids = self._expanded.token_ids
        self._stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else model.eos_ids)
        self.chat_format = model.prompts.chat_format if attempt.keeps_markup else None
        self._text = TextStream(model.tokenizer, params.stop, model.unmarked_ids if self.chat_format else None)
        # If the prompt ends with a reasoning tag such as `<think>`, the response text starts with that tag too.
        self._opening = ""
        if self.chat_format and self.chat_format.reasoning and not self._resumed:
            self._opening = model.prompts.opened_by(self.prompt_ids, self.chat_format)
        self._grammar = None
        self._matcher = None
        structure = params.structured_outputs
        if structure:
            chat_format = model.prompts.chat_format
            is_opened = bool(model.prompts.opened_by(self.prompt_ids, chat_format))
            self._grammar = model.grammars.write(structure, chat_format, is_opened)
            self._matcher = model.grammars.matcher(self._grammar)
            if not self._matcher.consume_tokens(self._resumed):
                raise ValueError("generated_ids: they are not the beginning of a response that fits the schema")
        for token in self._resumed:
            self._text.feed(token)

    @property
    def is_at_limit(self) -> bool:
        return self._count >= self._max_tokens

    def engine_request(self, engine_id: int) -> EngineRequest:
        assert not self.has_tokens
        params = self._params
        seed = params.seed
        # A resumed response needs a new seed, or it would reuse the random numbers of its first tokens.
        if seed is not None and self._resumed:
            seed = xxhash.xxh3_64_intdigest(f"{seed}/{self._count}".encode())
        penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        rules = LogitRules(*penalties, self._grammar, earlier=self._count, forced_ids=self._forced_ids)
        with_images = None
        if self._expanded.images:
            with_images = replace(self._expanded, token_ids=self._expanded.token_ids + self._resumed)
        return EngineRequest(
            id=engine_id,
            token_ids=self.prompt_ids + self._resumed,
            with_images=with_images,
            max_tokens=self._max_tokens - self._count,
            min_tokens=max(params.min_tokens - self._count, 0),
            stop_ids=self._stop_ids,
            temperature=max(params.temperature, _MIN_TEMPERATURE) if params.temperature else 0.0,
            top_p=max(params.top_p, _MIN_TOP_P),
            top_k=self._top_k,
            seed=None if seed is None else seed % 2**63,  # vLLM would treat a seed of -1 as no seed.
            top_logprobs=self._top_logprobs,
            min_p=params.min_p,
            logit_bias=params.logit_bias,
            rules=rules if rules.grammar or rules.penalizes or rules.forced_ids else None,
            prompt_logprobs=self._prompt_logprobs,
            routes_from=self._routes_from,
            returns_kept_sets=self._returns_kept_sets,
        )

    def advance(self, token_ids: list[int], log_probs: list[float], likeliest: TopLogprobs, progress: Progress) -> None:
        """Appends tokens to the outgoing message `progress`, up to the first token that ends the response."""
        self.has_tokens = True
        earlier = self._count
        texts = [] if earlier else [self._opening]
        for token, log_prob in zip(token_ids, log_probs, strict=True):
            if not math.isfinite(log_prob):
                progress.end = Progress.HANDED_BACK
                progress.error = "the model's logits are not finite"
                break
            if self._matcher and not self._fits_grammar(token):
                progress.end = Progress.INVALID
                progress.error = "the response cannot go on in a way that fits the schema"
                break
            self._count += 1
            text, trim = self._text.feed(token)
            texts.append(text)
            if trim and self._count > self._params.min_tokens:
                progress.end = Progress.STOP
                progress.trim = trim
                progress.stop_string = self._text.stop_string
                break
            if token in self._stop_ids or self._count >= self._max_tokens:
                progress.end = Progress.STOP if token in self._stop_ids else Progress.LENGTH
                texts.append(self._text.flush())
                break
        taken = self._count - earlier
        progress.text = "".join(texts) if taken else ""
        progress.token_ids.extend(token_ids[:taken])
        if self._params.logprobs:
            progress.log_probs.extend(log_probs[:taken])
        if taken and self.prompt_scores:
            self._add_prompt_details(progress)
        if self._has_details:
            for index in range(taken):
                detail = progress.details.add(piece=self._token_bytes(token_ids[index]), log_prob=log_probs[index])
                for other, value in likeliest[index] if likeliest else ():
                    if math.isfinite(value):  # Tokens that top_p or top_k excluded have a log-prob of -inf.
                        detail.likeliest.add(piece=self._token_bytes(other), log_prob=value)

    def add_recorded(self, recorded: Recorded, offered: int, progress: Progress) -> None:
        """`recorded` is for `offered` tokens. Adds the part of it that belongs to those which `advance` took."""
        taken = len(progress.token_ids)
        if not taken:
            return
        if recorded.kept_sets is not None:
            progress.kept_sets.CopyFrom(recorded.kept_sets.first(taken).to_message())
        if recorded.experts is not None and self._routes_from is not None:
            end = len(self._expanded.token_ids) + self._count - 1
            start = end + offered - taken - len(recorded.experts)
            routes = Routes(start, recorded.experts).between(self._routes_from, end)
            if len(routes.experts):
                progress.routes.CopyFrom(routes.to_message())

    def _fits_grammar(self, token: int) -> bool:
        """Whether the grammar allows the token.

        An engine whose own grammar matcher fails stops without an error, so each token is checked again here.
        """
        assert self._matcher is not None
        return self._matcher.is_accepting() if token in self._stop_ids else self._matcher.consume_token(token)

    def _add_prompt_details(self, progress: Progress) -> None:
        scores = self.prompt_scores
        self.prompt_scores = ()
        piece = self._token_bytes
        for token, (log_prob, rank, likeliest) in zip(self.prompt_ids[1:], scores, strict=True):
            detail = progress.prompt_details.add(piece=piece(token), log_prob=log_prob, token_id=token, rank=rank)
            for place, (other, value) in enumerate(likeliest, 1):
                detail.likeliest.add(piece=piece(other), log_prob=value, token_id=other, rank=place)


def _encode_prompt(request: GenerateRequest, model: ServedModel) -> list[int]:
    model.prompts.check_template_arguments(request.chat_template_kwargs)
    model.prompts.require_tools_shown(request.tools, **request.chat_template_kwargs)
    chat = [message.model_dump(exclude_none=True) for message in request.messages or ()]
    return model.prompts.encode(
        request.prompt or model.prompts.chat_format.fitted(chat),
        len(request.images),
        context=model.max_len,
        tools=request.tools or None,
        **request.chat_template_kwargs,
    )


def _checked_budget(request: GenerateRequest, prompt_ids: list[int], model: ServedModel) -> int:
    params = request.sampling_params
    fields = {
        "prompt_ids": prompt_ids,
        "generated_ids": request.generated_ids,
        "stop_token_ids": params.stop_token_ids,
        "logit_bias": list(params.logit_bias),
    }
    for field, token_ids in fields.items():
        largest = max(token_ids, default=0)
        if largest >= model.vocab_size:
            raise ValueError(f"{field}: token id {largest} is outside the vocabulary of {model.vocab_size}")
    if model.prompts.placeholder_ids.intersection(request.generated_ids):
        raise ValueError("generated_ids: a response cannot hold an image placeholder")
    if not prompt_ids:
        raise ValueError("prompt: it has no tokens")
    room = model.max_len - len(prompt_ids)
    if room < 1:
        raise context_full(f"{len(prompt_ids)} tokens", model.max_len)
    budget = params.max_tokens or min(model.default_max_tokens or room, room)
    if budget > room:
        raise context_too_short(len(prompt_ids), budget, model.max_len)
    for field, count in {"generated_ids": len(request.generated_ids), "min_tokens": params.min_tokens}.items():
        if count > budget:
            raise ValueError(f"{field}: {count} tokens are more than max_tokens, {budget}")
    return budget
