"""The masked autoencoder: encode the visible patches, predict the masked ones, and sum the losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batch import MaskedBatch
from ..util.errors import require
from .config import DecoderConfig
from .decoders import CrossDecoder, SelfDecoder
from .encoder import Encoder
from .objectives import Objective, PixelLoss
from .transformer import Tokens


class MaskedAutoencoder(nn.Module):
    """An encoder, a decoder of masked patches, and the objectives that train them on a `MaskedBatch`.

    In shapes, `visible` and `masked` count the patches of all samples together. No tensor contains padding.

    Args:
        encoder: The encoder to train.
        config: The decoder's settings. The decoder is frozen unless an objective has `uses_decoder`.
        objectives: The losses, each with a distinct `name`. The default is `[PixelLoss()]`.
    """

    def __init__(self, encoder: Encoder, config: DecoderConfig, objectives: Sequence[Objective] | None = None) -> None:
        super().__init__()
        objectives = [PixelLoss()] if objectives is None else objectives
        names = [objective.name for objective in objectives]
        require(0 < len(names) == len(set(names)), f"a model needs objectives with distinct names, not {names}.")
        self.config = config
        self.encoder = encoder
        self.decoder = (SelfDecoder if config.kind == "self" else CrossDecoder)(config, encoder.config)
        self.decoder.requires_grad_(False)
        self.objectives: Any = nn.ModuleDict()
        self.loss_weights: dict[str, float] = {}
        for objective in objectives:
            self.add_objective(objective)

    def forward(self, batch: MaskedBatch) -> Tensor:
        """Return the weighted sum of `losses(batch)`, a scalar. Divide it by the count of its terms for a mean."""
        return torch.stack([self.loss_weights[name] * loss for name, loss in self.losses(batch).items()]).sum()

    def losses(self, batch: MaskedBatch) -> dict[str, Tensor]:
        """Return each objective's unweighted scalar loss by name, summed over its terms."""
        latent = self.encoder(batch.visible)  # [visible, dim]
        return {name: objective(self, batch, latent) for name, objective in self.objectives.items()}

    def compute_pixel_loss(self, batch: MaskedBatch, latent: Tokens) -> Tensor:
        """Decode `latent`, the encoded visible patches, and sum the mean squared error of each masked patch."""
        predictions = self.decoder(latent, batch).float()  # [masked, patch_dim]
        return (predictions - self.targets(batch)).square().mean(1).sum()

    def targets(self, batch: MaskedBatch) -> Tensor:
        """Return the fp32 regression targets [masked, patch_dim], standardized per patch if the config says so."""
        pixels = self.encoder.normalize_pixels(batch.targets).float()
        if self.config.target == "plain":
            return pixels
        centered = pixels - pixels.mean(1, keepdim=True)
        variance = centered.square().sum(1, keepdim=True) / (pixels.shape[1] - 1)
        return centered / (variance + 1e-6).sqrt()

    def predict(self, batch: MaskedBatch) -> Tensor:
        """Return the fp32 predictions [masked, patch_dim] for the masked patches, on the scale of the targets."""
        return self.decoder(self.encoder(batch.visible), batch).float()

    def counts(self, batch: MaskedBatch) -> dict[str, int]:
        """Return the number of terms in each of `losses(batch)`. The trainer divides by their sum over all ranks."""
        return {name: objective.count(batch) for name, objective in self.objectives.items()}

    def add_objective(self, objective: Objective) -> None:
        """Add `objective`, or replace the one with its name. Call this before building the optimizer.

        The decoder becomes trainable when the first objective uses it, and frozen when none does any more.
        """
        used_decoder = self.uses_decoder
        self.objectives[objective.name] = objective
        self.loss_weights[objective.name] = objective.weight
        if self.uses_decoder != used_decoder:
            self.decoder.requires_grad_(self.uses_decoder)

    @property
    def uses_decoder(self) -> bool:
        """Whether any objective uses the decoder."""
        return any(objective.uses_decoder for objective in self.objectives.values())

    def flops(self, batch: MaskedBatch) -> float:
        """Return the floating-point operations of the encoder's and decoder's blocks, forward and backward."""
        visible = batch.visible.segments.lengths
        masked = batch.masked_segments.lengths
        if self.config.kind == "cross":
            return self.encoder.count_flops(visible) + self.decoder.count_flops(masked, visible)
        all_queries = self.decoder.count_flops(visible + masked)
        masked_queries = self.decoder.count_flops(masked, visible + masked)  # as in the last block
        return self.encoder.count_flops(visible) + all_queries - (all_queries - masked_queries) / self.config.depth
