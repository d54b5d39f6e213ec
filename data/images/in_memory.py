"""The images of a user's sequence or Dataset as a pretraining dataset. Only their sizes and hashes are stored."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...util.errors import UserError, require
from ...util.seeds import Ints, Seeds, draw_uniform
from ..io.fingerprints import compute_digest
from ..items import ItemReader, preserve_random_state, seed_global_generators
from ..patches import Patches, Pixels, Source
from .decoding import AnyImage, UnreadableImageError, hash_image
from .loader import ImageLoader
from .sizing import Size

log = logging.getLogger("inkmae")

MAX_OVERSHOOT = 0.25
"""How far bicubic resizing may move float pixels outside the range from 0 to 1."""


class InMemoryImageDataset:
    """The images in some rows of `items`. A sample's seed also seeds the transforms of the user's Dataset.

    Attributes:
        patches: The total patch count, without augmentation.
        fingerprint: A hash of the images' content.
        identity: `{"images": fingerprint}`.
    """

    def __init__(self, items: ItemReader, rows: Ints, sizes: Ints, fingerprint: str, loader: ImageLoader) -> None:
        self.items = items
        self.rows = rows
        self.sizes = sizes  # [rows, 2]
        self.loader = loader
        self.patches = int(loader.count_patches_batched(sizes).sum())
        self.fingerprint = fingerprint
        self.identity = {"images": fingerprint}

    def __len__(self) -> int:
        return len(self.rows)

    def count_patches(self, indices: Ints, seeds: Seeds) -> Ints:
        """Return the patch count of each sample, from the stored sizes."""
        return self.loader.count_patches_batched(self.sizes[indices], seeds)

    def load(self, indices: Ints, seeds: Seeds) -> Patches:
        """Decode the samples. An image that turns out to be corrupt is logged, and its sample has no segment."""
        with preserve_random_state():
            samples = [[image] for image in map(self._read_sample, indices.tolist(), seeds.tolist())]
        return self.loader.load_patches(samples, seeds, skip_corrupt=True)

    def _read_sample(self, index: int, seed: int) -> AnyImage:
        """Read a sample's image, and check that it has the stored size."""
        row = int(self.rows[index])
        image = _read_image(self.items, row, seed)
        require(
            self.loader.sizing.strategy == "fixed" or list(self.loader.read_size(image)) == self.sizes[index].tolist(),
            f"{self.items.name}[{row}] changes its size between reads, but batches are planned from the sizes. "
            "Use augment.crop_scale and augment.resolution_jitter for random sizes.",
        )
        return image


def open_image_items(items: ItemReader, loader: ImageLoader, held_out: float) -> Source:
    """Read every image once, and hold out about the fraction `held_out` by content hash, so copies stay together."""
    sizes = np.zeros((len(items), 2), np.int64)
    hashes = np.zeros(len(items), np.uint64)
    with preserve_random_state():
        for row in tqdm(range(len(items)), f"Indexing {items.name}", unit="image", delay=1):
            try:
                image = _read_image(items, row, seed=0)
                size = loader.read_size(image)
                hashes[row], sizes[row] = _hash_size_and_content(image, size), size
            except UnreadableImageError as error:
                loader.report_unreadable(UnreadableImageError(f"{items.name}[{row}]: {error}"))
    is_readable = sizes[:, 0] > 0
    require(is_readable.any(), f"{items.name} has no readable image. Check its items.")
    is_held_out = draw_uniform(hashes) < held_out
    if is_held_out[is_readable].all():
        log.warning(f"{items.name} is too small to hold any image out, so all are trained on.")
        is_held_out[:] = False

    def build_split(is_selected: Any, loader: ImageLoader) -> InMemoryImageDataset:
        rows = np.flatnonzero(is_readable & is_selected)
        return InMemoryImageDataset(items, rows, sizes[rows], compute_digest([hashes[rows].tobytes()]), loader)

    train = build_split(~is_held_out, loader)
    return Source(items.name, train, build_split(is_held_out, replace(loader, augment=None)))


def convert_to_uint8(image: Any, location: str) -> Pixels:
    """Convert an array `[H, W(, C)]` or a tensor `[(C,) H, W]` to an array `[H, W(, C)]`, with floats scaled by 255.

    Raises:
        UserError: Float pixels lie outside the range from 0 to 1. The message begins with `location`.
    """
    if not isinstance(image, np.ndarray):
        image = image.float() if image.is_floating_point() else image
        image = (image.movedim(0, -1) if image.ndim == 3 else image).numpy(force=True)
    if image.dtype.kind != "f":
        return image
    low, high = image.min(), image.max()
    if not -MAX_OVERSHOOT <= low <= high <= 1 + MAX_OVERSHOOT:
        raise UserError(
            f"{location} has float pixels from {low:.2f} to {high:.2f}. Pass them from 0 to 1, or as uint8, and "
            "without Normalize: the model normalizes them itself, by encoder.mean and encoder.std."
        )
    return (image.clip(0, 1) * 255).round().astype(np.uint8)


def _read_image(items: ItemReader, row: int, seed: int) -> AnyImage:
    """Return `items[row]` in a form that `ImageLoader` accepts. This overwrites the global random state."""
    seed_global_generators(seed)
    image = items[row]
    return convert_to_uint8(image, f"{items.name}[{row}]") if getattr(image, "ndim", 0) >= 2 else image


def _hash_size_and_content(image: AnyImage, size: Size) -> int:
    """Return a 64-bit hash of the size and the file bytes or pixels. Stored fingerprints depend on this format."""
    if isinstance(image, Path):
        image = image.read_bytes()
    hexdigest = (
        hashlib.sha256(repr(size).encode() + image).hexdigest() if isinstance(image, bytes) else hash_image(image)
    )
    return int(hexdigest[:16], 16)
