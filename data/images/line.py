"""The `line` sizing strategy: convert a grayscale image of text into a dark-on-light strip of a fixed height."""

from bisect import bisect_left
from itertools import pairwise
from math import isqrt

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from ..patches import BACKGROUND, Pixels

Mask = NDArray[np.bool_]
Band = tuple[int, int]
"""The start and stop index of consecutive rows."""

INK_THRESHOLD = 204
"""After contrast normalization, a pixel below this level is ink."""
MIN_CONTRAST = 10
"""The smallest difference between ink and background, in gray levels."""
MIN_LINE_HEIGHT = 7
"""In source pixels. A lower band is never a text line, and this bounds the upscaling factor."""
BACKGROUND_SAMPLE_COUNT = 10_000


def make_strip(gray: Pixels, height: int) -> Pixels:
    """Return the text of `gray` [rows, columns] as one line [height, width]. A blank image gives a white square.

    Args:
        gray: One text line, or an upright single-column paragraph, in either polarity. The lines of a paragraph
            are joined from right to left if its last line is short and flush right.
        height: The height of the strip, including a white margin of `height // 32` rows on each side.
    """
    gray = normalize_contrast(gray)
    ink = gray < INK_THRESHOLD
    if not ink.any():
        return np.full((height, height), BACKGROUND, np.uint8)
    ink = remove_distant_specks(ink)
    bands = find_line_bands(ink)
    if len(bands) < 2:
        return resize_line(gray[find_bounding_box(ink)], MIN_LINE_HEIGHT, height)

    lines, extents = extract_lines(gray, ink, bands)
    line_height = int(np.median([len(line) for line in lines]))
    left_indent = extents[-1].start - min(extent.start for extent in extents)
    right_indent = max(extent.stop for extent in extents) - extents[-1].stop
    right_to_left = right_indent < line_height / 2 and left_indent > line_height
    word_space = np.full((height, height // 4), BACKGROUND, np.uint8)
    parts = [part for line in lines for part in (word_space, resize_line(line, line_height, height))][1:]
    return np.hstack(parts[::-1] if right_to_left else parts)


def normalize_contrast(gray: Pixels) -> Pixels:
    """Map the background to white and the ink to black, for either polarity and under uneven illumination."""
    image = Image.fromarray(gray)
    histogram = np.array(image.histogram())
    background = int(histogram.argmax())
    border = np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]])
    levels = np.arange(256)
    if 2 * histogram[background] > gray.size and np.median(border) == background:  # screenshots and binarized scans
        noise = 0
        if histogram @ (levels - background) > 0:
            levels, histogram, background = levels[::-1], histogram[::-1], BACKGROUND - background
    else:
        image = flatten_illumination(gray if is_dark_on_light(gray, border) else BACKGROUND - gray)
        histogram = np.array(image.histogram())
        background = find_quantile(histogram, 0.6)
        noise = find_quantile(histogram, 0.9) - background  # about one standard deviation, from the side without ink

    ink_histogram = histogram[: max(0, background - max(MIN_CONTRAST, 5 * noise))]
    black = find_quantile(ink_histogram, 0.1)
    is_noise = background - black < 8 * noise and ink_histogram.sum() < gray.size / 200
    if is_noise or not ink_histogram.any():
        return np.full_like(gray, BACKGROUND)
    white = background - 4 * noise
    table = np.interp(levels, [black, white], [0, BACKGROUND]).round().astype(np.uint8)
    return np.asarray(image.point(table.tolist()))


def find_quantile(histogram: NDArray[np.int64], fraction: float) -> int:
    """Return the gray level below which `fraction` of the pixels in `histogram` lie."""
    return int(np.searchsorted(histogram.cumsum(), fraction * histogram.sum()))


