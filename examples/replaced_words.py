"""Replaced-word detection, as in ELECTRA: python examples/replaced_words.py --replace_fraction 0.2 [more flags]"""

from dataclasses import dataclass

import numpy as np
import torch

import inkmae


@dataclass(frozen=True)
class Config(inkmae.PretrainConfig):
    replace_fraction: float = 0.15  # of the words; each is replaced by a random word of the same text


class Detection(inkmae.Objective):
    name, uses_decoder = "detection", False

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.head = torch.nn.Linear(dim, 1)

    def count(self, batch: inkmae.MaskedBatch) -> int:
        return len(batch.visible_index)

    def forward(self, model: torch.nn.Module, batch: inkmae.MaskedBatch, latent: inkmae.Tokens) -> torch.Tensor:
        logits, labels = self.head(latent.patches)[:, 0].float(), batch.labels[batch.visible_index]  # [visible]
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")


def pretrain(config: Config) -> inkmae.Run:
    def replace_words(sample: inkmae.Sample, generator: np.random.Generator) -> tuple[inkmae.Sample, np.ndarray]:
        old = sample.strip.words
        new = np.where(generator.random(len(old)) < config.replace_fraction, generator.permutation(old), old)
        corrupted = sample.with_text(" ".join(new))
        labels = np.zeros(len(corrupted.patches), np.float32)  # 1 for the patches of a replaced word
        for start, stop in np.array(corrupted.strip.spans)[new != old]:
            labels[start:stop] = 1
        return corrupted, labels

    collator = inkmae.MaskingCollator(config.mask, transform=replace_words)
    loader = inkmae.PackedLoader(inkmae.open_sources(config), collator, config)
    torch.manual_seed(config.seed)
    model = inkmae.MaskedAutoencoder(inkmae.Encoder(config.encoder), config.decoder, [Detection(config.encoder.dim)])
    return inkmae.Trainer(config, model, inkmae.build_optimizer(model, config), loader, [inkmae.SaveModel()]).fit()


if __name__ == "__main__":
    inkmae.run_script("pretrain", pretrain, Config)
