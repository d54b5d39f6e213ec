"""Label-preserving augmentation of tagged sentences.

A window's input is its words, its target is [words, columns], and its `positions` are the words' patch counts.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import regex

from ..data.labeled.tag_schemes import extract_entities, parse_tag
from ..data.text.renderer import Renderer
from .task import Window

SPLICE_PROBABILITY = 0.3
MIN_SPLICE_GRAPHEMES = 4
SWAP_PROBABILITY = 0.5

type WindowTransform = Callable[[Window, random.Random], Window]


@dataclass
class Augmenter:
    """Applies transforms in order, with one generator that is seeded for each sample."""

    transforms: Sequence[WindowTransform]

    def __call__(self, window: Window, seed: int) -> Window:
        generator = random.Random(seed)
        for transform in self.transforms:
            window = transform(window, generator)
        return window


class WordSplice:
    """Replaces the prefix of random words by that of another word with the same value in the last label column.

    The model thereby sees unknown words, and sees each suffix at every offset within its patches.
    """

    def __init__(self, windows: Iterable[Window], renderer: Renderer) -> None:
        self.renderer = renderer
        labeled_words = (zip(window.input, window.target[:, -1].tolist(), strict=True) for window in windows)
        self.graphemes: dict[str, list[str]] = {}
        self.words_by_label: dict[int, list[list[str]]] = defaultdict(list)
        for word, label in dict.fromkeys(chain.from_iterable(labeled_words)):
            graphemes = regex.findall(r"\X", word)
            if len(graphemes) >= MIN_SPLICE_GRAPHEMES:
                self.graphemes[word] = graphemes
                self.words_by_label[label].append(graphemes)

    def __call__(self, window: Window, generator: random.Random) -> Window:
        words = list(window.input)
        lengths = window.positions.copy()
        for index, word in enumerate(window.input):
            if word in self.graphemes and generator.random() < SPLICE_PROBABILITY:
                other = generator.choice(self.words_by_label[window.target[index, -1]])
                original = self.graphemes[word]
                prefix = other[: generator.randint(1, len(other) // 2 + 1)]
                suffix = original[generator.randint(1, len(original) - 2) :]
                words[index] = "".join(prefix + suffix)
                lengths[index] = self.renderer.length(words[index])
        return Window(words, window.target, lengths)


class EntitySwap:
    """Replaces random entities by others of the same type, so that the model uses the context and not only names."""

    def __init__(self, windows: Iterable[Window], tags: Sequence[str]) -> None:
        self.tags = tags
        self.entities_by_type: dict[str, list[Window]] = defaultdict(list)
        for window in windows:
            for entity_type, start, stop in self.find_entities(window):
                self.entities_by_type[entity_type].append(slice_window(window, start, stop))

    def find_entities(self, window: Window) -> list[tuple[str, int, int]]:
        """Return the (type, start, stop) of each entity that has a type and starts inside `window`."""
        tags = [self.tags[int(index)] for index in window.target[:, 0]]
        return [
            (entity_type, start, stop)
            for entity_type, start, stop in extract_entities(tags)
            if entity_type and parse_tag(tags[start]).role in "BS"
        ]

    def __call__(self, window: Window, generator: random.Random) -> Window:
        parts = []
        offset = 0
        for entity_type, start, stop in self.find_entities(window):
            if generator.random() < SWAP_PROBABILITY:
                parts += [slice_window(window, offset, start), generator.choice(self.entities_by_type[entity_type])]
                offset = stop
        parts.append(slice_window(window, offset, len(window.input)))
        words = [word for part in parts for word in part.input]
        labels = np.concatenate([part.target for part in parts])
        return Window(words, labels, np.concatenate([part.positions for part in parts]))


def slice_window(window: Window, start: int, stop: int) -> Window:
    """Return the words from `start` to `stop` with their labels and patch counts."""
    return Window(window.input[start:stop], window.target[start:stop], window.positions[start:stop])
