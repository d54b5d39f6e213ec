"""Seeded augmentation of strips. The output width is drawn from the size alone, so patch counts need no pixels."""

from math import ceil, exp
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..patches import BACKGROUND, Pixels


class LineDistortion(NamedTuple):
    """The augmentation of one strip in one epoch."""

    width: int  # of the output, in pixels
    affine: tuple[float, ...]  # Pillow's six coefficients, from output to input coordinates
    stroke_weight: float  # the blend factor with the dilated ink if positive, and with the eroded ink if negative


def draw_line_distortion(height: int, width: int, seed: int, strength: float = 1.0) -> LineDistortion:
    """Draw scale, shift, slant, tilt and stroke weight for a strip of `height` x `width` pixels.

    The output is wide enough for the whole input. Ascenders and descenders can lose their tips.

    Args:
        strength: The factor on all ranges, from 0 (the identity) to 2.
    """
    random = Random(seed)

    def draw_uniform(low: float, high: float) -> float:
        return strength * random.uniform(low, high)

    center = height / 2
    x_scale = exp(draw_uniform(-0.15, 0.15))
    y_scale = 1 + draw_uniform(-0.15, 0.08)
    slant = draw_uniform(-0.15, 0.15)  # columns per row
    x_shift = draw_uniform(0, height / 4) + abs(slant) * center
    y_shift = draw_uniform(-0.047, 0.047) * height
    tilt = draw_uniform(-0.047, 0.047) * height  # the vertical shift of the right end, and minus that of the left

    # Rows of coefficients on (x, y, 1) of the output.
    source_x = np.array([1, -slant, slant * center - x_shift]) / x_scale
    source_y = (np.array([0, 1, tilt - center - y_shift]) - 2 * tilt / width * source_x) / y_scale + [0, 0, center]
    output_width = ceil(width * x_scale + x_shift + abs(slant) * center)
    return LineDistortion(output_width, (*source_x.tolist(), *source_y.tolist()), draw_uniform(-0.4, 0.6))


def distort_line(strip: Pixels, distortion: LineDistortion) -> Pixels:
    """Return the dark-on-light `strip` [height, width] as [height, distortion.width]."""
    size = distortion.width, len(strip)
    image = Image.fromarray(strip).transform(
        size, Image.Transform.AFFINE, distortion.affine, Image.Resampling.BILINEAR, fillcolor=BACKGROUND
    )
    # Morphology with a 3 x 3 cross, on shifted views.
    padded = np.pad(np.asarray(image), 1, constant_values=BACKGROUND)
    neighbors = padded[1:-1, 1:-1], padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    filtered = (np.minimum if distortion.stroke_weight > 0 else np.maximum).reduce(neighbors)
    return np.asarray(Image.blend(image, Image.fromarray(filtered), abs(distortion.stroke_weight)))