def subsample_image(gray: Pixels) -> tuple[Pixels, int]:
    """Return about `BACKGROUND_SAMPLE_COUNT` pixels of `gray`, and a filter size that exceeds the stroke width."""
    stride = max(1, min(isqrt(gray.size // BACKGROUND_SAMPLE_COUNT), min(gray.shape) // 16))
    sample = gray[::stride, ::stride]
    return sample, max(9, min(sample.shape) // 2) | 1


def is_dark_on_light(gray: Pixels, border: Pixels) -> bool:
    """Ink is the minority, so it sets the skewness of the high-pass image. If that is near 0, `border` decides."""
    sample, size = subsample_image(gray)
    detail = sample - ndimage.uniform_filter(sample, size, output=np.float32)
    skewness = (detail * detail * detail).mean() / max(detail.std() ** 3, 1e-6)
    return bool(skewness < 0 if abs(skewness) > 0.5 else border.mean() >= sample.mean() - detail.std() / 4)


def flatten_illumination(gray: Pixels) -> Image.Image:
    """Divide `gray` by its background, estimated by morphological closing. The background becomes about 240."""
    sample, size = subsample_image(gray)
    background = ndimage.uniform_filter(ndimage.grey_closing(sample, size), 3, output=np.float32)
    gain = 240 / np.maximum(background, max(1, background.max() / 3))
    gain = np.asarray(Image.fromarray(gain).resize(gray.shape[::-1], Image.Resampling.BILINEAR))
    return Image.fromarray(np.minimum(gray * gain, BACKGROUND).astype(np.uint8))


def find_runs(flags: Mask) -> list[Band]:
    """Return the range of each run of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def find_bounding_box(ink: Mask) -> tuple[slice, slice]:
    """Return the rows and columns of the smallest rectangle that contains all `ink`."""
    rows, columns = np.flatnonzero(ink.any(1)), np.flatnonzero(ink.any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def remove_distant_specks(ink: Mask) -> Mask:
    """Clear the bands that are much lower than the tallest one, nearly empty, and too far from text to be marks."""
    bands = find_runs(ink.any(1))
    tallest = max(stop - start for start, stop in bands)
    is_text = np.zeros(len(ink), np.bool_)
    for start, stop in bands:
        if stop - start > tallest / 3 or np.count_nonzero(ink[start:stop]) > tallest**2 / 16:
            is_text[max(0, start - tallest * 3 // 4) : stop + tallest * 3 // 4] = True
    for start, stop in bands:
        is_text[start:stop] = is_text[start:stop].any()
    return ink if is_text.all() else ink & is_text[:, None]


def split_at_valleys(profile: NDArray[np.int64]) -> list[Band]:
    """Split the rows where the ink `profile` is 0, or below a tenth of the maxima both above and below."""
    bands = []
    for start, stop in find_runs(profile > 0):
        counts = profile[start:stop]
        envelope = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
        cuts = [start + top + int(counts[top:bottom].argmin()) for top, bottom in find_runs(10 * counts < envelope)]
        bands += pairwise([start, *cuts, stop])
    return bands


def merge_marks(bands: list[Band]) -> list[Band]:
    """Merge each low band, such as a row of accents, with its nearest neighbor if the gap between them is small."""
    bands = list(bands)
    tallest = max(stop - start for start, stop in bands)
    gaps = sorted((below[0] - above[1], above[1]) for above, below in pairwise(bands))
    for gap, gap_start in gaps:
        if gap > 0.25 * tallest:
            break
        index = bisect_left(bands, (gap_start,))
        above, below = bands[index - 1], bands[index]
        if min(above[1] - above[0], below[1] - below[0]) < 0.62 * tallest:
            bands[index - 1 : index + 1] = [(above[0], below[1])]
    return bands


def find_line_bands(ink: Mask) -> list[Band]:
    """Return the bands that hold a whole text line, as opposed to rules or fragments of neighboring lines."""
    profile = ink.sum(1, dtype=np.uint32).astype(np.int64)
    bands = merge_marks(split_at_valleys(profile))
    if len(bands) < 2:
        return bands
    starts, stops = np.array(bands).T
    heights = stops - starts
    tallest = heights.max()
    columns = find_bounding_box(ink)[1]
    if columns.stop - columns.start < 3 * tallest:  # a few glyphs, whose parts can be stacked
        return []

    run_counts = np.add.reduceat((ink[:, 1:] > ink[:, :-1]).sum(1) + ink[:, 0], starts)
    has_strokes = np.add.reduceat(profile, starts) < 0.6 * heights * run_counts  # rules and dots have longer runs
    gaps = np.concatenate([[len(ink)], starts[1:] - stops[:-1], [len(ink)]])
    is_detached = np.minimum(gaps[:-1], gaps[1:]) >= 0.2 * tallest
    is_cropped = (starts == 0) | (stops == len(ink))
    is_candidate = has_strokes & (heights >= np.maximum(MIN_LINE_HEIGHT, 0.4 * tallest))
    has_full_height = (heights >= 0.75 * tallest) & (run_counts >= 3 * heights)  # and at least about two glyphs
    is_wide = np.logical_or.reduceat(ink, starts).sum(1) >= 0.8 * tallest
    is_line = is_candidate & (has_full_height | (is_detached & is_wide & ~is_cropped))
    if is_line.sum() >= 2:  # in a paragraph, a line without ascenders or descenders can be close or at the border
        is_line |= is_candidate & (is_detached | (heights >= 0.55 * tallest))
    return [band for band, selected in zip(bands, is_line, strict=True) if selected]


def extract_lines(gray: Pixels, ink: Mask, bands: list[Band]) -> tuple[list[Pixels], list[slice]]:
    """Assign each connected component to the nearest band. Return each line's pixels and its range of columns."""
    labels = np.empty(ink.shape, np.int32)
    ndimage.label(ink, np.ones((3, 3)), output=labels)
    centers = [(rows.start + rows.stop) / 2 for rows, _ in ndimage.find_objects(labels)]
    boundaries = [(above[1] + below[0]) / 2 for above, below in pairwise(bands)]
    line_numbers = np.concatenate([[0], 1 + np.searchsorted(boundaries, centers)]).astype(np.int32)[labels]
    lines, extents = [], []
    for number, box in enumerate(ndimage.find_objects(line_numbers), 1):
        if box is not None:
            lines.append(np.where(ink[box] & (line_numbers[box] != number), BACKGROUND, gray[box]))
            extents.append(box[1])
    return lines, extents


def resize_line(line: Pixels, min_source_height: int, height: int) -> Pixels:
    """Scale `line` to `height` with margins. A line lower than `min_source_height` is centered, not enlarged more."""
    margin = height // 32
    scale = (height - 2 * margin) / max(len(line), min_source_height)
    row_count, column_count = (max(1, round(side * scale)) for side in line.shape)
    resized = Image.fromarray(line).resize((column_count, row_count), Image.Resampling.BILINEAR)
    strip = Image.new("L", (column_count + 4 * margin, height), BACKGROUND)
    strip.paste(resized, (2 * margin, (height - row_count) // 2))
    return np.asarray(strip)
