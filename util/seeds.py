"""Stateless random numbers.

Every random choice about a sample is a hash of the sample's seed, which is itself a hash of (run seed, epoch, sample
index). So a choice does not depend on the batch, the worker or the rank, and a resumed run restores no generator.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Ints = NDArray[np.int64]
type Seeds = NDArray[np.uint64]


def hash_seeds(*parts: ArrayLike) -> Seeds:
    """Hash integers, or integer arrays that broadcast, into seeds. Each round is SplitMix64's output function."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ np.asarray(part).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def draw_uniform(*parts: ArrayLike) -> NDArray[np.float64]:
    """Return a uniform number in [0, 1) for each seed of `hash_seeds(*parts)`."""
    return (hash_seeds(*parts) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permute_indices(positions: Ints, size: int, seeds: Seeds) -> Ints:
    """Return the entries at `positions` of pseudorandom permutations of `range(size)`, without materializing them.

    A Feistel network permutes the next power of four, and is applied again to a value until that is below `size`.

    Args:
        positions: [count], each below `size`.
        size: The length of a permutation.
        seeds: [count] or [1]: the seed of the permutation for each position.
    """
    bit_count = max(2, ((size - 1).bit_length() + 1) // 2)
    shift, low_mask = np.uint64(bit_count), np.uint64((1 << bit_count) - 1)
    values, seeds = positions.astype(np.uint64), np.broadcast_to(seeds, positions.shape)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> shift, values[pending] & low_mask
        for round_index in range(4):
            hashed = hash_seeds(seeds[pending] ^ (right << np.uint64(2) | np.uint64(round_index)))
            left, right = right, left ^ (hashed & low_mask)
        values[pending] = left << shift | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
