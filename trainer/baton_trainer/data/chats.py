"""A row's messages and tools, as datasets store them, in the form that chat templates take."""

import contextlib
import json
from typing import Any

from baton.request import IMAGE_MARK
from baton_trainer.data.loss_marks import MARK_KEYS, is_trained

_IMAGE_PARTS = ("image", "image_url", "input_image")
# Maps the roles of published datasets to those that chat templates know. A `tool_call` becomes a reply's call.
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(("tool", "tool_response", "function_response", "function", "observation"), "tool"),
    "system": "system",
}


def read_chat(value: list[Any], has_filler_nulls: bool) -> tuple[list[dict[str, Any]], list[Any]]:
    """Returns the messages with their content as text, and the images that the content held.

    With `has_filler_nulls`, null values are dropped: Arrow adds one for each key that only other rows have.
    """
    messages: list[dict[str, Any]] = []
    images: list[Any] = []
    unanswered: list[dict[str, Any]] = []  # These are the calls, stored as messages, that have no result yet.
    for index, stored in enumerate(value):
        message = _with_usual_names(stored if isinstance(stored, dict) else {})
        is_call = message.get("role") == "tool_call"
        if is_call:
            message |= {"role": "assistant", "content": "", "tool_calls": _calls_in(message, index)}
        calls = _from_json(message.pop("tool_calls", None), "tool_calls")
        if calls:
            message["tool_calls"] = [_call(call, has_filler_nulls) for call in _objects(calls, "tool_calls")]
            message.setdefault("content", "")
        has_role = isinstance(message.get("role"), str) and message["role"]
        if not (has_role and isinstance(message.get("content"), str | list)):
            raise ValueError("it must be text, or messages with a role and content")
        if is_call:
            unanswered += message["tool_calls"]
        elif message["role"] != "tool":
            unanswered.clear()
        elif unanswered:
            call = unanswered.pop(0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        if is_call and messages and messages[-1]["role"] == "assistant":
            _add_calls(messages[-1], message)
        else:
            messages.append(message | {"content": _plain_content(message["content"], images)})
    return messages, images


def _calls_in(message: dict[str, Any], index: int) -> list[dict[str, Any]]:
    """Returns the calls that a message holds as JSON, in OpenAI's form. Some templates need ids of nine characters."""
    try:
        calls = _objects(_from_json(message.get("content"), "content"), "content")
    except ValueError:
        calls = []
    if not calls:
        raise ValueError(f"message {index + 1} is a tool call, so it must hold JSON with a name and arguments")
    return [
        {"id": f"{index:05}{number:04}", "type": "function", "function": call.get("function", call)}
        for number, call in enumerate(calls)
    ]


def _with_usual_names(stored: dict[str, Any]) -> dict[str, Any]:
    """Renames ShareGPT's `from` and `value`, OpenAI's older `function_call`, and the roles."""
    message = {name: part for name, part in stored.items() if part is not None}
    for other, usual in (("from", "role"), ("value", "content")):
        if other in message and usual not in message:
            message[usual] = message.pop(other)
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = [message.pop("function_call")]
    if isinstance(message.get("role"), str):
        message["role"] = ROLES.get(message["role"].lower(), message["role"])
    return message


def _add_calls(reply: dict[str, Any], calling: dict[str, Any]) -> None:
    """Calls that are stored as messages of their own belong to the reply before them."""
    if any(key in calling for key in MARK_KEYS) and is_trained(calling) != is_trained(reply):
        raise ValueError("a tool call and the message before it are one reply, but only one is marked to be trained")
    reply["tool_calls"] = [*reply.get("tool_calls", ()), *calling["tool_calls"]]
    for key, value in calling.items():
        reply.setdefault(key, value)


def read_tools(value: Any, has_filler_nulls: bool) -> list[dict[str, Any]]:
    """Returns the tools in OpenAI's format. Bare function schemas are accepted too."""
    tools = _objects(_from_json(value or [], "tools"), "tools")
    tools = [_without_nulls(tool, kept=() if has_filler_nulls else ("default", "const")) for tool in tools]
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(isinstance(tool["function"], dict) and isinstance(tool["function"].get("name"), str) for tool in tools):
        raise ValueError("each tool needs a name; if the column holds something else, set data.tools_key to ''")
    return tools


def _call(call: dict[str, Any], has_filler_nulls: bool) -> dict[str, Any]:
    call = _without_nulls(call) if has_filler_nulls else call
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("each tool call needs a name")
    function = dict(function)
    arguments = function["arguments"] if "arguments" in function else function.pop("parameters", {})
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function["arguments"] = arguments
    return call | {"function": function} if "function" in call else function


def _plain_content(content: str | list[Any], images: list[Any]) -> str:
    """Returns the parts as text, with a placeholder for each image, and appends the images to `images`."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") in _IMAGE_PARTS:
            image = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
            if image:
                images.append((image.get("url") or image) if isinstance(image, dict) else image)
            texts.append(IMAGE_MARK)
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise ValueError("a message's parts must be of type text or image")
    return "".join(texts)


def _from_json(value: Any, name: str) -> Any:
    """Datasets often store objects as JSON text, so that Arrow does not merge their keys."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise ValueError(f"{name} must be a list, or JSON text of one") from None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    items = [_from_json(item, name) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name} must be a list of objects")
    return items


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value
