"""Splits a batch into micro-batches for the ranks.

In a packed micro-batch the sequences are sorted, and each adds only the tokens that it does not share with the one
before it. So a shared prompt, or the earlier turns of a conversation, are computed once.

FSDP's ranks run in lockstep. Each therefore gets the same number of micro-batches, some perhaps empty, and those that
run at the same time have about equal work.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from baton_trainer.backend.cutting import PieceLimits, cut, shallow_first
from baton_trainer.shared_ids import SharedIds
from baton_trainer.types import Array

# Attention copies a shared prefix's keys for each sequence. To bound that memory, a micro-batch may have this many keys
# for each token of its budget.
KEYS_PER_TOKEN = 16
# Linear attention copies far more of each such token, and computes it again.
KEYS_PER_TOKEN_OF_HYBRIDS = 4
_BLOCK_BYTES = 2048

Plan = list[list[list[int]]]  # For each rank, its micro-batches, as indices of sequences.


@dataclass(frozen=True)
class TokenSequence:
    """One sample's model input: the prompt with its image tokens, and the response without its last token."""

    prompt: Array | SharedIds
    response: Array
    images: tuple[bytes, ...] = ()
    image_tokens: range = range(0)  # The span that covers all the images' tokens.

    @classmethod
    def of(
        cls, prompt: Array | SharedIds, response: Array, images: tuple[bytes, ...], image_id: int | None
    ) -> "TokenSequence":
        marks = np.flatnonzero(np.asarray(prompt) == image_id) if images else np.arange(0)
        image_tokens = range(marks[0], marks[-1] + 1) if len(marks) else range(0)
        return cls(prompt, response[:-1], images, image_tokens)

    @property
    def tokens(self) -> Array:
        """They are joined at each use, since keeping them would undo the sharing of prompts."""
        return np.concatenate([np.asarray(self.prompt), self.response])

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)

    def shared_with(self, other: "TokenSequence") -> int:
        """Returns the common prefix's length, cut at the first image unless the prefix covers all images."""
        size = min(len(self), len(other))
        differences = np.flatnonzero(self.tokens[:size] != other.tokens[:size])
        shared = int(differences[0]) if len(differences) else size
        if self.images and (self.images != other.images or shared < self.image_tokens.stop):
            return min(shared, self.image_tokens.start)
        return shared


def plan_packed(
    sequences: Sequence[TokenSequence],
    ranks: int,
    budget: int,
    hidden_size: int,
    keys_per_token: int = KEYS_PER_TOKEN,
    episode_tokens: int = 0,
) -> Plan:
    """Plans micro-batches of at most `budget` tokens, counting a shared prefix once.

    Samples of one prompt stay together if they fit. The forks of one episode do so up to `episode_tokens`.
    """
    order = np.array(sorted_by_tokens(sequences))
    ordered = [sequences[index] for index in order]
    lengths = np.array([len(sequence) for sequence in ordered])
    shared = np.array([0, *(later.shared_with(earlier) for earlier, later in itertools.pairwise(ordered))])
    total = int((lengths - shared).sum())
    limits = PieceLimits(budget, math.ceil(total / ranks), keys_per_token, episode_tokens)
    prompt_lengths = [sequence.prompt_length for sequence in ordered]
    pieces = []
    for group in _groups(prompt_lengths, shared):
        has_forks = len({prompt_lengths[at] for at in group}) > 1
        if has_forks:
            walk, shared[group] = shallow_first(shared[group])
            order[group] = order[group][walk]
            lengths[group] = lengths[group][walk]
        for piece in cut(lengths[group], shared[group], limits, has_forks):
            pieces.append(group[piece.start : piece.stop])

    def work_of(tokens: Array) -> Array:
        """Estimates a sequence's compute cost: its length, plus a quadratic term for attention."""
        return np.asarray(tokens + tokens**2 / (12 * hidden_size))

    bins = _Bins(len(pieces), ranks * math.ceil(total / budget / ranks), ranks, budget, keys_per_token * budget)
    own_work = work_of(lengths) - work_of(shared)
    works = [float(own_work[piece].sum() + work_of(shared[piece.start])) for piece in pieces]
    for number in sorted(range(len(pieces)), key=lambda number: -works[number]):
        piece = pieces[number]
        tokens = int((lengths[piece] - shared[piece]).sum() + shared[piece.start])
        saved = bins.longest_prefixes(_shared_with_pieces(pieces, number, shared))
        bins.place(number, tokens - saved, works[number] - work_of(saved), int(lengths[piece].sum()))
    members = [[int(order[at]) for number in held for at in pieces[number]] for held in bins.pieces()]
    return _distribute(members, bins.work.tolist(), ranks)


