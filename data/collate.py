"""`MaskingCollator`, which combines padding masks with random masks.

It drops the padding and packs the valid patches (padding.py), applies an optional transform to each sample, and then
masks a fraction of the valid patches (masking.py).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..util.errors import UserError, require
from ..util.seeds import Ints, Seeds, hash_seeds
from . import masking
from .batch import Batch, MaskedBatch, to_device
from .config import MaskConfig, PatchSize
from .padding import get_content_sizes, pack_padded
from .patches import BACKGROUND, PatchDataset, Patches, concatenate_patches, patchify
from .sampler import SampleIndices
from .text.strip import Strip

TRANSFORM_SALT = 0x7F0A  # makes a transform's generator independent of the mask's


class Sample(NamedTuple):
    """The input of a mask function or a transform: a text strip, an image, or one tile of an image.

    Attributes:
        patches: `[patches, patch_dim]` in row-major order: uint8, or float32 if the collator received floats.
        grid: The rows and columns of patches.
        strip: For corpus text, its `words` and the patch range of each word, `spans`. None for an image.
        render: For corpus text, the function that rendered `strip`, in this sample's font and size.
    """

    patches: NDArray
    grid: tuple[int, int]
    strip: Strip | None
    render: Callable[[str], Strip] | None = None

    def with_text(self, text: str) -> "Sample":
        """Return a sample that shows `text`, rendered with this sample's settings. The patch count may differ."""
        if self.render is None:
            raise UserError("Sample.with_text needs a text sample, but this is an image (its strip is None).")
        strip = self.render(text)
        patch_shape = len(strip.pixels), strip.patch_width
        channels = self.patches.shape[1] // math.prod(patch_shape)
        patches = patchify([strip.pixels[..., None].repeat(channels, axis=2)], patch_shape).pixels
        return Sample(patches, (1, len(patches)), strip, self.render)

    def with_patches(self, patches: NDArray, grid: tuple[int, int] | None = None) -> "Sample":
        """Return a sample with other `patches`, `[rows * columns, patch_dim]`, on `grid` (by default, the same)."""
        return self._replace(patches=patches, grid=grid or self.grid)


type MaskFunction = Callable[[Sample, np.random.Generator], ArrayLike]
type Transform = Callable[[Sample, np.random.Generator], tuple[Sample, ArrayLike]]


