"""Turns dataset rows into tasks. Every row is checked when the dataset is opened, not in mid-run."""

import bisect
from array import array
from collections.abc import Iterator
from typing import Any

from baton.model.chat_format import Chat, Tools
from baton_trainer.config import DataConfig, Sources
from baton_trainer.data.contents import Contents
from baton_trainer.data.coverage import Coverage
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.rows import RowReader
from baton_trainer.data.tables import ListRows, Table, column, has_column
from baton_trainer.data.text_files import Row
from baton_trainer.types import Task


class Tasks:
    """A dataset's rows as a sequence of tasks."""

    KIND = "prompt"
    HAS_RESPONSES = False
    # Baton itself reads these keys of a message. Any other is of use only if the chat template reads it.
    OWN_MESSAGE_KEYS: tuple[str, ...] = ("role", "content", "tool_calls")

    def __init__(
        self,
        source: Sources,
        split: str,
        config: DataConfig,
        formatter: PromptFormatter,
        max_tokens: int,
        list_rows: ListRows | None = None,
    ) -> None:
        self.source = source if isinstance(source, str) else ", ".join(source)
        self.table = Table(source, split, config.prompt_key, list_rows)
        self.overlong = self.with_images = self.with_tools = self.with_history = 0
        # This token count is an estimate: only prompts that may exceed the limit, and the largest other one, are
        # tokenized.
        self.longest_prompt = 0
        self.contents = Contents()
        self._config = config
        self._formatter = formatter
        self._max_tokens = max_tokens
        self._drops_overlong = config.overlong == "drop"
        sees_images = bool(formatter.encoder.processor)
        self._reader = RowReader(self.table, config, formatter.chats, sees_images, self.HAS_RESPONSES)
        self._coverage = Coverage(formatter)
        self._columns: dict[str, None] = {}
        # For a role and a key of its messages, this tells whether the key changes what the model sees.
        self._is_key_shown: dict[tuple[str, str], bool] = {}
        self._kept = array("q")
        # This is the (size in bytes, index) of the largest prompt whose tokenization was skipped.
        self._longest_text = (0, 0)
        for number, (location, row) in enumerate(self.table):
            try:
                self._admit(number, row)
            except ValueError as error:
                raise ValueError(f"{location}: {error}") from None
        if not self._kept:
            raise ValueError(f"{self.source}: every {self.KIND} is over the limit of {max_tokens} tokens")
        self.longest_prompt = max(self.longest_prompt, len(self[self._longest_text[1]].prompt_ids))

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Task]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Task:
        return self._read(self._kept[index], self.table[self._kept[index]][1])

    def at_row(self, number: int) -> Task | None:
        """Returns None if the data has no such row, or it was dropped as too long."""
        index = bisect.bisect_left(self._kept, number)
        return self[index] if index < len(self) and self._kept[index] == number else None

    def sets_of(self, index: int) -> tuple[str, ...]:
        """Names the row's source if there are several, and its `data_source` if it has one."""
        number = self._kept[index]
        sets = [self.table.source_of(number)] if self.table.has_several_sources else []
        if has_column(self._columns, "data_source"):
            row = self.table[number][1]
            named = column(row, "data_source") if has_column(row, "data_source") else None
            if named is not None and str(named).strip():
                sets.append(str(named).strip())
        return tuple(dict.fromkeys(sets))

    def answer(self, index: int) -> Any:
        return self._reader.answer(self.table[self._kept[index]][1])

    @property
    def unused_columns(self) -> list[str]:
        return self._reader.unused_columns(self._columns)

    @property
    def unused_message_keys(self) -> list[str]:
        shown = {key for (_, key), is_shown in self._is_key_shown.items() if is_shown}
        return sorted({key for _, key in self._is_key_shown} - shown)

    def _read(self, number: int, row: Row) -> Task:
        (prompt, images) = self._reader.prompt(row)
        tools = self._reader.tools(row)
        prompt_ids = self._formatter.encode_task(prompt, len(images), tools)
        return Task(
            number, self._reader.with_prompt_key(row), prompt, prompt_ids, images, self._reader.answer(row), tools
        )

    def _admit(self, number: int, row: Row) -> None:
        task, length = self._measure(number, row)
        if length > self._max_tokens and not self._drops_overlong:
            raise ValueError(
                f"the {self.KIND} has {length} tokens, over the limit of {self._max_tokens}; "
                "set data.overlong=drop to skip such rows"
            )
        if length > self._max_tokens:
            self.overlong += 1
            return
        self.longest_prompt = max(self.longest_prompt, length)
        self._kept.append(number)
        self._columns |= dict.fromkeys(row)
        self._try_message_keys(task)
        self.with_images += 1 if task.images else 0
        self.with_tools += 1 if task.tools else 0
        self.contents.add(row, task)
        if not isinstance(task.prompt, str) and any(message["role"] != "system" for message in task.prompt[:-1]):
            self.with_history += 1

    def _measure(self, number: int, row: Row) -> tuple[Task, int]:
        """Returns the task and its token count, or 0 if the prompt is so short that it was not tokenized."""
        (prompt, images) = self._reader.prompt(row)
        tools = self._reader.tools(row)
        text = self._formatter.render_task(prompt, len(images), tools)
        if isinstance(prompt, str):
            self._require_no_tools(tools)
        else:
            self._coverage.require_shown(prompt, tools, text)
        size = len(text.encode())
        # A token is at least one byte, so a text with fewer bytes than the token limit fits.
        if self._formatter.encoder.processor or size + 2 > self._max_tokens:
            return self._with_length(self._read(number, row))
        self._longest_text = max(self._longest_text, (size, len(self)))
        return Task(number, row, prompt, [], images, self._reader.answer(row), tools), 0

    def _require_no_tools(self, tools: Tools) -> None:
        if tools:
            raise ValueError("only a chat can show the row's tools; set data.chat to true, or data.tools_key to ''")

    def _try_message_keys(self, task: Task) -> None:
        """Renders the chat with and without each key that is new for its role, to see if the template reads it."""
        chat = [] if isinstance(task.prompt, str) else list(task.prompt)
        for index, message in enumerate(chat):
            # A result's name and id only say which call it answers.
            own_keys = (*self.OWN_MESSAGE_KEYS, *(("name", "tool_call_id") if message["role"] == "tool" else ()))
            for key in message:
                if key in own_keys or (message["role"], key) in self._is_key_shown:
                    continue
                changed = chat.copy()
                changed[index] = {name: value for name, value in message.items() if name != key}
                self._is_key_shown[message["role"], key] = self._text_of(chat, task) != self._text_of(changed, task)

    def _text_of(self, chat: Chat, task: Task) -> str | None:
        try:
            return self._formatter.render(chat, len(task.images), task.tools, opens_reply=False)
        except ValueError:
            return None

    def _with_length(self, task: Task) -> tuple[Task, int]:
        return task, len(self._formatter.encoder.expand(task.prompt_ids, task.images).token_ids)