def plan_rows(lengths: Sequence[int], ranks: int, budget: int) -> Plan:
    """Plans micro-batches without packing: each sequence is padded to the longest in its micro-batch."""
    limit = min(budget, math.ceil(sum(lengths) / ranks))
    members: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if members and (len(members[-1]) + 1) * lengths[members[-1][0]] <= limit:
            members[-1].append(index)
        else:
            members.append([index])
    return _distribute(members, [len(rows) * lengths[rows[0]] for rows in members], ranks)


def sorted_by_tokens(sequences: Sequence[TokenSequence]) -> list[int]:
    """Returns indices in lexicographic order of tokens and images, so neighbours share the longest prefixes."""
    numbers: dict[tuple[bytes, ...], int] = {}

    blocks: dict[bytes, bytes] = {}

    def key(index: int) -> list[bytes]:
        """Equal blocks are one object, so the keys of long shared prefixes take little room."""
        tokens = sequences[index].tokens
        images = sequences[index].images
        if images:
            tokens = np.insert(tokens, sequences[index].image_tokens.start, ~numbers.setdefault(images, len(numbers)))
        whole = tokens.astype(">i4").tobytes()
        parts = (whole[start : start + _BLOCK_BYTES] for start in range(0, len(whole), _BLOCK_BYTES))
        return [blocks.setdefault(part, part) for part in parts]

    return sorted(range(len(sequences)), key=key)


def _groups(prompt_lengths: Sequence[int], shared: Array) -> list[range]:
    """Splits the sorted sequences into ranges that each share a prompt."""
    count = len(prompt_lengths)
    joined = np.zeros(count, bool)
    for order in (range(count), range(count - 1, -1, -1)):
        shortest = math.inf
        for here, onward in itertools.pairwise(order):
            shortest = min(shortest, prompt_lengths[here])
            border = max(here, onward)
            if shared[border] >= shortest:
                joined[border] = True
            else:
                shortest = math.inf
    return list(itertools.starmap(range, itertools.pairwise([*np.flatnonzero(~joined).tolist(), count])))


def _shared_with_pieces(pieces: Sequence[range], number: int, shared: Array) -> Array:
    """Returns the length of the prefix that each range of sequences shares with the range `pieces[number]`."""
    piece = pieces[number]
    result = np.zeros(len(pieces), int)
    before = [piece.start - earlier.stop for earlier in pieces[:number]]
    if before:
        result[:number] = np.minimum.accumulate(shared[piece.start : 0 : -1])[before]
    after = [later.start - piece.stop for later in pieces[number + 1 :]]
    if after:
        result[number + 1 :] = np.minimum.accumulate(shared[piece.stop :])[after]
    return result


class _Bins:
    """Micro-batches being filled. Each set of sequences joins the one whose total work will be least."""

    def __init__(self, pieces: int, count: int, ranks: int, budget: int, key_budget: int) -> None:
        self._ranks = ranks
        self._budget = budget
        self._key_budget = key_budget
        self._bin_of = np.full(pieces, -1)
        self._tokens, self._keys, self.work = np.zeros((3, count + ranks))
        # `_open` counts the micro-batches in use. It grows when the sequences being added fit in none of them.
        self._open = count

    def longest_prefixes(self, shared_with_pieces: Array) -> Array:
        """Returns the length of the longest prefix that each micro-batch shares with the sequences to add."""
        saved = np.zeros(len(self.work), int)
        placed = self._bin_of >= 0
        np.maximum.at(saved, self._bin_of[placed], shared_with_pieces[placed])
        return saved

    def place(self, piece: int, tokens: Array, work: Array, keys: int) -> None:
        """Puts the sequences numbered `piece` in the micro-batch with room that ends up with the least work.

        They would add `tokens[i]` and `work[i]` to micro-batch i.
        """
        has_room = (self._tokens + tokens <= self._budget) & (self._keys + keys <= self._key_budget)
        costs = np.where(has_room | (self._tokens == 0), self.work + work, np.inf)[: self._open]
        chosen = int(costs.argmin()) if np.isfinite(costs).any() else self._open
        self._bin_of[piece] = chosen
        self._tokens[chosen] += tokens[chosen]
        self._keys[chosen] += keys
        self.work[chosen] += work[chosen]
        if chosen == self._open:
            self._open += self._ranks
            self._tokens, self._keys, self.work = np.pad(
                [self._tokens, self._keys, self.work], ((0, 0), (0, self._ranks))
            )

    def pieces(self) -> list[list[int]]:
        return [np.flatnonzero(self._bin_of == number).tolist() for number in range(len(self.work))]


def _distribute(members: Sequence[list[int]], works: Sequence[float], ranks: int) -> Plan:
    """Deals micro-batches in rounds of one per rank, giving the heaviest to the rank with the least work so far."""
    heaviest_first = sorted((number for number, held in enumerate(members) if held), key=lambda number: -works[number])
    plan: Plan = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(heaviest_first), ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, number in itertools.zip_longest(lightest_first, heaviest_first[start : start + ranks]):
            plan[rank].append([] if number is None else members[number])
            loads[rank] += 0 if number is None else works[number]
    return plan
