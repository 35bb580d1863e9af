"""Conversions between Baton's types and their protobuf messages, whose fields have the same names."""

import functools
import json
from collections.abc import Callable, Mapping, Sized
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from baton.errors import invalid
from baton.model.chat_format import ChatFormat, Markers
from baton.replay import KeptSets, Routes
from baton.request import GenerateRequest, RpcGenerateRequest, StrictModel
from baton.runtime import limits
from baton.types import Generation, ReplicaOutcome, Span, UpdateReport
from baton.v1 import common_pb2, rollout_pb2

# These fields travel as JSON text, since a protobuf Struct would lose integers and key order.
_AS_JSON = ("tools", "chat_template_kwargs")
_NOT_COPIED = {"stream", "messages", "sampling_params", "structured_outputs", *_AS_JSON}


def to_dict(message: Message) -> dict[str, Any]:
    """Returns every field as plain Python. An unset optional field is None."""
    fields: dict[str, Any] = {}
    for name, optional, convert in _fields_of(message.DESCRIPTOR):
        if optional and not message.HasField(name):
            fields[name] = None
        else:
            fields[name] = convert(getattr(message, name)) if convert else getattr(message, name)
    return fields


@functools.cache
def _fields_of(kind: Descriptor) -> list[tuple[str, bool, Callable[[Any], Any] | None]]:
    converters: dict[tuple[bool, bool], Callable[[Any], Any]] = {
        (True, True): lambda messages: [to_dict(message) for message in messages[:]],
        (True, False): lambda values: values[:],
        (False, True): to_dict,
    }

    def converter(field: Any) -> Callable[[Any], Any] | None:
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        return dict if is_map else converters.get((field.is_repeated, bool(field.message_type)))

    return [(field.name, field.has_presence, converter(field)) for field in kind.fields]


def global_steps_of(message: Message) -> int | None:
    return getattr(message, "global_steps") if message.HasField("global_steps") else None  # noqa: B009


def check_global_steps(global_steps: object) -> None:
    if global_steps is not None and not (type(global_steps) is int and abs(global_steps) < 2**63):
        message = f"global_steps must be a 64-bit integer or None, not {global_steps!r}"
        raise invalid(message)


def encode_request(request: GenerateRequest) -> rollout_pb2.GenerateRequest:
    """Fields that the caller left out stay unset, so decoding restores their defaults."""
    fields = _given(request)
    fields["sampling_params"] = _given(request.sampling_params)
    message = rollout_pb2.GenerateRequest(**fields)
    structure = request.sampling_params.structured_outputs
    if structure:
        message.sampling_params.structured_outputs_json = json.dumps(structure.model_dump())
    for name in _AS_JSON:
        value = getattr(request, name)
        if value:
            setattr(message, f"{name}_json", json.dumps(value))
    for chat_message in request.messages or ():
        calls = json.dumps(chat_message.tool_calls) if chat_message.tool_calls else None
        message.messages.add(**chat_message.model_dump(exclude={"tool_calls"}), tool_calls_json=calls)
    return message


def decode_request(message: rollout_pb2.GenerateRequest) -> RpcGenerateRequest:
    _check_counts(message)
    fields = _as_given(to_dict(message))
    fields["sampling_params"] = _as_given(fields.get("sampling_params", {}))
    fields["messages"] = [_as_given(chat_message) for chat_message in fields["messages"]]
    return RpcGenerateRequest.parse(fields)


def decode_generation(message: rollout_pb2.GenerateResponse) -> Generation:
    fields = to_dict(message)
    fields["spans"] = [Span(**span) for span in fields["spans"]]
    if message.HasField("routes"):
        fields["routes"] = Routes.from_message(message.routes)
    if message.HasField("kept_sets"):
        fields["kept_sets"] = KeptSets.from_message(message.kept_sets)
    return Generation(**fields)


def encode_chat_format(chat_format: ChatFormat) -> rollout_pb2.ChatFormat:
    markers = vars(chat_format.reasoning).values() if chat_format.reasoning else ()
    return rollout_pb2.ChatFormat(tool_parser=chat_format.tool_parser or "", reasoning_markers=markers)


def decode_chat_format(message: rollout_pb2.ChatFormat) -> ChatFormat:
    reasoning = Markers(*message.reasoning_markers) if message.reasoning_markers else None
    return ChatFormat(tool_parser=message.tool_parser or None, reasoning=reasoning)


def decode_report(message: common_pb2.UpdateReport) -> UpdateReport:
    fields = to_dict(message)
    fields["replicas"] = [ReplicaOutcome(**outcome) for outcome in fields["replicas"]]
    return UpdateReport(**fields)


def _check_counts(message: rollout_pb2.GenerateRequest) -> None:
    """Refuses oversized lists before their items become Python objects."""
    sampling = message.sampling_params
    lists: dict[str, Sized] = {"prompt_ids": message.prompt_ids, "generated_ids": message.generated_ids}
    short: dict[str, Sized] = {
        "messages": message.messages,
        "images": message.images,
        "sampling_params.stop": sampling.stop,
        "sampling_params.stop_token_ids": sampling.stop_token_ids,
        "logit_bias": sampling.logit_bias,
    }
    for fields, limit in ((lists, limits.TOKENS), (short, limits.MESSAGES)):
        for name, items in fields.items():
            if len(items) > limit:
                raise invalid(f"{name}: {len(items)} items are too many")
    if message.messages or message.tools_json or message.chat_template_kwargs_json or sampling.structured_outputs_json:
        texts = [
            sampling.structured_outputs_json,
            message.tools_json,
            message.chat_template_kwargs_json,
            *(chat_message.tool_calls_json for chat_message in message.messages),
        ]
        limits.check_json_size("".join(texts).encode(), is_chat=True)


def _given(model: StrictModel) -> dict[str, Any]:
    return {name: getattr(model, name) for name in model.model_fields_set - _NOT_COPIED}


def _as_given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops unset fields, and parses each `x_json` field into `x`."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name in [name for name in given if name.endswith("_json")]:
        try:
            text = given.pop(name)
            if text:
                given[name.removesuffix("_json")] = json.loads(text)
        except (ValueError, RecursionError):
            raise invalid(f"{name}: it is not JSON, or is nested too deeply") from None
    return given
