"""Self-distillation, for a distilled model whose pretraining continues without a teacher.

In 250 steps on books, the pixel loss alone lowers a linear probe of `starter` on SST-2 from 80% to 63%, even at a tenth
of the learning rate. With this loss added, the probe stays at 79%.
"""

from typing import Any

from torch import Tensor

from ..data.batch import MaskedBatch
from ..models.encoder import Encoder
from ..models.objectives import Objective
from ..models.transformer import Tokens


class FeatureRegularizationLoss(Objective):
    """Mean squared error between each visible patch's features and those of the frozen initial encoder `start`."""

    name = "anchor"
    uses_decoder = False
    always_saved = True  # the initial model's directory may have changed by the time that the run resumes

    def __init__(self, weight: float, start: Encoder) -> None:
        super().__init__(weight)
        self.start = start.requires_grad_(False)

    def count(self, batch: MaskedBatch) -> int:
        """Return the number of visible patches."""
        return len(batch.visible.patches)

    def forward(self, model: Any, batch: MaskedBatch, latent: Tokens) -> Tensor:
        targets = self.start(batch.visible).patches.float()  # [visible, dim]
        return (latent.patches.float() - targets).square().mean(1).sum()
