"""A simulated vLLM: its scheduler and its KV cache, in blocks. A tick gives each running request one block.

Requests start in order of arrival, while the cache has room for their prompts. When the cache runs out, the request
that started last is preempted. Freed blocks stay cached until they are needed, the least recently used first, so a
preempted request and an agent's next turn compute only what was evicted.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass

from benchmarks.simulation.node import NodeCosts
from benchmarks.simulation.workloads import BLOCK

CacheKey = tuple[str, int]


@dataclass(eq=False, slots=True)
class Sequence:
    """One attempt. Its context is its group's prompt, which is shared, and then its sample's own blocks.

    While it runs, its counts are those of the tick `counted_at`.
    """

    attempt: int
    row: int
    sample: int
    prompt: int
    own: int
    left: int
    generated: int = 0
    counted_at: int = 0


@dataclass
class EngineCounts:
    """Sums over the time that an engine has run."""

    decode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    preemptions: int = 0


class BlockEngine:
    """Holds the running and the waiting requests, and says how long each tick takes."""

    def __init__(self, costs: NodeCosts, counts: EngineCounts) -> None:
        self.running: dict[int, Sequence] = {}
        self.waiting: deque[Sequence] = deque()
        self.generated = 0  # By the running and the waiting requests.
        self._costs = costs
        self._counts = counts
        self._ticks = 0
        self._ending: defaultdict[int, list[Sequence]] = defaultdict(list)  # The running requests, by their last tick.
        self._used = 0
        self._context = 0  # As `_used`, but a prompt counts for each request that reads it.
        self._readers = Counter[int]()  # How many running requests share each row's prompt.
        self._cached: OrderedDict[CacheKey, int] = OrderedDict()  # Blocks that no running request holds.
        self._cached_total = 0
        # Those of the tick that is under way.
        self._decode_seconds = 0.0
        self._prefill_seconds = 0.0

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def begin_tick(self) -> float:
        """Schedules the next tick, and returns its seconds."""
        self._prefill_seconds = 0.0
        if self._free >= 0:
            while self.waiting and len(self.running) < self._costs.batch_size and self._fits(self.waiting[0]):
                self._prefill_seconds += self._start(self.waiting.popleft())
        while self._free < 0:
            latest = next(reversed(self.running.values()))
            self._stop(latest)
            self.waiting.appendleft(latest)
            self._counts.preemptions += 1
        self._evict()
        self._decode_seconds = BLOCK * self._costs.serving.decode_seconds(len(self.running), BLOCK * self._context)
        return self._prefill_seconds + self._decode_seconds

    def end_tick(self) -> list[Sequence]:
        """Returns the requests that have ended."""
        self._counts.decode_seconds += self._decode_seconds
        self._counts.prefill_seconds += self._prefill_seconds
        self._ticks += 1
        self._used += len(self.running)
        self._context += len(self.running)
        self.generated += len(self.running)
        ended = list(self._ending.get(self._ticks, ()))
        for sequence in ended:
            self.remove(sequence.attempt)
        return ended

    def remove(self, attempt: int) -> None:
        if attempt in self.running:
            sequence = self.running[attempt]
            self._stop(sequence)
        else:
            sequence = next((waiting for waiting in self.waiting if waiting.attempt == attempt), None)
            if sequence is None:
                return
            self.waiting.remove(sequence)
        self.generated -= sequence.generated

    def sequences(self) -> list[Sequence]:
        """Returns every request, with its counts up to date."""
        for sequence in self.running.values():
            self._update(sequence)
        return [*self.running.values(), *self.waiting]

    def forget_generated(self) -> None:
        self.generated = 0
        for sequence in self.sequences():
            sequence.generated = 0

    @property
    def _free(self) -> int:
        """The blocks that are left once each running request has its next."""
        return self._costs.cache_blocks - self._used - len(self.running)

    def _fits(self, sequence: Sequence) -> bool:
        prompt = 0 if self._readers[sequence.row] else sequence.prompt
        return prompt + sequence.own < self._free

    def _start(self, sequence: Sequence) -> float:
        """Returns the seconds of its prefill."""
        known = sequence.prompt
        if not self._readers[sequence.row]:
            known = self._take_cached(("prompt", sequence.row))
            self._used += sequence.prompt
        own = min(self._take_cached(("sample", sequence.sample)), sequence.own)
        if known == sequence.prompt:
            known += own
        self._readers[sequence.row] += 1
        self._used += sequence.own
        self._context += sequence.prompt + sequence.own
        self.running[sequence.attempt] = sequence
        sequence.counted_at = self._ticks
        self._ending[self._ticks + sequence.left].append(sequence)
        new = sequence.prompt + sequence.own - known
        return self._costs.serving.prefill_seconds(BLOCK * new, BLOCK * known) if new else 0.0

    def _update(self, sequence: Sequence) -> None:
        grown = self._ticks - sequence.counted_at
        sequence.own += grown
        sequence.generated += grown
        sequence.left -= grown
        sequence.counted_at = self._ticks

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence.attempt]
        self._ending[sequence.counted_at + sequence.left].remove(sequence)
        self._update(sequence)
        self._context -= sequence.prompt + sequence.own
        self._keep_cached(("sample", sequence.sample), sequence.own)
        self._readers[sequence.row] -= 1
        if not self._readers[sequence.row]:
            self._keep_cached(("prompt", sequence.row), sequence.prompt)

    def _keep_cached(self, key: CacheKey, blocks: int) -> None:
        self._used -= blocks
        self._cached[key] = blocks
        self._cached_total += blocks

    def _take_cached(self, key: CacheKey) -> int:
        blocks = self._cached.pop(key, 0)
        self._cached_total -= blocks
        return blocks

    def _evict(self) -> None:
        """A sequence loses its last blocks first."""
        while self._cached_total > self._free:
            key = next(iter(self._cached))
            evicted = min(self._cached[key], self._cached_total - self._free)
            self._cached[key] -= evicted
            self._cached_total -= evicted
            if not self._cached[key]:
                del self._cached[key]
