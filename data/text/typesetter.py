"""Typesetting of text in one style (a font list and a font size) as column-major pixels."""

import re
import struct
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

from ..patches import BACKGROUND
from .bidi import compute_visual_runs, may_contain_rtl
from .cells import draw_cell, mirror_cell, shrink_cell
from .character_classes import expand_properties
from .memo import MemoTable
from .segmentation import split_arabic_letters, split_clusters
from .typefaces import Typeface, find_covering_typeface, get_bundled_typefaces

BLANK = bytes([BACKGROUND])

SLOT_WIDTH_EM = 0.6
"""The nominal width of a letter's slot, as in monospaced fonts."""

type Spacing = Callable[[list[bytes]], list[bytes]]
"""Resizes the non-empty cells of a run, which it receives in left-to-right order."""

_MIRRORED_CHARACTER = re.compile(f"[{expand_properties('[:Bidi_Mirrored:]')}]")


class Typesetter:
    """Converts text to column-major pixels by concatenating the cached cells of its clusters.

    Args:
        typefaces: The fonts, in fallback order.
        font_size: The size of Latin text, in pixels per em.
        height: The strip height in pixels, which is also the patch size.
        cache_bytes: The memory limit of the cell cache. The caches of resized cells are sized in proportion.
    """

    def __init__(self, typefaces: Sequence[Typeface], font_size: float, height: int, cache_bytes: int) -> None:
        self.typefaces = typefaces
        self.font_size = font_size
        self.height = height
        self.slots_per_patch = max(1, round(height / font_size / SLOT_WIDTH_EM))
        self.cells = MemoTable(self._draw_cluster, cache_bytes)
        self._full_width_cells = MemoTable(self._draw_full_width_cluster, cache_bytes)
        self._paired_cells = MemoTable(self._fit_pair, cache_bytes // 8)
        self._centered_cells = MemoTable(self._center_cell, cache_bytes // 8)
        self._equal_slot_cells = MemoTable(self._center_in_equal_slots, cache_bytes // 8)
        self._uses_bundled_arabic = find_covering_typeface(typefaces, "ب") in get_bundled_typefaces()

    def typeset_line(self, text: str, spacing: Spacing | None = None) -> bytes:
        """Return the pixels of `text` in bidirectional display order, with natural widths unless `spacing` is set."""
        if not may_contain_rtl(text):
            return self.typeset_run(text, False, spacing)
        runs = compute_visual_runs(text)
        if len(runs) == 1:
            return self.typeset_run(text, runs[0][2], spacing)
        # Typeset in reading order, which `OffsetTracker` requires, and concatenate in display order.
        pixels = {start: self.typeset_run(text[start:stop], is_rtl, spacing) for start, stop, is_rtl in sorted(runs)}
        return b"".join([pixels[start] for start, _, _ in runs])

    def typeset_run(self, text: str, is_rtl: bool = False, spacing: Spacing | None = None) -> bytes:
        """Return the pixels of `text`, which must have a single direction."""
        clusters = split_clusters(text)
        cells = list(map(self.cells.__getitem__, clusters))
        if is_rtl and _MIRRORED_CHARACTER.search(text):
            for index in compress(range(len(clusters)), map(_MIRRORED_CHARACTER.match, clusters)):
                cells[index] = mirror_cell(cells[index], self.height)
        if spacing and not is_rtl and all(cells):
            cells = spacing(cells)
        elif spacing:
            visible_indices = [index for index, cell in enumerate(cells) if cell][:: -1 if is_rtl else 1]
            for index, cell in zip(visible_indices, spacing([cells[index] for index in visible_indices]), strict=True):
                cells[index] = cell
        return self._join_cells(cells, clusters, is_rtl)

    def typeset_full_width(self, text: str) -> bytes:
        """Return the pixels of `text` with exactly one patch for each cluster."""
        clusters = split_clusters(text)
        return self._join_cells(list(map(self._full_width_cells.__getitem__, clusters)), clusters, False)

    def fit_to_pairs(self, cells: list[bytes]) -> list[bytes]:
        """Resize `cells` so that each consecutive pair fills a patch. An unpaired last cell is unchanged."""
        paired = [cell for pair in zip(cells[::2], cells[1::2], strict=False) for cell in self._paired_cells[pair]]
        return paired + cells[len(paired) :]

    def fit_to_slots(self, cells: list[bytes]) -> list[bytes]:
        """Center each cell in one slot, or in several if it would shrink to less than 55% of its width."""
        if self.height % self.slots_per_patch == 0:  # all slots are equally wide, so a cell's position is irrelevant
            return list(map(self._equal_slot_cells.__getitem__, cells))
        fitted = []
        used_slots = 0
        for cell in cells:
            start = used_slots * self.height // self.slots_per_patch
            used_slots += self._count_slots(cell)
            fitted.append(self._centered_cells[cell, used_slots * self.height // self.slots_per_patch - start])
        return fitted

    def _join_cells(self, cells: list[bytes], clusters: Iterable[str], is_rtl: bool) -> bytes:
        """Concatenate the cells of a run, which are in reading order. All output passes through this method."""
        return b"".join(cells[::-1] if is_rtl else cells)

    def _draw_cluster(self, cluster: str) -> bytes:
        """Return the cell of the NFC form of `cluster`, at its natural width."""
        if (composed := unicodedata.normalize("NFC", cluster)) != cluster:
            return self.cells[composed]
        # In the bundled font, a letter's form depends only on which sides it joins. A user's font may be calligraphic.
        if self._uses_bundled_arabic and len(letters := split_arabic_letters(cluster)) > 1:
            return b"".join(map(self.cells.__getitem__, reversed(letters)))
        return draw_cell(cluster, self.typefaces, self.font_size, self.height)

    def _draw_full_width_cluster(self, cluster: str) -> bytes:
        """Return the cell of `cluster`, resized to one patch."""
        return self._resize_cell(self.cells[cluster], self.height)

    def _fit_pair(self, cells: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
        """Resize two cells to fill one patch together, or several if they would shrink to less than half."""
        left, right = (len(cell) // self.height for cell in cells)
        total_width = self.height * -(-(left + right) // (2 * self.height))
        left_width = min(max(total_width * left // (left + right), 1), total_width - 1)
        return self._resize_cell(cells[0], left_width), self._resize_cell(cells[1], total_width - left_width)

    def _count_slots(self, cell: bytes) -> int:
        """Return the number of slots that `cell` occupies."""
        return max(1, int(len(cell) * self.slots_per_patch / self.height**2 + 0.2))

    def _center_in_equal_slots(self, cell: bytes) -> bytes:
        """Center `cell` in its slots, assuming that all slots are equally wide."""
        return self._center_cell((cell, self._count_slots(cell) * self.height // self.slots_per_patch))

    def _center_cell(self, cell_and_width: tuple[bytes, int]) -> bytes:
        """Center a cell in a width in columns, or shrink it to that width. The tuple is a cache key."""
        cell, width = cell_and_width
        return self._resize_cell(BLANK * ((width - len(cell) // self.height) // 2 * self.height) + cell, width)

    def _resize_cell(self, cell: bytes, width: int) -> bytes:
        """Shrink `cell`, or pad it on the right, to exactly `width` columns."""
        return shrink_cell(cell, width, self.height).ljust(width * self.height, BLANK)


class WidthMeasurer(Typesetter):
    """A typesetter that counts whole patches in `skipped_bytes`, and returns only a blank remainder.

    A layout depends only on sizes modulo a patch, so this measures a huge word without allocating its pixels.
    """

    def __init__(self, typesetter: Typesetter) -> None:
        vars(self).update(vars(typesetter))  # shares the caches
        self.skipped_bytes = 0

    def _join_cells(self, cells: list[bytes], clusters: Iterable[str], is_rtl: bool) -> bytes:
        size = sum(map(len, cells))
        remainder = size % self.height**2
        self.skipped_bytes += size - remainder
        return BLANK * remainder


class OffsetTracker(Typesetter):
    """A typesetter that outputs character offsets: each column starts with its cluster's (start, stop) as two int32.

    The maps between characters and patches therefore come from the same layout code as the pixels. `offset` advances
    with each cluster, so every character must be typeset exactly once, in reading order.
    """

    def __init__(self, typesetter: Typesetter) -> None:
        vars(self).update(vars(typesetter))  # shares the caches
        self.offset = 0

    def _join_cells(self, cells: list[bytes], clusters: Iterable[str], is_rtl: bool) -> bytes:
        offset_cells = []
        for cell, cluster in zip(cells, clusters, strict=True):
            column = struct.pack("<2i", self.offset, self.offset + len(cluster)).ljust(self.height)
            offset_cells.append(column * (len(cell) // self.height))
            self.offset += len(cluster)
        return super()._join_cells(offset_cells, clusters, is_rtl)
