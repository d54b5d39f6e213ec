"""The pretraining recipe. `inkmae pretrain` and `inkmae.pretrain` call it too, and a changed copy runs as it is.

python main_pretrain.py --config tiny --data books/ --output runs/tiny
accelerate launch main_pretrain.py --config base --data corpus/ --output runs/base
"""

__lazy_modules__ = ["torch"]  # from Python 3.15 on, --help does not wait for it

import torch

import inkmae


def pretrain(config: inkmae.PretrainConfig) -> inkmae.Run:
    """Build the loader, the model and the optimizer from `config`, and train."""
    sources = inkmae.open_sources(config)  # text, which is rendered as it is loaded, and images
    teachers = inkmae.open_teachers(config, sources)  # none, unless the config asks for distillation
    collator = inkmae.MaskingCollator(config.mask)  # packs the valid patches and masks some; any function can mask
    collator = inkmae.DistillationCollator(collator, teachers)
    loader = inkmae.PackedLoader([*sources, *inkmae.open_word_sources(config, sources, teachers)], collator, config)

    torch.manual_seed(config.seed)
    encoder = inkmae.Encoder(config.encoder)
    encoder.freeze_pooling()  # no objective here reads the pooled vector
    objectives = [inkmae.PixelLoss(config.pixel_weight)]
    objectives += [teacher.build_objective(config.encoder.dim) for teacher in teachers]
    model = inkmae.MaskedAutoencoder(encoder, config.decoder, [loss for loss in objectives if loss.weight])
    inkmae.load_start(model, config)  # the weights of --init, if any

    optimizer = inkmae.build_optimizer(model, config)  # or any of torch.optim
    callbacks = [inkmae.Pictures(sources, collator), inkmae.SaveModel(), inkmae.HeldOutLoss(sources, collator)]
    if config.probe:
        callbacks.append(inkmae.ProbeScores(config.probe))
    return inkmae.Trainer(config, model, optimizer, loader, callbacks).fit()


if __name__ == "__main__":
    inkmae.run_script("pretrain", pretrain)
