"""Patches on the host, and the protocols of the datasets that supply them to the collator. Nothing here needs torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from einops import rearrange
from numpy.typing import ArrayLike, NDArray

from ..util.seeds import Ints, Seeds
from .config import PatchSize, to_patch_shape

BACKGROUND = 255
"""White: the background of a text strip, and the value that extends an image to whole patches."""

Pixels = NDArray[np.uint8]


class Patches(NamedTuple):
    """The patches of several samples. A sample has several consecutive segments if it is tiled or has many images."""

    pixels: Pixels  # [patches, patch height * patch width * channels], row-major within each segment
    grids: Ints  # [segments, 2]: rows and columns
    sample_indices: Ints  # [segments]: each segment's sample index, ascending from 0


class PatchDataset(Protocol):
    """A dataset that loads many samples at once. A sample's seed alone determines its augmentation."""

    def __len__(self) -> int: ...

    def count_patches(self, indices: Ints, seeds: Seeds, /) -> Ints:
        """Return the patch count that `load` yields for each sample, without rendering or decoding."""
        ...

    def load(self, indices: Ints, seeds: Seeds, /) -> Patches:
        """Render or decode the samples. One whose image is unreadable has no segment."""
        ...


class FingerprintedDataset(PatchDataset, Protocol):
    """A dataset that a run can mix with others, and can recognize when it resumes."""

    @property
    def patches(self) -> int:
        """The total patch count, without augmentation."""
        ...

    @property
    def fingerprint(self) -> str:
        """A hash of the samples that does not depend on their location. Checkpoints store it."""
        ...


class RgbDataset:
    """Repeats the channel of a grayscale text dataset, for a model with three channels."""

    def __init__(self, grayscale: Any) -> None:
        self.grayscale = grayscale
        self.clean = getattr(grayscale, "clean", grayscale)  # the corpus, without noise
        self.patches = grayscale.patches
        self.fingerprint = grayscale.fingerprint
        self.count_patches = grayscale.count_patches
        self.render_strips = grayscale.render_strips

    def __len__(self) -> int:
        return len(self.grayscale)

    def load(self, indices: Ints, seeds: Seeds) -> Patches:
        """Load the samples with three equal channels."""
        return repeat_channels(self.grayscale.load(indices, seeds), 3)


class Source(NamedTuple):
    """One `--data` entry, split into a training set and a held-out set."""

    name: str
    train: FingerprintedDataset  # never empty
    held_out: FingerprintedDataset
    rate: float = 1.0  # the sampling frequency, relative to the other sources

    def format_summary(self) -> str:
        """Return a log line with the sizes of both splits."""
        train = f"{len(self.train):,} samples of {self.train.patches:,} patches in all"
        return f"{self.name}: {train}, and {len(self.held_out):,} held out."


def pad_to_patch_size(image: Pixels, patch_size: PatchSize, background: ArrayLike = BACKGROUND) -> Pixels:
    """Extend an image `[H, W, C]` at the bottom and the right to multiples of `patch_size`."""
    height, width, channels = image.shape
    patch_height, patch_width = to_patch_shape(patch_size)
    if height % patch_height == width % patch_width == 0:
        return image
    padded = np.full((height + -height % patch_height, width + -width % patch_width, channels), background, image.dtype)
    padded[:height, :width] = image
    return padded


def patchify(
    images: Sequence[Pixels],
    patch_size: PatchSize,
    sample_indices: Sequence[int] | None = None,
    background: ArrayLike = BACKGROUND,
) -> Patches:
    """Split images of any sizes into patches, with one segment for each image.

    Args:
        images: Arrays `[H, W, C]`.
        patch_size: The side of a patch, or its height and width, in pixels.
        sample_indices: The sample that each image belongs to. By default, each image is a sample.
        background: A scalar or `[C]` that fills partial patches.
    """
    height, width = shape = to_patch_shape(patch_size)
    padded = [pad_to_patch_size(image, shape, background) for image in images]
    # (h p) (w q) c -> (h w) (p q c), without einops, whose overhead would dominate for the image of a single word
    blocks = (
        image.reshape(len(image) // height, height, -1, width * image.shape[2]).swapaxes(1, 2) for image in padded
    )
    pixels = np.concatenate([block.reshape(-1, height * block.shape[3]) for block in blocks])
    grids = np.array([image.shape[:2] for image in padded], np.int64) // shape
    return Patches(pixels, grids, np.array(range(len(images)) if sample_indices is None else sample_indices, np.int64))


def unpatchify(pixels: Pixels, rows: int, patch_size: PatchSize) -> Pixels:
    """Reassemble the patches of one segment with `rows` rows of patches into an image `[H, W, C]`."""
    height, width = to_patch_shape(patch_size)
    return rearrange(pixels, "(h w) (p q c) -> (h p) (w q) c", h=rows, p=height, q=width)


def repeat_channels(patches: Patches, channels: int) -> Patches:
    """Convert grayscale patches to `channels` equal channels."""
    return patches if channels == 1 else patches._replace(pixels=patches.pixels.repeat(channels, axis=1))


def concatenate_patches(parts: Sequence[Patches], sample_counts: Sequence[int]) -> Patches:
    """Concatenate `parts`, and renumber their samples. `sample_counts` includes the samples without segments."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *sample_counts[:-1]])
    return Patches(
        np.concatenate([part.pixels for part in parts]),
        np.concatenate([part.grids for part in parts]),
        np.concatenate([part.sample_indices + offset for part, offset in zip(parts, offsets, strict=True)]),
    )
