"""The generate request, and the validation that does not depend on the model."""

import base64
import json
from collections.abc import Callable
from typing import Annotated, Any, Self, TypeVar

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from baton.errors import describe_invalid, invalid
from baton.runtime import limits

T = TypeVar("T")

IMAGE_MARK = "<image>"
_MAX_KEYS = 100


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is not text") from None
    return text


def image_bytes(image: object) -> object:
    """Decodes base64, bare or in a data: URL. Links are never fetched."""
    if not isinstance(image, str):
        return image
    try:
        return base64.b64decode(image.partition(",")[2] if image.startswith("data:") else image, validate=True)
    except ValueError:
        raise ValueError("an image must be base64 or a data: URL; links are not fetched") from None


def plain_json(value: Any) -> Any:
    """Rejects JSON that is too deep, too large, not finite or not UTF-8, which could break a template or parser."""
    level = [value]
    count = 0
    for _ in range(limits.JSON_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        count += sum(map(len, containers))
        if count > limits.JSON_VALUES:
            raise ValueError(f"has more than {limits.JSON_VALUES} values")
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
        if not level:
            try:
                _encodable(json.dumps(value, allow_nan=False, ensure_ascii=False))
            except TypeError as error:
                raise ValueError(str(error)) from None
            return value
    raise ValueError(f"is nested more than {limits.JSON_DEPTH} deep")


class _Ids(msgspec.Struct, array_like=True):
    """A list of token ids with its bounds, in the form that msgspec checks."""

    ids: Annotated[list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]], msgspec.Meta(max_length=limits.TOKENS)]


def _check_ids(ids: object, validate: Callable[[object], list[int]]) -> list[int]:
    """msgspec validates ids several times faster, so pydantic runs only to describe invalid ones."""
    try:
        return msgspec.convert([ids], _Ids).ids
    except msgspec.ValidationError:
        return validate(ids)


Text = Annotated[str, AfterValidator(_encodable)]
Name = Annotated[str, Field(max_length=limits.NAME_CHARACTERS), AfterValidator(_encodable)]
Count = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63, strict=True)]
# Validation stops at the first bad item, since describing a million would stall the server.
Many = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Annotated[Many[Count], Field(max_length=limits.TOKENS), WrapValidator(_check_ids)]
JsonObject = Annotated[dict[str, Any], AfterValidator(plain_json)]


class StrictModel(BaseModel):
    """A request or a part of one, which refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_few_keys(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and len(fields) > _MAX_KEYS:
            raise ValueError(f"it has {len(fields)} keys, so most are unknown")
        return fields

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise invalid(describe_invalid(error.errors())) from None


def _is_function(tool: dict[str, Any]) -> dict[str, Any]:
    """Checks a tool's definition without rebuilding it, since the order of its keys affects the prompt."""
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool is {"type": "function", "function": {"name": ..., "parameters": ...}}')
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("function.parameters must be a JSON Schema object")
    return tool


Functions = Annotated[Many[Annotated[JsonObject, AfterValidator(_is_function)]], Field(max_length=limits.TOOLS)]
LogitBias = Annotated[
    dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=limits.LOGIT_BIASES),
]


class StructuredOutputs(StrictModel):
    """Constrains a response to JSON that fits `json_schema`, or to one call of one of `tools`."""

    json_schema: JsonObject | None = None
    tools: Functions = Field(default_factory=list)
    # If true, a reasoning model may think freely before its constrained output begins.
    reasoning: bool = False

    @model_validator(mode="after")
    def _allows_something(self) -> Self:
        if self.json_schema is None and not self.tools:
            raise ValueError("give json_schema or tools")
        return self


class SamplingParams(StrictModel):
    """How a response's tokens are sampled, and where it ends."""

    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: Count = 0
    seed: Int64 | None = None
    stop: Many[Annotated[Name, Field(min_length=1)]] = Field(default_factory=list, max_length=limits.STOP_STRINGS)
    # vLLM's CUDA worker crashes with over 128 stop ids, EOS ids included.
    stop_token_ids: Many[Count] = Field(default_factory=list, max_length=100)
    min_tokens: Count = 0
    ignore_eos: bool = False
    logprobs: bool = True
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: LogitBias = Field(default_factory=dict)
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="after")
    def _only_the_grammar_ends_it(self) -> Self:
        if not self.structured_outputs:
            return self
        for name in ("stop", "stop_token_ids", "min_tokens", "ignore_eos"):
            if getattr(self, name):
                raise ValueError(f"{name}: it cannot be used with structured output, whose end the schema decides")
        return self

    @property
    def truncates(self) -> bool:
        """Whether tokens are drawn from only the likeliest ones."""
        return bool(self.temperature > 0 and (self.top_p < 1 or self.top_k or self.min_p))

    @property
    def changes_logits(self) -> bool:
        """Whether a penalty, a bias, a ban or a grammar applies."""
        penalizes = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalizes or self.min_tokens or self.logit_bias or self.structured_outputs)


class ChatMessage(StrictModel):
    """One message of a conversation, as the chat template gets it."""

    role: Text
    content: Text
    # The fields below reach the chat template unchanged.
    name: Text | None = None
    reasoning_content: Text | None = None
    tool_calls: Many[JsonObject] | None = Field(default=None, max_length=limits.TOOLS)
    tool_call_id: Text | None = None


class GenerateRequest(StrictModel):
    """A request for one response to a prompt, which is given as token ids, as text or as messages."""

    request_id: Name | None = None
    session_id: Name | None = None
    prompt_ids: TokenIds | None = None
    prompt: Text | None = None
    messages: Many[ChatMessage] | None = Field(default=None, max_length=limits.MESSAGES)
    tools: Many[JsonObject] = Field(default_factory=list, max_length=limits.TOOLS)
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    images: Many[Annotated[bytes, BeforeValidator(image_bytes)]] = Field(default_factory=list, max_length=limits.IMAGES)
    generated_ids: TokenIds = Field(default_factory=list)
    sampling_params: SamplingParams = Field(default_factory=SamplingParams)
    resume: bool = True
    stream: bool = False
    min_version: Annotated[Int64, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.prompt_ids, self.prompt, self.messages))) != 1:
            raise ValueError("give exactly one of prompt_ids, prompt and messages, and not an empty one")
        if (self.tools or self.chat_template_kwargs) and not self.messages:
            raise ValueError("tools and chat_template_kwargs are for the chat template, so they need messages")
        return self


class RpcGenerateRequest(GenerateRequest):
    """A request over gRPC, which can also ask for what a trainer replays."""

    routes_from: Count | None = None
    return_kept_sets: bool = False
