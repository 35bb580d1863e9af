"""Reading a row's prompt, images, tools and answer. An invalid cell raises ValueError."""

from collections.abc import Iterable
from typing import Any

import jinja2

from baton.model.chat_format import Chat, Tools
from baton.request import IMAGE_MARK, image_bytes
from baton_trainer.config import DataConfig
from baton_trainer.data.chats import read_chat, read_tools
from baton_trainer.data.layouts import RowColumns
from baton_trainer.data.tables import Table, column, has_column
from baton_trainer.data.templates import is_missing, prompt_template, variables_of
from baton_trainer.data.text_files import Decimal, Row, normal_name

_USUAL_IMAGE_KEYS = ("images", "image")


class RowReader:
    """Reads the cells of one table's rows, by the column names in the config or the usual ones."""

    def __init__(self, table: Table, config: DataConfig, chats: bool, sees_images: bool, has_responses: bool) -> None:
        """If `chats` is true, a text prompt becomes a user message."""
        self._config = config
        self._chats = chats
        self._sees_images = sees_images
        self._path_of = table.path_of
        self._has_filler_nulls = table.is_arrow
        self._template = prompt_template(config.prompt_template)
        _, first_row = table[0]
        self._has_responses = has_responses
        self._layout = RowColumns.of(first_row, config, has_responses)
        self._answer_key = config.answer_key or ("answer" if has_column(first_row, "answer") else None)

    def unused_columns(self, names: Iterable[str]) -> list[str]:
        """Returns those of the columns that Baton itself does not use, though custom code may read them."""
        row = dict.fromkeys(names)
        layout = self._layout
        keys = [
            layout.prompt,
            *layout.inputs,
            layout.system,
            layout.history,
            self._image_key(row),
            self._tools_key(row),
        ]
        keys.append(layout.response if self._has_responses else self._answer_key)
        used = {normal_name(part) for key in keys if key for part in (key, key.partition(".")[0])}
        in_template = variables_of(self._config.prompt_template)
        return [name for name in row if normal_name(name) not in used and name not in in_template]

    def with_prompt_key(self, row: Row) -> Row:
        """Rewards find the stored prompt under `data.prompt_key`, also where a published layout has another name."""
        if self._layout.prompt == self._config.prompt_key:
            return row
        return row | {self._config.prompt_key: column(row, self._layout.prompt)}

    def prompt(self, row: Row) -> tuple[str | Chat, list[bytes]]:
        key = self._layout.prompt
        value = _cell(row, key, "data.prompt_key")
        images: list[Any] = []
        prompt: str | Chat
        if isinstance(value, list):
            prompt, images = self._chat(value, row)
            if not self._has_responses and prompt[-1]["role"] == "assistant" and value[-1].get("from"):
                raise ValueError(f"{key!r} ends with its response; take that out, or train on it with method: sft")
        else:
            prompt = self._text_prompt(value, row)
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        return prompt, self._images(row, images, marks=sum(text.count(IMAGE_MARK) for text in texts))

    def conversation(self, row: Row) -> tuple[Chat, list[bytes]]:
        prompt, images = self.prompt(row)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        key = self._layout.response
        if chat[-1]["role"] != "assistant" or (has_column(row, key) and not _is_empty(column(row, key))):
            response = _cell(row, key, "data.response_key")
            if isinstance(response, list):
                messages, later_images = read_chat(response, self._has_filler_nulls)
                chat += messages
                images += map(self._image, later_images)
            else:
                text = _as_text(response)
                if isinstance(text, str) and text.strip():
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

    def _text_prompt(self, value: Any, row: Row) -> str | Chat:
        text = _as_text(value)
        if not isinstance(text, str | None):
            raise ValueError(f"{self._layout.prompt!r} holds no text")
        text = "\n\n".join(filter(None, [text, *(_optional_text(row, key) for key in self._layout.inputs)]))
        if not text.strip():
            raise ValueError(f"{self._layout.prompt!r} holds no text")
        history = self._history(row)
        if self._chats or history:
            return self._chat([*history, {"role": "user", "content": text}], row)[0]
        return "\n\n".join(filter(None, [self._system_prompt(row), self._fill(text, row)]))

    def _history(self, row: Row) -> list[dict[str, Any]]:
        key = self._layout.history
        pairs = column(row, key) if key and has_column(row, key) else None
        if _is_empty(pairs):
            return []
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise ValueError(f"{key!r} must be a list of pairs, each an instruction and its response")
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]

    def _system_prompt(self, row: Row) -> str | None:
        return _optional_text(row, self._layout.system) or self._config.system_prompt

    def _chat(self, stored: list[Any], row: Row) -> tuple[Chat, list[Any]]:
        try:
            messages, images = read_chat(stored or [None], self._has_filler_nulls)
        except ValueError as error:
            raise ValueError(f"{self._layout.prompt!r}: {error}") from None
        if self._template:
            # A final assistant message is a prefill of the reply, so the question is the message before it.
            question = messages[-2:][0] if messages[-1]["role"] == "assistant" else messages[-1]
            if question["role"] == "user":
                question["content"] = self._fill(question["content"], row)
        system_prompt = self._system_prompt(row)
        if messages[0]["role"] != "system":
            if system_prompt is not None:
                messages.insert(0, {"role": "system", "content": system_prompt})
        elif _optional_text(row, self._layout.system).strip() not in messages[0]["content"]:
            raise ValueError("the row has a system message, and another text in its column 'system'; keep one of them")
        return messages, images

    def _fill(self, content: str, row: Row) -> str:
        try:
            return self._template.render(row | {"content": content}) if self._template else content
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"data.prompt_template: {error}") from None

    def _tools_key(self, row: Row) -> str | None:
        default = "tools" if self._chats and has_column(row, "tools") else None
        return default if self._config.tools_key is None else self._config.tools_key

    def _image_key(self, row: Row) -> str | None:
        usual = (key for key in _USUAL_IMAGE_KEYS if self._sees_images and has_column(row, key))
        return self._config.image_key if self._config.image_key is not None else next(usual, None)

    def _images(self, row: Row, in_messages: list[Any], marks: int) -> list[bytes]:
        key = self._image_key(row)
        value = _cell(row, key, "data.image_key") if key else None
        in_column = value if isinstance(value, list) else [value]
        images = in_messages or [image for image in in_column if not _is_empty(image)]
        if marks and marks != len(images) and self._config.image_key != "":
            if self._sees_images:
                where = f"{key!r} has {len(images)}" if key else "the row has no column `images` or `image`"
                raise ValueError(
                    f"the prompt has {marks} x {IMAGE_MARK}, but {where}; name the column in data.image_key, "
                    "or set that to '' if the mark is only text"
                )
            if any(has_column(row, usual) and column(row, usual) for usual in _USUAL_IMAGE_KEYS):
                raise ValueError(
                    "the row has images, but the model takes none; to train without, set data.image_key to ''"
                )
        return [self._image(image) for image in images]

    def _image(self, value: Any) -> bytes:
        if isinstance(value, dict):  # `datasets` stores an image as a dict.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and not value.startswith(("data:", "http:", "https:")):
            try:
                return self._path_of(value).read_bytes()
            except OSError as error:
                raise ValueError(f"image {value[:200]!r}: {error.strerror}") from None
        data = image_bytes(value)
        if not isinstance(data, bytes):
            raise ValueError("an image must be a path, a data: URL or bytes")
        return data


def _is_empty(value: Any) -> bool:
    return is_missing(value) or value in ("", b"")


def _optional_text(row: Row, key: str | None) -> str:
    text = _as_text(column(row, key)) if key and has_column(row, key) else None
    if not isinstance(text, str | None):
        raise ValueError(f"{key!r} must be text; to show it in another way, use it in data.prompt_template")
    return text if text and text.strip() else ""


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
