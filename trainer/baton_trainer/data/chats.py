"""A row's messages and tools, as datasets store them, in the form that chat templates take."""

import contextlib
import json
from typing import Any

from baton.request import IMAGE_MARK

_IMAGE_PARTS = ("image", "image_url", "input_image")


def read_chat(value: list[Any], has_filler_nulls: bool) -> tuple[list[dict[str, Any]], list[Any]]:
    """Returns the messages with their content as text, and the images that the content held.

    With `has_filler_nulls`, null values are dropped: Arrow adds one for each key that only other rows have.
    """
    messages, images = [], list[Any]()
    for stored in value:
        message = {name: part for name, part in stored.items() if part is not None} if isinstance(stored, dict) else {}
        if calls := _from_json(message.pop("tool_calls", None), "tool_calls"):
            message["tool_calls"] = [_call(each, has_filler_nulls) for each in _objects(calls, "tool_calls")]
            message.setdefault("content", "")
        if not (message.get("role") and isinstance(message.get("content"), str | list)):
            raise ValueError("it must be text, or messages with a role and content")
        messages.append(message | {"content": _plain_content(message["content"], images)})
    return messages, images


def read_tools(value: Any, has_filler_nulls: bool) -> list[dict[str, Any]]:
    """Returns the tools in OpenAI's format. Bare function schemas are accepted too."""
    tools = _objects(_from_json(value or [], "tools"), "tools")
    tools = [_without_nulls(each, kept=() if has_filler_nulls else ("default", "const")) for each in tools]
    tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
    if not all(isinstance(each["function"], dict) and isinstance(each["function"].get("name"), str) for each in tools):
        raise ValueError("each tool needs a name; if the column holds something else, set data.tools_key to ''")
    return tools


def _call(call: dict[str, Any], has_filler_nulls: bool) -> dict[str, Any]:
    call = _without_nulls(call) if has_filler_nulls else call
    function = call.get("function", call)
    if isinstance(function, dict) and isinstance(arguments := function.get("arguments", "{}"), str):
        with contextlib.suppress(ValueError, RecursionError):
            function = function | {"arguments": json.loads(arguments)}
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
    items = [_from_json(each, name) for each in value] if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in items):
        raise ValueError(f"{name} must be a list of objects")
    return items


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each, kept) for key, each in value.items() if each is not None or key in kept}
    return [_without_nulls(each, kept) for each in value] if isinstance(value, list) else value
