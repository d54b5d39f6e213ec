"""A contrastive loss beside the pixel loss: python examples/contrastive.py [the flags of main_pretrain.py]"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import inkmae


class Contrastive(inkmae.Objective):
    """A sample's masked view must find its unmasked view among those of its micro-batch."""

    name = "contrastive"

    def __init__(self, dim: int, weight: float) -> None:
        super().__init__(weight)
        self.project = nn.Linear(dim, dim)

    def count(self, batch: inkmae.MaskedBatch) -> int:
        return len(batch.visible.keys)  # a term for each sample

    def forward(self, model: inkmae.MaskedAutoencoder, batch: inkmae.MaskedBatch, latent: inkmae.Tokens) -> Tensor:
        unmasked = inkmae.unmask(batch)
        views = model.encoder.pool(latent, batch.visible), model.encoder.pool(model.encoder(unmasked), unmasked)
        queries, keys = (F.normalize(self.project(view)) for view in views)  # [samples, dim]
        logits = (queries @ keys.T).float() / 0.1
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="sum")


if __name__ == "__main__":
    config = inkmae.pretrain_config(**{"output": "runs/contrastive"} | inkmae.flags("pretrain"))
    sources = inkmae.open_sources(config)
    collator = inkmae.MaskingCollator(config.mask)
    loader = inkmae.PackedLoader(sources, collator, config)

    torch.manual_seed(config.seed)
    objectives = [inkmae.PixelLoss(), Contrastive(config.encoder.dim, weight=0.1)]
    model = inkmae.MaskedAutoencoder(inkmae.Encoder(config.encoder), config.decoder, objectives)
    inkmae.load_start(model, config)
    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr)
    inkmae.Trainer(config, model, optimizer, loader, [inkmae.HeldOutLoss(sources, collator), inkmae.SaveModel()]).fit()
