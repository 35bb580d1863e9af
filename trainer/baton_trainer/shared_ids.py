"""Token ids that share their beginning with earlier ones, so that an episode's memory is linear in its tokens."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

_LARGEST_VOCABULARY = 1 << 20
_REMEMBERED = 8  # So many conversations of one episode can take turns, and still each find its last prompt.


def as_list(token_ids: Sequence[int] | NDArray[Any]) -> list[int]:
    """Equal ids become one object, so an id takes 8 bytes in place of 40."""
    array = np.asarray(token_ids, np.int32)
    size = 1 << int(array.max(initial=0)).bit_length()
    listed: list[int] = (_integers(size)[array] if size <= _LARGEST_VOCABULARY else array).tolist()
    return listed


@functools.cache
def _integers(count: int) -> NDArray[Any]:
    return np.arange(count).astype(object)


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
        return as_list(np.asarray(self))

    @property
    def nbytes(self) -> int:
        """The size that it has when nothing shares its parts."""
        return sum(part.nbytes for part in self._parts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.concatenate(self._parts, dtype=dtype)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> Any:
        chosen = np.asarray(self)[index]
        return as_list(chosen) if isinstance(index, slice) else int(chosen)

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
            length = common_length(np.asarray(earlier), new)
            if length >= shared:
                closest = earlier
                shared = length
        kept = closest.branch(shared, new[shared:].copy())
        self._recent.append(kept)
        return kept


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
