"""Rows as tasks. Every row is checked when the dataset is opened, so none can fail in mid-run."""

from array import array
from collections.abc import Iterator
from typing import Any

import xxhash

from baton_trainer.config import DataConfig
from baton_trainer.data.prompting import Prompting
from baton_trainer.data.rows import RowReader
from baton_trainer.data.tables import Table
from baton_trainer.data.text_files import Row
from baton_trainer.types import Task


class Tasks:
    def __init__(self, source: str, split: str, config: DataConfig, prompting: Prompting, max_tokens: int) -> None:
        """`max_tokens` is the most that a prompt may have."""
        self.source, self.table = source, Table(source, split, config.prompt_key)
        self.overlong = self.with_images = self.with_tools = 0  # These count rows.
        self.longest_prompt = 0  # In tokens. Of the prompts that are far below the limit, only the wordiest is counted.
        self.prompt_digests = array("Q")
        self._prompting = prompting
        self._max_tokens = max_tokens
        self._drops_overlong = config.overlong == "drop"
        self._reader = RowReader(self.table, config, prompting.chats, sees_images=bool(prompting.encoder.processor))
        self._kept = array("q")
        self._wordiest = (0, 0)  # Its bytes, and its index.
        self._contents = xxhash.xxh3_64()
        for number, (place, row) in enumerate(self.table):
            try:
                self._admit(number, row)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
        if not self._kept:
            raise ValueError(f"{source}: every prompt is over the limit of {max_tokens} tokens")
        self.longest_prompt = max(self.longest_prompt, len(self[self._wordiest[1]].prompt_ids))

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Task]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Task:
        _, row = self.table[self._kept[index]]
        (prompt, images), tools = self._reader.prompt(row), self._reader.tools(row)
        prompt_ids = self._prompting.encode_task(prompt, len(images), tools)
        return Task(self._kept[index], row, prompt, prompt_ids, images, self._reader.answer(row), tools)

    def answer(self, index: int) -> Any:
        return self._reader.answer(self.table[self._kept[index]][1])

    @property
    def digest(self) -> str:
        """Of its prompts, images, tools and answers, in their order."""
        return self._contents.hexdigest()

    @property
    def unused_columns(self) -> list[str]:
        return self._reader.unused_columns(self.table[0][1])

    def _admit(self, number: int, row: Row) -> None:
        """Keeps the row, unless it is overlong and such rows are dropped. Any other fault raises."""
        (prompt, images), tools, answer = self._reader.prompt(row), self._reader.tools(row), self._reader.answer(row)
        prompting = self._prompting
        size = len(prompting.render_task(prompt, len(images), tools).encode())
        # A token is at least a byte, so most prompts need no tokenizing here.
        if not prompting.encoder.processor and size + 2 <= self._max_tokens:
            self._wordiest = max(self._wordiest, (size, len(self)))
        else:
            length = len(prompting.encoder.expand(prompting.encode_task(prompt, len(images), tools), images).token_ids)
            if length > self._max_tokens and not self._drops_overlong:
                raise ValueError(
                    f"the prompt has {length} tokens, over the limit of {self._max_tokens}; "
                    "set data.overlong=drop to skip such rows"
                )
            if length > self._max_tokens:
                self.overlong += 1
                return
            self.longest_prompt = max(self.longest_prompt, length)
        self._kept.append(number)
        self.with_images, self.with_tools = self.with_images + bool(images), self.with_tools + bool(tools)
        self.prompt_digests.append(xxhash.xxh3_64_intdigest(b"".join([repr((prompt, tools)).encode(), *images])))
        self._contents.update(repr((self.prompt_digests[-1], answer)).encode())
