"""OpenAI's requests, as generate requests. A setting that Baton would not honour is refused, never ignored."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton import limits
from baton.errors import BatonError, Code
from baton.request import (
    IMAGE_MARK,
    Closed,
    Count,
    GenerateRequest,
    Int64,
    JsonObject,
    Many,
    Name,
    SamplingParams,
    Text,
    TokenIds,
)

TopCount = Annotated[Count, Field(le=limits.TOP_LOGPROBS)]


def _only(*neutral: Any) -> AfterValidator:
    """For a setting that clients send by habit."""

    def check(value: Any) -> Any:
        if value not in neutral:
            raise ValueError(f"only {' or '.join(map(json.dumps, neutral))} is supported")
        return value

    return AfterValidator(check)


Zero = Annotated[float, _only(0)]
Off = Annotated[bool, _only(False)]
Empty = Annotated[Any, _only({}, [], "")]


class _Part(Closed):
    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class StreamOptions(_Part):
    include_usage: bool = False
    include_obfuscation: Off = False


class _Request(_Part):
    model: Text = ""  # Any name: an agent's own setting need not change.
    n: Annotated[Count, Field(ge=1, le=limits.CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: Int64 | None = None
    stop: Annotated[
        Many[Text], BeforeValidator(lambda stop: [stop] * bool(stop) if isinstance(stop, str) else stop)
    ] = Field(default_factory=list)
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: Empty = ""
    repetition_penalty: Annotated[float, _only(1)] = 1
    user: Text = ""
    safety_identifier: Text = ""
    service_tier: Text = ""
    prompt_cache_key: Name = ""
    # Baton's own, for the client's `extra_body`.
    request_id: Name = ""
    session_id: Name = ""
    min_version: Int64 = 0
    top_k: Annotated[Int64, AfterValidator(lambda count: 0 if count == -1 else count)] = 0
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Many[Count] = Field(default_factory=list)
    return_token_ids: bool = True  # Agents made for vLLM ask for them. They always come.

    def _choices(
        self, prompts: list[dict[str, Any]], response_id: str, max_tokens: int | None
    ) -> list[GenerateRequest]:
        count = len(prompts) * self.n
        if count > limits.CHOICES:
            raise BatonError(f"n: {count} choices in all are more than {limits.CHOICES}", Code.INVALID_REQUEST)
        settings = self.model_dump(include=SamplingParams.model_fields.keys() - {"logprobs"})
        sampling = SamplingParams.parse(settings | {"max_tokens": max_tokens})
        shared = {"session_id": self.session_id or self.prompt_cache_key, "min_version": self.min_version}
        requests: list[GenerateRequest] = []
        for request in (GenerateRequest.parse(prompt | shared) for prompt in prompts):
            for choice in range(self.n):
                seed = None if self.seed is None else (self.seed + choice) % 2**63
                own = {
                    "request_id": f"{response_id}-{len(requests)}" if count > 1 else response_id,
                    "sampling_params": sampling.model_copy(update={"seed": seed}),
                }
                requests.append(request.model_copy(update=own))
        return requests


class CompletionRequest(_Request):
    prompt: Text | TokenIds | Many[Text] | Many[TokenIds]
    max_tokens: Count | None = 16
    logprobs: TopCount | None = None
    echo: Off = False
    suffix: Empty = ""
    best_of: Annotated[int, _only(1)] = 1

    def choices(self, response_id: str) -> list[GenerateRequest]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        batch: Any = self.prompt if is_batch else [self.prompt]
        if len(batch) > limits.CHOICES:
            raise BatonError(f"prompt: {len(batch)} prompts are more than {limits.CHOICES}", Code.INVALID_REQUEST)
        prompts = [{"prompt" if isinstance(each, str) else "prompt_ids": each} for each in batch]
        return self._choices(prompts, response_id, self.max_tokens)


class TextPart(_Part):
    type: Literal["text"]
    text: Text


class ImageUrl(_Part):
    url: Text
    detail: Text = "auto"


class ImagePart(_Part):
    type: Literal["image_url"]
    image_url: ImageUrl


class FunctionCall(_Part):
    name: Text
    arguments: Text | JsonObject = "{}"
    parsed_arguments: Any = None  # The client's helpers add this, `index` and `parsed`.

    def for_template(self) -> dict[str, Any]:
        """Templates want the arguments as an object. Those that are not JSON go as they are."""
        try:
            arguments = json.loads(self.arguments) if isinstance(self.arguments, str) else self.arguments
        except (ValueError, RecursionError):
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class EarlierCall(_Part):
    id: Text = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: Count = 0


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Many[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        BeforeValidator(lambda text: [{"type": "text", "text": text}] if isinstance(text, str) else text),
    ] = Field(default_factory=list)
    name: Text | None = None
    reasoning_content: Text | None = None
    tool_calls: Many[EarlierCall] = Field(default_factory=list)
    tool_call_id: Text | None = None
    refusal: Empty = ""
    annotations: Empty = ""
    parsed: Any = None
    provider_specific_fields: Any = None  # LiteLLM sends back what it added.

    def for_template(self) -> dict[str, Any]:
        calls = [
            {"id": each.id, "type": each.type, "function": each.function.for_template()} for each in self.tool_calls
        ]
        return self.model_dump(include={"name", "reasoning_content", "tool_call_id"}) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": "".join(part.text if isinstance(part, TextPart) else IMAGE_MARK for part in self.content),
            "tool_calls": calls or None,
        }


def _is_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool stays as the caller wrote it, since the order of its keys reaches the prompt."""
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool is {"type": "function", "function": {"name": ..., "parameters": ...}}')
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("function.parameters must be a JSON Schema object")
    return tool


class ChatRequest(_Request):
    messages: Many[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Many[Annotated[JsonObject, AfterValidator(_is_function)]] = Field(
        default_factory=list, max_length=limits.TOOLS
    )
    tool_choice: Annotated[Any, _only("auto", "none")] = "auto"
    parallel_tool_calls: bool = True
    response_format: Annotated[Any, _only({"type": "text"})] = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    metadata: JsonObject = Field(default_factory=dict)
    store: Off = False

    def choices(self, response_id: str) -> list[GenerateRequest]:
        parts = [part for message in self.messages for part in message.content]
        prompt = {
            "messages": [message.for_template() for message in self.messages],
            "images": [part.image_url.url for part in parts if isinstance(part, ImagePart)],
            "tools": self.tools,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        budget = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._choices([prompt], response_id, budget)
