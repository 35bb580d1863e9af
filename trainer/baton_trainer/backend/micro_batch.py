"""A micro-batch as the tensors of one forward pass.

Every index is worked out here, on the host, so that the pass itself never waits for the device.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from baton.model.prompts import Expanded, PromptEncoder
from baton.replay import KeptSets
from baton_trainer.backend import routes
from baton_trainer.backend.compiling import MIN_TOKENS
from baton_trainer.backend.device import to_device
from baton_trainer.backend.head import Targets
from baton_trainer.backend.model import TrainedModel
from baton_trainer.backend.packed_layout import PackedLayout
from baton_trainer.backend.packing import TokenSequence
from baton_trainer.types import Array, SegmentTokens, TokenBatch


@dataclass(frozen=True)
class ModelInput:
    """The model's keyword arguments for one pass, and where each sequence lies in them."""

    inputs: dict[str, Any]
    paths: list[Array]  # For each sequence, its tokens' indices in the flattened input.
    positions: range  # With context parallelism, this rank computes only this range of the flattened input.


class LayoutBuilder:
    """Lays sequences out for the model: packed with shared prefixes, or one a row."""

    def __init__(
        self, model: TrainedModel, prompts: PromptEncoder, device: torch.device, context_group: dist.ProcessGroup | None
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.device = device
        self.context_group = context_group

    def build(self, segments: Sequence[SegmentTokens], packed: bool) -> ModelInput:
        expanded: dict[tuple[bytes, ...], Expanded] = {}
        sequences = []
        prompts = []
        for segment in segments:
            key = (np.asarray(segment.prompt_ids).tobytes(), *segment.images)
            if key not in expanded:
                expanded[key] = self.prompts.expand(segment.prompt_ids.tolist(), segment.images)
            prompts.append(expanded[key])
            prompt_ids = np.array(expanded[key].token_ids)
            sequences.append(TokenSequence.of(prompt_ids, segment.response_ids, segment.images, self.prompts.image_id))
        layout = self._packed(sequences, prompts) if packed else self._in_rows(sequences, prompts)
        given = routes.laid_out(segments, layout.paths, layout.positions, self.device)
        if given is not None:
            layout.inputs["routes"] = given
        return layout

    def _packed(self, sequences: list[TokenSequence], prompts: list[Expanded]) -> ModelInput:
        shared = [0, *(later.shared_with(earlier) for earlier, later in itertools.pairwise(sequences))]
        paths = [np.arange(0)]
        size = 0
        with_images = []
        for sequence, prompt, start in zip(sequences, prompts, shared, strict=True):
            paths.append(np.concatenate([paths[-1][:start], np.arange(size, size + len(sequence) - start)]))
            size += len(sequence) - start
            if sequence.images and start <= sequence.image_tokens.start:
                with_images.append(prompt)
        rank, ranks = (self.context_group.rank(), self.context_group.size()) if self.context_group else (0, 1)
        # A dummy sequence of this length lets context-parallel ranks split the tokens evenly, and gives each enough.
        extra = max(-size % ranks, MIN_TOKENS * ranks - size)
        token_ids = np.concatenate([sequence.tokens[start:] for sequence, start in zip(sequences, shared, strict=True)])
        position_ids = [
            self._positions(sequence, prompt)[:, start:]
            for sequence, prompt, start in zip(sequences, prompts, shared, strict=True)
        ]
        axes = max(map(len, position_ids))
        joined = np.concatenate([np.broadcast_to(ids, (axes, ids.shape[1])) for ids in position_ids], 1)
        own = range(rank * (size + extra) // ranks, (rank + 1) * (size + extra) // ranks)
        inputs = self._inputs(np.pad(token_ids, (0, extra))[None, own], with_images)
        own_ids = np.pad(joined, ((0, 0), (0, extra)))[:, own]
        inputs["position_ids"] = to_device(own_ids if axes == 1 else own_ids[:, None], self.device)
        query_counts = [*(len(sequence) - start for sequence, start in zip(sequences, shared, strict=True)), extra]
        with_dummy = [*paths[1:], np.arange(size, size + extra)]
        compiles = self.model.blocks.compiles
        inputs["packed_layout"] = PackedLayout(with_dummy, query_counts, self.device, self.context_group, compiles)
        return ModelInput(inputs, paths[1:], own)

    def _in_rows(self, sequences: list[TokenSequence], prompts: list[Expanded]) -> ModelInput:
        """Puts each sequence in its own row. The model is causal, so padding on the right needs no mask."""
        width = max(map(len, sequences))
        token_ids = np.stack([np.pad(sequence.tokens, (0, width - len(sequence))) for sequence in sequences])
        paths = [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
        return ModelInput(
            self._inputs(token_ids, [prompt for prompt in prompts if prompt.images]), paths, range(token_ids.size)
        )

    def _inputs(self, token_ids: Array, with_images: list[Expanded]) -> dict[str, Any]:
        inputs = {"input_ids": torch.from_numpy(token_ids).long()}
        if with_images:
            inputs |= self.prompts.image_inputs(with_images, inputs["input_ids"])
        return {name: to_device(tensor, self.device) for name, tensor in inputs.items()}

    def _positions(self, sequence: TokenSequence, prompt: Expanded) -> Array:
        """Returns position ids as [axes, tokens]. Some vision models have axes for time, row and column."""
        body = self.model.model.base_model
        if not (sequence.images and hasattr(body, "get_rope_index")):
            return np.arange(len(sequence))[None]
        token_ids = torch.tensor([prompt.token_ids])
        of_prompt = body.get_rope_index(token_ids, **self.prompts.image_inputs([prompt], token_ids))[0][:, 0].numpy()
        following = of_prompt.max() + 1 + np.arange(len(sequence) - sequence.prompt_length)
        return np.concatenate([of_prompt, np.tile(following, (len(of_prompt), 1))], 1)


class MicroBatch:
    """One pass's inputs and targets. It turns the pass's outputs back into a value for each response token."""

    def __init__(self, batch: TokenBatch, builder: LayoutBuilder, packed: bool) -> None:
        """If the batch has a `loss_mask`, no log-probs are computed for the tokens that it masks."""
        self.size = int(batch.offsets[-1])
        if not len(batch):
            batch = _filler(batch)
        self._batch = batch
        self._device = builder.device
        self._context_group = builder.context_group
        layout = builder.build(batch.segments, packed)
        self.layout = layout
        counts = np.diff(batch.offsets)
        # The position before a response token predicts it.
        positions = np.concatenate([path[-count:] for path, count in zip(layout.paths, counts, strict=True)])
        self._mask = batch.columns.get("loss_mask", np.ones(len(positions), bool))
        self.predicting_positions = len(np.unique(positions[self._mask]))  # On all context-parallel ranks together.
        scored = np.flatnonzero(
            self._mask & (layout.positions.start <= positions) & (positions < layout.positions.stop)
        )
        self._token_ids = np.concatenate([segment.response_ids for segment in batch.segments], dtype=np.int64)
        own_positions = positions[scored] - layout.positions.start
        model = builder.model
        scored_ids = self._token_ids[scored]
        kept = _kept_sets_of(batch, scored)
        self.targets = Targets(own_positions, scored_ids, len(model.bans), model.blocks.compiles, self._device, kept)
        self._scored = to_device(scored, self._device)
        self._is_token = np.arange(counts.max()) < counts[:, None]
        self._cells = to_device(np.flatnonzero(self._is_token), self._device)

    def column(self, outputs: torch.Tensor) -> torch.Tensor:
        """Returns one value per response token. Values from other context-parallel ranks have no gradient."""
        column = outputs.new_zeros(len(self._mask)).index_copy(0, self._scored, outputs)
        if self._context_group is None:
            return column
        whole = column.detach().clone()
        dist.all_reduce(whole, group=self._context_group)
        return whole.index_copy(0, self._scored, outputs)

    def padded(self, outputs: torch.Tensor) -> torch.Tensor:
        table = outputs.new_zeros(self._is_token.size).index_copy(0, self._cells, self.column(outputs))
        return table.view(self._is_token.shape)

    def padded_columns(self) -> dict[str, torch.Tensor]:
        """Returns the batch's per-token arrays as [sequences, response tokens]. Masked values, even NaN, become 0."""
        tables = {}
        for name, column in (self._batch.columns | {"token_ids": self._token_ids}).items():
            table = np.zeros(self._is_token.shape, column.dtype)
            table[self._is_token] = np.where(self._mask, column, column.dtype.type(0))
            tables[name] = to_device(table, self._device)
        return tables


def _kept_sets_of(batch: TokenBatch, tokens: Array) -> KeptSets | None:
    """Returns the sets of the response tokens that have these indices in the batch, which are in rising order."""
    if all(segment.kept_sets is None for segment in batch.segments):
        return None
    parts = [segment.kept_sets or KeptSets.whole(len(segment.response_ids)) for segment in batch.segments]
    sets = KeptSets.joined(parts)
    is_wanted = np.zeros(len(sets.sizes), bool)
    is_wanted[tokens] = True
    return KeptSets(sets.sizes[tokens], sets.token_ids[is_wanted.repeat(sets.sizes)])


def _filler(empty: TokenBatch) -> TokenBatch:
    """Returns a batch of one masked token, because an idle rank must still join the collectives."""
    token = np.zeros(1, np.int32)
    return TokenBatch(
        [SegmentTokens(token, token)], {name: np.zeros(1, column.dtype) for name, column in empty.columns.items()}
    )
