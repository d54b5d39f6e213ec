"""Access to the texts or images of a user's sequence or Dataset, without their labels and other columns."""

import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..util.errors import UserError, require
from .corpus.documents import select_text_column
from .images.decoding import IMAGE_SUFFIXES
from .io.columns import find_column
from .io.table import HEAD_ROWS
from .io.values import to_cell


class ItemReader:
    """A sequence of the text or image in each item of a dataset.

    Args:
        dataset: A sequence, map-style Dataset or DataFrame. An item is a text or an image, a tuple that starts with
            one, or a mapping that has one in a column.
        column: That column, or None to infer it.
        name: The dataset's name in messages.
    """

    def __init__(self, dataset: Any, column: str | None, name: str | None = None) -> None:
        self.name = name or type(dataset).__name__
        if hasattr(dataset, "iloc"):  # pandas indexes by column or label, not by position
            dataset = dataset.to_dict("records") if dataset.ndim == 2 else dataset.tolist()
        require(
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, Mapping),
            f"{self.name} cannot be indexed. Pass a path, a list or a map-style Dataset (one split of it).",
        )
        require(len(dataset), f"{self.name} is empty. Pass texts or images.")
        self.dataset = dataset
        with preserve_random_state():
            self.column = self._choose_column(column) if isinstance(dataset[0], Mapping) else None
            first = self[0]
        self.are_images = is_image(first)
        if isinstance(first, str) and first.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(first):  # noqa: PTH113
            raise UserError(f"{self.name} names image files by strings, which would be read as text. Pass Paths.")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        item = self.dataset[index]
        if isinstance(item, Mapping):
            item = item.get(self.column)
        elif isinstance(item, tuple | list) and item and not _is_word_list(item):
            item = item[0]
        return _unwrap_cell(item)

    def __iter__(self) -> Iterator[str]:
        """Yield the texts, and raise `UserError` at an item that is not one."""
        for index in range(len(self)):
            text = self[index]
            if not isinstance(text, str):
                actual = "an image" if is_image(text) else f"{text!r:.40}"
                raise UserError(f"{self.name}[{index}] is {actual}, where a text is expected. Remove or replace it.")
            yield text

    def _choose_column(self, requested: str | None) -> str:
        """Return the `requested` column if it applies, or else the one with images, or else the one with text."""
        row = self.dataset[0]
        images = [name for name, cell in row.items() if is_image(_unwrap_cell(cell))]
        if requested and (requested in row or not images):
            return find_column(requested, list(row), self.name, "corpus.column")
        require(len(images) < 2, f"{self.name} has images in {' and '.join(images)}. Name one as corpus.column.")
        if images:
            return images[0]
        head = [to_cell(dict(self.dataset[index])) for index in range(min(len(self), HEAD_ROWS))]
        return select_text_column(head, self.name, None)


def is_image(item: Any) -> bool:
    """Return whether `item` has one of the types that stand for an image."""
    return isinstance(item, Image.Image | Path | bytes) or getattr(item, "ndim", 0) >= 2


def _is_word_list(cell: Any) -> bool:
    """Return whether `cell` is a list of strings."""
    return isinstance(cell, list) and all(isinstance(word, str) for word in cell)


def _unwrap_cell(cell: Any) -> Any:
    """Join a list of words to a text, and extract the image of a Hugging Face {bytes, path} struct."""
    if _is_word_list(cell):
        return " ".join(cell)
    if isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}:
        return cell["bytes"] or Path(cell["path"])
    return cell


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global random states of Python, NumPy and torch on exit. A Dataset's transforms draw from them."""
    torch = sys.modules.get("torch")
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def seed_global_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is imported, torch on the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
