"""Padding removal: from a padded tensor `[..., H, W, C]` to a packed batch of its valid patches.

The leading dimensions enumerate slots: `[B]` for images, or `[B, L]` for sequences of word images. A slot has its
content at the top left, and may be empty. Pixels stay on the tensor's device and there is no loop over slots. Only the
content sizes are copied to the host, because they determine all later shapes. No sizing strategy is applied.
"""

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from ..util.errors import require
from ..util.seeds import Ints, hash_seeds
from .batch import Batch, to_device
from .config import PatchSize, to_patch_shape
from .patches import BACKGROUND


def get_content_sizes(
    padded: Tensor, sizes: Tensor | None = None, padding_mask: Tensor | None = None, pad_value: float | None = None
) -> Ints:
    """Return the content size of each slot, from exactly one of three descriptions of the padding.

    Args:
        padded: Pixels, `[..., H, W, C]`.
        sizes: The height and width of each slot's content, `[..., 2]`.
        padding_mask: `[..., H, W]`, true on padding.
        pad_value: The value of padding pixels, possibly NaN. Such pixels inside the content remain content, but
            complete rows at its bottom and complete columns at its right are indistinguishable from padding.

    Returns:
        Heights and widths, `[slots, 2]`, with the leading dimensions flattened.
    """
    require(
        padded.ndim >= 3 and padded.shape[-1] in (1, 3),
        f"a padded batch has the shape [..., height, width, 1 or 3 channels], not {list(padded.shape)}. "
        "Move the channels last with .movedim(-3, -1), and pass sizes=.",
    )
    require(
        sum(argument is not None for argument in (sizes, padding_mask, pad_value)) == 1,
        "a padded batch needs exactly one of sizes=, padding_mask= and pad_value=. Pass unpadded images in a list.",
    )
    if pad_value is not None:
        valid_mask = ~padded.isnan() if np.isnan(pad_value) else padded != pad_value
        sizes = _measure_extent(valid_mask.any(-1))
    elif padding_mask is not None:
        valid_mask = ~torch.as_tensor(padding_mask).bool()
        require(
            valid_mask.shape == padded.shape[:-1],
            f"padding_mask must have the shape {list(padded.shape[:-1])}, not {list(valid_mask.shape)}.",
        )
        sizes = _measure_extent(valid_mask)
        require(
            torch.equal(sizes.prod(-1), valid_mask.sum((-2, -1))),
            "padding_mask must be true on padding, and false on one rectangle at the top left of each slot.",
        )
    sizes = torch.as_tensor(sizes)
    expected_shape = [*padded.shape[:-3], 2]
    require(list(sizes.shape) == expected_shape, f"sizes must have the shape {expected_shape}, not {[*sizes.shape]}.")
    host_sizes = sizes.reshape(-1, 2).cpu().numpy().astype(np.int64)
    require(
        ((host_sizes >= 0) & (host_sizes <= padded.shape[-3:-1])).all(),
        f"sizes are (height, width) and must lie between (0, 0) and the padded size {tuple(padded.shape[-3:-1])}.",
    )
    return host_sizes


def pack_padded(padded: Tensor, sizes: Ints, patch_size: PatchSize, background: Tensor | float = BACKGROUND) -> Batch:
    """Gather the patches that overlap each slot's content into a packed batch.

    Args:
        padded: Pixels, `[..., H, W, C]`.
        sizes: The result of `get_content_sizes`, `[slots, 2]`.
        patch_size: The side of a patch, or its height and width, in pixels.
        background: A scalar or `[C]` that replaces the padding inside partial patches, so that the result does not
            depend on the padding's values.

    Returns:
        A batch with one sample for each slot. An empty slot is a sample without a segment.
    """
    slots = padded.reshape(-1, *padded.shape[-3:])
    height, width, channels = slots.shape[1:]
    patch_height, patch_width = shape = to_patch_shape(patch_size)
    if height % patch_height or width % patch_width:
        slots = F.pad(slots, (0, 0, 0, -width % patch_width, 0, -height % patch_height))

    # The sizes alone determine the slot, row and column of every valid patch. The batch's patches are replaced below.
    nonempty = np.flatnonzero(sizes.min(1) > 0)
    batch = Batch.from_grids(slots, -(-sizes[nonempty] // shape), nonempty, hash_seeds(np.arange(len(sizes))))
    slot = to_device(nonempty, slots.device)[batch.segments.segment_indices]  # [valid]
    row, column = batch.coords.unbind(1)
    patches = rearrange(slots, "n (h p) (w q) c -> n h w p q c", p=patch_height, q=patch_width)[slot, row, column]

    if (sizes[nonempty] % shape).any():
        heights, widths = to_device(sizes, slots.device)[slot].unbind(1)  # [valid], of each patch's content
        valid_rows = torch.arange(patch_height, device=slots.device) < (heights - row * patch_height)[:, None]
        valid_columns = torch.arange(patch_width, device=slots.device) < (widths - column * patch_width)[:, None]
        patches = torch.where(valid_rows[:, :, None, None] & valid_columns[:, None, :, None], patches, background)
    return batch._replace(patches=patches.reshape(-1, patch_height * patch_width * channels))


def _measure_extent(valid_mask: Tensor) -> Tensor:
    """Reduce `[..., H, W]` to `[..., 2]`: the size of the smallest top-left rectangle that holds all true values."""
    profiles = valid_mask.any(-1), valid_mask.any(-2)
    return torch.stack([(x * torch.arange(1, x.shape[-1] + 1, device=x.device)).amax(-1) for x in profiles], -1)
