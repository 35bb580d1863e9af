"""What goes into a snapshot: the whole model, or a LoRA adapter alone where every replica can apply it.

Every rank makes the same calls.
"""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from baton.errors import BatonError, Code
from baton.weights import ranks
from baton.weights.capturing import lora
from baton.weights.capturing.capture import ShardsFor
from baton.weights.capturing.checksum import bit_sums, checksum
from baton.weights.capturing.sources import Shard, TensorReader, Weights
from baton.weights.sending.sender import UpdateSender
from baton.weights.snapshot.layout import Layout


class SnapshotContents:
    """Agrees with the replicas on a snapshot's tensors, and reads those tensors from the model."""

    def __init__(self, base_is_frozen: bool, warn: Callable[[str], None], lossy_merge: bool = False) -> None:
        self.served = Layout([])  # The tensors of the model that the replicas serve.
        self.layout = self.served  # The tensors to send: the same, or an adapter's.
        self._reader = TensorReader()
        self._base_is_frozen = base_is_frozen
        self._warn = warn
        self._lossy_merge = lossy_merge
        self._base_checksum = ""
        self._why_merged = ""
        self._warned_of = ""

    def negotiate(self, model: Weights, sending: UpdateSender) -> None:
        """Chooses the tensors to send: only the LoRA adapter if every replica can apply it, else the whole model."""
        served = sending.served
        if self.served.digest != served.digest:
            self._reader = TensorReader({name: served.specs[index].shape for name, index in served.index.items()})
        if not self._base_is_frozen or self.served.digest != served.digest:
            self._base_checksum = ""
        try:
            self.layout = self._agreed_adapter(model, sending) or served
            self._why_merged = ""
        except lora.MustMerge as cause:
            self._require_merge_allowed(model, served, cause)
            self.layout = served
            self._why_merged = str(cause)
        self.served = served

    def shards_of(self, model: Weights) -> ShardsFor:
        if self.layout.base_checksum:
            return lambda writers: self._reader.read_shards(self._reader.read_adapter(model), None, writers)
        dtype = self.layout.float_dtype
        should_warn = self._why_merged not in ("", self._warned_of)
        loss = lora.MergeLoss(dtype or self.layout.specs[0].dtype) if should_warn else None

        def read_and_warn(shards: Iterator[Shard]) -> Iterator[Shard]:
            yield from shards
            if loss is not None and loss.share is not None:
                self._warned_of = self._why_merged
                if ranks.is_leader():
                    self._warn(f"the LoRA adapter is merged into the weights, and {loss}; {self._why_merged}")

        return lambda writers: read_and_warn(self._reader.read_shards(model, dtype, writers, loss))

    def _require_merge_allowed(self, model: Weights, served: Layout, cause: lora.MustMerge) -> None:
        """It goes by the dtype, since a new adapter changes nothing yet and so would show no loss."""
        if self._lossy_merge or not isinstance(model, nn.Module):
            return
        for name in sorted(self._reader.adapted_names(model) & served.index.keys()):
            dtype = served.specs[served.index[name]].dtype
            if dtype != torch.float32:
                raise BatonError(
                    f"the LoRA adapter would be merged into {str(dtype).removeprefix('torch.')} weights, which rounds "
                    f"part of it away, because {cause}; serve in float32 (rollout.dtype), or accept the loss with "
                    "update.lossy_merge (WeightPublisher's lossy_merge)",
                    Code.REFUSED,
                )

    def _agreed_adapter(self, model: Weights, sending: UpdateSender) -> Layout | None:
        adapter = self._reader.read_adapter(model)
        if not adapter:
            return None
        self._base_checksum = self._base_checksum or self._checksum_of_base(model, sending)
        layout = lora.adapter_layout(adapter, sending.served, self._base_checksum)
        for replica, reason in sending.expect(layout).items():
            sending.expect(sending.served)
            raise lora.MustMerge(f"replica {replica} cannot apply it: {reason}")
        return layout

    def _checksum_of_base(self, model: Weights, sending: UpdateSender) -> str:
        shards = self._reader.read_base_shards(model, sending.served.float_dtype)

        def sums() -> list[int]:
            with ranks.reading(shards, sending.note_progress) as noted:
                return bit_sums(sending.served, noted)

        return checksum(sending.served, ranks.on_each(sums))