@dataclass
class MaskingCollator:
    """Packs the valid patches of samples of any sizes, and masks some of them.

    Call it in your own training loop, use it as a DataLoader's `collate_fn`, or pass it to `PackedLoader`. A mask
    function or transform must draw random numbers only from its generator, which is seeded for each sample.

    Args:
        mask: A `MaskConfig`, or a function `(sample, generator)` that returns one bool for each patch, true where
            masked. It may mask nothing. If it masks everything, one random patch stays visible.
        patch_size: The side of a patch, or its height and width, in pixels. `PackedLoader` uses the run's own.
        seed: The seed of direct calls. `PackedLoader` uses the run's own instead.
        calls: The number of direct calls so far. Save and restore it to resume the sequence of masks.
        transform: A function `(sample, generator)` that runs before masking, and returns a new `Sample` and its
            labels, `[patches, ...]`. Objectives read those from `MaskedBatch.labels`.
        float_background: The normalized value of white, a scalar or one for each channel. It fills the partial
            patches of float images. The default matches the default `encoder.mean` and `encoder.std`.
    """

    mask: MaskConfig | MaskFunction = field(default_factory=MaskConfig)
    patch_size: PatchSize = 16
    seed: int = 0
    calls: int = 0
    transform: Transform | None = None
    float_background: float | Sequence[float] = 1.0

    def __call__(
        self,
        images: Sequence[NDArray | Tensor] | Tensor,
        sizes: Tensor | None = None,
        padding_mask: Tensor | None = None,
        pad_value: float | None = None,
    ) -> MaskedBatch:
        """Collate images, with new masks on every call. Pixels are uint8, or floats that are already normalized.

        Args:
            images: A list of images `[H, W]` or `[H, W, C]` of any sizes, or a padded tensor `[..., H, W, C]` such as
                `[B, L, H, W, C]`. A padded tensor needs exactly one of the other arguments. Each of its slots is a
                sample, and may be empty.
            sizes: The height and width of each slot's content, `[..., 2]`.
            padding_mask: `[..., H, W]`, true on padding.
            pad_value: The value of the trailing rows and columns that are padding.

        Returns:
            The masked batch, on the device of a padded tensor or else on the CPU.
        """
        if isinstance(images, Tensor):
            content_sizes = get_content_sizes(images, sizes, padding_mask, pad_value)
            batch = pack_padded(images, content_sizes, self.patch_size, self._get_background(images))
        else:
            require(
                sizes is None and padding_mask is None and pad_value is None,
                f"sizes=, padding_mask= and pad_value= need a padded torch.Tensor, not a {type(images).__name__}.",
            )
            batch = self._pack_images(images)
        worker = torch.utils.data.get_worker_info()  # each worker counts its own calls, from 0 in every epoch
        self.calls += 1
        batch = batch._replace(keys=hash_seeds(self.seed, worker.seed if worker else 0, self.calls, batch.keys))
        return self._transform_and_mask(batch)

    def collate(self, sources: Sequence[PatchDataset], indices: SampleIndices) -> MaskedBatch:
        """Load the samples that `indices` selects from `sources`, and mask them by their seeds (for `PackedLoader`)."""
        indices = indices.take(indices.source_indices.argsort(kind="stable"))
        source_indices = np.unique(indices.source_indices).tolist()
        groups = [(sources[index], indices.take(indices.source_indices == index)) for index in source_indices]
        patches = [source.load(group.indices, group.seeds) for source, group in groups]
        batch = pack_patches(concatenate_patches(patches, [len(group.indices) for _, group in groups]), indices.seeds)
        return self._transform_and_mask(batch, groups)

    @property
    def mask_name(self) -> str:
        """The name of a mask function, for the run's fingerprint. Empty for a `MaskConfig`, which the config holds."""
        return "" if isinstance(self.mask, MaskConfig) else getattr(self.mask, "__name__", type(self.mask).__name__)

    def _transform_and_mask(
        self, batch: Batch, groups: Sequence[tuple[PatchDataset, SampleIndices]] = ()
    ) -> MaskedBatch:
        """Apply the transform, if any, and the mask. `groups` lists the datasets that the samples came from."""
        needs_samples = self.transform is not None or not isinstance(self.mask, MaskConfig)
        samples = _split_samples(batch, groups) if needs_samples else []
        seeds = masking.derive_segment_seeds(batch)
        labels = None
        if self.transform is not None:
            samples, labels = _run_transform(self.transform, samples, hash_seeds(seeds, TRANSFORM_SALT))
            batch, labels = _repack_samples(batch, samples), to_device(labels, batch.patches.device)
        if isinstance(self.mask, MaskConfig):
            mask = masking.draw_mask(batch.grids, seeds, self.mask)
        else:
            mask = _run_mask_function(self.mask, samples, seeds)
        return masking.apply_mask(batch, mask)._replace(labels=labels)

    def _pack_images(self, images: Sequence[NDArray | Tensor]) -> Batch:
        """Pack a list of unpadded images."""
        arrays = [np.atleast_3d(_to_numpy(image) if isinstance(image, Tensor) else image) for image in images]
        formats = {(array.dtype.name, array.shape[2:]) for array in arrays}
        require(
            len(formats) == 1 and arrays[0].shape[2:] in ((1,), (3,)),
            "the collator needs images [H, W] or [H, W, 1 or 3 channels] of one dtype and channel count, but the "
            f"dtypes and channels are {sorted(formats)}. Move the channels last with .movedim(0, -1).",
        )
        background = self._get_background(torch.from_numpy(np.empty(0, arrays[0].dtype))).numpy()
        return pack_patches(
            patchify(arrays, self.patch_size, background=background), hash_seeds(np.arange(len(arrays)))
        )

    def _get_background(self, pixels: Tensor) -> Tensor:
        """Return white in the dtype and on the device of `pixels`."""
        require(
            pixels.dtype == torch.uint8 or pixels.is_floating_point(),
            f"pixels must be uint8, or floats that are already normalized, not {pixels.dtype}.",
        )
        return pixels.new_tensor(self.float_background if pixels.is_floating_point() else BACKGROUND)


def pack_patches(patches: Patches, seeds: Seeds) -> Batch:
    """Convert host patches to a `Batch`. `seeds` has an entry for every sample, even for one without segments."""
    return Batch.from_grids(torch.from_numpy(patches.pixels), patches.grids, patches.sample_indices, seeds)


