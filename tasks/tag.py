"""Sequence tagging, such as part-of-speech tagging and named-entity recognition."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, zip_longest
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import Batch, Segments
from ..data.inputs import Preprocessor
from ..data.labeled.examples import Example, Prediction
from ..data.labeled.tag_schemes import (
    OUTSIDE,
    TRANSITION_RULES,
    extract_entities,
    is_entity_scheme,
    is_rule_followed,
    parse_tag,
)
from ..models.encoder import Encoder
from ..util.seeds import Ints
from .heads.word_context import WordLayout
from .task import ErrorRecord, Window, build_label_set
from .word_augment import EntitySwap, WindowTransform
from .words import WordTask, format_word_in_context


@dataclass
class Tag(WordTask):
    """Predicts one tag for each word. Decoding enforces the transition rules that the training file follows.

    Attributes:
        strict_bio: Whether every entity starts with B or S.
        strict_ends: Whether every entity ends with E or S.
        strict_iob1: Whether B occurs only between two entities of the same type.
    """

    name = "tag"

    strict_bio: bool = False
    strict_ends: bool = False
    strict_iob1: bool = False

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        """Return the task with the tags and the transition rules of the training examples."""
        sentences = [example.target for example in examples]
        labels = build_label_set(chain.from_iterable(sentences))
        rules = [is_entity_scheme(labels) and is_rule_followed(rule, sentences) for rule in TRANSITION_RULES]
        return cls(labels, *rules, **cls.fit_word_fields(examples))

    @property
    def metric(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Entity F1 if the tags mark entities, else word accuracy."""
        return "f1" if is_entity_scheme(self.labels) else "accuracy"

    def build_output_layers(self, dim: int) -> nn.Module:
        """Return a linear classifier over the tags."""
        return nn.Linear(dim, len(self.labels))

    def encode_labels(self, target: Sequence[str], word_range: slice) -> Ints:
        """Return the tag indices, as [words, 1]."""
        return np.array([[self.label_indices[tag]] for tag in target[word_range]])

    def build_transforms(self, windows: Sequence[Window], preprocessor: Preprocessor) -> list[WindowTransform]:
        """Add `EntitySwap` if every entity marks its first word, so that a swap cannot merge two entities."""
        swaps = [EntitySwap(windows, self.labels)] if self.strict_bio else []
        return [*swaps, *super().build_transforms(windows, preprocessor)]

    def compute_word_loss(self, head: nn.Module, vectors: Tensor, sentences: Segments, labels: Tensor) -> Tensor:
        """Return the summed cross-entropy of the tags."""
        return self.compute_label_loss(head(vectors), labels[:, 0])

    def compute_outputs(
        self, encoder: Encoder, head: nn.Module, batch: Batch, windows: Sequence[Window]
    ) -> list[np.ndarray]:
        """Return log-probabilities [words, tags] for each window."""
        vectors, sentences = self.encode_words(encoder, head, batch, WordLayout.from_windows(windows))
        with torch.autocast(vectors.device.type, enabled=False):
            log_probs = head(vectors).log_softmax(1)
        return np.split(log_probs.cpu().numpy(), sentences.lengths.cumsum()[:-1])

    def decode_outputs(self, example: Example, windows: Sequence[Window], outputs: Sequence[np.ndarray]) -> Prediction:
        """Return the most likely valid tag sequence of the whole sentence, with each tag's probability."""
        log_probs = np.concatenate(outputs)
        best = log_probs.argmax(1) if self.transitions is None else decode_viterbi(log_probs, self.transitions)
        confidences = np.exp(log_probs[np.arange(len(best)), best])
        return Prediction([self.labels[index] for index in best.tolist()], confidences.tolist())

    @cached_property
    def transitions(self) -> np.ndarray | None:
        """[tags + 1, tags + 1] with -inf for forbidden transitions. The last index is the sentence boundary."""
        rules = list(compress(TRANSITION_RULES, (self.strict_bio, self.strict_ends, self.strict_iob1)))
        if not rules:
            return None
        tags = [*map(parse_tag, self.labels), OUTSIDE]
        allowed = [[all(rule(previous, current) for rule in rules) for current in tags] for previous in tags]
        return np.where(allowed, 0, -np.inf)

    def score(self, targets: Sequence[list[str]], predicted: Sequence[list[str]]) -> dict[str, float]:
        """Return word accuracy and, for entity tags, seqeval's precision, recall and F1. A missing tag is wrong."""
        correct = [a == b for pair in zip(targets, predicted, strict=True) for a, b in zip_longest(*pair)]
        scores = {"words": len(correct), "accuracy": sum(correct) / max(len(correct), 1)}
        if is_entity_scheme(self.labels):
            expected_entities = collect_entities(targets)
            predicted_entities = collect_entities(predicted)
            match_count = len(expected_entities & predicted_entities)
            scores["precision"] = match_count / max(len(predicted_entities), 1)
            scores["recall"] = match_count / max(len(expected_entities), 1)
            scores["f1"] = 2 * match_count / max(len(expected_entities) + len(predicted_entities), 1)
        return scores

    def iter_error_records(self, example: Example, prediction: Prediction) -> Iterator[ErrorRecord]:
        """Yield a record for each predicted tag, whose error is its confidence if it is wrong."""
        for index, (expected, tag, confidence) in enumerate(zip(example.target, *prediction, strict=False)):
            context = format_word_in_context(example.input, index)
            yield ErrorRecord(context, expected, tag, (expected != tag) * confidence)

    def predict_baseline(self, train: Sequence[Example], examples: Sequence[Example]) -> list[list[str]]:
        """Predict each word's most frequent tag, and the most frequent tag overall for an unseen word."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for example in train:
            for word, tag in zip(example.input, example.target, strict=True):
                counts[word][tag] += 1
        overall = Counter(tag for example in train for tag in example.target)
        return [[counts.get(word, overall).most_common(1)[0][0] for word in example.input] for example in examples]


def collect_entities(sentences: Sequence[list[str]]) -> set[tuple[int, str, int, int]]:
    """Return the (sentence index, type, start, stop) of every entity."""
    return {(index, *entity) for index, tags in enumerate(sentences) for entity in extract_entities(tags)}


def decode_viterbi(log_probs: np.ndarray, transitions: np.ndarray) -> np.ndarray:
    """Return the most likely tag indices [words] that `transitions` allows, or the argmax if it allows none."""
    best = log_probs.argmax(1)
    if np.isfinite(transitions[np.append(-1, best), np.append(best, -1)]).all():
        return best
    totals = transitions[-1, :-1] + log_probs[0]
    backpointers = []
    for row in log_probs[1:]:
        path_scores = totals[:, None] + transitions[:-1, :-1]
        backpointers.append(path_scores.argmax(0))
        totals = path_scores.max(0) + row
    totals = totals + transitions[:-1, -1]
    path = [totals.argmax()]
    for backpointer in reversed(backpointers):
        path.append(backpointer[path[-1]])
    return np.array(path[::-1]) if np.isfinite(totals.max()) else best
