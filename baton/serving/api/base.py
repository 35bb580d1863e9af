"""Base classes of the HTTP API formats: `ApiRequest` builds generate requests, and `Answer` formats their tokens.

A setting that Baton would not honour is refused. Only hints that change no token are accepted and ignored.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec
from pydantic import AfterValidator, BeforeValidator, ConfigDict, model_validator

from baton.errors import BatonError
from baton.request import GenerateRequest, Int64, Name, StrictModel
from baton.serving.api.errors import error_body
from baton.serving.call import Call, Delta, Extras

Json = dict[str, Any]
TEXT_IS_ONE_PART = BeforeValidator(lambda text: [{"type": "text", "text": text}] if isinstance(text, str) else text)
to_json = msgspec.json.Encoder().encode


def only(*neutral: Any) -> AfterValidator:
    """Returns a validator that accepts only the `neutral` values, with which a setting has no effect."""

    def check(value: Any) -> Any:
        if value not in neutral:
            raise ValueError(f"only {' or '.join(map(json.dumps, neutral))} is supported")
        return value

    return AfterValidator(check)


OnlyFalse = Annotated[bool, only(False)]
OnlyEmpty = Annotated[Any, only({}, [], "")]
Hint = Any  # The type of a field that is accepted and ignored, since it cannot affect the tokens.


class ApiObject(StrictModel):
    """An object in a request's body. An unknown field is refused, and `null` counts as unset."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        is_object = isinstance(fields, dict)
        return {key: value for key, value in fields.items() if value is not None} if is_object else fields


class Echoed(ApiObject):
    """A message that a client sends back from an earlier reply. Fields that the client has added are ignored."""

    model_config = ConfigDict(extra="ignore")


@dataclass(frozen=True)
class Reply:
    """What an `Answer` is made from: the calls of one HTTP request."""

    id: str
    calls: list[Call]
    model: Callable[[], str]  # This returns the model's name, which is not known until a replica has reported it.
    tool_parser: str = "auto"


class Answer(ABC):
    """Formats the generations of one HTTP request, as one JSON document or as server-sent events."""

    NAMES_EVENTS = False  # If true, each server-sent event has an `event:` line, and no final `[DONE]` is sent.
    STREAMS_FULL_CONTEXT = False  # If true, a stream reports a prompt past the context by events, not by its status.

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json:
        """Returns the non-streaming response, given one `Delta` with all the tokens of each completion."""

    @abstractmethod
    def events(self, index: int, delta: Delta) -> Iterable[Json]:
        """Returns the server-sent events for new tokens of the choice at `index`."""

    def opening_events(self) -> Iterable[Json]:
        return ()

    def closing_events(self) -> Iterable[Json]:
        return ()

    def error_events(self, path: str, error: BatonError) -> list[Json]:
        return [error_body(path, error)]

    def encode(self, events: Iterable[Json], is_last: bool = False) -> bytes:
        if self.NAMES_EVENTS:
            named = [b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event)) for event in events]
            lines = b"".join(named)
        else:
            lines = b"".join([b"data: %s\n\n" % to_json(event) for event in events])
            lines += b"data: [DONE]\n\n" if is_last else b""
        if not lines.isascii():
            for separator in "\x85\u2028\u2029":  # Some clients also split lines at these characters.
                lines = lines.replace(separator.encode(), b"\\u%04x" % ord(separator))
        return lines


class ApiRequest(ApiObject, ABC):
    """The body of a request in some API format, which it turns into generate requests."""

    ID_PREFIX: ClassVar[str] = ""

    model: str = ""  # Any model name is accepted, so that an existing agent works without a change.
    stream: bool = False
    # The fields below are Baton's own, for a client's `extra_body`.
    request_id: Name = ""
    session_id: Name = ""
    min_version: Int64 = 0

    @abstractmethod
    def choices(self, response_id: str) -> list[list[GenerateRequest]]:
        """Returns, for each prompt, one request per choice. A prompt's requests differ only in id and seed."""

    @abstractmethod
    def answer(self, reply: Reply) -> Answer: ...

    @property
    def extras(self) -> Extras:
        return Extras(keeps_markup=True)

    def leave_calls_unforced(self) -> None:
        """From now on, a `tool_choice` that asks for a call puts no grammar on the reply."""


def token_fields(delta: Delta) -> Json:
    fields: Json = {"token_ids": delta.token_ids, "log_probs": delta.log_probs, "spans": delta.spans}
    if delta.is_last:
        fields["prompt_token_ids"] = delta.call.so_far.prompt_ids[:]
    return fields
