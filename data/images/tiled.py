"""Padded batches of text that cross-attends to tiled images, in torchtune's format.

A sample is a mapping:

    tokens         token ids [text]
    labels         optional, [text]
    encoder_input  images: a tensor [tiles, C, H, W] for each image; aspect_ratio: its grid's rows and columns
    encoder_mask   a tensor [text, tiles * tokens_per_tile] for each image

`collate_tiled` takes the arguments of torchtune 0.6.1's `padded_collate_tiled_images_and_mask` and returns its tensors,
with these differences:

- With several images in a sample, torchtune reshapes its mask without transposing, so rows belong to the wrong text
  positions. Here row t always belongs to text position t.
- `pad_max_images` pads the images and grids as well as the mask, so that the mask matches the encoder's tokens.
- `tile_counts` is added. Labels are optional, and so are images in all but one sample of a batch.

`model.encode(images.movedim(-3, -1), sizes=tile_sizes(batch)).padded()` then encodes only the valid tiles.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...util.errors import UserError, require
from .loader import ImageLoader, ImageSample, Seed


def load_tiled_input(images: ImageSample, loader: ImageLoader, seed: Seed = None) -> dict[str, list[Tensor]]:
    """Load a sample's `encoder_input`, with uint8 tiles. A thumbnail is the last tile, and not part of the grid."""
    planned = loader.load_with_plans(images, seed)
    require(
        len({tile.shape for _, tiles in planned for tile in tiles}) <= 1,
        f"--sizing.strategy {loader.sizing.strategy} made tiles of different sizes. Use tiles, masked_tiles or fixed.",
    )
    return {
        "images": [torch.from_numpy(np.stack(tiles)).movedim(-1, 1) for _, tiles in planned],
        "aspect_ratio": [torch.tensor(plan.grid) for plan, _ in planned],
    }


def build_cross_attention_masks(
    tokens: Sequence[int] | Tensor, images: Sequence[Tensor], image_token: int, tokens_per_tile: int
) -> list[Tensor]:
    """Build a sample's `encoder_mask`: text attends to an image from its placeholder to the next run of placeholders.

    Args:
        tokens: Token ids, `[text]`.
        images: The tiles of each image, `[tiles, C, H, W]`.
        image_token: The id of the placeholder token.
        tokens_per_tile: The number of tokens that the encoder returns for a tile.
    """
    placeholders = torch.as_tensor(tokens) == image_token  # [text]
    starts = placeholders.nonzero().flatten().tolist()
    require(
        len(starts) == len(images),
        f"The text has {len(starts)} placeholder(s) (token {image_token}) for {len(images)} image(s). Add one each.",
    )
    run = (placeholders & placeholders.diff(prepend=placeholders.new_zeros(1))).cumsum(
        0
    )  # [text]: the run count so far
    masks = []
    for start, image in zip(starts, images, strict=True):
        attends = (run == run[start]) & (torch.arange(len(run)) >= start)
        masks.append(attends[:, None].repeat(1, len(image) * tokens_per_tile))
    return masks


