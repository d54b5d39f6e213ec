"""Pooling of patch features into contextual word vectors. Dropout is a function of the samples' seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import Batch, Segments, average_spans, compute_offsets, compute_segment_indices, to_device
from ...models.layers import Linear
from ...util.seeds import Ints, Seeds, draw_uniform, hash_seeds
from ..task import Window

DROPOUT = 0.2
WORD_MASK_PROBABILITY = 0.1


class WordLayout(NamedTuple):
    """The segmentation of a batch's patches into words, and of its words into sentences."""

    patch_counts: Ints  # [words]
    word_counts: Ints  # [sentences]

    @classmethod
    def from_windows(cls, windows: Sequence[Window]) -> "WordLayout":
        """Return the layout of a batch that packs `windows` in order."""
        patch_counts = [window.positions for window in windows]
        return cls(np.concatenate(patch_counts), np.array(list(map(len, patch_counts))))

    @property
    def spans(self) -> Ints:
        """The start and stop of each word's patches, as [words, 2]."""
        return np.stack([compute_offsets(self.patch_counts), self.patch_counts.cumsum()], 1)

    def derive_seeds(self, batch: Batch) -> Seeds:
        """Return a seed for each word, from its sample's seed and its position in the sentence."""
        sentence_indices, positions = compute_segment_indices(self.word_counts)
        return hash_seeds(batch.keys[batch.sample_indices][sentence_indices], positions)


def mask_words(batch: Batch, layout: WordLayout, seeds: Seeds) -> Batch:
    """Set the patches of random words to zero, so that their labels must be predicted from the context."""
    masked = (draw_uniform(seeds) < WORD_MASK_PROBABILITY).repeat(layout.patch_counts)
    return batch._replace(patches=batch.patches.masked_fill(to_device(masked, batch.patches.device)[:, None], 0))


def apply_dropout(x: Tensor, seeds: Seeds | None, layer_id: int) -> Tensor:
    """Apply dropout to `x` [words, dim], unless `seeds` [words] is None. Each `layer_id` has an independent mask."""
    if seeds is None:
        return x
    hashes = hash_seeds(hash_seeds(seeds, layer_id)[:, None], np.arange(math.ceil(x.shape[1] / 8)))
    random_bytes = hashes.view(np.uint8)[:, : x.shape[1]]
    threshold = round(256 * DROPOUT)
    return x * to_device(random_bytes >= threshold, x.device) * (256 / (256 - threshold))


class WordConvBlock(nn.Module):
    """A residual convolution over each word and its two neighbors, which does not cross sentence boundaries."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.fc1 = Linear(3 * dim, dim)
        self.fc2 = Linear(dim, dim)

    def forward(self, x: Tensor, is_first: Tensor, seeds: Seeds | None, layer_id: int) -> Tensor:
        """Transform `x` [words, dim], where `is_first` [words, 1] marks the first word of each sentence."""
        words = self.norm(x)
        left = words.roll(1, 0).masked_fill(is_first, 0)
        right = words.masked_fill(is_first, 0).roll(-1, 0)
        return x + self.fc2(apply_dropout(F.gelu(self.fc1(torch.cat([left, words, right], 1))), seeds, layer_id))


class WordContext(nn.Module):
    """Projects the mean, first and last patch of each word to a vector, and mixes neighboring words.

    The encoder's positions count patches, so only these layers know distances in words.
    """

    def __init__(self, dim: int, depth: int) -> None:
        super().__init__()
        self.proj = Linear(3 * dim, dim)
        self.blocks = nn.ModuleList(WordConvBlock(dim) for _ in range(depth))
        self.norm = nn.LayerNorm(dim)

    def forward(self, patches: Tensor, layout: WordLayout, sentences: Segments, seeds: Seeds | None) -> Tensor:
        """Return word vectors [words, dim] for `patches` [patches, dim]. `seeds` [words] enables dropout."""
        spans = layout.spans
        first = patches.index_select(0, to_device(spans[:, 0], patches.device))
        last = patches.index_select(0, to_device(spans[:, 1] - 1, patches.device))
        x = self.proj(apply_dropout(torch.cat([average_spans(patches, spans), first, last], 1), seeds, -1))
        is_first = (sentences.compute_positions() == 0)[:, None]
        for layer_id, block in enumerate(self.blocks):
            x = block(x, is_first, seeds, layer_id)
        return apply_dropout(self.norm(x), seeds, -2)
