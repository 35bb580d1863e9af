"""Validates a client's samples and collects them in a `TokenBatch`. An error names the bad sample."""

from collections.abc import Sequence

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from baton.errors import BatonError, Code, invalid
from baton.model import pretrained
from baton.model.prompts import PromptEncoder
from baton.replay import KeptSets, Routes
from baton.runtime.limits import limits
from baton.v1 import trainer_pb2
from baton_trainer.algorithms import objectives
from baton_trainer.backend.service.checks import refusing
from baton_trainer.types import Array, Loss, SegmentTokens, TokenBatch


class BatchReader:
    """Collects the parts of one call's batch."""

    def __init__(self, prompts: PromptEncoder, max_model_len: int | None) -> None:
        self._prompts = prompts
        self._vocab_size = prompts.config.get_text_config().vocab_size
        # vLLM's `max_model_len` may exceed the model's stated context, and such rollouts must still be accepted.
        stated = pretrained.context_length(prompts.config)
        self._context = max(stated, max_model_len or 0) if stated else None
        self._segments: list[SegmentTokens] = []
        self._columns: list[dict[str, Array]] = []
        self._images: list[bytes] = []
        self._prompt_lengths: dict[tuple[bytes, ...], int] = {}
        self._bytes = 0

    def add_part(self, part: trainer_pb2.BatchPart) -> None:
        self._bytes += part.ByteSize()
        if self._bytes > limits().batch_megabytes * 2**20:
            message = f"the batch is over the limit of {limits().batch_megabytes:g} MB (BATON_MAX_BATCH_MEGABYTES)"
            raise BatonError(message, Code.TOO_LARGE)
        self._images += part.images
        for sample in part.samples:
            with refusing(f"sample {len(self._segments)}: "):
                self._columns.append(_columns_of(sample))
                self._segments.append(self._segment_of(sample))

    def to_score(self) -> TokenBatch:
        if not self._segments:
            raise invalid("samples: there are none")
        return TokenBatch.of(self._segments)

    def to_train(self, loss: Loss) -> TokenBatch:
        """Returns a batch to train on. All samples must have the same per-token fields, except for `loss_mask`."""
        batch = self.to_score()
        names = dict.fromkeys(objectives.required_columns(loss))
        for segment, own in zip(self._segments, self._columns, strict=True):
            own["loss_mask"] = own["loss_mask"] != 0 if "loss_mask" in own else np.ones(len(segment.response_ids), bool)
            names |= dict.fromkeys(own)
        for index, (segment, own) in enumerate(zip(self._segments, self._columns, strict=True)):
            lacking = [name for name in names if name not in own]
            if lacking:
                raise invalid(
                    f"sample {index}: {lacking[0]} has 0 values for {len(segment.response_ids)} response tokens"
                )
        batch = batch.with_columns(**{name: np.concatenate([own[name] for own in self._columns]) for name in names})
        if "loss_weights" in names:
            return batch
        return batch.with_columns(
            loss_weights=objectives.loss_weights(batch, np.arange(len(batch)), loss.config.average)
        )

    def _segment_of(self, sample: trainer_pb2.Sample) -> SegmentTokens:
        if not sample.prompt_ids or not sample.response_ids:
            raise ValueError("it needs both prompt_ids and response_ids")
        if any(index >= len(self._images) for index in sample.image_indices):
            raise ValueError(f"it names image {max(sample.image_indices)}, but {len(self._images)} have been sent")
        prompt = np.array(sample.prompt_ids[:])
        response = np.array(sample.response_ids[:])
        largest = max(prompt.max(), response.max())
        if largest >= self._vocab_size:
            raise ValueError(f"token id {largest} is outside the vocabulary of {self._vocab_size}")
        if np.isin(response, list(self._prompts.placeholder_ids)).any():
            raise ValueError("its response holds an image placeholder")
        images = tuple(self._images[index] for index in sample.image_indices)
        routes = Routes.from_message(sample.routes) if sample.HasField("routes") else None
        kept_sets = KeptSets.from_message(sample.kept_sets) if sample.HasField("kept_sets") else None
        if kept_sets is not None:
            self._check_kept_sets(kept_sets, response)
        segment = SegmentTokens(prompt.astype(np.int32), response.astype(np.int32), images, routes, kept_sets)
        key = (np.asarray(segment.prompt_ids).tobytes(), *images)
        if key not in self._prompt_lengths:
            self._prompt_lengths[key] = len(self._prompts.expand(prompt.tolist(), images).token_ids)
        length = self._prompt_lengths[key] + len(response)
        if self._context and length > self._context:
            raise ValueError(f"its {length} tokens exceed the context of {self._context}")
        return segment

    def _check_kept_sets(self, sets: KeptSets, response: Array) -> None:
        if len(sets.sizes) != len(response):
            raise ValueError(f"kept_sets has {len(sets.sizes)} sets for {len(response)} response tokens")
        if sets.token_ids.min(initial=0) < 0 or sets.token_ids.max(initial=0) >= self._vocab_size:
            raise ValueError(f"kept_sets names a token outside the vocabulary of {self._vocab_size}")
        owners = sets.owners()
        if len(np.unique(owners * self._vocab_size + sets.token_ids)) < len(owners):
            raise ValueError("kept_sets has a set that names a token twice")
        if np.count_nonzero(sets.token_ids == response[owners]) < np.count_nonzero(sets.sizes):
            raise ValueError("kept_sets has a set without its own token")


def _columns_of(sample: trainer_pb2.Sample) -> dict[str, Array]:
    # protobuf would drop such a field in silence, and it might be a mask.
    if len(UnknownFieldSet(sample)):
        raise ValueError("it has a field that this trainer does not know; send per-token values in `columns`")
    columns = {name: np.frombuffer(data, "<f4") for name, data in sample.columns.items()}
    for name, column in columns.items():
        if len(column) != len(sample.response_ids):
            raise ValueError(f"{name} has {len(column)} values for {len(sample.response_ids)} response tokens")
    return columns


def rows_of(batch: TokenBatch, column: Array, segments: Sequence[int]) -> trainer_pb2.PerToken:
    rows = [column[batch.offsets[index] : batch.offsets[index + 1]].tolist() for index in segments]
    return trainer_pb2.PerToken(rows=[trainer_pb2.PerToken.Row(values=row) for row in rows])
