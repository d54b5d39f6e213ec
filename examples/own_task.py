"""A task of one's own: a range that holds the true number eight times in ten, learned with the pinball loss.

python examples/own_task.py --model runs/tiny/model --train prices.csv --output runs/range
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

import inkmae


@dataclass
class Range(inkmae.Task):
    name = "range"
    metric = "pinball"
    lower_is_better = ("pinball",)
    label_kind = "number"

    mean: float  # fields are saved in the model directory
    std: float

    @classmethod
    def fit(cls, examples: Sequence[inkmae.Example]) -> "Range":
        values = np.array([example.target for example in examples])
        return cls(float(values.mean()), float(values.std()))

    def head(self, dim: int) -> torch.nn.Module:
        return torch.nn.Linear(dim, 2)

    def criterion(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        errors = (targets[:, None] - self.mean) / self.std - outputs
        return (errors * (outputs.new_tensor([0.1, 0.9]) - (errors < 0).float())).sum()

    def prediction(self, output: np.ndarray) -> inkmae.Prediction:
        return inkmae.Prediction(sorted((self.mean + self.std * output).tolist()))

    def score(self, targets: Sequence[float], predicted: Sequence[list[float]]) -> dict[str, float]:
        low, high = np.array(predicted).T
        outside = np.maximum(low - targets, 0) + np.maximum(targets - high, 0)
        return {"pinball": float(np.mean(0.1 * (high - low) + outside)), "inside": float(np.mean(outside == 0))}


if __name__ == "__main__":  # import this file, and inkmae.predict can use the model
    run = inkmae.finetune(task=Range, **inkmae.flags("finetune"))
    print(run.metrics["dev"])
