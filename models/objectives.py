"""The base class of pretraining losses, and the pixel reconstruction loss."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from ..data.batch import MaskedBatch
from .transformer import Tokens

if TYPE_CHECKING:
    from .mae import MaskedAutoencoder


class Objective(nn.Module):
    """One loss of a `MaskedAutoencoder`. A subclass sets `name`, and implements `count` and `forward`.

    Its parameters are trained and checkpointed with the model's, unless they are frozen.

    Args:
        weight: The multiplier of this loss in the total.

    Attributes:
        name: The name of the loss in logs and checkpoints.
        uses_decoder: Whether `forward` calls `model.decoder`. The decoder is frozen if no objective does.
    """

    name: str
    uses_decoder = True

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def count(self, batch: MaskedBatch) -> int:
        """Return the number of terms that `forward` sums for `batch`. It is called on the host, before `forward`."""
        raise NotImplementedError

    def forward(self, model: "MaskedAutoencoder", batch: MaskedBatch, latent: Tokens) -> Tensor:
        """Compute the loss of one micro-batch.

        Args:
            model: The model that owns this objective.
            batch: The micro-batch, on the model's device.
            latent: The encoder's output for `batch.visible`. `latent.patches` is [visible, dim].

        Returns:
            A scalar: the sum of `count(batch)` terms, not their mean.
        """
        raise NotImplementedError


class PixelLoss(Objective):
    """MAE's reconstruction loss. Each masked patch is one term: the mean squared error of its pixels."""

    name = "pixels"

    def count(self, batch: MaskedBatch) -> int:
        """Return the number of masked patches."""
        return len(batch.targets)

    def forward(self, model: "MaskedAutoencoder", batch: MaskedBatch, latent: Tokens) -> Tensor:
        """Return the scalar loss, summed over the masked patches."""
        return model.compute_pixel_loss(batch, latent)
