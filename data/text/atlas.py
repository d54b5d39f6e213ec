"""A glyph atlas: a table of fixed-width pixel blocks, from which NumPy gathers a whole strip in one call."""

from itertools import count

import numpy as np

from ..patches import Pixels

MAX_BLOCKS = 4096
"""English needs a few hundred."""


class AtlasFullError(Exception):
    """The atlas already holds `MAX_BLOCKS` distinct blocks."""


class GlyphAtlas:
    """Stores distinct [height, width] pixel blocks.

    A sequence of blocks is encoded as a string whose code points are block indices, since strings join quickly.
    """

    def __init__(self, height: int, width: int) -> None:
        self.height = height
        self.width = width
        self._table = np.zeros((height, MAX_BLOCKS), (np.void, width))  # one item is one row of a block
        self._codes: dict[bytes, str] = {}
        self._indices = count()

    def encode_columns(self, columns: bytes) -> str:
        """Split column-major pixels into blocks, add the new ones to the atlas, and return their codes."""
        block_bytes = self.height * self.width
        blocks = (columns[start : start + block_bytes] for start in range(0, len(columns), block_bytes))
        return "".join(self._codes.get(block) or self._add_block(block) for block in blocks)

    def gather_pixels(self, codes: str) -> Pixels:
        """Return the blocks of `codes` concatenated horizontally: [height, len(codes) * width]."""
        return self._table.take(np.frombuffer(codes.encode("utf-32-le"), "<u4"), 1).view(np.uint8)

    def _add_block(self, block: bytes) -> str:
        """Store a column-major block and return its code."""
        index = next(self._indices)
        if index >= MAX_BLOCKS:
            raise AtlasFullError
        rows = np.frombuffer(block, np.uint8).reshape(self.width, self.height).T.tobytes()
        self._table[:, index] = np.frombuffer(rows, self._table.dtype)
        self._codes[block] = chr(index)
        return chr(index)
