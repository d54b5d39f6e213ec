"""Planning of inference: inputs become windows, and windows become batches of similar lengths."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data.batch import Batch, compute_offsets, compute_segment_indices, to_device
from ..data.collate import pack_patches
from ..data.inputs import MAX_PATCHES, Input, Preprocessor, get_texts
from ..data.padding import pack_padded
from ..data.patches import BACKGROUND, Patches, concatenate_patches
from ..data.sampler import split_by_token_budget
from ..data.text.renderer import Strip
from ..models.encoder import Encoder
from ..tasks.task import split_input
from ..util.errors import UserError, require
from ..util.hardware import get_inference_token_budget
from ..util.seeds import Ints, hash_seeds

CHUNK_ROWS = 8192
"""The number of rows of a file that are in memory at once."""


class InputTooLongError(UserError):
    """An input that cannot be split into windows has more than `MAX_PATCHES` patches."""


class EncodingPlan(NamedTuple):
    """The windows that must be encoded for some inputs. Equal texts share one sample, which has one or more windows."""

    window_lengths: Ints  # [windows]: in patches, sample after sample
    window_counts: Ints  # [samples]
    load_batch: Callable[[Ints], Batch]  # packs the windows with these indices
    sample_indices: Ints  # [...]: the sample of each input
    inputs: Sequence[Input] | None  # None for a padded tensor

    def pool_windows(self, vectors: Tensor) -> Tensor:
        """Reduce [windows, dim] to [..., dim]: the mean of each input's windows, weighted by their lengths."""
        if len(self.window_lengths) > len(self.window_counts):
            samples, _ = compute_segment_indices(self.window_counts)
            weights = self.window_lengths / np.bincount(samples, self.window_lengths).clip(min=1)[samples]
            weighted = vectors.float() * to_device(weights.astype(np.float32), vectors.device)[:, None]
            sums = weighted.new_zeros(len(self.window_counts), vectors.shape[1])
            vectors = sums.index_add(0, to_device(samples, vectors.device), weighted).to(vectors.dtype)
        return vectors[to_device(self.sample_indices, vectors.device)]

    @property
    def sample_lengths(self) -> Ints:
        """[samples]: the number of patches in all windows of each sample."""
        return np.add.reduceat(self.window_lengths, compute_offsets(self.window_counts))


def plan_inputs(
    inputs: Sequence[Input], preprocessor: Preprocessor, window_patches: int, split_pairs: bool
) -> EncodingPlan:
    """Plan the encoding of texts and images.

    Args:
        inputs: Texts, pairs and images, in any mix.
        preprocessor: Converts them to patches.
        window_patches: A text with more patches is split into windows. Images are never split.
        split_pairs: Whether a longer pair is split too, or is an error. Each window of a pair holds a part of both
            texts, so patches may repeat, and the tokens of the windows do not correspond to those of the pair.
    """
    unique: dict[str | int, int] = {}
    positions = [unique.setdefault(s if isinstance(s, str) else i, len(unique)) for i, s in enumerate(inputs)]
    sample_indices = np.array(positions, np.int64)
    samples = [key if isinstance(key, str) else inputs[key] for key in unique]
    preprocessor.warn_uncovered(samples)
    lengths = np.array([preprocessor.count_patches(sample) for sample in samples], np.int64)
    long_indices = np.flatnonzero(lengths > window_patches).tolist()
    long_texts = {index: texts for index in long_indices if (texts := get_texts(samples[index]))}
    window_counts = np.ones(len(samples), np.int64)

    def load_samples(indices: Ints) -> Batch:
        patches = preprocessor.load_patches([samples[index] for index in indices.tolist()])
        return pack_patches(patches, hash_seeds(indices))

    if not long_texts:
        return EncodingPlan(lengths, window_counts, load_samples, sample_indices, inputs)

    windows: list[tuple[int, int, int]] = []  # an index into `samples`, and a range of that sample's patches
    for index, length in enumerate(lengths.tolist()):
        first_window = len(windows)
        if index not in long_texts:
            windows.append((index, 0, length))
        elif len(long_texts[index]) == 1:
            strip = preprocessor.renderer.render(*long_texts[index])
            windows += [(index, *bounds) for bounds in pairwise(find_window_boundaries(strip, window_patches))]
        else:
            require(
                split_pairs,
                f"a pair has {length:,} patches, and this model was trained on at most {window_patches:,}. "
                "Use embed, which splits a pair into windows, or encode each text separately.",
            )
            for pair in split_input(samples[index], preprocessor, window_patches):
                windows.append((len(samples), 0, preprocessor.count_patches(pair)))
                samples.append(pair)
        window_counts[index] = len(windows) - first_window

    # Windows of one text and length are adjacent in a batch, so a text is rendered once for each length that occurs.
    load_sample = lru_cache(maxsize=1)(lambda index: preprocessor.load_patches([samples[index]]))

    def load_window(index: int, start: int, stop: int) -> Patches:
        patches = load_sample(index)
        if index not in long_texts:
            return patches
        return patches._replace(pixels=patches.pixels[start:stop], grids=np.array([[1, stop - start]]))

    def load_windows(indices: Ints) -> Batch:
        parts = [load_window(*windows[index]) for index in indices.tolist()]
        return pack_patches(concatenate_patches(parts, [1] * len(parts)), hash_seeds(indices))

    window_lengths = np.array([stop - start for _, start, stop in windows], np.int64)
    return EncodingPlan(window_lengths, window_counts, load_windows, sample_indices, inputs)


