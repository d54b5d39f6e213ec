"""Packed batches: one flat tensor of valid patches with segment boundaries, and no padding.

A segment is a sequence of tokens that attend to each other: a text strip, an image, or one tile of an image. A sample
consists of zero or more segments.

The batch types are NamedTuples because memory pinning and device transfer recurse into those. NumPy fields stay on the
host, so that the model can compute shapes without synchronizing with the device.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..util.seeds import Ints, Seeds
from ..util.torch_internals import map_tensors

CPU = torch.device("cpu")


class Segments(NamedTuple):
    """The boundaries of consecutive segments in a packed `[tokens, dim]` tensor."""

    lengths: Ints  # [segments]
    max_length: int
    cu_seqlens: Tensor  # [segments + 1], int32: cumulative lengths, as FlashAttention takes them
    segment_indices: Tensor  # [tokens]: each token's segment index

    @classmethod
    def from_lengths(cls, lengths: Ints, device: torch.device = CPU) -> "Segments":
        """Build the boundaries of segments with these token counts."""
        cu_seqlens = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        indices = np.repeat(np.arange(len(lengths)), lengths)
        return cls(lengths, int(lengths.max(initial=0)), to_device(cu_seqlens, device), to_device(indices, device))

    def mean(self, values: Tensor) -> Tensor:
        """Average `[tokens, dim]` to `[segments, dim]` in float32. An empty segment yields zeros."""
        sums = values.new_zeros(len(self.lengths), values.shape[1], dtype=torch.float32)
        return sums.index_add(0, self.segment_indices, values.float()) / self.cu_seqlens.diff().clamp(min=1)[:, None]

    def compute_positions(self) -> Tensor:
        """Return each token's 0-based position within its segment, `[tokens]`."""
        token_indices = torch.arange(len(self.segment_indices), device=self.segment_indices.device)
        return token_indices - self.cu_seqlens[self.segment_indices]

    def pad(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Unpack `[tokens, dim]` to a zero-padded `[segments, max_length, dim]`, and also return its valid mask."""
        padded = values.new_zeros(len(self.lengths), self.max_length, values.shape[1])
        valid_mask = torch.arange(self.max_length, device=values.device) < self.cu_seqlens.diff()[:, None]
        return padded.index_put((self.segment_indices, self.compute_positions()), values), valid_mask


class Batch(NamedTuple):
    """The encoder's input: the packed patches of several samples."""

    patches: Tensor  # [tokens, patch_dim]: uint8 pixels, or normalized floats
    coords: Tensor  # [tokens, 2]: row and column in the segment's grid
    segments: Segments
    grids: Ints  # [segments, 2]: rows and columns of each segment before masking
    sample_indices: Ints  # [segments]: each segment's sample index, ascending
    keys: Seeds  # [samples]: each sample's seed for masking and drop path

    @classmethod
    def from_grids(cls, patches: Tensor, grids: Ints, sample_indices: Ints, seeds: Seeds) -> "Batch":
        """Build a batch from all patches of `grids`, in row-major order within each segment."""
        lengths = grids.prod(1)
        segment, position = compute_segment_indices(lengths)
        coords = to_device(np.stack(np.divmod(position, grids[segment, 1]), 1), patches.device)
        return cls(patches, coords, Segments.from_lengths(lengths, patches.device), grids, sample_indices, seeds)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Return the batch with its tensors on `device`. The arguments are those of `Tensor.to`."""
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), self)

    def group_by_sample(self) -> Segments:
        """Return the token boundaries by sample instead of by segment. A sample without segments has length 0."""
        lengths = np.bincount(self.sample_indices, self.segments.lengths, len(self.keys)).astype(np.int64)
        return Segments.from_lengths(lengths, self.patches.device)


class MaskedBatch(NamedTuple):
    """The autoencoder's input: the valid patches of a batch, split into visible and masked ones.

    Attributes:
        visible: The encoder's input.
        targets: The masked patches, `[masked, patch_dim]`.
        coords: Row and column of every valid patch, `[valid, 2]`.
        valid_segments: The segment boundaries of the valid patches.
        masked_segments: The segment boundaries of `targets`.
        visible_index: The indices of the visible patches among the valid ones, `[visible]`.
        masked_index: The indices of the masked patches among the valid ones, `[masked]`.
        restore_index: `[valid]`, such that `cat([visible, masked])[restore_index]` is in the original order.
        aligned: The distillation targets of the visible patches, by teacher name.
        labels: The labels that the collator's `transform` returned, `[valid, ...]`, or None without a transform.
            `labels[visible_index]` has one row for each of the encoder's output patches.
    """

    visible: Batch
    targets: Tensor
    coords: Tensor
    valid_segments: Segments
    masked_segments: Segments
    visible_index: Tensor
    masked_index: Tensor
    restore_index: Tensor
    aligned: Any = None
    labels: Any = None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "MaskedBatch":
        """Return the batch with its tensors on `device`. The arguments are those of `Tensor.to`."""
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), self)


def to_device(array: NDArray, device: torch.device) -> Tensor:
    """Convert `array` to a tensor on `device` without blocking the host."""
    return move_to_device(torch.from_numpy(array), device)


def move_to_device[Nested](batch: Nested, device: torch.device) -> Nested:
    """Move a tensor, or all tensors in nested tuples, lists and dicts, to `device` without blocking the host."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:  # a copy is asynchronous only from pinned memory
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return copy_tensor(batch) if isinstance(batch, Tensor) else map_tensors(copy_tensor, batch)  # pyright: ignore[reportReturnType]


def resize_rows(x: Tensor, rows: int) -> Tensor:
    """Truncate or zero-pad the first dimension of `x` to the size `rows`."""
    missing = rows - x.shape[0]
    if missing > 0:
        return torch.cat([x, x.new_zeros(missing, *x.shape[1:])])
    return x[:rows] if missing else x


def compute_offsets(lengths: Ints) -> Ints:
    """Return the start offsets of concatenated segments: lengths [2, 3, 1] yield [0, 2, 5]."""
    return lengths.cumsum() - lengths


def compute_segment_indices(lengths: Ints) -> tuple[Ints, Ints]:
    """Return each element's segment index and position in it: lengths [2, 1] yield [0, 0, 1] and [0, 1, 0]."""
    segment = np.repeat(np.arange(len(lengths)), lengths)
    return segment, np.arange(len(segment)) - compute_offsets(lengths)[segment]


def average_spans(tokens: Tensor, spans: Ints) -> Tensor:
    """Average `tokens` over each (start, stop) row of `spans`, to `[spans, dim]`. Spans may overlap or leave gaps."""
    lengths = spans[:, 1] - spans[:, 0]
    span, position = compute_segment_indices(lengths)
    span_tokens = tokens.index_select(0, to_device(spans[span, 0] + position, tokens.device))
    return Segments.from_lengths(lengths, tokens.device).mean(span_tokens)
