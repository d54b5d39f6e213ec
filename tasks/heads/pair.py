"""The head that compares two separately encoded texts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batch import Segments

MATCH_THRESHOLDS = (0.4, 0.6, 0.8)
"""The cosine similarities above which two words count as a match."""
FEATURE_SCALE = 4.0
"""Scales cosines and fractions to about the range of the other features."""
VECTOR_WEIGHT = 0.5
"""Slows the learning of the many vector features, which can overfit a small training set."""


class PairHead(nn.Module):
    """Predicts from the texts' pooled vectors, and from how many words of each text have a match in the other."""

    def __init__(self, dim: int, outputs: int) -> None:
        super().__init__()
        self.importance = nn.Linear(dim, 1, bias=False)
        self.from_cosine = nn.Linear(1, outputs)
        self.from_matches = nn.Linear(1 + 2 * (len(MATCH_THRESHOLDS) + 3), outputs)
        self.from_vectors = nn.Linear(4 * dim, outputs, bias=False)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    @torch.no_grad()
    def fit_cosine(self, pooled: Tensor, targets: Tensor) -> None:
        """Initialize the head by ridge regression of `targets` [pairs] on the cosines of `pooled` [2 * pairs, dim]."""
        cosines = compute_cosine_feature(pooled)[:, 0]
        centered = cosines - cosines.mean()
        slope = (centered * targets).mean() / (centered.square().mean() + 0.1)
        for layer in (self.from_cosine, self.from_matches):
            layer.weight[0, 0] = slope
            layer.bias[0] = -slope * cosines.mean()

    def forward(self, pooled: Tensor, words: Tensor, texts: Segments) -> tuple[Tensor, Tensor]:
        """Return the outputs [pairs, outputs], and the outputs that the cosine alone predicts.

        Args:
            pooled: [2 * pairs, dim]. Texts 2i and 2i + 1 are pair i.
            words: [words, dim], the word vectors of all texts.
            texts: The segments of `words`, one for each text.
        """
        first = pooled[0::2]
        second = pooled[1::2]
        cosine = compute_cosine_feature(pooled)
        vectors = VECTOR_WEIGHT * torch.cat([first, second, (first - second).abs(), first * second], 1)
        matches = torch.cat([cosine, *self.compute_match_features(words, texts)], 1)
        return self.from_matches(matches) + self.from_vectors(vectors), self.from_cosine(cosine)

    def compute_match_features(self, words: Tensor, texts: Segments) -> tuple[Tensor, Tensor]:
        """Return the coverage features [pairs, features] of the first texts and of the second texts."""
        directions, valid = texts.pad(F.normalize(words))  # [texts, words, dim] and [texts, words]
        weights = texts.pad(self.importance(words))[0][..., 0].masked_fill(~valid, -torch.inf).softmax(1)
        cosines = directions[0::2] @ directions[1::2].mT  # [pairs, the first's words, the second's words]
        cosines = cosines.masked_fill(~(valid[0::2, :, None] & valid[1::2, None, :]), -1)
        first = compute_coverage(cosines.amax(2), weights[0::2], valid[0::2])
        second = compute_coverage(cosines.amax(1), weights[1::2], valid[1::2])
        return first, second


def compute_cosine_feature(pooled: Tensor) -> Tensor:
    """Return the centered and scaled cosine similarity [pairs, 1] of `pooled` [2 * pairs, dim]."""
    return FEATURE_SCALE * (F.cosine_similarity(pooled[0::2], pooled[1::2])[:, None] - 0.5)


def compute_coverage(best: Tensor, weights: Tensor, valid: Tensor) -> Tensor:
    """Return one side's features [pairs, features] from each word's `best` cosine to the other side [pairs, words]."""
    matched = torch.stack([best, *(torch.sigmoid(10 * (best - threshold)) for threshold in MATCH_THRESHOLDS)], 2)
    fractions = (weights[..., None] * matched).sum(1)
    length = valid.sum(1, keepdim=True)
    unmatched = (1 - fractions[:, 2:3]) * length
    # The offsets center each feature for sentences.
    return torch.cat([FEATURE_SCALE * (fractions - 0.5), length.log() - 3, unmatched.log1p() - 2], 1)
