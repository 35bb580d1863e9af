"""What OpenAI's two completion formats share: their sampling settings, and an answer that is a list of choices."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton.errors import invalid
from baton.request import Count, GenerateRequest, Int64, JsonObject, LogitBias, Many, Name, SamplingParams, Text
from baton.runtime import limits
from baton.serving.api.base import Answer, ApiObject, ApiRequest, Hint, Json, Reply, token_fields
from baton.serving.call import Call, Delta
from baton.v1.rollout_pb2 import TokenDetail

TopCount = Annotated[Count, Field(le=limits.TOP_LOGPROBS)]


class StreamOptions(ApiObject):
    """What a streamed response includes."""

    include_usage: bool = False
    include_obfuscation: Hint = None


class NamedSchema(ApiObject):
    """A JSON schema that the reply must fit."""

    json_schema: JsonObject = Field(alias="schema", default_factory=dict)
    name: Hint = None
    description: Hint = None
    strict: Hint = None


class ResponseFormat(ApiObject):
    """Whether the reply is free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given with the type json_schema, and only then")
        return self

    @property
    def enforced(self) -> Json | None:
        if self.json_schema is not None:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None


class ChoicesRequest(ApiRequest):
    """The sampling settings of a completion or a chat completion."""

    n: Annotated[Count, Field(ge=1, le=limits.CHOICES)] = 1
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: Int64 | None = None
    stop: Annotated[Many[Text], BeforeValidator(lambda stop: _as_list(stop))] = Field(default_factory=list)
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Annotated[LogitBias, BeforeValidator(lambda bias: {} if bias in ([], "") else bias)] = Field(
        default_factory=dict
    )
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    prompt_cache_key: Name = ""
    user: Hint = None
    safety_identifier: Hint = None
    service_tier: Hint = None
    # The fields below are vLLM's extensions, which an OpenAI client sends through `extra_body`.
    repetition_penalty: float = 1
    min_p: float = 0
    top_k: Annotated[Int64, AfterValidator(lambda count: 0 if count == -1 else count)] = 0
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Many[Count] = Field(default_factory=list)
    prompt_logprobs: TopCount | None = None
    return_token_ids: Hint = None  # This field is accepted and ignored, since token ids are always returned.

    def _choices(self, prompts: list[Json], response_id: str, **settings: Any) -> list[list[GenerateRequest]]:
        count = len(prompts) * self.n
        if count > limits.CHOICES:
            raise invalid(f"n: {count} choices in all are more than {limits.CHOICES}")
        own = self.model_dump(include=SamplingParams.model_fields.keys() - {"logprobs"})
        sampling = SamplingParams.parse(own | settings)
        shared = {"session_id": self.session_id or self.prompt_cache_key, "min_version": self.min_version}

        def choice(request: GenerateRequest, first: int, number: int) -> GenerateRequest:
            seed = None if self.seed is None else (self.seed + number) % 2**63
            request_id = f"{response_id}-{first + number}" if count > 1 else response_id
            changes = {"request_id": request_id, "sampling_params": sampling.model_copy(update={"seed": seed})}
            return request.model_copy(update=changes)

        choices = []
        for index, prompt in enumerate(prompts):
            request = GenerateRequest.parse(prompt | shared)
            choices.append([choice(request, index * self.n, number) for number in range(self.n)])
        return choices


def _as_list(stop: Any) -> Any:
    if isinstance(stop, str):
        return [stop] if stop else []
    return stop


class ChoicesAnswer(Answer):
    """Formats a list of choices and their usage. A subclass adds each choice's text or message."""

    WHOLE: str
    CHUNK: str

    def __init__(self, request: ChoicesRequest, reply: Reply) -> None:
        self._request = request
        self._reply = reply
        self._head = {"id": reply.id, "created": int(time.time())}

    @abstractmethod
    def _own_fields(self, index: int, delta: Delta, streaming: bool) -> Json: ...

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(index, delta, streaming=False) for index, delta in enumerate(deltas)]
        return self._envelope(self.WHOLE, choices) | {"usage": self._usage()}

    def events(self, index: int, delta: Delta) -> Iterable[Json]:
        return [self._envelope(self.CHUNK, [self._choice(index, delta, streaming=True)])]

    def closing_events(self) -> Iterable[Json]:
        if not self._request.stream_options.include_usage:
            return []
        return [self._envelope(self.CHUNK, []) | {"usage": self._usage()}]

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "model": self._reply.model(), "choices": choices}

    def _choice(self, index: int, delta: Delta, streaming: bool) -> Json:
        choice: Json = {"index": index, "finish_reason": None}
        if delta.is_last:
            stop_reason = delta.call.so_far.stop_reason
            choice["stop_reason"] = stop_reason
            # OpenAI has no word for "aborted", and "length" also says that the text was cut short.
            choice["finish_reason"] = "stop" if stop_reason == "stop" else "length"
            if self._request.prompt_logprobs is not None:
                choice["prompt_logprobs"] = _prompt_logprobs(delta.call)
        return choice | token_fields(delta) | self._own_fields(index, delta, streaming)

    def _usage(self) -> Json:
        prompt = sum(len(call.so_far.prompt_ids) for call in self._reply.calls[:: self._request.n])
        completion = sum(len(call.so_far.token_ids) for call in self._reply.calls)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def token_text(detail: TokenDetail) -> str:
    return detail.piece.decode(errors="backslashreplace")


def _prompt_logprobs(call: Call) -> list[Json | None]:
    """Returns the prompt's log-probs in vLLM's format, in which the first token's entry is None."""

    def entry(detail: TokenDetail) -> Json:
        return {"logprob": detail.log_prob, "rank": detail.rank, "decoded_token": token_text(detail)}

    positions: list[Json | None] = [None]
    for detail in call.prompt_details:
        positions.append({str(top.token_id): entry(top) for top in (detail, *detail.likeliest)})
    return positions
