"""Which columns hold a row's prompt and response, in Baton's own layout and in Alpaca's and ShareGPT's."""

from dataclasses import dataclass
from typing import Self

from baton_trainer.config import DataConfig
from baton_trainer.data.tables import has_column
from baton_trainer.data.templates import variables_of
from baton_trainer.data.text_files import Row, normal_name

_ALPACA = "instruction"
_SHAREGPT = ("conversations", "conversation")
_CHAT_COLUMNS = ("messages", *_SHAREGPT)


@dataclass(frozen=True)
class RowColumns:
    """The names of the columns that hold the parts of a row's conversation."""

    prompt: str
    response: str
    # These columns are optional in each row. The inputs are what an Alpaca row's instruction is about.
    inputs: tuple[str, ...] = ()
    system: str | None = None
    history: str | None = None

    @classmethod
    def of(cls, row: Row, config: DataConfig, has_responses: bool) -> Self:
        """A key that is left at its default, and names no column of `row`, gives way to a published layout's."""
        defaults = DataConfig()
        prompt = config.prompt_key
        if prompt == defaults.prompt_key:
            # Published conversations end with their response, so they are no prompts for sampling.
            candidates = (prompt, *(_CHAT_COLUMNS if has_responses else ()), _ALPACA)
            prompt = next((key for key in candidates if has_column(row, key)), prompt)
        # A column that a setting uses is not added to the prompt a second time.
        taken = {config.answer_key, config.response_key, *variables_of(config.prompt_template)}
        taken = {normal_name(key) for key in taken if key}
        system = None if "system" in taken else "system"
        if normal_name(prompt) in _CHAT_COLUMNS:
            return cls(prompt, config.response_key, system=system)
        if normal_name(prompt) != _ALPACA:
            return cls(prompt, config.response_key)
        response = config.response_key
        if response == defaults.response_key and not has_column(row, response) and has_column(row, "output"):
            response = "output"
        inputs = tuple(key for key in ("input", "context") if key not in taken)
        return cls(prompt, response, inputs, system, None if "history" in taken else "history")
