"""Buckets of segments of similar length, padded for the attention kernels that do not accept packed tokens."""

from collections.abc import Callable

import numpy as np

from ...data.batch import compute_offsets
from ...util.seeds import Ints


def group_segments(bucket_indices: Ints, query_lengths: Ints, key_lengths: Ints) -> list[Ints]:
    """Return the segment indices for each distinct value of `bucket_indices`, except those without queries or keys."""
    is_active = (query_lengths > 0) & (key_lengths > 0)
    return [np.flatnonzero(is_active & (bucket_indices == index)) for index in np.unique(bucket_indices[is_active])]


def get_minimal_shape(lengths: Ints) -> tuple[int, int]:
    """Return the smallest (rows, width) that holds one segment of each of `lengths` per row."""
    return len(lengths), int(lengths.max())


class PaddedBuckets:
    """For each bucket, an array of slots [rows, width] with one segment in each row.

    A segment is padded with copies of its own last token, so not even a NaN can pass between segments.

    Args:
        lengths: [segments]: the token count of each segment.
        buckets: The segment indices of each bucket.
        get_shape: Maps the lengths of a bucket to its (rows, width). Surplus rows contain only padding.
    """

    def __init__(
        self, lengths: Ints, buckets: list[Ints], get_shape: Callable[[Ints], tuple[int, int]] = get_minimal_shape
    ) -> None:
        offsets = compute_offsets(lengths)
        self.token_count = int(lengths.sum())
        self.token_indices = []  # [rows, width] for each bucket: the token in each slot
        self.valid_masks = []  # the same shapes: false for padding
        for bucket in buckets:
            row, column = np.indices(get_shape(lengths[bucket]), sparse=True)
            segment = bucket[np.minimum(row, len(bucket) - 1)]
            self.token_indices.append(offsets[segment] + np.minimum(column, lengths[segment] - 1))
            self.valid_masks.append((row < len(bucket)) & (column < lengths[segment]))

    def compute_indices(self, head_count: int = 1) -> tuple[Ints, Ints, Ints]:
        """Map between packed rows, in the order (token, head), and slots, in the order (bucket, segment, head, column).

        Returns:
            The row of each slot, the slot of each row, and the indices of the padding slots. A row that is in no bucket
            maps to the slot after the last.
        """
        head = np.arange(head_count)[:, None]
        rows = np.concatenate([(tokens[:, None] * head_count + head).ravel() for tokens in self.token_indices])
        is_valid = np.concatenate([mask.repeat(head_count, axis=0).ravel() for mask in self.valid_masks])
        slots = np.full(self.token_count * head_count, len(rows))
        slots[rows[is_valid]] = np.flatnonzero(is_valid)
        return rows, slots, np.flatnonzero(~is_valid)
