"""What a row holds: its prompt, its answer and its images. A cell that does not fit raises ValueError."""

from typing import Any

import jinja2

from baton.prompts import Chat
from baton.request import IMAGE_MARK, image_bytes
from baton_trainer.config import DataConfig
from baton_trainer.data.tables import Table, column
from baton_trainer.data.templates import prompt_template
from baton_trainer.data.text_files import Decimal, Row


class RowReader:
    def __init__(self, table: Table, config: DataConfig, chats: bool) -> None:
        """With `chats`, text becomes a user's message."""
        self._config = config
        self._chats = chats
        self._folder = table.folder
        self._template = prompt_template(config.prompt_template)
        _, first_row = table[0]
        self._answer_key = config.answer_key or ("answer" if _has(first_row, "answer") else None)

    def prompt(self, row: Row) -> str | Chat:
        value = _cell(row, self._config.prompt_key, "data.prompt_key")
        if isinstance(value, list):
            if not value or not all(
                isinstance(each, dict) and each.get("role") and isinstance(each.get("content"), str | list)
                for each in value
            ):
                raise ValueError(f"{self._config.prompt_key!r} must be text, or messages with a role and content")
            messages = [{name: part for name, part in each.items() if part is not None} for each in value]
            for message in messages:
                message["content"] = _plain_content(message["content"])
            if self._template and messages[-1]["role"] == "user":
                messages[-1]["content"] = self._fill(messages[-1]["content"], row)
        else:
            text = _as_text(value)
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"{self._config.prompt_key!r} holds no text")
            if not self._chats:
                return "\n\n".join(filter(None, [self._config.system_prompt, self._fill(text, row)]))
            messages = [{"role": "user", "content": self._fill(text, row)}]
        if self._config.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return messages

    def _fill(self, content: str, row: Row) -> str:
        try:
            return self._template.render(row | {"content": content}) if self._template else content
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"data.prompt_template: {error}") from None

    def answer(self, row: Row) -> Any:
        if self._answer_key is None:
            return None
        answer = _as_text(_cell(row, self._answer_key, "data.answer_key"))
        if answer is None or answer == "":
            raise ValueError(f"{self._answer_key!r} is empty")
        return answer

    def images(self, row: Row) -> list[bytes]:
        if self._config.image_key is None:
            return []
        value = _cell(row, self._config.image_key, "data.image_key")
        return [self._image(each) for each in (value if isinstance(value, list) else [value]) if each]

    def _image(self, value: Any) -> bytes:
        if isinstance(value, dict):  # As `datasets` stores one.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and not value.startswith(("data:", "http:", "https:")):
            try:
                return (self._folder / value).read_bytes()
            except OSError as error:
                raise ValueError(f"image {value[:200]!r}: {error.strerror}") from None
        if not isinstance(data := image_bytes(value), bytes):
            raise ValueError("an image must be a path, a data: URL or bytes")
        return data


def _plain_content(content: str | list[Any]) -> str:
    """A list of parts as text, with a mark where each image goes."""
    if isinstance(content, str):
        return content
    if not all(
        isinstance(part, dict) and (part.get("type") == "image" or isinstance(part.get("text"), str))
        for part in content
    ):
        raise ValueError("a message's parts must be of type text or image")
    return "".join(IMAGE_MARK if part.get("type") == "image" else part["text"] for part in content)


def _has(row: Row, key: str) -> bool:
    try:
        column(row, key)
    except KeyError:
        return False
    return True


def _cell(row: Row, key: str, setting: str) -> Any:
    try:
        return column(row, key)
    except KeyError:
        raise ValueError(f"no column {key!r} ({setting}); the row has {', '.join(map(repr, row))}") from None


def _as_text(value: Any) -> Any:
    """A number becomes the text that it was written as. Lists and objects stay what they are."""
    if isinstance(value, Decimal):
        return value.literal
    return str(value) if isinstance(value, int | float) else value