def collate_tiled(
    batch: Sequence[Mapping[str, Any]],
    padding_idx: int = 0,
    ignore_idx: int = -100,
    pad_direction: Literal["left", "right"] = "right",
    pad_max_tiles: int | None = None,
    pad_max_images: int | None = None,
) -> dict[str, Any]:
    """Pad samples into one batch, allocating each tensor once. Pad left for generation, which needs no labels.

    Args:
        batch: Samples in the format that the module docstring describes.
        padding_idx: The padding value of `tokens`.
        ignore_idx: The padding value of `labels`.
        pad_direction: The side on which text is padded.
        pad_max_tiles: A fixed tile count for each image. By default, the maximum in the batch.
        pad_max_images: A fixed image count for each sample. By default, the maximum in the batch.

    Returns:
        tokens, labels  [batch, text]
        encoder_input   images [batch, images, tiles, C, H, W] padded with 0; aspect_ratio [batch, images, 2] with 1
        encoder_mask    [batch, text, images * tiles * tokens_per_tile]
        tile_counts     [batch, images]: the valid tiles of each image, which pixels and grids do not determine
    """
    require(pad_direction in ("left", "right"), f'pad_direction is "{pad_direction}". Pass "left" or "right".')
    left = pad_direction == "left"
    has_labels = not left and any("labels" in sample for sample in batch)
    require(not has_labels or all("labels" in sample for sample in batch), "Pass labels in all samples or in none.")
    pad_values = {"tokens": padding_idx, "labels": ignore_idx} if has_labels else {"tokens": padding_idx}

    entries = [(row, *entry) for row, sample in enumerate(batch) for entry in _list_images(sample, row)]
    require(entries, "No sample of the batch has an image, so the size of a tile is unknown. Add at least one.")
    _, _, first_image, first_grid, first_mask = entries[0]
    tokens_per_tile = first_mask.shape[1] // len(first_image)
    length = max(len(sample[name]) for sample in batch for name in pad_values)
    slots = _get_padded_count(max(slot + 1 for _, slot, *_ in entries), pad_max_images, "pad_max_images")
    tiles = _get_padded_count(max(len(image) for _, _, image, *_ in entries), pad_max_tiles, "pad_max_tiles")

    images = _allocate_zeros((len(batch), slots, tiles, *first_image.shape[1:]), like=first_image)
    masks = _allocate_zeros((len(batch), length, slots, tiles * tokens_per_tile), like=first_mask)
    grids = first_grid.new_ones(len(batch), slots, 2)
    counts = torch.zeros(len(batch), slots, dtype=torch.long)
    for row, slot, image, grid, mask in entries:
        if (image.shape[1:], image.dtype) != (images.shape[3:], images.dtype):
            raise _build_mismatch_error(
                row, slot, f"{image.dtype} tiles {[*image.shape[1:]]}", [images.dtype, *images.shape[3:]]
            )
        if mask.shape != (expected := (len(batch[row]["tokens"]), len(image) * tokens_per_tile)):
            raise _build_mismatch_error(row, slot, f"a mask {[*mask.shape]}", [*expected])
        images[row, slot, : len(image)] = image
        masks[row, _get_valid_slice(len(mask), length, left), slot, : mask.shape[1]] = mask
        grids[row, slot], counts[row, slot] = grid, len(image)

    ids = {
        name: _pad_ids([sample[name] for sample in batch], length, value, left) for name, value in pad_values.items()
    }
    return {
        **ids,
        "encoder_input": {"images": images, "aspect_ratio": grids},
        "encoder_mask": masks.flatten(2),
        "tile_counts": counts,
    }


def get_tile_sizes(batch: Mapping[str, Any]) -> Tensor:
    """Return each tile's height and width, `[batch, images, tiles, 2]`. The encoder skips padding, which is (0, 0)."""
    *_, tiles, _, height, width = batch["encoder_input"]["images"].shape
    counts = batch["tile_counts"]
    valid_mask = torch.arange(tiles, device=counts.device) < counts[..., None]
    return valid_mask[..., None] * counts.new_tensor([height, width])


def _list_images(sample: Mapping[str, Any], row: int) -> list[tuple[int, Tensor, Tensor, Tensor]]:
    """Return the slot index, tiles, grid and mask of each image of the sample in `row`."""
    images = sample["encoder_input"]["images"]
    grids = sample["encoder_input"]["aspect_ratio"]
    masks = sample["encoder_mask"]
    require(
        len(images) == len(grids) == len(masks) and all(image.ndim == 4 and len(image) for image in images),
        f"Sample {row} has {len(images)} image(s), {len(grids)} grid(s) and {len(masks)} mask(s). "
        "Pass each image as [tiles, C, H, W], with one grid and one mask.",
    )
    return list(zip(range(len(images)), images, map(torch.as_tensor, grids), masks, strict=True))


def _build_mismatch_error(row: int, slot: int, actual: str, expected: object) -> UserError:
    """Return the error for an image whose shape or dtype differs from the batch's."""
    return UserError(f"Image {slot} of sample {row} has {actual}, but the batch needs {expected}. Make them equal.")


def _get_padded_count(needed: int, fixed: int | None, argument: str) -> int:
    """Return the `fixed` count that the caller passed as `argument`, if any, or else the `needed` one."""
    require(fixed is None or fixed >= needed, f"{argument} is {fixed}, but the batch needs {needed}. Raise it.")
    return fixed or needed


def _get_valid_slice(valid_count: int, length: int, left: bool) -> slice:
    """Return the position of `valid_count` tokens in a row that is padded to `length`."""
    return slice(length - valid_count, length) if left else slice(valid_count)


def _pad_ids(rows: list[Sequence[int]], length: int, pad_value: int, left: bool) -> Tensor:
    """Pad lists of token ids to `[rows, length]`."""
    padded = np.full((len(rows), length), pad_value, np.int64)
    for target, ids in zip(padded, rows, strict=True):
        target[_get_valid_slice(len(ids), length, left)] = ids
    return torch.from_numpy(padded)


def _allocate_zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return zeros of `like`'s dtype and device. Unlike `torch.zeros`, NumPy maps zeroed pages without writing them."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(prod(shape) * like.element_size(), np.uint8)).view(like.dtype).view(shape)
