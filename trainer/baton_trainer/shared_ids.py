"""Token ids that share their beginning with earlier ones, so that an episode's memory is linear in its tokens."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

_REMEMBERED = 8  # So many conversations of one episode can take turns, and still each find its last prompt.


class SharedIds(Sequence[int]):
    """A list of ids that cannot be changed. It equals the plain list, and a slice or a sum of it is a plain list."""

    __slots__ = ("_length", "_parts")

    def __init__(self, parts: tuple[NDArray[np.int32], ...]) -> None:
        self._parts = parts
        self._length = sum(map(len, parts))

    def branch(self, shared: int, rest: NDArray[np.int32]) -> "SharedIds":
        """Returns the first `shared` of these ids, followed by `rest`."""
        parts = []
        for part in self._parts:
            if shared <= 0:
                break
            parts.append(part if len(part) <= shared else part[:shared])
            shared -= len(part)
        return SharedIds((*parts, rest))

    def tolist(self) -> list[int]:
        token_ids: list[int] = np.asarray(self).tolist()
        return token_ids

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.concatenate(self._parts, dtype=dtype)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> Any:
        return np.asarray(self)[index].tolist()

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SharedIds) and self.tolist() == list(other)

    def __add__(self, other: Sequence[int]) -> list[int]:
        return [*self, *other]

    def __radd__(self, other: Sequence[int]) -> list[int]:
        return [*other, *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.tolist(),)

    def __repr__(self) -> str:
        return repr(self.tolist())


class PromptStore:
    """Keeps the prompts of one episode."""

    def __init__(self) -> None:
        self._recent: deque[SharedIds] = deque(maxlen=_REMEMBERED)

    def keep(self, prompt_ids: Sequence[int]) -> SharedIds:
        new = np.array(prompt_ids, np.int32)
        closest = SharedIds(())
        shared = 0
        for earlier in self._recent:
            length = _common_length(np.asarray(earlier), new)
            if length >= shared:
                closest = earlier
                shared = length
        kept = closest.branch(shared, new[shared:].copy())
        self._recent.append(kept)
        return kept


def _common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
