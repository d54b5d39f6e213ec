"""Images that show a pretrained model's reconstruction of masked input."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.batch import MaskedBatch, move_to_device
from ..data.collate import pack_patches
from ..data.config import MaskConfig
from ..data.inputs import Input
from ..data.masking import apply_random_mask
from ..data.patches import BACKGROUND, Pixels, unpatchify
from ..models.mae import MaskedAutoencoder
from ..util.errors import UserError, wrap_config_errors
from ..util.hardware import resolve_device
from ..util.seeds import hash_seeds
from ..util.settings import Device, load_dataclass
from .autoencoder import load_autoencoder, read_pretraining_config
from .model_config import find_model_directory, locate_model

MASK_COLOR = (250, 190, 110)
GAP_COLOR = (225, 228, 235)
LINE_ASPECT_RATIO = 64
"""A strip is wrapped at this multiple of its height."""
TEXT_PIXEL_STD = 80
"""The standard deviation of the pixels of a patch that is full of letters."""


def reconstruct_samples(
    name: str, samples: Sequence[Input], ratio: float | None = None, seed: int = 0, device: Device = "auto"
) -> Image.Image:
    """Mask `samples` as the run of the model `name` did, or as MAE does for an external one, and draw the result."""
    model, autoencoder = load_autoencoder(name)
    if autoencoder is None:
        raise UserError(
            f"{name} has no decoder, so it cannot reconstruct. Pass a pretraining run that has its checkpoints."
        )
    settings = read_pretraining_config(find_model_directory(locate_model(name)))
    with wrap_config_errors(name):
        mask = load_dataclass(MaskConfig, settings["mask"], "mask") if settings else MaskConfig("random", 0.75)
    model.preprocessor.warn_uncovered(samples)
    batch = pack_patches(model.preprocessor.load_patches(samples), hash_seeds(seed, np.arange(len(samples))))
    masked = apply_random_mask(batch, mask if ratio is None else replace(mask, ratio=ratio))
    torch_device = resolve_device(device)
    return draw_reconstruction(autoencoder.to(torch_device).eval(), [move_to_device(masked, torch_device)])


@torch.no_grad()
def draw_reconstruction(model: MaskedAutoencoder, batches: Sequence[MaskedBatch]) -> Image.Image:
    """Draw input, masked input and reconstruction: stacked vertically for strips, and side by side for images."""
    patch_shape = model.encoder.config.patch_shape
    line_width = LINE_ASPECT_RATIO * patch_shape[0]
    rows = []
    for batch in batches:
        for views in build_views(batch, to_pixels(model, model.predict(batch), batch), patch_shape):
            height, width, _ = views[0].shape
            if height > patch_shape[0]:
                rows.append(stack_images(views, 8, axis=1))
            else:
                lefts = range(0, width, line_width)
                rows += [stack_images([view[:, left : left + line_width] for view in views], 2) for left in lefts]
    return Image.fromarray(stack_images(rows or [np.zeros((1, 1, 3), np.uint8)], 14))


def to_pixels(model: MaskedAutoencoder, predicted: Tensor, batch: MaskedBatch) -> Tensor:
    """Convert predictions [masked, patch_dim] to uint8 patches.

    A prediction of per-patch normalized targets has no brightness or contrast. For an image, they are taken from the
    true patch, as in MAE's figures. For a strip that would reveal the spaces, so only the prediction is used.
    """
    mean, std = model.encoder.get_pixel_statistics(predicted.device, predicted.shape[1])
    predicted = predicted.float()
    if model.config.target == "plain":
        pixels = predicted * std + mean
    else:
        targets = model.encoder.normalize_pixels(batch.targets).float()
        image_pixels = (predicted * targets.std(1, keepdim=True) + targets.mean(1, keepdim=True)) * std + mean
        in_strip = np.repeat(batch.visible.grids[:, 0] == 1, batch.masked_segments.lengths)
        text_pixels = denormalize_text(predicted, model.encoder.config.channels)
        pixels = text_pixels.where(torch.from_numpy(in_strip).to(predicted.device)[:, None], image_pixels)
    return pixels.round().clamp(0, 255).to(torch.uint8)


def denormalize_text(predicted: Tensor, channels: int) -> Tensor:
    """Map each patch's brightest quarter to white, and scale the rest by `TEXT_PIXEL_STD`, but not beyond black."""
    gray = predicted.unflatten(1, (-1, channels)).mean(2)  # [masked, pixels]
    background = gray.sort(1).values[:, gray.shape[1] * 3 // 4, None]
    darkness = (background - gray).clamp(min=0)
    contrast = (BACKGROUND / darkness.amax(1, keepdim=True)).clamp(max=TEXT_PIXEL_STD)
    return (BACKGROUND - darkness * contrast).repeat_interleave(channels, dim=1)


def build_views(batch: MaskedBatch, predicted: Tensor, patch_shape: tuple[int, int]) -> list[list[Pixels]]:
    """Return three RGB images for each segment: the input, the masked input, and the input with `predicted`."""

    def to_rgb(patches: Tensor) -> Pixels:
        return patches.cpu().unflatten(1, (math.prod(patch_shape), -1)).expand(-1, -1, 3).flatten(1).numpy()

    mask_patches = np.tile(np.array(MASK_COLOR, np.uint8), (len(predicted), math.prod(patch_shape)))
    order = batch.restore_index.cpu().numpy()
    boundaries = batch.valid_segments.lengths.cumsum()
    views = [
        np.split(np.concatenate([to_rgb(batch.visible.patches), masked])[order], boundaries)
        for masked in (to_rgb(batch.targets), mask_patches, to_rgb(predicted))
    ]
    grid_rows = batch.visible.grids[:, 0]
    return [[unpatchify(view[index], rows, patch_shape) for view in views] for index, rows in enumerate(grid_rows)]


def stack_images(images: Sequence[Pixels], gap: int, axis: int = 0) -> Pixels:
    """Concatenate RGB images of any sizes along `axis`, with `gap` pixels between them."""
    images = [image.swapaxes(0, axis) for image in images]
    height = sum(len(image) + gap for image in images) - gap
    width = max(image.shape[1] for image in images)
    canvas = np.full((height, width, 3), GAP_COLOR, np.uint8)
    top = 0
    for image in images:
        canvas[top : top + len(image), : image.shape[1]] = image
        top += len(image) + gap
    return np.ascontiguousarray(canvas.swapaxes(0, axis))
