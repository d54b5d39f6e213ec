"""The datasets of pretraining: a `--data` entry, which is a path or an in-memory object, as a `Source`."""

import os
from dataclasses import dataclass
from typing import Any

from ..util.seeds import Ints, Seeds
from .corpus.config import CorpusConfig
from .corpus.prepare import is_prepared, open_corpus, open_texts
from .corpus.samples import TextSamples
from .images.in_memory import open_image_items
from .images.loader import ImageLoader
from .images.sources import contains_images, open_images
from .io.hub import is_hub_dataset
from .items import ItemReader
from .noise import NoiseConfig
from .patches import FingerprintedDataset, Patches, Source
from .text.renderer import Renderer
from .text.strip import Strip


def open_source(
    data: Any,
    corpus: CorpusConfig,
    renderer: Renderer,
    images: ImageLoader,
    name: str | None = None,
    group_copies: bool = True,
) -> Source:
    """Open texts or images, and split them into a training set and a held-out set.

    Args:
        data: A path, or a sequence, map-style Dataset or DataFrame.
        corpus: How text is split into samples. Its `column` and `held_out` also apply to images.
        renderer: The renderer for text.
        images: The loader for images.
        name: The name of in-memory data in messages.
        group_copies: Keep identical image files in one split. False resumes a run that was split by name alone.
    """
    if isinstance(data, str | os.PathLike):
        path = os.fspath(data)
        if is_image_source(path, corpus.column):
            return open_images(path, images, corpus.held_out, corpus.column, group_copies)
        return open_corpus(path, corpus, renderer)
    items = ItemReader(data, corpus.column, name)
    if items.are_images:
        return open_image_items(items, images, corpus.held_out)
    return open_texts(items.name, items, corpus, renderer)


def is_image_source(data: Any, column: str | None = None) -> bool:
    """Return whether `open_source` reads images from `data`, as opposed to text."""
    if isinstance(data, str | os.PathLike):
        path = os.fspath(data)
        return not (is_prepared(path) or is_hub_dataset(path)) and contains_images(path, column)
    return ItemReader(data, column).are_images


def wrap_with_noise(dataset: FingerprintedDataset, noise: NoiseConfig) -> FingerprintedDataset:
    """Wrap a text dataset so that it applies `noise`. Return `dataset` itself for images, or if `noise` is all zero."""
    return NoisyTextDataset(dataset, noise) if noise.total_fraction and isinstance(dataset, TextSamples) else dataset


@dataclass
class NoisyTextDataset:
    """A corpus whose texts get the noise that their seeds select. Noise can exceed `corpus.max_patches`."""

    clean: TextSamples
    noise: NoiseConfig

    def __post_init__(self) -> None:
        self.patches = self.clean.patches
        self.fingerprint = self.clean.fingerprint

    def __len__(self) -> int:
        return len(self.clean)

    def count_patches(self, indices: Ints, seeds: Seeds) -> Ints:
        """Return the patch count of each sample. Only texts that the noise changes are measured again."""
        lengths = self.clean.count_patches(indices, seeds)
        styles = self.clean.select_styles(seeds).tolist()
        for position, (text, seed) in enumerate(zip(self.clean.read_texts(indices), seeds.tolist(), strict=True)):
            if (noisy := self.noise.apply(text, seed)) != text:
                lengths[position] = self.clean.renderer.length(noisy, style=styles[position])
        return lengths

    def load(self, indices: Ints, seeds: Seeds) -> Patches:
        """Render the noisy texts."""
        return self.clean.renderer.patches(self._read_texts(indices, seeds), self.clean.select_styles(seeds).tolist())

    def render_strips(self, indices: Ints, seeds: Seeds) -> list[Strip]:
        """Render the same pixels as `load`, with the maps from words and characters to patches."""
        styled = zip(self._read_texts(indices, seeds), self.clean.select_styles(seeds).tolist(), strict=True)
        return [self.clean.renderer.render(text, style=style) for text, style in styled]

    def _read_texts(self, indices: Ints, seeds: Seeds) -> list[str]:
        """Return the texts with noise."""
        return list(map(self.noise.apply, self.clean.read_texts(indices), seeds.tolist()))
