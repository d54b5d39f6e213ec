"""Rendered text, with the maps between its characters, words and patches."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...util.seeds import Ints
from ..patches import Pixels
from .layouts import Layout
from .segmentation import WORD_PATTERN, split_words

Text = str | Sequence[str]
"""A string, or a list of pre-split words. Each such word starts a patch, and may contain spaces or be empty."""


def to_lines(text: Text) -> Sequence[str]:
    """Return the strings of `text` that are rendered separately, each from a patch boundary. There is at least one."""
    return [text] if isinstance(text, str) else list(text) or [""]


class Strip:
    """The image of one text, or of several texts separated by a black patch.

    All ranges are half-open (start, stop) pairs. Character offsets index into the concatenation of all texts and
    pre-split words. The maps are computed on first use.

    Attributes:
        pixels: uint8 [height, width], dark ink on white. `width` is a multiple of `height`.
        patch_width: The width of a patch, whose height is the strip's.
    """

    def __init__(self, pixels: Pixels, texts: Sequence[Text], layout: Layout, patch_width: int | None = None) -> None:
        self.pixels = pixels
        self.patch_width = patch_width or len(pixels)
        self._texts = texts or [""]
        self._layout = layout

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the computed maps instead of the layout, so that the copy needs no fonts."""
        return {"pixels": self.pixels, "patch_width": self.patch_width, "_texts": self._texts, "_maps": self._maps}

    def __repr__(self) -> str:
        return f"Strip({len(self.words)} words, {self.pixels.shape[0]} x {self.pixels.shape[1]} pixels)"

    @cached_property
    def words(self) -> list[str]:
        """The words of all texts, in reading order."""
        return [word for text in self._texts for word in (split_words(text) if isinstance(text, str) else text)]

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The patch range of each of `words`. In the continuous layout, adjacent words may share a patch."""
        return self._maps[0]

    @property
    def char_spans(self) -> Ints:
        """The patch range of each character: [characters, 2]. Empty for whitespace and invisible characters."""
        return self._maps[1]

    @cached_property
    def patch_chars(self) -> Ints:
        """The character range of each patch: [patches, 2]. Empty for separators and blank patches."""
        patch_count = self.pixels.shape[1] // self.patch_width
        patch_indices, char_indices = _expand_ranges(self.char_spans)
        start = np.full(patch_count, len(self.char_spans))
        stop = np.zeros(patch_count, np.int64)
        np.minimum.at(start, patch_indices, char_indices)
        np.maximum.at(stop, patch_indices, char_indices + 1)
        is_blank = stop == 0
        start[is_blank] = stop[is_blank] = np.maximum.accumulate(stop)[is_blank]
        return np.stack([start, stop], axis=1)

    @cached_property
    def _maps(self) -> tuple[list[tuple[int, int]], Ints]:
        """The values of `spans` and `char_spans`."""
        word_spans = []
        char_spans = [np.empty((0, 2), np.int64)]
        start = 0
        for text in self._texts:
            for line in to_lines(text):
                line_word_spans, line_char_spans = _compute_line_spans(line, self._layout)
                stop = start + self._layout.count_patches(line)
                if isinstance(text, str):
                    word_spans += map(tuple, (start + line_word_spans).tolist())
                elif len(text):
                    word_spans.append((start, stop))
                char_spans.append(start + line_char_spans)
                start = stop
            start += 1  # the separator patch
        if (scale := len(self.pixels) // self.patch_width) > 1:  # the layout counts square patches
            word_spans = [(scale * start, scale * stop) for start, stop in word_spans]
        return word_spans, scale * np.concatenate(char_spans)


def _compute_line_spans(line: str, layout: Layout) -> tuple[Ints, Ints]:
    """Return the patch ranges of the words [words, 2] and of the characters [len(line), 2] of `line`."""
    words = split_words(layout.normalize_case(line))
    lengths = np.array([len(word) + 1 for word in words], np.int64)
    traced_spans = _decode_offset_columns(layout.trace_offsets(words), int(lengths.sum()), layout.height)
    word_spans = layout.compute_word_spans(words, traced_spans)

    drawn_spans = np.delete(traced_spans, lengths.cumsum() - 1, axis=0)  # without the space after each word
    word_ranges = np.array([word.span() for word in WORD_PATTERN.finditer(line)], np.int64).reshape(-1, 2)
    offsets, _ = _expand_ranges(word_ranges)
    if len(drawn_spans) > len(offsets):  # case folding has expanded a character into several
        counts = np.array([len(layout.normalize_case(line[offset])) for offset in offsets.tolist()])
        group_starts = counts.cumsum() - counts
        starts, stops = drawn_spans.T
        drawn_spans = np.stack([np.minimum.reduceat(starts, group_starts), np.maximum.reduceat(stops, group_starts)], 1)
    char_spans = np.zeros((len(line), 2), np.int64)
    char_spans[offsets] = drawn_spans
    # An invisible character gets an empty range at the end of the previous visible one, or at the start of the first.
    is_visible = char_spans[:, 1] > 0
    previous = np.maximum.accumulate(np.where(is_visible, np.arange(len(line)), -1))
    anchors = np.where(previous < 0, char_spans[is_visible.argmax(), 0] if line else 0, char_spans[previous, 1])
    char_spans[~is_visible] = anchors[~is_visible, None]
    return word_spans, char_spans


def _decode_offset_columns(columns: bytes, char_count: int, height: int) -> Ints:
    """Return each character's patch range [char_count, 2] from an `OffsetTracker`'s output; (0, 0) if it has none."""
    char_ranges = np.frombuffer(columns, np.uint8).reshape(-1, height)[:, :8].copy().view("<i4")  # [columns, 2]
    used_columns = np.flatnonzero(char_ranges[:, 0] >= 0)  # blank columns decode as -1
    starts, first_indices, widths = np.unique(char_ranges[used_columns, 0], return_index=True, return_counts=True)
    left = used_columns[first_indices]
    char_indices, cluster_indices = _expand_ranges(np.stack([starts, char_ranges[left, 1]], axis=1))
    spans = np.zeros((char_count, 2), np.int64)
    spans[char_indices] = np.stack([left // height, (left + widths - 1) // height + 1], axis=1)[cluster_indices]
    return spans


def _expand_ranges(ranges: Ints) -> tuple[Ints, Ints]:
    """Return the concatenated values of all `ranges` [n, 2], and for each value the index of its range."""
    lengths = ranges[:, 1] - ranges[:, 0]
    range_indices = np.arange(len(ranges)).repeat(lengths)
    return np.arange(len(range_indices)) + (ranges[:, 1] - lengths.cumsum())[range_indices], range_indices
