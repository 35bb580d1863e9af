"""Rows as tasks. Every row is checked when the dataset is opened, so none can fail in mid-run."""

from array import array
from collections.abc import Iterator

from baton_trainer.config import DataConfig
from baton_trainer.data.prompting import Prompting
from baton_trainer.data.rows import RowReader
from baton_trainer.data.tables import Table
from baton_trainer.data.text_files import Row
from baton_trainer.types import Task


class Tasks:
    def __init__(self, source: str, split: str, config: DataConfig, prompting: Prompting, max_tokens: int) -> None:
        """`max_tokens` is the most that a prompt may have."""
        self._prompting = prompting
        self._max_tokens = max_tokens
        self._drops_overlong = config.overlong == "drop"
        self._table = Table(source, split, config.prompt_key)
        self._reader = RowReader(self._table, config, prompting.chats)
        self._kept = array("q")
        self.overlong = 0
        self.longest_prompt = 0  # In tokens. Of the prompts that are far below the limit, only the wordiest is counted.
        self._wordiest: tuple[int, Row | None] = (0, None)
        for number, (place, row) in enumerate(self._table):
            try:
                fits = self._fits(row)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            if fits:
                self._kept.append(number)
            else:
                self.overlong += 1
        if not self._kept:
            raise ValueError(f"{source}: every prompt is over the limit of {max_tokens} tokens")
        if (wordiest := self._wordiest[1]) is not None:
            prompt_ids = prompting.encode(self._reader.prompt(wordiest))
            self.longest_prompt = max(self.longest_prompt, len(prompt_ids))

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Task]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Task:
        _, row = self._table[self._kept[index]]
        prompt, images = self._reader.prompt(row), self._reader.images(row)
        prompt_ids = self._prompting.encode(prompt, len(images))
        return Task(self._kept[index], row, prompt, prompt_ids, images, self._reader.answer(row))

    def _fits(self, row: Row) -> bool:
        """False for an overlong prompt that is to be dropped. Any other fault raises."""
        prompting, prompt, images = self._prompting, self._reader.prompt(row), self._reader.images(row)
        self._reader.answer(row)
        # A token is at least a byte, so most prompts need no tokenizing here.
        if not prompting.encoder.processor:
            size = len(prompting.render(prompt, len(images)).encode())
            if size + 2 <= self._max_tokens:
                self._wordiest = (size, row) if size > self._wordiest[0] else self._wordiest
                return True
        length = len(prompting.encoder.expand(prompting.encode(prompt, len(images)), images).token_ids)
        if length > self._max_tokens and not self._drops_overlong:
            raise ValueError(
                f"the prompt has {length} tokens, over the limit of {self._max_tokens}; "
                "set data.overlong=drop to skip such rows"
            )
        if length <= self._max_tokens:
            self.longest_prompt = max(self.longest_prompt, length)
        return length <= self._max_tokens
