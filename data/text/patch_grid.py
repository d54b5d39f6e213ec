"""An enlarged view of a strip with its patch grid, for inspection."""

import numpy as np
from PIL import Image

from .strip import Strip

GRID_COLOR = (120, 170, 255)
BACKGROUND_COLOR = (255, 255, 255)


def draw_patch_grid(strip: Strip, zoom: int = 3, patches_per_row: int = 24) -> Image.Image:
    """Return an RGB image of the patches, enlarged `zoom` times and wrapped into rows. The grid covers no pixel."""
    patch_count = strip.pixels.shape[1] // strip.patch_width
    height, width = len(strip.pixels) * zoom, strip.patch_width * zoom
    columns = min(patch_count, patches_per_row)
    rows = -(-patch_count // patches_per_row)
    stride_x, stride_y = width + 1, height + 2 + height // 4
    canvas = np.full(((rows - 1) * stride_y + height + 2, columns * stride_x + 1, 3), BACKGROUND_COLOR, np.uint8)
    for index, patch in enumerate(np.hsplit(strip.pixels, patch_count)):
        y, x = index // columns * stride_y, index % columns * stride_x
        canvas[y : y + height + 2, x : x + width + 2] = GRID_COLOR
        canvas[y + 1 : y + height + 1, x + 1 : x + width + 1] = patch.repeat(zoom, 0).repeat(zoom, 1)[..., None]
    return Image.fromarray(canvas)
