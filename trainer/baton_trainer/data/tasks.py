"""Rows as tasks. Every row is checked when the dataset is opened, so none can fail in mid-run."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from baton.prompts import Chat, PromptEncoder
from baton.request import IMAGE_MARK, image_bytes
from baton_trainer.data.config import DataConfig
from baton_trainer.data.tables import Table, column
from baton_trainer.data.text_files import Decimal, Row


@dataclass(frozen=True)
class Task:
    row_number: int  # From 0, in the dataset as stored.
    row: Row
    prompt: str | Chat
    prompt_ids: list[int]
    images: list[bytes]
    ground_truth: Any


class Tasks:
    def __init__(self, source: str, split: str, config: DataConfig, encoder: PromptEncoder, max_tokens: int) -> None:
        """`max_tokens` is the most that a prompt may have."""
        self._config = config
        self.encoder = encoder
        self._template_arguments = {
            "chat_template": template_text(config.chat_template),
            **config.chat_template_arguments,
        }
        has_template = bool(config.chat_template or encoder.chat_template)
        self._chat = has_template if config.chat is None else config.chat
        self._template = _compile(template_text(config.prompt_template))
        self._table = Table(source, split, config.prompt_key)
        self._answer_key = config.answer_key or ("answer" if _has(self._table[0][1], "answer") else None)
        self._kept = array("q")
        self.overlong = 0
        for number, (place, row) in enumerate(self._table):
            try:
                self._keep_if_fit(number, row, max_tokens)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
        if not self._kept:
            raise ValueError(f"{source}: every prompt is over the limit of {max_tokens} tokens")

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Task]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Task:
        _, row = self._table[self._kept[index]]
        prompt, images = self._prompt(row), self._images(row)
        prompt_ids = self.encoder.encode(prompt, len(images), **self._template_arguments)
        return Task(self._kept[index], row, prompt, prompt_ids, images, self._answer(row))

    def _keep_if_fit(self, number: int, row: Row, max_tokens: int) -> None:
        prompt, images = self._prompt(row), self._images(row)
        self._answer(row)
        text = self.encoder.render(prompt, len(images), **self._template_arguments)
        # A token is at least a byte, so most prompts need no tokenizing here.
        if self.encoder.processor or len(text.encode()) + 2 > max_tokens:
            prompt_ids = self.encoder.encode(prompt, len(images), **self._template_arguments)
            length = len(self.encoder.expand(prompt_ids, images).token_ids)
            if length > max_tokens:
                if self._config.overlong == "error":
                    raise ValueError(
                        f"the prompt has {length} tokens, over the limit of {max_tokens}; "
                        "set data.overlong=drop to skip such rows"
                    )
                self.overlong += 1
                return
        self._kept.append(number)

    def _prompt(self, row: Row) -> str | Chat:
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
            if not self._chat:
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

    def _answer(self, row: Row) -> Any:
        if self._answer_key is None:
            return None
        answer = _as_text(_cell(row, self._answer_key, "data.answer_key"))
        if answer is None or answer == "":
            raise ValueError(f"{self._answer_key!r} is empty")
        return answer

    def _images(self, row: Row) -> list[bytes]:
        if self._config.image_key is None:
            return []
        value = _cell(row, self._config.image_key, "data.image_key")
        return [self._image(each) for each in (value if isinstance(value, list) else [value]) if each]

    def _image(self, value: Any) -> bytes:
        if isinstance(value, dict):  # As `datasets` stores one.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and not value.startswith(("data:", "http:", "https:")):
            try:
                return (self._table.folder / value).read_bytes()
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


def template_text(setting: str | None) -> str | None:
    if setting and setting.endswith((".jinja", ".j2")) and "{" not in setting:
        try:
            return Path(setting).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise ValueError(f"template {setting}: {error.strerror}") from None
    return setting


def _compile(text: str | None) -> jinja2.Template | None:
    try:
        return SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(text) if text else None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"data.prompt_template, line {error.lineno}: {error.message}") from None
