"""What the fleet demands of a replica's weights, and what a replica reports while it does not meet that."""

from dataclasses import dataclass

from baton.types import ReplicaState


@dataclass
class FleetDemands:
    """What the coordinator and the run have said of the weights that may be served. It holds in every state."""

    # The lowest version that may be served. It is None until the coordinator has answered.
    floor: int | None
    # The digest of the files that are version 0 to the fleet. It is empty until the coordinator has named it, and None
    # for a replica that stands alone.
    base_digest: str | None
    # Why a run has found that this replica computes wrongly, if it has.
    quarantine: str = ""

    def rejects_files(self, version: int, own_base_digest: str) -> bool:
        """Whether the replica would serve model files that are not the fleet's version 0."""
        if version or not self.base_digest or not own_base_digest:
            return False
        return own_base_digest != self.base_digest

    def reported_state(self, if_met: ReplicaState, version: int, own_base_digest: str) -> ReplicaState:
        """Returns `if_met`, or the state that says why the weights of `version` may not be served."""
        if if_met not in (ReplicaState.SERVING, ReplicaState.SLEEPING):
            return if_met
        if self.floor is None:
            return ReplicaState.STARTING
        if version < self.floor:
            return ReplicaState.CATCHING_UP
        if if_met is ReplicaState.SLEEPING:
            return if_met
        if not version and self.base_digest == "":
            return ReplicaState.STARTING
        if self.quarantine or self.rejects_files(version, own_base_digest):
            return ReplicaState.QUARANTINED
        return if_met
