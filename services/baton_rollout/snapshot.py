"""A snapshot is one version of the weights, and a slot is the shared-memory buffer that holds it."""

from dataclasses import dataclass

from baton.v1 import weights_pb2
from baton.weights.snapshot import delta
from baton.weights.snapshot.buffers import SharedBuffer
from baton.weights.snapshot.layout import Extent, Layout


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One version of the weights, verified against the sender's digests. Its slot is not written while it is held."""

    info: weights_pb2.SnapshotInfo
    layout: Layout
    digest: str
    slot: SharedBuffer
    # What changed since the previous snapshot, for each byte range that arrived as a delta.
    changes: dict[Extent, delta.Changes]

    def damage(self) -> str | None:
        """Hashes the slot again, and says what has changed in it since it was sealed."""
        expected = self.layout.digests_in(self.info)
        for extent, digest in self.layout.digests_of(self.slot.array, list(expected)).items():
            if digest != expected[extent]:
                name = self.layout.specs[extent.tensor].name
                return f"tensor {name!r} of version {self.info.version} has changed since it was verified"
        return None
