"""Mask whole words: python examples/whole_word_mask.py [the flags of main_pretrain.py]"""

import numpy as np
import torch

import inkmae


def whole_words(sample: inkmae.Sample, generator: np.random.Generator) -> np.ndarray:
    """True for the patches of about a quarter of the words. The generator is the sample's own."""
    mask = np.zeros(len(sample.patches), bool)
    for start, stop in sample.strip.spans:
        if generator.random() < 0.25:
            mask[start:stop] = True
    return mask


if __name__ == "__main__":
    config = inkmae.pretrain_config(**{"output": "runs/whole-words"} | inkmae.flags("pretrain"))
    sources = inkmae.open_sources(config)
    collator = inkmae.MaskingCollator(whole_words)
    loader = inkmae.PackedLoader(sources, collator, config)

    torch.manual_seed(config.seed)
    encoder = inkmae.Encoder(config.encoder)
    encoder.freeze_pooling()  # no objective here reads the pooled vector
    model = inkmae.MaskedAutoencoder(encoder, config.decoder)
    inkmae.load_start(model, config)
    callbacks = [inkmae.HeldOutLoss(sources, collator), inkmae.Pictures(sources, collator), inkmae.SaveModel()]
    inkmae.Trainer(config, model, inkmae.build_optimizer(model, config), loader, callbacks).fit()
