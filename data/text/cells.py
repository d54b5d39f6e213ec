"""Shaping and rasterization of one character cluster into a *cell*: a pixel block of the strip's height.

Cells are column-major bytes, so horizontal concatenation is `bytes.join`. Glyphs that would overflow the cell are
scaled down, so nothing is clipped and a letter has the same pixels at every position.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..patches import BACKGROUND, Pixels
from .typefaces import INVISIBLE_CHARACTER, Font, Typeface, find_covering_typeface, hb


class ShapedCluster(NamedTuple):
    """Positioned glyphs, and the bounding box of their ink and advance. In font units, with y up from the baseline."""

    glyphs: list[tuple[int, int, int]]  # glyph ID, x, y
    left: int
    right: int
    bottom: int
    top: int


def draw_cell(cluster: str, typefaces: Sequence[Typeface], font_size: float, height: int) -> bytes:
    """Return the cell of `cluster` in the first typeface that covers it. An invisible cluster has an empty cell."""
    if not INVISIBLE_CHARACTER.sub("", cluster):
        return b""
    if typeface := find_covering_typeface(typefaces, cluster):
        scale = font_size * typeface.scale / typeface.font.face.upem
        ascent = round(typeface.baseline * height / 16)
        ink = rasterize_glyphs(typeface.font, shape_cluster(typeface.font, cluster), scale, ascent, height - ascent)
    elif len(cluster) > 1:
        return b"".join(draw_cell(character, typefaces, font_size, height) for character in cluster)
    else:
        ink = draw_code_point_box(ord(cluster), height)
    return (BACKGROUND - ink).T.tobytes()


def shape_cluster(font: Font, cluster: str) -> ShapedCluster:
    """Select and position the glyphs of `cluster` with HarfBuzz."""
    buffer = hb.Buffer()
    buffer.add_str(cluster)
    buffer.language = "und"  # the default depends on the system locale
    buffer.flags = hb.BufferFlags.REMOVE_DEFAULT_IGNORABLES
    buffer.guess_segment_properties()
    hb.shape(font, buffer)
    glyphs = []
    xs, ys = [0], [0]  # the origin, and the corners of each glyph's extents
    advance = 0
    for info, position in zip(buffer.glyph_infos, buffer.glyph_positions, strict=True):
        x, y = advance + position.x_offset, position.y_offset
        advance += position.x_advance
        if (extents := font.get_glyph_extents(info.codepoint)) and extents.width:
            glyphs.append((info.codepoint, x, y))
            xs += x + extents.x_bearing, x + extents.x_bearing + extents.width
            ys += y + extents.y_bearing, y + extents.y_bearing + extents.height
    return ShapedCluster(glyphs, min(xs), max(*xs, advance), min(ys), max(ys))


def rasterize_glyphs(font: Font, shaped: ShapedCluster, scale: float, ascent: int, descent: int) -> Pixels:
    """Return the ink coverage [ascent + descent, width], at `scale` pixels per font unit.

    The parts above and below the baseline are scaled down to fit independently, so joined letters stay connected.
    """
    unit_width = max(shaped.right - shaped.left, 1)
    width = max(round(unit_width * scale), 1)
    x_scale = width / unit_width

    def rasterize_rows(bottom: int, row_count: int, y_scale: float) -> Pixels:
        rasterizer = hb.RasterDraw()
        rasterizer.extents = hb.RasterExtents(0, bottom, width, row_count, width)
        for glyph, x, y in shaped.glyphs:
            rasterizer.transform = (x_scale, 0, 0, y_scale, (x - shaped.left) * x_scale, y * y_scale)
            rasterizer.draw_glyph(font, glyph)
        pixels = np.frombuffer(rasterizer.render().buffer, np.uint8).reshape(row_count, width)
        return pixels[::-1]  # HarfBuzz is bottom-up

    upper_scale = min(scale, ascent / max(shaped.top, 1))
    lower_scale = min(scale, descent / max(-shaped.bottom, 1))
    if upper_scale == lower_scale:
        return rasterize_rows(-descent, ascent + descent, upper_scale)
    return np.concatenate([rasterize_rows(0, ascent, upper_scale), rasterize_rows(-descent, descent, lower_scale)])


def draw_code_point_box(code_point: int, height: int) -> Pixels:
    """Return the ink for a character that no font covers: its code point in binary, inside a gray frame."""
    bits = (code_point >> np.arange(24) & 1).reshape(6, 4).astype(np.uint8)
    box = np.pad(bits * np.uint8(255), 1, constant_values=96)
    return box.repeat(height // 8, axis=1)[np.arange(height) * 8 // height]


def shrink_cell(cell: bytes, width: int, height: int) -> bytes:
    """Downsample `cell` to at most `width` columns. Integer averaging makes the result machine-independent."""
    if len(cell) <= width * height:
        return cell
    columns = np.frombuffer(cell, np.uint8).reshape(-1, height)
    sums = columns.repeat(width, axis=0).reshape(width, len(columns), height).sum(axis=1)
    return (sums // len(columns)).astype(np.uint8).tobytes()


def mirror_cell(cell: bytes, height: int) -> bytes:
    """Flip `cell` horizontally."""
    return np.frombuffer(cell, np.uint8).reshape(-1, height)[::-1].tobytes()
