"""Random masks over the valid patches of a packed batch.

A packed batch contains no padding, so a mask cannot select any, and the ratio applies to each segment's own length.
Masks are drawn for all segments at once, but a segment's mask depends only on its seed and its grid.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from ..util.seeds import Ints, Seeds, draw_uniform, hash_seeds
from .batch import Batch, MaskedBatch, Segments, compute_offsets, compute_segment_indices, to_device
from .config import MaskConfig

type Mask = NDArray[np.bool_]
"""`[valid patches]`, true where a patch is masked."""

COUNT_SALT, ORDER_SALT, SPAN_SALT, OFFSET_SALT, BLOCK_SALT = range(5)  # for independent draws from one seed


def apply_random_mask(batch: Batch, config: MaskConfig) -> MaskedBatch:
    """Mask a random `config.ratio` of each segment's patches, as determined by the batch's seeds."""
    return apply_mask(batch, draw_mask(batch.grids, derive_segment_seeds(batch), config))


def apply_mask(batch: Batch, mask: Mask) -> MaskedBatch:
    """Split the patches of `batch` into the encoder's input (`~mask`) and the decoder's targets (`mask`)."""
    device, lengths = batch.patches.device, batch.segments.lengths
    masked_counts = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[mask], minlength=len(lengths))
    visible_count = len(mask) - masked_counts.sum()
    restore_index = np.where(mask, visible_count + mask.cumsum(), (~mask).cumsum()) - 1
    visible_index = to_device(np.flatnonzero(~mask), device)
    masked_index = to_device(np.flatnonzero(mask), device)
    return MaskedBatch(
        visible=batch._replace(
            patches=batch.patches.index_select(0, visible_index),
            coords=batch.coords.index_select(0, visible_index),
            segments=Segments.from_lengths(lengths - masked_counts, device),
        ),
        targets=batch.patches.index_select(0, masked_index),
        coords=batch.coords,
        valid_segments=batch.segments,
        masked_segments=Segments.from_lengths(masked_counts, device),
        visible_index=visible_index,
        masked_index=masked_index,
        restore_index=to_device(restore_index, device),
    )


def unmask(batch: MaskedBatch) -> Batch:
    """Reassemble the unmasked samples, for example as a second view or as a teacher's input.

    Args:
        batch: A batch from `MaskingCollator`.

    Returns:
        All valid patches in their original order. `batch.visible_index` and `batch.masked_index` index them.
    """
    patches = torch.cat([batch.visible.patches, batch.targets]).index_select(0, batch.restore_index)
    return batch.visible._replace(patches=patches, coords=batch.coords, segments=batch.valid_segments)


def derive_segment_seeds(batch: Batch) -> Seeds:
    """Return a seed for each segment, from its sample's seed and its position within that sample."""
    positions = np.arange(len(batch.sample_indices)) - np.searchsorted(batch.sample_indices, batch.sample_indices)
    return hash_seeds(batch.keys[batch.sample_indices], positions)


def draw_mask(grids: Ints, seeds: Seeds, config: MaskConfig) -> Mask:
    """Draw the concatenated masks of several segments. At least one patch of each segment stays visible.

    Args:
        grids: The rows and columns of patches in each segment, `[segments, 2]`.
        seeds: One seed for each segment.
        config: The kind of mask and the ratio.
    """
    lengths = grids.prod(1)
    # Stochastic rounding preserves the expected ratio for short segments too.
    masked_counts = np.minimum((lengths * config.ratio + draw_uniform(seeds, COUNT_SALT)).astype(np.int64), lengths - 1)
    if config.kind == "span":
        return _draw_span_mask(lengths, masked_counts, seeds, config.span_weights)
    return _draw_block_mask(grids, masked_counts, seeds, max_side=config.block_side if config.kind == "block" else 1)


def _draw_block_mask(grids: Ints, masked_counts: Ints, seeds: Seeds, max_side: int) -> Mask:
    """Tile each grid with blocks of a random size and offset, and mask blocks in random order up to the count.

    With `max_side` 1, this is the uniform random mask of the original MAE.
    """
    segment, position = compute_segment_indices(grids.prod(1))
    draws = draw_uniform(seeds[:, None, None], BLOCK_SALT, np.arange(4).reshape(2, 2))  # [segments, side/offset, axis]
    sides = (min(2, max_side) + draws[:, 0] * (max_side - 1)).astype(np.int64)
    offsets = (draws[:, 1] * sides).astype(np.int64)
    coords = np.stack(np.divmod(position, grids[segment, 1]), 1)  # [patches, 2]
    blocks = (coords + offsets[segment]) // sides[segment]
    block_ids = blocks[:, 0] << 32 | blocks[:, 1]
    scores = draw_uniform(hash_seeds(seeds, ORDER_SALT)[segment], block_ids)  # equal within a block
    mask = np.empty(len(position), np.bool_)
    mask[np.lexsort((scores, segment))] = position < masked_counts[segment]
    return mask


def _draw_span_mask(lengths: Ints, masked_counts: Ints, seeds: Seeds, weights: list[float]) -> Mask:
    """Mask spans whose lengths add up to each segment's count, as PIXEL does.

    Adjacent spans are separated by as many visible patches as the longer one has, if the segment has enough.
    """
    # Draw one candidate span for each masked patch, which always suffices, and keep those that fit in the count.
    segment, span_index = compute_segment_indices(masked_counts)
    cumulative_weights = np.cumsum(weights) / np.sum(weights)
    draws = draw_uniform(seeds[segment], SPAN_SALT, span_index)
    span_lengths = 1 + np.searchsorted(cumulative_weights[:-1], draws, side="right")
    span_lengths = np.minimum(span_lengths, masked_counts[segment] - _sum_preceding(span_lengths, segment))
    kept = span_lengths > 0
    segment, span_index, span_lengths = segment[kept], span_index[kept], span_lengths[kept]

    # Reserve the minimum gap before each span, scaled down if the segment has too few visible patches.
    visible_counts = (lengths - masked_counts)[segment]
    gaps = np.where(span_index > 0, np.maximum(span_lengths, np.roll(span_lengths, 1)), 0)
    gap_totals = np.bincount(segment, gaps)[segment].astype(np.int64)
    gaps = np.where(gap_totals > visible_counts, gaps * visible_counts // np.maximum(gap_totals, 1), gaps)

    # Distribute the remaining visible patches between the spans by sorted uniform offsets.
    remaining = visible_counts - np.bincount(segment, gaps)[segment].astype(np.int64)
    offsets = (draw_uniform(seeds[segment], OFFSET_SALT, span_index) * (remaining + 1)).astype(np.int64)
    offsets = offsets[np.lexsort((offsets, segment))]
    span_starts = compute_offsets(lengths)[segment] + offsets + _sum_preceding(gaps + span_lengths, segment) + gaps

    mask = np.zeros(lengths.sum(), np.bool_)
    span, position = compute_segment_indices(span_lengths)
    mask[span_starts[span] + position] = True
    return mask


def _sum_preceding(values: Ints, segment: Ints) -> Ints:
    """Return the exclusive cumulative sum of `values`, restarted wherever the ascending `segment` index changes."""
    sums = compute_offsets(values)
    return sums - sums[np.searchsorted(segment, segment)]
