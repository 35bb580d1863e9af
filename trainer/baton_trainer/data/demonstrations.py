"""Rows as demonstrations for supervised fine-tuning: their tokens, and which of those the assistant wrote."""

from collections.abc import Sequence
from dataclasses import replace

from baton import Span
from baton.model.chat_format import Chat, Tools
from baton.request import IMAGE_MARK
from baton_trainer.data.tasks import Tasks
from baton_trainer.data.text_files import Row
from baton_trainer.types import Segment, Task, stitch_segments


class Demonstrations(Tasks):
    """A dataset for supervised fine-tuning. Each task's `prompt` is a whole conversation, replies included."""

    KIND = "conversation"

    def segments(self, task: Task) -> list[Segment]:
        """Returns the training sequences, in which each reply follows exactly the prompt that it would be sampled from.

        Turns share one sequence where the template keeps earlier ones as they were. Where it rewrites them, for
        example by dropping their reasoning, each turn gets a sequence of its own.
        """
        chat = task.prompt
        assert not isinstance(chat, str)
        turns = [at for at, message in enumerate(chat) if at and message["role"] == "assistant"]
        return stitch_segments(self._turn(chat[: at + 1], task.images, task.tools) for at in turns)

    @property
    def unused_columns(self) -> list[str]:
        return self._reader.unused_columns(self.table[0][1], self._config.response_key)

    def _read(self, number: int, row: Row) -> Task:
        chat, images = self._reader.conversation(row)
        task = Task(number, row, chat, [], images, None, self._reader.tools(row))
        longest = max((each.prompt_ids + each.response_ids for each in self.segments(task)), key=len)
        return replace(task, prompt_ids=longest)

    def _measure(self, number: int, row: Row) -> tuple[Task, int]:
        return self._with_length(self._read(number, row))

    def _turn(self, chat: Chat, images: Sequence[bytes], tools: Tools) -> Segment:
        encoder = self._formatter.encoder
        marks = sum(message["content"].count(IMAGE_MARK) for message in chat[:-1])
        shown = tuple(images[: marks or len(images)])
        prompt, whole = self._formatter.encode_turn(chat, len(shown), tools)
        # A token may span the end of the prompt and the reply, so the response starts at the first id that differs.
        start = next(
            (at for at, pair in enumerate(zip(prompt, whole, strict=False)) if at and pair[0] != pair[1]), len(prompt)
        )
        response = whole[start:]
        # The response is cut after its end-of-turn token, since a model never generates the line break that may follow.
        if ends := [at for at, token in enumerate(response) if token in encoder.end_ids]:
            response = response[: ends[-1] + 1]
        elif encoder.tokenizer.eos_token_id is not None:
            response = [*response, encoder.tokenizer.eos_token_id]
        if not response or encoder.placeholder_ids.intersection(response):
            raise ValueError("the assistant's message is left out by the chat template, or holds an image")
        span = Span(0, len(response), version=0, global_steps=None, replica="", stale_kv=False)
        return Segment(whole[:start], response, [0.0] * len(response), [span], shown)
