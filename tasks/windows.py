"""Examples as encoder windows, and the dataset of windows that fine-tuning trains on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.batch import Batch
from ..data.collate import pack_nonempty_samples
from ..data.images.decoding import UnreadableImageError
from ..data.inputs import MAX_PATCHES, Preprocessor, get_texts
from ..data.labeled.examples import Example
from ..data.noise import NoiseConfig
from ..data.patches import Patches, repeat_channels
from ..data.sampler import SampleIndices
from ..util.errors import UserError, require
from ..util.seeds import Ints, Seeds
from .task import Task, Window

log = logging.getLogger("inkmae")


class TaskBatch(NamedTuple):
    """A micro-batch of fine-tuning."""

    inputs: Batch
    targets: Any  # from `Task.collate_targets`
    term_count: int  # the number of terms in the task's summed loss


class WindowedExamples(NamedTuple):
    """The windows of a sequence of examples, in order."""

    windows: list[Window]
    lengths: Ints  # [windows], in patches
    counts: list[int]  # the number of windows of each example; 0 for an unreadable image

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], task: Task, preprocessor: Preprocessor, limit: int
    ) -> "WindowedExamples":
        """Split `examples` into windows of at most `limit` patches, and log what is unreadable or truncated."""
        windows, lengths, counts = [], [], []
        for example in examples:
            try:
                parts = task.build_windows(example, preprocessor, limit)
                lengths += [preprocessor.count_patches(window.input) for window in parts]
            except UnreadableImageError as error:
                preprocessor.images.report_unreadable(error)
                parts = []
            windows += parts
            counts.append(len(parts))
        require(max(lengths, default=0) <= MAX_PATCHES, f"an input has more than {MAX_PATCHES:,} patches. Split it.")
        preprocessor.warn_uncovered([example.input for example in examples])
        if count := sum(window.truncated_count for window in windows):
            log.warning("%d words or questions are too long for a window, and are truncated.", count)
        return cls(windows, np.array(lengths, np.int64), counts)


@dataclass
class WindowDataset:
    """The training windows with their augmentation. It is both the dataset and the collator of a `PackedLoader`."""

    examples: WindowedExamples
    task: Task
    preprocessor: Preprocessor
    fingerprint: str = ""  # of the base model's weights, and of the texts, image names and targets
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    identity: dict[str, str] = field(default_factory=dict)  # by name, whatever else decides the result
    style_count: int = 1  # each text is drawn in one of the renderer's first `style_count` styles

    def __post_init__(self) -> None:
        self.patches = int(self.examples.lengths.sum())
        self.augment = self.task.build_augmenter(self.examples.windows, self.preprocessor)

    def __len__(self) -> int:
        return len(self.examples.windows)

    def get_augmented_windows(self, indices: Ints, seeds: Seeds) -> list[Window]:
        """Return the windows at `indices`, with the augmentation and the noise that their seeds select."""
        windows = [self.examples.windows[index] for index in indices.tolist()]
        if self.augment:
            windows = list(map(self.augment, windows, seeds.tolist()))
        return list(map(self._add_noise, windows, seeds.tolist())) if self.noise.total_fraction else windows

    def _add_noise(self, window: Window, seed: int) -> Window:
        """Return `window` with noise. Its positions are recomputed, and its length may exceed the window limit."""
        noisy_input = self.noise.apply(window.input, seed)
        if noisy_input is window.input or get_texts(noisy_input) is None:
            return window
        noisy_window, *overflow = self.task.build_windows(Example(noisy_input), self.preprocessor, MAX_PATCHES)
        return window if overflow else noisy_window._replace(target=window.target)

    def count_patches(self, indices: Ints, seeds: Seeds) -> Ints:
        """Return the patch count of each window after augmentation."""
        changes_size = self.preprocessor.images.has_random_sizes
        lengths = self.examples.lengths[indices]
        if changes_size or self.noise.total_fraction or self.augment or self.style_count > 1:
            for index, window in enumerate(self.get_augmented_windows(indices, seeds)):
                seed = int(seeds[index])
                if style := seed % self.style_count:
                    lengths[index] = self.preprocessor.renderer.length(*get_texts(window.input) or (), style=style)
                elif changes_size or window is not self.examples.windows[indices[index]]:
                    lengths[index] = self.preprocessor.count_patches(window.input, seed)
        return lengths

    def load(self, indices: Ints, seeds: Seeds) -> Patches:
        """Return the patches of the augmented windows."""
        return self._patchify_windows(self.get_augmented_windows(indices, seeds), seeds)

    def _patchify_windows(self, windows: Sequence[Window], seeds: Seeds) -> Patches:
        """Render or decode `windows`. A corrupt image has no patches."""
        if self.style_count == 1:
            return self.preprocessor.load_patches([window.input for window in windows], seeds, skip_corrupt=True)
        texts = [get_texts(window.input) or () for window in windows]
        patches = self.preprocessor.renderer.patches(texts, [seed % self.style_count for seed in seeds.tolist()])
        return repeat_channels(patches, self.preprocessor.images.channels)

    def collate(self, sources: Sequence[Any], indices: SampleIndices) -> TaskBatch:
        """Return the batch of the windows at `indices`. If all are corrupt, use others, with `term_count` 0."""
        for shift in range(len(self)):
            windows = self.get_augmented_windows((indices.indices + shift) % len(self), indices.seeds)
            batch, valid_indices = pack_nonempty_samples(self._patchify_windows(windows, indices.seeds), indices.seeds)
            if len(valid_indices):
                targets, term_count = self.task.collate_targets([windows[index] for index in valid_indices.tolist()])
                return TaskBatch(batch, targets, 0 if shift else term_count)
        raise UserError("none of the training images can be decoded. Check --train.")
