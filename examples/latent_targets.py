"""Latent targets from an EMA encoder, as in data2vec: python examples/latent_targets.py [flags of main_pretrain.py]"""

import copy

import torch
from torch.nn import functional as F

import inkmae


class LatentLoss(inkmae.Objective):
    """The decoder predicts, for each masked patch, what the EMA encoder computes from the unmasked sample."""

    name = "latent"

    def __init__(self, encoder: inkmae.Encoder) -> None:
        super().__init__()
        self.target_encoder = copy.deepcopy(encoder).requires_grad_(False)  # checkpoints keep it once it has changed
        self.project = torch.nn.Linear(encoder.config.patch_dim, encoder.config.dim)

    def count(self, batch: inkmae.MaskedBatch) -> int:
        return len(batch.masked_index)

    def forward(self, model: torch.nn.Module, batch: inkmae.MaskedBatch, latent: inkmae.Tokens) -> torch.Tensor:
        targets = self.target_encoder(inkmae.unmask(batch)).patches[batch.masked_index].float()  # [masked, dim]
        predictions = self.project(model.decoder(latent, batch)).float()
        return F.smooth_l1_loss(predictions, F.layer_norm(targets, targets.shape[1:]), reduction="none").mean(1).sum()


class UpdateTargetEncoder(inkmae.Callback):
    def on_step_end(self, trainer: inkmae.Trainer) -> None:
        model = trainer.trained_model
        targets = model.objectives["latent"].target_encoder.parameters()
        for target, online in zip(targets, model.encoder.parameters(), strict=True):
            target.lerp_(online.detach(), 0.004)


def pretrain(config: inkmae.PretrainConfig) -> inkmae.Run:
    loader = inkmae.PackedLoader(inkmae.open_sources(config), inkmae.MaskingCollator(config.mask), config)
    torch.manual_seed(config.seed)
    encoder = inkmae.Encoder(config.encoder)
    model = inkmae.MaskedAutoencoder(encoder, config.decoder, [LatentLoss(encoder)])
    callbacks = [UpdateTargetEncoder(), inkmae.SaveModel()]
    return inkmae.Trainer(config, model, inkmae.build_optimizer(model, config), loader, callbacks).fit()


if __name__ == "__main__":
    inkmae.run_script("pretrain", pretrain)
