"""The base class of tasks that accept pairs of texts, which are encoded on one strip or separately."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import Batch, Segments, compute_offsets, to_device
from ..data.inputs import Preprocessor
from ..data.labeled.examples import Example
from ..data.text.renderer import Renderer, Text
from ..models.encoder import Encoder
from ..util.seeds import Ints
from .heads.pair import PairHead
from .task import Task, Window

MAX_WORD_PATCHES = 10
PHRASE_CHUNK_PATCHES = 2
"""A "word" longer than `MAX_WORD_PATCHES` is a phrase in a script without spaces, and is matched in such chunks."""


class PairWords(NamedTuple):
    """The word boundaries of a batch of pairs. Texts 2i and 2i + 1 are pair i."""

    lengths: Ints  # [words], in patches
    counts: Ints  # [texts], the number of words

    @classmethod
    def from_windows(cls, windows: Sequence[Window]) -> "PairWords":
        """Concatenate the word lengths that `PairTask.build_windows` recorded."""
        texts = [lengths for window in windows for lengths in window.positions]
        return cls(np.concatenate(texts), np.array([len(lengths) for lengths in texts], np.int64))


@dataclass
class PairTask(Task):
    """A task with one result for each text, image or pair. Its head is linear, as in timm, unless `pairs_apart`."""

    default_case = "mark"
    distilled_lr_scale = 0.3  # the head is small, so the result depends on the encoder's word knowledge

    pairs_apart: bool = field(default=False, kw_only=True)  # encode each text alone, and compare them in a `PairHead`

    @property
    @abstractmethod
    def output_size(self) -> int:
        """The number of outputs of the head."""

    def head(self, dim: int) -> nn.Module:
        """Return a `PairHead` or a linear layer."""
        return PairHead(dim, self.output_size) if self.pairs_apart else nn.Linear(dim, self.output_size)

    def build_windows(self, example: Example, preprocessor: Preprocessor, limit: int) -> list[Window]:
        """Return the windows. With `pairs_apart`, their `positions` are the word lengths of each text."""
        windows = super().build_windows(example, preprocessor, limit)
        if not self.pairs_apart:
            return windows
        renderer = preprocessor.renderer
        return [
            window._replace(positions=[measure_words(text, renderer) for text in window.input]) for window in windows
        ]

    def collate_targets(self, windows: Sequence[Window]) -> tuple[Any, int]:
        """Return the targets, which include the word boundaries with `pairs_apart`, and their count."""
        targets, term_count = super().collate_targets(windows)
        return ((PairWords.from_windows(windows), targets) if self.pairs_apart else targets), term_count

    def compute_loss(self, encoder: Encoder, head: Any, batch: Batch, targets: Any) -> Tensor:
        """Return the summed loss. With `pairs_apart`, a second term trains the cosine similarity of `Model.embed`."""
        if not self.pairs_apart:
            return super().compute_loss(encoder, head, batch, targets)
        words, targets = targets
        outputs, cosine_outputs = compare_pairs(encoder, head, batch, words)
        return self.criterion(outputs, targets) + self.criterion(cosine_outputs, targets)

    def compute_outputs(self, encoder: Encoder, head: Any, batch: Batch, windows: Sequence[Window]) -> Sequence[Any]:
        """Return the head's output [output_size] for each window."""
        if not self.pairs_apart:
            return super().compute_outputs(encoder, head, batch, windows)
        return list(compare_pairs(encoder, head, batch, PairWords.from_windows(windows))[0].cpu().numpy())


def measure_words(text: Text, renderer: Renderer) -> Ints:
    """Return the patch count of each word, adding up to the text's. Boundaries within a patch are rounded."""
    text = renderer.normalize_case(text)
    words = text.split() if isinstance(text, str) else text
    ends = np.cumsum([renderer.length([word]) for word in words or [""]])  # as a list, a word gets no case mark
    edges = np.unique(np.append(0, np.rint(ends * renderer.length(text) / ends[-1]).astype(np.int64)))
    phrases = [(start, stop) for start, stop in pairwise(edges) if stop - start > MAX_WORD_PATCHES]
    chunk_edges = [np.arange(start, stop, PHRASE_CHUNK_PATCHES) for start, stop in phrases]
    return np.diff(np.unique(np.concatenate([edges, *chunk_edges])))


def compare_pairs(encoder: Encoder, head: PairHead, pairs: Batch, words: PairWords) -> tuple[Tensor, Tensor]:
    """Encode each text of `pairs` alone, and return the two results of `PairHead.forward`."""
    texts = split_pairs(pairs, words)
    tokens = encoder(texts)
    pooled = encoder.pool(tokens, texts)
    device = pooled.device
    with torch.autocast(device.type, enabled=False):  # bfloat16 is too imprecise for cosines
        word_vectors = Segments.from_lengths(words.lengths, device).mean(tokens.patches)
        return head(pooled.float(), word_vectors, Segments.from_lengths(words.counts, device))


def split_pairs(pairs: Batch, words: PairWords) -> Batch:
    """Return each strip as two samples without the separator patch. Both get the pair's drop path seed."""
    widths = np.add.reduceat(words.lengths, compute_offsets(words.counts))
    separator_indices = compute_offsets(pairs.segments.lengths) + widths[0::2]
    text_indices = np.delete(np.arange(len(pairs.patches)), separator_indices)
    patches = pairs.patches.index_select(0, to_device(text_indices, pairs.patches.device))
    grids = np.stack([np.ones_like(widths), widths], 1)
    return Batch.from_grids(patches, grids, np.arange(len(widths)), pairs.keys.repeat(2))
