"""Reading a row's prompt, images, tools and answer. An invalid cell raises ValueError."""

from typing import Any

import jinja2

from baton.model.chat_format import Chat, Tools
from baton.request import IMAGE_MARK, image_bytes
from baton_trainer.config import DataConfig
from baton_trainer.data.chats import read_chat, read_tools
from baton_trainer.data.tables import Table, column
from baton_trainer.data.templates import is_missing, prompt_template, variables_of
from baton_trainer.data.text_files import Decimal, Row, normal_name

_USUAL_IMAGE_KEYS = ("images", "image")


class RowReader:
    def __init__(self, table: Table, config: DataConfig, chats: bool, sees_images: bool) -> None:
        """If `chats` is true, a text prompt becomes a user message."""
        self._config = config
        self._chats, self._sees_images = chats, sees_images
        self._path_of, self._has_filler_nulls = table.path_of, table.is_arrow
        self._template = prompt_template(config.prompt_template)
        _, first_row = table[0]
        self._answer_key = config.answer_key or ("answer" if _has(first_row, "answer") else None)

    def unused_columns(self, row: Row, *also_used: str) -> list[str]:
        """Returns the row's columns that Baton itself does not use, though custom code may read them."""
        keys = [self._config.prompt_key, self._answer_key, self._image_key(row), self._tools_key(row), *also_used]
        used = {normal_name(part) for key in keys if key for part in (key, key.partition(".")[0])}
        in_template = variables_of(self._config.prompt_template)
        return [name for name in row if normal_name(name) not in used and name not in in_template]

    def prompt(self, row: Row) -> tuple[str | Chat, list[bytes]]:
        value, images = _cell(row, self._config.prompt_key, "data.prompt_key"), list[Any]()
        prompt: str | Chat
        if isinstance(value, list):
            prompt, images = self._chat(value, row)
        elif not isinstance(text := _as_text(value), str) or not text.strip():
            raise ValueError(f"{self._config.prompt_key!r} holds no text")
        elif self._chats:
            prompt, _ = self._chat([{"role": "user", "content": text}], row)
        else:
            prompt = "\n\n".join(filter(None, [self._config.system_prompt, self._fill(text, row)]))
        texts = [prompt] if isinstance(prompt, str) else [each["content"] for each in prompt]
        return prompt, self._images(row, images, marks=sum(each.count(IMAGE_MARK) for each in texts))

    def conversation(self, row: Row) -> tuple[Chat, list[bytes]]:
        prompt, images = self.prompt(row)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        key = self._config.response_key
        if chat[-1]["role"] != "assistant" or (_has(row, key) and not _is_empty(column(row, key))):
            response = _cell(row, key, "data.response_key")
            if isinstance(response, list):
                chat += read_chat(response, self._has_filler_nulls)[0]
            elif isinstance(text := _as_text(response), str) and text.strip():
                chat.append({"role": "assistant", "content": text})
        if len(chat) < 2 or chat[-1]["role"] != "assistant":
            raise ValueError(f"{key!r} holds no response, and the prompt does not end with one of the assistant")
        if chat[-2]["role"] == "assistant":
            raise ValueError(f"the prompt ends with the assistant's message, and {key!r} holds another one")
        return chat, images

    def tools(self, row: Row) -> Tools:
        key = self._tools_key(row)
        value = _cell(row, key, "data.tools_key") if key else None
        return [] if _is_empty(value) else read_tools(value, self._has_filler_nulls)

    def answer(self, row: Row) -> Any:
        if self._answer_key is None:
            return None
        answer = _as_text(_cell(row, self._answer_key, "data.answer_key"))
        if _is_empty(answer):
            raise ValueError(f"{self._answer_key!r} is empty")
        return answer

    def _chat(self, stored: list[Any], row: Row) -> tuple[Chat, list[Any]]:
        try:
            messages, images = read_chat(stored or [None], self._has_filler_nulls)
        except ValueError as error:
            raise ValueError(f"{self._config.prompt_key!r}: {error}") from None
        if self._template:
            # A final assistant message is a prefill of the reply, so the question is the message before it.
            question = messages[-2:][0] if messages[-1]["role"] == "assistant" else messages[-1]
            if question["role"] == "user":
                question["content"] = self._fill(question["content"], row)
        if self._config.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return messages, images

    def _fill(self, content: str, row: Row) -> str:
        try:
            return self._template.render(row | {"content": content}) if self._template else content
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"data.prompt_template: {error}") from None

    def _tools_key(self, row: Row) -> str | None:
        default = "tools" if self._chats and _has(row, "tools") else None
        return default if self._config.tools_key is None else self._config.tools_key

    def _image_key(self, row: Row) -> str | None:
        usual = (key for key in _USUAL_IMAGE_KEYS if self._sees_images and _has(row, key))
        return self._config.image_key if self._config.image_key is not None else next(usual, None)

    def _images(self, row: Row, in_messages: list[Any], marks: int) -> list[bytes]:
        key = self._image_key(row)
        value = _cell(row, key, "data.image_key") if key else None
        images = in_messages or [
            each for each in (value if isinstance(value, list) else [value]) if not _is_empty(each)
        ]
        if marks and marks != len(images) and self._config.image_key != "":
            if self._sees_images:
                where = f"{key!r} has {len(images)}" if key else "the row has no column `images` or `image`"
                raise ValueError(
                    f"the prompt has {marks} x {IMAGE_MARK}, but {where}; name the column in data.image_key, "
                    "or set that to '' if the mark is only text"
                )
            if any(_has(row, each) and column(row, each) for each in _USUAL_IMAGE_KEYS):
                raise ValueError(
                    "the row has images, but the model takes none; to train without, set data.image_key to ''"
                )
        return [self._image(each) for each in images]

    def _image(self, value: Any) -> bytes:
        if isinstance(value, dict):  # `datasets` stores an image as a dict.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and not value.startswith(("data:", "http:", "https:")):
            try:
                return self._path_of(value).read_bytes()
            except OSError as error:
                raise ValueError(f"image {value[:200]!r}: {error.strerror}") from None
        if not isinstance(data := image_bytes(value), bytes):
            raise ValueError("an image must be a path, a data: URL or bytes")
        return data


def _is_empty(value: Any) -> bool:
    return is_missing(value) or value in ("", b"")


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
    """Returns a number as the text that it was written as, an empty cell as None, and other values unchanged."""
    if _is_empty(value):
        return None
    if isinstance(value, Decimal):
        return value.literal
    return str(value) if isinstance(value, int | float) else value
