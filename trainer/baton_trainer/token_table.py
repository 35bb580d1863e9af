"""Between the trainer's samples and the algorithms' tensors.

A tensor has a row for each trajectory, and in it only the tokens that the policy sampled. So a trajectory counts
once in a baseline however many segments it has, and no algorithm meets a tool's output.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from baton import Sample
from baton_trainer.environments.trajectory import Trajectory


class TokenTable:
    def __init__(self, trajectories: Sequence[Trajectory]) -> None:
        segments = [(row, segment) for row, each in enumerate(trajectories) for segment in each.segments]
        self.rows = [row for row, _ in segments]  # Each sample's trajectory.
        self.lengths = torch.tensor([each.length for each in trajectories])
        self.mask = torch.arange(int(self.lengths.max())) < self.lengths[:, None]
        self._places = [torch.tensor(segment.sampled) for _, segment in segments]
        self.samples = [
            Sample(each.prompt_ids, each.response_ids, each.log_probs, images=each.images) for _, each in segments
        ]
        if any(len(places) < len(each.response_ids) for places, each in zip(self._places, self.samples, strict=True)):
            self.samples = self.with_column(self.samples, "loss_mask", self.mask)

    def gather(self, per_sample: Sequence[Sequence[float]]) -> torch.Tensor:
        """From a value for each response token of each sample."""
        pairs = zip(per_sample, self._places, strict=True)
        sampled = torch.cat([torch.tensor(values, dtype=torch.float32)[places] for values, places in pairs])
        return pad_sequence(list(sampled.split(self.lengths.tolist())), batch_first=True)

    def with_column(self, samples: Sequence[Sample], name: str, table: torch.Tensor) -> list[Sample]:
        """The samples with `name` set from a tensor. Masked tokens get 0."""
        parts = table[self.mask].split([len(places) for places in self._places])
        return [
            replace(sample, **{name: part.new_zeros(len(sample.response_ids)).index_put((places,), part).tolist()})
            for sample, places, part in zip(samples, self._places, parts, strict=True)
        ]