def pack_nonempty_samples(patches: Patches, seeds: Seeds) -> tuple[Batch, Ints]:
    """Return a `Batch` of only the samples that have segments, and the original indices of those samples."""
    nonempty, sample_indices = np.unique(patches.sample_indices, return_inverse=True)
    return pack_patches(Patches(patches.pixels, patches.grids, sample_indices), seeds[nonempty]), nonempty


def _split_samples(batch: Batch, groups: Sequence[tuple[PatchDataset, SampleIndices]]) -> list[Sample]:
    """Return a `Sample` for each segment of `batch`, with its strip if it is corpus text."""
    texts = [text for group in groups for text in _render_strips(*group)] or [(None, None)] * len(batch.keys)
    segments = np.split(_to_numpy(batch.patches), batch.segments.lengths.cumsum())[:-1]
    return [
        Sample(patches, (rows, columns), *texts[sample_index])
        for patches, (rows, columns), sample_index in zip(
            segments, batch.grids.tolist(), batch.sample_indices, strict=True
        )
    ]


def _render_strips(source: Any, indices: SampleIndices) -> Iterator[tuple[Strip | None, Callable[[str], Strip] | None]]:
    """Yield `Sample.strip` and `Sample.render` for each selected sample. Both are None for images."""
    if not hasattr(source, "render_strips"):
        yield from [(None, None)] * len(indices.indices)
        return
    corpus = getattr(source, "clean", source)
    for strip, style in zip(
        source.render_strips(indices.indices, indices.seeds), corpus.select_styles(indices.seeds), strict=True
    ):
        yield strip, partial(corpus.renderer.render, style=int(style))


def _run_mask_function(function: MaskFunction, samples: list[Sample], seeds: Seeds) -> masking.Mask:
    """Call a user's mask function on each sample, and return the validated and concatenated masks."""
    masks = [np.zeros(0, np.bool_)]
    for sample, seed in zip(samples, seeds, strict=True):
        generator = np.random.default_rng(seed)
        mask = np.array(function(sample, generator)).ravel()
        require(
            mask.dtype == np.bool_ and len(mask) == len(sample.patches),
            f"a mask function must return one bool for each of the {len(sample.patches)} patches, not {len(mask)} "
            f"{mask.dtype}.",
        )
        if mask.all():
            mask[generator.integers(len(mask))] = False
        masks.append(mask)
    return np.concatenate(masks)


def _run_transform(transform: Transform, samples: list[Sample], seeds: Seeds) -> tuple[list[Sample], NDArray]:
    """Call a user's transform on each sample, and return the validated new samples and their concatenated labels."""
    new_samples, all_labels = [], []
    for original, seed in zip(samples, seeds, strict=True):
        match transform(original, np.random.default_rng(seed)):
            case (Sample() as sample, labels):
                labels = np.asarray(labels)
            case result:
                raise UserError(f"a transform must return (Sample, labels), not {type(result).__name__}.")
        expected_shape = sample.grid[0] * sample.grid[1], original.patches.shape[1]
        require(
            sample.patches.shape == expected_shape and sample.patches.dtype == original.patches.dtype,
            f"a transform must return {original.patches.dtype} patches of the shape {expected_shape} for the grid "
            f"{sample.grid}, not {sample.patches.dtype} of the shape {sample.patches.shape}.",
        )
        require(len(sample.patches), "a transform returned a sample without patches. Keep at least one.")
        require(
            labels.shape[:1] == expected_shape[:1] and labels.dtype.kind in "biuf",
            f"a transform must return a numeric label for each of the new sample's {len(sample.patches)} patches, not "
            f"{labels.dtype} of the shape {labels.shape}.",
        )
        new_samples.append(sample)
        all_labels.append(labels.astype(np.float32) if labels.dtype == np.float64 else labels)
    return new_samples, np.concatenate(all_labels or [np.zeros(0, np.int64)])


def _repack_samples(batch: Batch, samples: list[Sample]) -> Batch:
    """Return `batch` with its segments replaced by `samples`."""
    if not samples:
        return batch
    patches = torch.from_numpy(np.concatenate([sample.patches for sample in samples])).to(batch.patches)
    return Batch.from_grids(
        patches, np.array([sample.grid for sample in samples], np.int64), batch.sample_indices, batch.keys
    )


def _to_numpy(pixels: Tensor) -> NDArray:
    """Copy pixels to the host, with floats as float32 because NumPy has no bfloat16."""
    return (pixels.float() if pixels.is_floating_point() else pixels).numpy(force=True)
