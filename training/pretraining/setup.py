"""The steps of main_pretrain.py that open the data and the teachers, and load the starting weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...data.datasets import is_image_source, open_source, wrap_with_noise
from ...data.images.loader import ImageLoader
from ...data.patches import RgbDataset, Source
from ...data.sampler import compute_mixture_rates
from ...data.text.renderer import Renderer
from ...inference.autoencoder import load_autoencoder
from ...models.mae import MaskedAutoencoder
from ...teachers.alignment import find_corpus
from ...teachers.anchor import FeatureRegularizationLoss
from ...teachers.token_features import TokenFeatures
from ...teachers.word_vectors import WordVectors
from ...util.errors import require
from ...util.tensors import hash_tensors
from .. import demo
from ..config import STARTING_MODEL_KEY
from ..distributed.context import DistributedContext
from ..run_directory import is_from_earlier_release
from .config import PretrainConfig

log = logging.getLogger("inkmae")


def open_sources(config: PretrainConfig, name: str | None = None) -> list[Source]:
    """Open each item of `config.data`, preparing a text corpus if it is not cached.

    No sample is larger than `config.batch_patches`: text is split, and images are scaled down.

    Args:
        config: Provides the data, its preprocessing and the mixture weights.
        name: What the log calls data that is in memory.

    Returns:
        A source for each item, with its training samples, held-out samples and sampling rate.
    """
    DistributedContext(config)  # the ranks must connect before one of them spends hours on a corpus
    limit = config.batch_patches or config.sizing.max_patches
    corpus = replace(config.corpus, max_patches=min(config.corpus.max_patches, limit))
    sizing = replace(config.sizing, max_patches=min(config.sizing.max_patches, limit))
    renderer = Renderer(config.render)
    channels = config.encoder.channels
    group_copies = config.overwrite or not is_from_earlier_release(config.output_directory)  # keep a run's split

    def open_item(index: int, item: Any) -> Source:
        label = name or f"data[{index}]"
        if demo.is_corpus(item):
            label, item = "Python's reference manual", demo.paragraphs()
        is_text = not is_image_source(item, corpus.column)
        images = ImageLoader(config.sizing if is_text else sizing, config.encoder.patch_size, channels, config.augment)
        source = open_source(item, corpus, renderer, images, label, group_copies=group_copies)
        log.info("%s", source.format_summary())
        if not is_text and sizing.strategy != "line":
            color = "in color (--encoder.channels 1 reads them in gray)" if channels == 3 else "in gray"
            log.info("%s: the images are read with %d channel(s), %s.", source.name, channels, color)
        section = "corpus" if is_text else "sizing"
        if getattr(config, section).max_patches > limit:
            log.info("--batch_patches lowers %s.max_patches to %d.", section, limit)
        source = source._replace(train=wrap_with_noise(source.train, config.noise))
        if is_text and channels == 3:
            return source._replace(train=RgbDataset(source.train), held_out=RgbDataset(source.held_out))
        return source

    sources = [open_item(index, item) for index, item in enumerate(config.data)]
    sample_counts = [len(source.train) for source in sources]
    patch_counts = [source.train.patches for source in sources]
    rates = compute_mixture_rates(sample_counts, patch_counts, corpus.weights, corpus.temperature)
    return [source._replace(rate=rate) for source, rate in zip(sources, rates.tolist(), strict=True)]


def open_teachers(config: PretrainConfig, sources: Sequence[Source]) -> list[TokenFeatures | WordVectors]:
    """Return the distillation teachers that the config names, computing their features for `sources` if not cached.

    Each has a method `build_objective(dim)`, which returns its loss for an encoder of that width.
    """
    teachers: list[TokenFeatures | WordVectors] = []
    context = DistributedContext(config)
    if config.teacher.model or config.words.model:
        require(any(find_corpus(source.train) for source in sources), "a teacher needs text, and the data is images.")
    if config.teacher.model:
        teachers.append(TokenFeatures(config.teacher, sources, context.device, context.dtype))
    if config.words.model:
        teachers.append(WordVectors(config.words, sources, context.device))
    return teachers


def open_word_sources(config: PretrainConfig, sources: Sequence[Source], teachers: Sequence[Any]) -> list[Source]:
    """Return a source of single words that makes up the fraction `config.words.share` of the patches, or no source."""
    vocabulary = next((teacher for teacher in teachers if isinstance(teacher, WordVectors)), None)
    if vocabulary is None or not config.words.share:
        return []
    corpus = replace(config.corpus, unit="lines", held_out=0, column=None, weights=[])
    (words,) = open_sources(replace(config, data=[vocabulary.list_words()], corpus=corpus), name="Single words")
    mean_length = sum(source.rate * source.train.patches / len(source.train) for source in sources)
    odds = config.words.share / (1 - config.words.share)
    return [words._replace(rate=odds * mean_length * len(words.train) / words.train.patches)]


def load_start(model: MaskedAutoencoder, config: PretrainConfig) -> None:
    """Load the weights of `config.init` into `model`, if it is set.

    The decoder is loaded too if the starting model has one. A nonzero `config.anchor_weight` adds its objective.
    """
    if not (name := config.init):
        return
    start, autoencoder = load_autoencoder(name)
    model.encoder.load_state_dict(start.encoder.state_dict())
    if autoencoder:
        model.decoder.load_state_dict(autoencoder.decoder.state_dict())
    if config.anchor_weight:
        model.add_objective(FeatureRegularizationLoss(config.anchor_weight, start.encoder))
    weights_hash = hash_tensors(start.encoder.state_dict().values())
    vars(model).update(identity={STARTING_MODEL_KEY: weights_hash}, start_patches=start.pretrained_patches)
    log.info("Starting from %s, which sets the shape of the encoder%s.", name, " and decoder" * bool(autoencoder))
