"""Tables without a file: Hugging Face data sets, DataFrames, and map-style Datasets of (input, target)."""

import hashlib
import io
import logging
import math
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...util.cache import get_cache_directory
from ...util.errors import require
from ..images.decoding import IMAGE_SUFFIXES
from ..images.in_memory import convert_to_uint8
from ..inputs import get_texts
from ..io.columns import deduplicate_names, list_columns
from ..io.files import RowErrorPolicy
from ..io.fingerprints import compute_digest
from ..io.hub import read_class_label_names
from ..io.table import ARROW_BATCH_ROWS, Table, read_arrow_records
from ..io.values import Records, to_cell
from ..items import is_image, preserve_random_state, seed_global_generators

log = logging.getLogger("inkmae")


class MemoryTable(Table):
    """A table of (name, values) columns, such as a DataFrame's. Its paths are relative to the working directory."""

    def __init__(self, name: str, columns: Collection[tuple[Any, Any]], inputs: Iterable[Any] | None = None) -> None:
        self.name, self.suffix, self.inputs = name, ".csv", inputs
        self.error_policy, self.directories, self.dialects = RowErrorPolicy(), {name: Path.cwd()}, {}
        self.option_format = "{}=" if name.startswith("the ") else self.option_format
        self.columns = deduplicate_names(str(column) for column, _ in columns)
        self.values = dict(zip(self.columns, (values for _, values in columns), strict=True))
        self.class_names: dict[str, list[str]] = {}

    @cached_property
    def fingerprint(self) -> object:
        """A hash of the rows."""
        return compute_digest(chain(self.directories.values(), self.iter_records()))

    def iter_records(self, only: str | None = None) -> Records:
        """Yield (location, record), with all columns or `only` one."""
        names = self.columns if only is None else [only]
        for number, row in enumerate(zip(*(self.values[name] for name in names), strict=True), 1):
            yield f"{self.name}:{number}", to_cell(dict(zip(names, map(_to_storable, row), strict=True)))

    def get_class_names(self, column: str) -> list[str]:
        """Return the names of the class indices in a column, if it has any."""
        return self.class_names.get(column, [])


class DatasetTable(MemoryTable):
    """A Hugging Face `Dataset`, read from its Arrow files."""

    def __init__(self, dataset: Any, name: str) -> None:
        super().__init__(name, ())
        require(dataset.format["type"] != "custom", f"{name} uses with_transform. Apply the function with map instead.")
        schema = dataset.features.arrow_schema
        self.dataset, self.suffix, self.columns = dataset.with_format("arrow"), ".parquet", schema.names
        self.class_names = {column: read_class_label_names(schema, column) for column in self.columns}

    def iter_batches(self, only: str | None = None) -> Iterator[Any]:
        """Yield the Arrow batches, with all columns or `only` one."""
        return (self.dataset if only is None else self.dataset.select_columns(only)).iter(ARROW_BATCH_ROWS)

    def iter_records(self, only: str | None = None) -> Records:
        """Yield (location, record), with all columns or `only` one."""
        return read_arrow_records(self.name, self.iter_batches(only))


def is_labeled_item(item: Any) -> bool:
    """Return whether an item is a row or (input, target), and cannot be a pair of texts or of images."""
    if not isinstance(item, tuple) or len(item) != 2:
        return isinstance(item, Mapping)
    sample, target = item
    if isinstance(target, str | list) and get_texts(target):
        return is_image(sample)
    return not math.isnan(target) if isinstance(target, int | float) else getattr(target, "ndim", 2) < 2


def read_dataset(dataset: Any, name: str) -> Table:
    """Read each item of a map-style Dataset once. An item is (input, target), or a mapping of columns.

    Integer targets index the Dataset's `classes`, if it has them. Images are kept on disk, not in memory.
    """
    require(len(dataset), f"{name} is empty. Pass at least one example.")
    base = dataset
    while hasattr(base, "indices") and hasattr(base, "dataset"):  # torch's Subset
        base = base.dataset
    has_transform, has_target_transform = (getattr(base, key, None) for key in ("transform", "target_transform"))
    if has_transform:
        log.info(f"{name}: its transform is applied once, with a fixed seed. For augmentation, use --augment.*.")
    elif not has_target_transform and getattr(getattr(dataset, "loader", None), "__name__", "") == "default_loader":
        dataset = getattr(dataset, "samples", dataset)  # torchvision's ImageFolder lists (path, class index)
    rows, has_columns = [], False
    with preserve_random_state():
        for index in range(len(dataset)):
            seed_global_generators(index)
            item, location = dataset[index], f"{name}[{index}]"
            if has_columns := isinstance(item, Mapping):
                rows.append({key: _cache_images(value, location) for key, value in item.items()})
                continue
            is_pair = isinstance(item, tuple | list) and (len(item) == 2 or item[2:] == (None,))  # or an `Example`
            require(is_pair, f"{location} is not (input, target). For two texts, pass ((text, text), target).")
            rows.append({"text": _cache_images(item[0], location), "label": _to_storable(item[1])})
    columns = {key: [row.get(key) for row in rows] for key in list_columns(rows)}
    table = MemoryTable(name, columns.items())
    if not has_columns:
        table.inputs = [[cell] if isinstance(cell, Path) else "" if cell is None else cell for cell in columns["text"]]
        has_indices = not has_target_transform and all(isinstance(n, int | np.integer) for n in columns["label"])
        if has_indices and isinstance(classes := getattr(base, "classes", None), Iterable):
            table.class_names["label"] = list(map(str, classes))
    return table


def _cache_images(value: Any, location: str) -> Any:
    """Replace each image in `value` by the path of its file. One without a file is written to the cache, by content."""
    if isinstance(value, list | tuple):
        items = [_cache_images(item, location) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(value):  # noqa: PTH113
        return Path(value).absolute()
    if isinstance(value, Path) or not is_image(value):
        return value
    encoded = _to_storable(convert_to_uint8(value, location) if hasattr(value, "ndim") else value)
    require(isinstance(encoded, bytes), f"{location} is not an image. Pass uint8 pixels, or floats from 0 to 1.")
    file = get_cache_directory() / "images" / "items" / f"{hashlib.sha256(encoded).hexdigest()[:32]}.tif"
    if not file.exists():  # written without fsync, which would dominate for small images
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary = file.with_suffix(f".{os.getpid()}")
        temporary.write_bytes(encoded)
        temporary.replace(file)
    return file


def _to_storable(value: Any) -> Any:
    """Convert a value as Parquet would store it: arrays to lists, and images to encoded bytes."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        value = Image.fromarray(value.reshape(value.shape[:2]) if value.shape[2:] == (1,) else value)
    if isinstance(value, Image.Image):
        value.save(encoded := io.BytesIO(), "TIFF", exif=value.getexif())  # lossless in every mode
        return encoded.getvalue()
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_to_storable(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_storable(item) for key, item in value.items()}
    if isinstance(value, np.bool_ | np.ndarray) or hasattr(value, "detach"):  # the latter is a torch tensor
        return value.tolist()  # pyright: ignore[reportAttributeAccessIssue]
    return None if "pandas" in sys.modules and sys.modules["pandas"].isna(value) is True else value
