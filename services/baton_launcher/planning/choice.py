"""Chooses a run's layout: of those that fit, the fastest, on no more GPUs than make a step faster."""

import functools
from collections.abc import Iterable, Iterator

from baton.weights.transports import needs_gpu
from baton_launcher.config.run_config import RunConfig
from baton_launcher.planning.fit import Fit, Hardware
from baton_launcher.planning.layouts import GpuLayout, OpenKeys, candidates
from baton_launcher.planning.step_time import StepTime
from baton_launcher.planning.workload import Workload

# More GPUs are taken only if a step would be longer by more than this share without them.
_WORTH_MORE_GPUS = 0.03
# The estimate of a rank's memory is a few percent off, so a layout that leaves this share of a GPU goes first.
_SPARE = 0.05


class Candidate:
    """One layout of a run, with its estimates. Raises ValueError if the hardware has no places for it."""

    def __init__(self, layout: GpuLayout, config: RunConfig, work: Workload, hardware: Hardware) -> None:
        self.layout = layout
        self.config = layout.applied_to(config)
        self.fit = Fit(self.config, work, hardware)
        self.shortages = self.fit.shortages
        self._work = work

    @functools.cached_property
    def seconds(self) -> float:
        """A step's time. Services that serve others take no steps, so for them all layouts are as fast."""
        return StepTime(self.config, self._work, self.fit).seconds if self._work.trains else 0

    @property
    def gpus(self) -> int:
        return len(self.fit.used_gpus)


def choose(config: RunConfig, work: Workload, hardware: Hardware, keys: OpenKeys) -> Candidate | None:
    """If no layout fits, returns the one that comes closest. Returns None if none can even be placed."""
    tried: list[Candidate] = []
    for tier in candidates(config, work, hardware, keys):
        placed = list(_placed(tier, config, work, hardware))
        fitting = [candidate for candidate in placed if not candidate.shortages]
        roomy = [candidate for candidate in fitting if candidate.fit.spare_in_training >= _SPARE]
        if fitting:
            return _fastest(roomy or fitting)
        tried += placed
    return _closest(tried) if tried else None


def any_fits(config: RunConfig, work: Workload, hardware: Hardware, keys: OpenKeys) -> bool:
    # The last tier has all layouts, and the later ones in it spread a model over more GPUs.
    layouts = reversed(candidates(config, work, hardware, keys)[-1])
    return any(not candidate.shortages for candidate in _placed(layouts, config, work, hardware))


def _placed(layouts: Iterable[GpuLayout], config: RunConfig, work: Workload, hardware: Hardware) -> Iterator[Candidate]:
    for layout in layouts:
        try:
            candidate = Candidate(layout, config, work, hardware)
        except ValueError:
            continue
        if not (candidate.fit.placement.shared and needs_gpu(config.update.transport)):
            yield candidate


def _fastest(fitting: list[Candidate]) -> Candidate:
    limit = (1 + _WORTH_MORE_GPUS) * min(candidate.seconds for candidate in fitting)
    as_fast = [candidate for candidate in fitting if candidate.seconds <= limit]
    return min(as_fast, key=lambda candidate: (candidate.gpus, candidate.seconds))


def _closest(lacking: list[Candidate]) -> Candidate:
    """A run starts in spite of a shortage that is not certain, so such a layout is the closer one."""

    def lack(candidate: Candidate) -> tuple[bool, float]:
        is_certain = any(shortage.is_certain for shortage in candidate.shortages)
        return is_certain, sum(shortage.missing for shortage in candidate.shortages)

    least = min(map(lack, lacking))
    return _fastest([candidate for candidate in lacking if lack(candidate) == least])
