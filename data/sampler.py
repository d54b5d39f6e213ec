"""The samples of each training step, and their assignment to ranks and micro-batches.

The seed alone determines an infinite sequence of samples. A step takes the longest run of that sequence within the
patch budget, so it is the same for every world size. A cursor into the sequence is one sample count for each source.
"""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..util.seeds import Ints, Seeds, hash_seeds, permute_indices
from .patches import PatchDataset


class SampleIndices(NamedTuple):
    """References to samples that have not been loaded. Every field has the shape `[samples]`."""

    source_indices: Ints  # the index of each sample's dataset
    indices: Ints  # its index within that dataset
    seeds: Seeds  # its seed for augmentation, masking and drop path
    lengths: Ints  # its patch count

    def take(self, index: NDArray | slice) -> "SampleIndices":
        """Return the samples that a NumPy `index` selects."""
        return SampleIndices(self.source_indices[index], self.indices[index], self.seeds[index], self.lengths[index])


class MixtureSampler:
    """Interleaves several datasets into one infinite sequence. Each is reshuffled at the end of its own epochs.

    Args:
        sources: The datasets.
        rates: The fraction of the samples that comes from each.
        seed: Determines the order, and every sample's seed.
    """

    def __init__(self, sources: Sequence[PatchDataset], rates: Sequence[float] | NDArray, seed: int) -> None:
        self.sources, self.rates, self.seed = sources, rates, seed

    def peek_samples(self, cursor: Ints, count: int) -> SampleIndices:
        """Return about `count` samples from `cursor` on. A source's n-th sample is ordered by (n + 1/2) / rate."""
        parts, times = [], []
        for source_index, (source, rate, start) in enumerate(zip(self.sources, self.rates, cursor, strict=True)):
            if rate > 0:
                positions = start + np.arange(int(count * rate) + 1)
                epochs, offsets = np.divmod(positions, len(source))
                indices = permute_indices(offsets, len(source), hash_seeds(self.seed, source_index, epochs))
                seeds = hash_seeds(self.seed, source_index, epochs, indices)
                lengths = source.count_patches(indices, seeds)
                parts.append(SampleIndices(np.full(len(indices), source_index), indices, seeds, lengths))
                times.append((positions + 0.5) / rate)
        all_times = np.concatenate(times)
        complete_until = min(source_times[-1] for source_times in times)
        order = all_times.argsort(kind="stable")[: (all_times <= complete_until).sum()]
        return SampleIndices(*map(np.concatenate, zip(*parts, strict=True))).take(order)

    def iter_steps(self, cursor: Sequence[int], budget: int) -> Iterator[tuple[SampleIndices, list[int]]]:
        """Yield the samples of each step of at most `budget` patches from `cursor` on, and the cursor after it."""
        position, lookahead = np.array(cursor), 1024
        while True:
            upcoming = self.peek_samples(position, lookahead)
            # The last step may have room for samples beyond the lookahead.
            steps = split_by_token_budget(upcoming.lengths, budget)[:-1]
            for step in steps:
                position = position + np.bincount(upcoming.source_indices[step], minlength=len(position))
                yield upcoming.take(step), position.tolist()
            if len(steps) < 8:
                lookahead *= 2


def compute_mixture_rates(
    sample_counts: Sequence[int], patch_counts: Sequence[int], weights: Sequence[float], temperature: float
) -> NDArray:
    """Return the fraction of the samples to draw from each source, so that it gets its target fraction of the patches.

    The target is proportional to the source's weight, or to its patch count if `weights` is empty, raised to the power
    1 / `temperature`.
    """
    targets = np.array(weights or patch_counts, np.float64)
    rates = (targets / targets.max()) ** (1 / temperature) * sample_counts / np.array(patch_counts)
    return rates / rates.sum()


def split_by_token_budget(lengths: Ints, budget: int) -> list[slice]:
    """Split `lengths` into maximal consecutive slices whose sums are within `budget`. A larger one gets its own."""
    ends, slices, start = lengths.cumsum(), [], 0
    while start < len(lengths):
        stop = max(int(np.searchsorted(ends, ends[start] - lengths[start] + budget, side="right")), start + 1)
        slices.append(slice(start, stop))
        start = stop
    return slices


def assign_micro_batches(lengths: Ints, world_size: int, max_patches: int, dim: int = 768) -> list[list[Ints]]:
    """Partition the samples of a step into micro-batches of similar cost, equally many for each rank.

    Args:
        lengths: The patch count of each sample.
        world_size: The number of ranks.
        max_patches: The limit of a micro-batch with more than one sample.
        dim: The model's width. A token costs 24 * dim**2 FLOPs in linear layers, and 4 * dim * length in attention.

    Returns:
        For each rank, the sample indices of each of its micro-batches. A micro-batch may be empty.
    """
    costs = lengths * (1 + lengths / (6 * dim))
    batches_per_rank = max(1, -(-int(lengths.sum()) // (world_size * max_patches)))
    while True:
        batches = _partition_by_cost(costs, world_size * batches_per_rank)
        if all(len(batch) <= 1 or lengths[batch].sum() <= max_patches for batch in batches):
            return [batches[rank::world_size] for rank in range(world_size)]
        batches_per_rank += 1 + batches_per_rank // 8


def _partition_by_cost(costs: NDArray, group_count: int) -> list[Ints]:
    """Partition the indices of `costs` into `group_count` groups by longest-processing-time-first scheduling."""
    if group_count == 1:
        return [np.arange(len(costs))]
    heap = [(0.0, group) for group in range(group_count)]  # each group's total cost
    groups = [[] for _ in range(group_count)]
    order = (-costs).argsort(kind="stable")
    for index, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        total, group = heap[0]
        groups[group].append(index)
        heapq.heapreplace(heap, (total + cost, group))
    return [np.array(sorted(indices), np.int64) for indices in groups]
