"""Regression: one number for a text, a pair of texts, or an image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, Self

import numpy as np
from torch import Tensor

from ..data.inputs import describe_input
from ..data.labeled.examples import Example, Prediction
from ..util.errors import require
from .pairs import PairTask
from .task import ErrorRecord


@dataclass
class Regress(PairTask):
    """Regression with squared error on standardized targets, so that one learning rate suits any scale."""

    name = "regress"
    metric = "spearman"
    label_kind = "number"

    mean: float
    std: float

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        """Return the task with the mean and the standard deviation of the targets."""
        values = [example.target for example in examples]
        require(min(values) < max(values), f"every training example has the value {values[0]}. Check --label.")
        return cls(fmean(values), pstdev(values))

    @property
    def output_size(self) -> int:
        """One standardized value."""
        return 1

    def encode_target(self, target: float) -> float:
        """Standardize `target`."""
        return (target - self.mean) / self.std

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the summed squared error."""
        return (outputs[:, 0] - targets).square().sum()

    def prediction(self, output: np.ndarray) -> Prediction:
        """Return the value on the scale of the targets."""
        return Prediction(self.mean + self.std * float(output[0]))

    def get_empty_prediction(self) -> Prediction:
        """Return NaN."""
        return Prediction(math.nan)

    def score(self, targets: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
        """Return Pearson's and Spearman's correlation (0 for a constant) and the RMSE. NaN counts as the mean."""
        from scipy import stats  # takes a second to import, and prediction does not need it

        predicted = np.nan_to_num(predicted, nan=self.mean).tolist()
        varies = min(targets) < max(targets) and min(predicted) < max(predicted)
        tests: dict[str, Any] = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
        scores = {name: float(test(targets, predicted).statistic) if varies else 0.0 for name, test in tests.items()}
        return scores | {"rmse": float(np.sqrt(np.mean(np.subtract(targets, predicted) ** 2)))}

    def iter_error_records(self, example: Example, prediction: Prediction) -> Iterator[ErrorRecord]:
        """Yield one record with the absolute error."""
        error = abs(example.target - prediction.label)
        yield ErrorRecord(describe_input(example.input), example.target, prediction.label, error)

    def predict_baseline(self, train: Sequence[Example], examples: Sequence[Example]) -> list[float]:
        """Predict the mean of the training targets."""
        return [self.mean] * len(examples)
