"""Position encodings: axial RoPE, and the learned position table of imported checkpoints."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.batch import Segments, compute_offsets, to_device
from ..util.seeds import Ints


def compute_rope_table(coords: Tensor, head_dim: int, temperature: float) -> Tensor:
    """Return the cosine and sine [tokens, 1, head_dim / 2, 2] that rotate each channel pair at `coords` [tokens, 2].

    The row rotates the first half of a head and the column the second, as in timm. The image's size has no effect.
    """
    band_count = head_dim // 4
    exponents = torch.arange(band_count, device=coords.device, dtype=torch.float32) / band_count
    frequencies = 1.0 / temperature**exponents
    angles = (coords[:, :, None] * frequencies).flatten(1)
    return torch.stack([angles.cos(), angles.sin()], -1)[:, None]


def apply_rope(x: Tensor, table: Tensor) -> Tensor:
    """Rotate `x` [tokens, heads, head_dim] by a `table` from `compute_rope_table`. The result is always fp32."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses this form and does not support complex numbers
        a, b = pairs.unbind(-1)
        cos, sin = table.unbind(-1)
        rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:  # one kernel instead of seven
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return rotated.flatten(-2)


def gather_position_embeddings(
    table: Tensor, coords: Tensor, segments: Segments, grids: Ints, antialias: bool
) -> Tensor:
    """Resize a learned position table to each segment's grid, and return each token's entry: [tokens, dim].

    Args:
        table: [1, rows, columns, dim].
        coords: [tokens, 2]: each token's row and column.
        segments: The segments of the tokens.
        grids: [segments, 2]: the rows and columns of each segment's full grid, masked patches included.
        antialias: Whether the bicubic resize antialiases.
    """
    unique_grids, grid_indices = np.unique(grids, axis=0, return_inverse=True)
    image = table.permute(0, 3, 1, 2).float()
    if image.is_mps and antialias and image.requires_grad:  # MPS has the backward pass only from torch 2.14
        image = image.cpu()
    resized = [
        image if grid == list(image.shape[2:]) else F.interpolate(image, grid, mode="bicubic", antialias=antialias)
        for grid in unique_grids.tolist()
    ]
    entries = torch.cat([part[0].flatten(1).T for part in resized]).to(table.device)
    offsets = np.stack([compute_offsets(unique_grids.prod(1))[grid_indices.ravel()], grids[:, 1]], 1)
    first_entry, column_count = to_device(offsets, table.device)[segments.segment_indices].unbind(1)
    return entries.index_select(0, first_entry + coords[:, 0] * column_count + coords[:, 1]).to(table.dtype)
