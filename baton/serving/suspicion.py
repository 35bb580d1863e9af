"""What is done about a request that was on a replica when the replica, or its engine, died.

One death does not tell the request that caused it from those beside it. So a suspect is not dropped: it is first kept
from the replicas that it has not yet been lost on, and then tried while no other suspect is.
"""

from collections.abc import Collection
from dataclasses import dataclass

from baton.v1 import rollout_pb2

# A request is refused once this many of its trials in a row have ended in a death.
MAX_FAILED_TRIALS = 2
# A trial lasts until the first token. After this many deaths, it lasts until the response ends.
DEATHS_BEFORE_WHOLE_TRIAL = 6


@dataclass(slots=True)
class Suspicion:
    """The deaths that one request has been present at, and what they mean for where it may run."""

    deaths: int = 0
    failed_trials: int = 0
    is_confined: bool = False
    needs_trial: bool = False
    # The replicas that ran at the first death and have not died under this request. None before that, or once lifted.
    _spared: set[str] | None = None

    @property
    def is_guilty(self) -> bool:
        return self.failed_trials >= MAX_FAILED_TRIALS

    def note_death(self, replica: str, fleet: Collection[str], was_on_trial: bool, is_likely_cause: bool) -> None:
        """`is_likely_cause` confines the request at once. Any other goes on freely after its first death."""
        self.deaths += 1
        if was_on_trial:
            self.failed_trials += 1
        if self._spared is None:
            self._spared = set(fleet)
        self._spared.discard(replica)
        if is_likely_cause or self.deaths > 1:
            self.is_confined = True
            self.needs_trial = True

    def note_token(self) -> None:
        if self.deaths < DEATHS_BEFORE_WHOLE_TRIAL:
            self.needs_trial = False
            self.failed_trials = 0

    def allows(self, replica: str) -> bool:
        return not (self.is_confined and self._spared and replica in self._spared)

    def lift_confinement(self) -> None:
        """Allows any replica until the next death."""
        self._spared = None


def is_same_work(first: rollout_pb2.GenerateRequest, second: rollout_pb2.GenerateRequest) -> bool:
    """Returns whether two requests differ only as the samples of one prompt do."""
    return _work_of(first) == _work_of(second)


def _work_of(request: rollout_pb2.GenerateRequest) -> rollout_pb2.GenerateRequest:
    work = rollout_pb2.GenerateRequest()
    work.CopyFrom(request)
    work.ClearField("request_id")
    work.ClearField("session_id")
    work.ClearField("min_version")
    work.sampling_params.ClearField("seed")
    return work
