"""The visualization of a sizing strategy, for `inkmae render --image`."""

from PIL import Image, ImageDraw, ImageFont

from ..patches import Pixels, pad_to_patch_size
from .decoding import AnyImage, open_image
from .loader import ImageLoader
from .sizing import Size

GAP = 8
BACKGROUND_COLOR, TEXT_COLOR, GRID_COLOR = "#e4e4e7", "#18181b", (24, 24, 27, 56)


def draw_sizing_plan(image: AnyImage, loader: ImageLoader) -> Image.Image:
    """Draw the model's input for `image` at its actual size, with lines between patches and gaps between segments."""
    [(plan, segments)] = loader.load_with_plans([image])
    height, width = open_image(image, header_only=True).size
    rows, columns = plan.grid
    tiles = [_draw_patch_grid(segment, loader.patch_shape) for segment in segments]
    caption = (
        f"{loader.sizing.strategy}: {width}x{height} to {plan.size[1]}x{plan.size[0]}\n"
        f"{len(tiles)} segment{'s' * (len(tiles) > 1)}, {plan.count_patches(loader.patch_shape):,} tokens"
    )
    font = ImageFont.load_default(14)
    _, _, right, bottom = map(round, ImageDraw.Draw(tiles[0]).multiline_textbbox((GAP, GAP), caption, font))

    cells = [divmod(index, columns) for index in range(rows * columns)] + [(0, columns)] * bool(plan.thumbnail)
    stride = tiles[0].width + GAP, tiles[0].height + GAP
    corners = [(GAP + column * stride[0], bottom + GAP + row * stride[1]) for row, column in cells]
    for (x, y), tile in zip(corners, tiles, strict=True):
        right, bottom = max(right, x + tile.width), max(bottom, y + tile.height)

    canvas = Image.new("RGB", (right + GAP, bottom + GAP), BACKGROUND_COLOR)
    ImageDraw.Draw(canvas).multiline_text((GAP, GAP), caption, TEXT_COLOR, font)
    for corner, tile in zip(corners, tiles, strict=True):
        canvas.paste(tile, corner)
    return canvas


def _draw_patch_grid(segment: Pixels, patch_shape: Size) -> Image.Image:
    """Return `segment` as an RGB image with lines between its patches."""
    padded = pad_to_patch_size(segment, patch_shape)
    image = Image.fromarray(padded.repeat(3 // padded.shape[2], axis=2))
    draw = ImageDraw.Draw(image, "RGBA")
    for x in range(patch_shape[1], image.width, patch_shape[1]):
        draw.line((x, 0, x, image.height), GRID_COLOR)
    for y in range(patch_shape[0], image.height, patch_shape[0]):
        draw.line((0, y, image.width, y), GRID_COLOR)
    return image
