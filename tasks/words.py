"""The base class of tagging and parsing: windows of whole words, and one vector for each word."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.batch import Batch, Segments, average_spans
from ..data.inputs import Input, Preprocessor
from ..data.labeled.examples import Columns, Example, ExampleSource, Prediction
from ..data.labeled.prose import find_compounds, tokenize
from ..data.labeled.sentences import read_labeled_sentences, read_unlabeled_sentences
from ..data.labeled.sources import Source
from ..data.sampler import split_by_token_budget
from ..models.encoder import Encoder
from ..util.seeds import Ints
from .heads.word_context import WordContext, WordLayout, mask_words
from .task import IGNORE_INDEX, LabelTask, Window
from .word_augment import Augmenter, WindowTransform, WordSplice

LABEL_SMOOTHING = 0.1
MANY_WORDS = 100_000
"""From this number of training words on, a small model does not overfit, and regularization only slows learning."""


@dataclass
class WordTask(LabelTask):
    """A task with one label for each word.

    Attributes:
        compounds: Hashes of the words that `tokenize` keeps whole although its rules would split them. If None,
            `convert_input` splits strings at whitespace instead.
        context_layers: The number of convolution blocks over the word vectors. With 0, a word's vector is the mean of
            its patches, and training uses no dropout, label smoothing or augmentation.
        many_words: Whether the training set has at least `MANY_WORDS` words, which disables dropout, word masking
            and `WordSplice`.
    """

    uses_pooling = False
    epoch_scale = 2.0
    distilled_lr_scale = 0.5
    has_trees: ClassVar[bool] = False  # whether a label is a dependency arc and not a tag

    compounds: list[str] | None = field(default_factory=list, kw_only=True)
    context_layers: int = field(default=2, kw_only=True)
    many_words: bool = field(default=False, kw_only=True)

    @staticmethod
    def fit_word_fields(examples: Sequence[Example]) -> dict[str, Any]:
        """Return `compounds` and `many_words` for the training `examples`, as keywords for a subclass's `fit`."""
        return {
            "compounds": find_compounds(example.input for example in examples),
            "many_words": sum(len(example.input) for example in examples) >= MANY_WORDS,
        }

    @classmethod
    def read(cls, source: Source, columns: Columns, labeled: bool = True) -> ExampleSource:
        """Read examples whose input is a list of words."""
        if labeled:
            return read_labeled_sentences(source, columns, cls.has_trees)
        return read_unlabeled_sentences(source, columns, tokenize, cls.has_trees)

    def read_inputs(self, source: Source, columns: Columns) -> ExampleSource:
        """Stream sentences to predict on, splitting raw text with this task's compounds."""
        return read_unlabeled_sentences(source, columns, self.tokenize, self.has_trees)

    def tokenize(self, text: str) -> list[str]:
        """Split a raw sentence into the words that get labels.

        Args:
            text: One sentence.

        Returns:
            Its words, split by treebank conventions, except for the compounds that the training file keeps whole.
        """
        return tokenize(text, self._compound_set)

    @cached_property
    def _compound_set(self) -> frozenset[str]:
        return frozenset(self.compounds or ())

    def convert_input(self, sample: Input) -> Input:
        """Return a string or a sequence of words as a list of words."""
        if isinstance(sample, str):
            return sample.split() if self.compounds is None else self.tokenize(sample)
        return list(sample) if isinstance(sample, tuple | np.ndarray) else sample

    def get_empty_prediction(self) -> Prediction:
        """Return the prediction for a sentence without visible text, which has no labels."""
        return Prediction([], [])

    @abstractmethod
    def build_output_layers(self, dim: int) -> nn.Module:
        """Return the task-specific layers that take word vectors of width `dim`."""

    @abstractmethod
    def encode_labels(self, target: Any, word_range: slice) -> Ints:
        """Return the label indices [words, columns] of the window that covers `word_range` of a sentence."""

    @abstractmethod
    def compute_word_loss(self, head: Any, vectors: Tensor, sentences: Segments, labels: Tensor) -> Tensor:
        """Return the loss summed over words, from their `vectors` [words, dim] and `labels` [words, columns]."""

    def head(self, dim: int) -> nn.Module:
        """Return the output layers, with a `WordContext` as their attribute `context`."""
        head = self.build_output_layers(dim)
        if self.context_layers:
            head.context = WordContext(dim, self.context_layers)
        return head

    def build_windows(self, example: Example, preprocessor: Preprocessor, limit: int) -> list[Window]:
        """Split a sentence between words into windows of at most `limit` patches, with encoded labels."""
        return [
            window._replace(target=example.target and self.encode_labels(example.target, word_range))
            for word_range, window in split_sentence(example.input, preprocessor, limit)
        ]

    def build_augmenter(self, windows: Sequence[Window], preprocessor: Preprocessor) -> Augmenter | None:
        """Return the composition of `build_transforms`, or None if the head has no context layers."""
        return Augmenter(self.build_transforms(windows, preprocessor)) if self.context_layers else None

    def build_transforms(self, windows: Sequence[Window], preprocessor: Preprocessor) -> list[WindowTransform]:
        """Return the augmentations, which draw their replacements from the training `windows`."""
        return [] if self.many_words else [WordSplice(windows, preprocessor.renderer)]

    def collate_targets(self, windows: Sequence[Window]) -> tuple[tuple[WordLayout, Tensor], int]:
        """Return the batch's word layout with its labels [words, columns], and the number of words with a loss."""
        labels = torch.from_numpy(np.concatenate([window.target for window in windows]))
        return (WordLayout.from_windows(windows), labels), int((labels[:, 0] != IGNORE_INDEX).sum())

    def compute_loss(self, encoder: Encoder, head: Any, batch: Batch, targets: tuple[WordLayout, Tensor]) -> Tensor:
        """Return the loss summed over the words of the batch."""
        layout, labels = targets
        vectors, sentences = self.encode_words(encoder, head, batch, layout)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.compute_word_loss(head, vectors, sentences, labels)

    def compute_label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the summed cross-entropy of `logits` [words, labels], with label smoothing."""
        smoothing = LABEL_SMOOTHING if self.context_layers else 0.0
        return F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="sum", label_smoothing=smoothing)

    def encode_words(self, encoder: Encoder, head: Any, batch: Batch, layout: WordLayout) -> tuple[Tensor, Segments]:
        """Return the word vectors [words, dim] in fp32, and their segmentation into sentences."""
        sentences = Segments.from_lengths(layout.word_counts, batch.patches.device)
        if not self.context_layers:
            return average_spans(encoder(batch).patches, layout.spans), sentences
        seeds = layout.derive_seeds(batch) if head.training and not self.many_words else None
        patches = encoder(batch if seeds is None else mask_words(batch, layout, seeds)).patches
        with torch.autocast(patches.device.type, enabled=False):  # few rows, whose number varies between batches
            return head.context(patches.float(), layout, sentences, seeds), sentences


def split_sentence(words: Sequence[str], preprocessor: Preprocessor, limit: int) -> Iterator[tuple[slice, Window]]:
    """Yield (word range, window) for windows of similar length, of at most `limit` patches.

    A window's `positions` are the patch counts of its words. A word that exceeds `limit` is truncated, and counted.
    """
    renderer = preprocessor.renderer
    words = list(words)
    lengths = np.array([renderer.length(word) for word in words], np.int64)
    too_long = lengths > limit
    for index in np.flatnonzero(too_long):
        words[index] = renderer.split(words[index], limit)[0]
        lengths[index] = renderer.length(words[index])
    patch_count = int(lengths.sum())
    window_count = max(1, math.ceil(patch_count / limit))
    balanced_limit = min(limit, math.ceil(patch_count / window_count) + int(lengths.max(initial=0)))
    for word_range in split_by_token_budget(lengths, balanced_limit):
        yield word_range, Window(words[word_range], None, lengths[word_range], int(too_long[word_range].sum()))


def format_word_in_context(words: Sequence[str], index: int) -> str:
    """Return the word `index` in brackets, with up to five words on each side, for the error report."""
    return " ".join([*words[max(0, index - 5) : index], f"[{words[index]}]", *words[index + 1 : index + 6]])
