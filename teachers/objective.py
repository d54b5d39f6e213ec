"""The regression loss that both kinds of teacher use."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import MaskedBatch
from ..models.objectives import Objective
from ..models.transformer import Tokens
from ..util.seeds import Ints


class DistillationTargets(NamedTuple):
    """The visible patches that have a target, and those targets."""

    patch_indices: Tensor  # [count]: indices into the visible patches
    vectors: Any  # int8 [count, dims]

    @classmethod
    def from_parts(cls, parts: list[tuple[Ints, np.ndarray]], dims: int) -> Self:
        """Concatenate pairs of patch indices and vectors, of which there may be none."""
        empty = np.zeros(0, np.int64), np.zeros((0, dims), np.int8)
        return cls(*(torch.from_numpy(np.concatenate(column)) for column in zip(empty, *parts, strict=True)))


class DistillationLoss(Objective):
    """Mean squared error between a linear projection of each visible patch and its target, whose mean variance is 1.

    Args:
        name: The name of the loss, and the key of its targets in `batch.aligned`.
        weight: The weight of the loss.
        dim: The encoder's width.
        scale: [dims]: the factors that dequantize the int8 targets.
    """

    uses_decoder = False
    scale: Tensor

    def __init__(self, name: str, weight: float, dim: int, scale: Tensor) -> None:
        super().__init__(weight)
        self.name = name
        self.head = nn.Linear(dim, len(scale))
        self.register_buffer("scale", scale, persistent=False)

    def count(self, batch: MaskedBatch) -> int:
        """Return the number of visible patches that have a target."""
        return len(batch.aligned[self.name].patch_indices)

    def get_vectors(self, targets: DistillationTargets) -> Tensor:
        """Return the int8 targets [count, dims]."""
        return targets.vectors

    def forward(self, model: Any, batch: MaskedBatch, latent: Tokens) -> Tensor:
        targets = batch.aligned[self.name]
        predicted = self.head(latent.patches).index_select(0, targets.patch_indices).float()  # [count, dims]
        return (predicted - self.get_vectors(targets) * self.scale).square().mean(1).sum()