def find_window_boundaries(strip: Strip, window_patches: int) -> list[int]:
    """Return the patch indices that divide `strip` into windows of similar lengths of at most `window_patches`.

    A boundary is the start of a word, unless no word starts within the window.
    """
    length = strip.pixels.shape[1] // strip.patch_width
    word_starts = np.unique([0, *(start for start, _ in strip.spans)])
    boundaries = [0]
    while (remaining := length - boundaries[-1]) > window_patches:
        limit = boundaries[-1] + math.ceil(remaining / math.ceil(remaining / window_patches))
        word_start = int(word_starts[word_starts.searchsorted(limit, side="right") - 1])
        boundaries.append(word_start if word_start > boundaries[-1] else limit)
    return [*boundaries, length]


def plan_padded(padded: Tensor, sizes: Ints, encoder: Encoder) -> EncodingPlan:
    """Plan the encoding of a tensor [..., H, W, C] whose slots have content of `sizes` [slots, 2] at the top left."""
    config = encoder.config
    slots = padded.reshape(len(sizes), *padded.shape[-3:])
    require(
        padded.dtype == torch.uint8 or padded.is_floating_point(),
        f"the pixels have dtype {padded.dtype}. Pass uint8, or floats that are already normalized.",
    )
    require(
        padded.shape[-1] <= config.channels or padded.dtype == torch.uint8,
        f"the float pixels have {padded.shape[-1]} channels, and this model is grayscale. Pass 1 channel, or uint8.",
    )
    background = torch.full([config.channels], BACKGROUND, dtype=torch.uint8, device=padded.device)
    if padded.is_floating_point():
        background = encoder.normalize_pixels(background).to(padded.dtype)

    def load_slots(indices: Ints) -> Batch:
        height, width = sizes[indices].max(0)
        pixels = slots[to_device(indices, slots.device), :height, :width]
        return pack_padded(convert_channels(pixels, config.channels), sizes[indices], config.patch_size, background)

    lengths = (-(-sizes // config.patch_shape)).prod(1)
    sample_indices = np.arange(len(sizes)).reshape(padded.shape[:-3])
    return EncodingPlan(lengths, np.ones(len(sizes), np.int64), load_slots, sample_indices, None)


def convert_channels(pixels: Tensor, channels: int) -> Tensor:
    """Convert gray to RGB by repetition, or RGB to gray by Pillow's integer formula, so that all input types agree."""
    if pixels.shape[-1] <= channels:
        return pixels.expand(*pixels.shape[:-1], channels)
    red, green, blue = pixels.int().split(1, -1)
    return ((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16).to(torch.uint8)


def iterate_batch_indices(
    lengths: Ints, device: torch.device, batch_patches: int | None = None, shard: slice = slice(None)
) -> Iterator[Ints]:
    """Yield the indices of each batch, sorted by length so that attention can group equal lengths.

    Args:
        lengths: [windows], in patches. Windows of length 0 are skipped.
        device: Decides the default of `batch_patches`.
        batch_patches: The maximum number of patches in a batch. A longer window is a batch by itself.
        shard: The batches that this rank processes.
    """
    longest = lengths.max(initial=0)
    if longest > MAX_PATCHES:
        raise InputTooLongError(f"an input has {longest:,} patches, and the limit is {MAX_PATCHES:,}. Split it.")
    order = lengths.argsort(kind="stable")[(lengths == 0).sum() :]
    batches = split_by_token_budget(lengths[order], batch_patches or get_inference_token_budget(device))[shard]
    if len(batches) > 1:
        batches = tqdm(batches, "encoding", unit="batch", delay=2, leave=False, disable=None)
    for batch in batches:
        yield order[batch]
