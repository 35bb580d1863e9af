"""What an engine records about a response, so that the trainer can compute the very function that sampled it.

The records are arrays, and travel as bytes: a step's routes may hold a billion numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from baton.v1 import common_pb2

_EXPERT_TYPES: dict[int, np.dtype[Any]] = {1: np.dtype("u1"), 2: np.dtype("<i2")}
_INT32 = np.dtype("<i4")


@dataclass(frozen=True, eq=False)
class Routes:
    """The experts that a mixture chose at each position of its input, from position `start` on.

    The input is the prompt, with its images' tokens, and then the response but for its last token. `experts` is
    [positions, layers, choices], and has zeros for a layer without experts.
    """

    start: int
    experts: NDArray[Any]

    @property
    def end(self) -> int:
        return self.start + len(self.experts)

    def between(self, start: int, end: int) -> "Routes":
        """Returns the part of these routes that lies in a range of positions, without a copy."""
        start = max(start, self.start)
        end = max(end, start)
        return Routes(start, self.experts[start - self.start : end - self.start])

    @classmethod
    def joined(cls, parts: Sequence["Routes"]) -> "Routes":
        """Each part must begin where the one before it ends."""
        if len(parts) == 1:
            return parts[0]
        return cls(parts[0].start, np.concatenate([part.experts for part in parts]))

    def to_message(self) -> common_pb2.Routes:
        _, layers, choices = self.experts.shape
        width = 1 if self.experts.dtype == np.uint8 else 2
        experts = self.experts.astype(_EXPERT_TYPES[width], copy=False).tobytes()
        return common_pb2.Routes(start=self.start, layers=layers, choices=choices, width=width, experts=experts)

    @classmethod
    def from_message(cls, message: common_pb2.Routes) -> Self:
        if message.width not in _EXPERT_TYPES:
            raise ValueError(f"routes.width must be 1 or 2, not {message.width}")
        data = message.experts
        row_bytes = message.layers * message.choices * message.width
        if not row_bytes or len(data) % row_bytes:
            raise ValueError("routes.experts must hold whole positions of `layers` times `choices` experts")
        experts = np.frombuffer(data, _EXPERT_TYPES[message.width])
        return cls(message.start, experts.reshape(-1, message.layers, message.choices))


@dataclass(frozen=True, eq=False)
class KeptSets:
    """For each token of a response, the tokens that `top_k`, `top_p` and `min_p` left to be drawn.

    `token_ids` has the sets one after another, and `sizes` their sizes. A size of 0 stands for the whole vocabulary.
    """

    sizes: NDArray[Any]
    token_ids: NDArray[Any]

    @classmethod
    def whole(cls, tokens: int) -> Self:
        """Returns the sets of so many tokens that were drawn from the whole vocabulary."""
        return cls(np.zeros(tokens, _INT32), np.zeros(0, _INT32))

    @classmethod
    def joined(cls, parts: Sequence["KeptSets"]) -> Self:
        sizes = np.concatenate([part.sizes for part in parts])
        return cls(sizes, np.concatenate([part.token_ids for part in parts]))

    def first(self, tokens: int) -> "KeptSets":
        sizes = self.sizes[:tokens]
        return KeptSets(sizes, self.token_ids[: sizes.sum()])

    def owners(self) -> NDArray[Any]:
        """Returns for each of `token_ids` the index of the response token whose set holds it."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def to_lists(self) -> list[list[int]]:
        ends = np.cumsum(self.sizes)
        return [self.token_ids[end - size : end].tolist() for end, size in zip(ends, self.sizes, strict=True)]

    def to_message(self) -> common_pb2.KeptSets:
        sizes = self.sizes.astype(_INT32, copy=False)
        token_ids = self.token_ids.astype(_INT32, copy=False)
        return common_pb2.KeptSets(sizes=sizes.tobytes(), token_ids=token_ids.tobytes())

    @classmethod
    def from_message(cls, message: common_pb2.KeptSets) -> Self:
        sizes = np.frombuffer(message.sizes, _INT32)
        token_ids = np.frombuffer(message.token_ids, _INT32)
        if (sizes < 0).any() or sizes.sum() != len(token_ids):
            raise ValueError("kept_sets.sizes must add up to the number of kept_sets.token_ids")
        return cls(sizes, token_ids)
