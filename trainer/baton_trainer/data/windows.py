"""The sequences of a long conversation whose template rewrites earlier turns, without rendering it again for each.

The chat is cut into its head, which precedes the first reply, and blocks that each start with a reply. A block is
rendered after the head alone, and the tokens of the blocks before it are put in between. That is right if a block's
tokens do not depend on the other blocks, which is checked against the whole chat.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from baton.model.chat_format import Chat
from baton_trainer.types import Segment


@dataclass(frozen=True)
class Windows:
    """Builds the sequences of one chat's replies from its blocks."""

    chat: Chat
    prompt_after: Callable[[Chat], list[int]]
    last_reply_of: Callable[[Chat], Segment]

    def segments(self, trained: Sequence[int]) -> list[Segment] | None:
        """Returns a sequence for each reply at the indices `trained`, or None if the template allows no shortcut."""
        replies = [index for index in range(1, trained[-1] + 1) if self.chat[index]["role"] == "assistant"]
        # Many templates keep a reply's reasoning until the user's next message, so such a round may have to be whole.
        rounds = [replies[0], *(index for index in replies[1:] if self.chat[index - 1]["role"] == "user")]
        last = self.last_reply_of(self.chat[: trained[-1] + 1])
        for starts in (replies, rounds):
            try:
                segments = self._cut_at(starts, trained)
            except ValueError:  # The template refuses a block without the ones before it.
                continue
            if segments and segments[-1] == last:
                return segments
        return None

    def _cut_at(self, starts: Sequence[int], trained: Sequence[int]) -> list[Segment] | None:
        head = self.chat[: starts[0]]
        opening = self.prompt_after(head)
        prompts = [self.prompt_after([*head, *self.chat[start:end]]) for start, end in itertools.pairwise(starts)]
        # Each of these prompts must be the head's prompt with a block's tokens inserted at `gap`.
        gap = min((_shared_length(opening, prompt) for prompt in prompts), default=0)
        blocks = []
        for prompt in prompts:
            end = gap + len(prompt) - len(opening)
            if prompt[end:] != opening[gap:]:
                return None
            blocks.append(prompt[gap:end])
        segments = []
        earlier = opening[:gap]
        for start, end, block in zip(starts, [*starts[1:], len(self.chat)], [*blocks, []], strict=True):
            for index in (index for index in trained if start <= index < end):
                segment = self.last_reply_of([*head, *self.chat[start : index + 1]])
                if segment.prompt_ids[:gap] != opening[:gap]:
                    return None
                segments.append(replace(segment, prompt_ids=earlier + segment.prompt_ids[gap:]))
            earlier += block
        return segments


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the number of ids with which both sequences begin."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))
