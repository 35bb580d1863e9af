"""A generate request, and what makes one valid whatever the model."""

import base64
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from baton.errors import BatonError, Code, describe_invalid


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is not text") from None
    return text


def image_bytes(image: object) -> object:
    """Decodes base64, bare or in a data: URL. A server fetches nothing."""
    if not isinstance(image, str):
        return image
    try:
        return base64.b64decode(image.partition(",")[2] if image.startswith("data:") else image, validate=True)
    except ValueError:
        raise ValueError("an image must be base64 or a data: URL; links are not fetched") from None


Text = Annotated[str, AfterValidator(_encodable)]
Count = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63, strict=True)]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SamplingParams(_Closed):
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: Count = 0
    seed: Int64 | None = None
    stop: list[Annotated[str, Field(min_length=1), AfterValidator(_encodable)]] = Field(default_factory=list)
    # With over 128, EOS ids included, vLLM's CUDA worker dies.
    stop_token_ids: list[Count] = Field(default_factory=list, max_length=100)
    min_tokens: Count = 0
    ignore_eos: bool = False
    logprobs: bool = True


class ChatMessage(_Closed):
    role: Text
    content: Text


class GenerateRequest(_Closed):
    request_id: Text | None = None
    session_id: Text | None = None
    prompt_ids: list[Count] | None = None
    prompt: Text | None = None
    messages: list[ChatMessage] | None = None
    images: list[Annotated[bytes, BeforeValidator(image_bytes)]] = Field(default_factory=list)
    generated_ids: list[Count] = Field(default_factory=list)
    sampling_params: SamplingParams = Field(default_factory=SamplingParams)
    resume: bool = True
    stream: bool = False
    min_version: Annotated[Int64, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.prompt_ids, self.prompt, self.messages))) != 1:
            raise ValueError("give exactly one of prompt_ids, prompt and messages, and not an empty one")
        if self.stream:
            raise ValueError("stream: only whole responses are served; leave it false")
        return self

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise BatonError(describe_invalid(error.errors()), Code.INVALID_REQUEST) from None
