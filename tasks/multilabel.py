"""Multi-label classification: any number of labels for a text, a pair of texts, or an image."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.inputs import describe_input
from ..data.labeled.examples import Example, Prediction
from ..util.errors import require
from .classify import Classify
from .task import ErrorRecord, Window, build_label_set


@dataclass
class MultiLabel(Classify):
    """An independent binary classifier for each label. `--task classify` selects it when the targets are lists."""

    name = "multilabel"
    metric = "micro_f1"  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]
    label_kind = "label_set"

    never_empty: bool = False  # every training example has a label, so every prediction has one

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        """Return the task for all labels that occur in `examples`."""
        labels = build_label_set(label for example in examples for label in example.target)
        require(labels, "no training example has a label. Check --label.")
        return cls(labels, never_empty=all(example.target for example in examples))

    def head(self, dim: int) -> nn.Module:
        """Return the head. A linear one starts with a negative bias, since most labels are absent from an example."""
        head = super().head(dim)
        if isinstance(head, nn.Linear):
            nn.init.constant_(head.bias, -math.log(len(self.labels)))
        return head

    def encode_target(self, target: list[str]) -> list[float]:
        """Return the multi-hot vector of the labels `target`."""
        multi_hot = [0.0] * len(self.labels)
        for label in target:
            multi_hot[self.label_indices[label]] = 1.0
        return multi_hot

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the binary cross-entropy, summed over windows and labels."""
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="sum")

    def decode_outputs(self, example: Example, windows: Sequence[Window], outputs: Sequence[np.ndarray]) -> Prediction:
        """Return the labels whose probability exceeds 0.5 in any window, with their highest probabilities."""
        probabilities = torch.from_numpy(np.stack(outputs)).sigmoid().numpy().max(0)
        selected = probabilities > 0.5
        selected[probabilities.argmax()] |= self.never_empty
        return Prediction([self.labels[index] for index in np.flatnonzero(selected)], probabilities[selected].tolist())

    def get_empty_prediction(self) -> Prediction:
        """Return a prediction with no labels."""
        return Prediction([], [])

    def score(self, targets: Sequence[list[str]], predicted: Sequence[list[str]]) -> dict[str, float]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return micro F1, macro F1 over the labels that are expected or predicted, and exact-match accuracy."""
        pairs = [(set(expected), set(actual)) for expected, actual in zip(targets, predicted, strict=True)]
        correct = Counter(label for expected, actual in pairs for label in expected & actual)
        totals = Counter(label for pair in pairs for label in chain(*pair))
        return {
            "micro_f1": 2 * correct.total() / max(totals.total(), 1),
            "f1": math.fsum(2 * correct[label] / count for label, count in totals.items()) / max(len(totals), 1),
            "accuracy": sum(expected == actual for expected, actual in pairs) / len(pairs),
        }

    def iter_error_records(self, example: Example, prediction: Prediction) -> Iterator[ErrorRecord]:
        """Yield one record, whose error is the number of missing and spurious labels."""
        error_count = len(set(example.target) ^ set(prediction.label))
        expected, predicted = ", ".join(example.target), ", ".join(prediction.label)
        yield ErrorRecord(describe_input(example.input), expected, predicted, error_count)

    def predict_baseline(self, train: Sequence[Example], examples: Sequence[Example]) -> list[list[str]]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Predict only the most frequent label of `train`."""
        return [[Counter(label for example in train for label in example.target).most_common(1)[0][0]]] * len(examples)
