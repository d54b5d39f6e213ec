"""Image files as a pretraining dataset, through a cached index of their sizes and content hashes."""

import logging
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from ...util.errors import UserError, require
from ...util.seeds import Ints, Seeds, draw_uniform
from ..io.fingerprints import compute_digest, get_file_stamp
from ..patches import Patches
from .arrow_cache import get_cache_path, load_or_build_table, map_table
from .decoding import ArchiveMember, UnreadableImageError, hash_image, open_image
from .listing import ListingEntry, iter_entries
from .loader import ImageLoader

log = logging.getLogger("inkmae")

THREAD_COUNT = 16  # reading and hashing both release the GIL
CHUNK_ROWS = 256
MAX_LOGGED_ERRORS = 10  # if there are more, a file lists all
METADATA_SCHEMA = pa.schema(
    {
        "height": pa.int64(),  # 0 if the image is unreadable
        "width": pa.int64(),
        "bytes": pa.int64(),
        "content_hash": pa.uint64(),
        "is_multi_frame": pa.bool_(),
        "error": pa.large_binary(),
    }
)


class IndexedImageDataset:
    """The images in some rows of an index. It pickles the path of the index, which each worker memory-maps.

    Attributes:
        patches: The total patch count, without augmentation.
        fingerprint: A hash of the images' relative names, byte counts and sizes.
        identity: `{"images": ...}`, a hash of the images' content.
    """

    def __init__(self, index: Path, rows: Ints, loader: ImageLoader) -> None:
        self.index = index
        self.rows = rows
        self.loader = loader
        multi_frame_rows = rows[self._table["is_multi_frame"].to_numpy()[rows]]
        if len(multi_frame_rows):
            name = os.fsdecode(self._table["name"][multi_frame_rows[0]].as_py())
            loader.check_multi_frame(f"{name} (one of {len(multi_frame_rows):,} such files)")
        self.patches = int(loader.count_patches_batched(self._get_sizes(rows)).sum())
        headers = self._table.select(["name", "bytes", "height", "width"]).take(rows)
        self.fingerprint = compute_digest(row for batch in headers.to_batches(CHUNK_ROWS) for row in batch.to_pylist())
        self.identity = {"images": compute_digest([self._table["content_hash"].to_numpy()[rows].tobytes().hex()])}

    def __len__(self) -> int:
        return len(self.rows)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_sizes_table")}

    def count_patches(self, indices: Ints, seeds: Seeds) -> Ints:
        """Return the patch count of each sample, from the indexed sizes."""
        return self.loader.count_patches_batched(self._get_sizes(self.rows[indices]), seeds)

    def load(self, indices: Ints, seeds: Seeds) -> Patches:
        """Decode the samples. An image that turns out to be corrupt is logged, and its sample has no segment."""
        samples = [[entry.reference] for entry in iter_entries(self._table.take(self.rows[indices]))]
        return self.loader.load_patches(samples, seeds, skip_corrupt=True)

    @cached_property
    def _table(self) -> pa.Table:
        return map_table(self.index)

    @cached_property
    def _sizes_table(self) -> pa.Table:
        """The index, or under the `line` strategy a cached table of the sizes of its strips, which need decoding."""
        if self.loader.sizing.strategy != "line":
            return self._table

        def measure_strips() -> pa.Table:
            sizes = np.ones((len(self._table), 2), np.int64)
            entries = tqdm(iter_entries(self._table), "Measuring lines", len(self._table), unit="image", delay=1)
            for row, entry in enumerate(entries):
                with suppress(UserError):  # it is reported when it is loaded
                    sizes[row] = self.loader.read_size(entry.reference)
            return pa.table({"height": sizes[:, 0], "width": sizes[:, 1]})

        key = "strip sizes", self.index.name, self.loader.patch_shape[0], self.loader.sizing.multi_frame
        return load_or_build_table(get_cache_path(key), measure_strips)

    def _get_sizes(self, rows: Ints) -> Ints:
        """Return the heights and widths in these rows of the index, `[rows, 2]`."""
        return np.stack([self._sizes_table[side].to_numpy()[rows] for side in ("height", "width")], axis=1)


def index_images(name: str, listing: pa.Table) -> Path:
    """Return the path of the index of `listing`, and log its unreadable images.

    The index has the listing's columns and those of `METADATA_SCHEMA`. Building it reads every image once, so it is
    cached until the stamp of a listed file changes.
    """

    def build_index() -> pa.Table:
        chunks = (listing.slice(start, CHUNK_ROWS) for start in range(0, len(listing), CHUNK_ROWS))
        batches = []
        progress = tqdm(desc=f"Indexing {name}", total=len(listing), unit="image", delay=1)
        with progress, ThreadPoolExecutor(THREAD_COUNT) as pool:
            for batch in pool.map(_read_metadata, chunks):
                batches.append(batch)
                progress.update(len(batch))
        columns = listing.columns + pa.Table.from_batches(batches).columns
        return pa.Table.from_arrays(columns, [*listing.schema.names, *METADATA_SCHEMA.names])

    files = (Path(os.fsdecode(file.as_py())) for file in listing["file"].unique())
    path = get_cache_path(
        ["content index", compute_digest(iter_entries(listing)), compute_digest(map(get_file_stamp, files))]
    )
    _report_unreadable(name, load_or_build_table(path, build_index), path.with_suffix(".txt"))
    return path


def split_index(index: Path, held_out: float, group_copies: bool = True) -> tuple[Ints, Ints]:
    """Return the readable rows of `index` for training, and those that are held out.

    A hash of each image's name decides, so that adding different images never moves an image to the other split.

    Args:
        index: The result of `index_images`.
        held_out: The expected fraction of held-out images.
        group_copies: Put files with identical bytes in the split of the last. False reproduces a stored run that
            was split by name alone.
    """
    table = map_table(index)
    is_readable = table["height"].to_numpy() > 0
    name_hashes = np.fromiter((zlib.crc32(name.as_py()) for name in table["name"]), np.int64, len(table))
    if group_copies:
        # The last name is usually the original's: "a (1).png" and "a copy.png" sort before "a.png".
        _, from_end, groups = np.unique(table["content_hash"].to_numpy()[::-1], return_index=True, return_inverse=True)
        name_hashes = name_hashes[::-1][from_end[groups]][::-1]
    is_held_out = draw_uniform(name_hashes) < held_out
    return np.flatnonzero(is_readable & ~is_held_out), np.flatnonzero(is_readable & is_held_out)


def _read_metadata(listing: pa.Table) -> pa.RecordBatch:
    """Return the columns of `METADATA_SCHEMA` for the images of `listing`."""

    def read_row(entry: ListingEntry) -> tuple[int, int, int, int, bool, bytes | None]:
        image = entry.reference
        try:
            header = open_image(image, header_only=True)
            content_hash = int(hash_image(image)[:16], 16)
        except UnreadableImageError as error:
            return 0, 0, 0, 0, False, os.fsencode(str(error))
        byte_count = image.length if isinstance(image, ArchiveMember) else image.stat().st_size
        return *header.size, byte_count, content_hash, header.is_multi_frame, None

    return pa.record_batch(list(zip(*map(read_row, iter_entries(listing)), strict=True)), schema=METADATA_SCHEMA)


def _report_unreadable(name: str, index: pa.Table, report_file: Path) -> None:
    """Log the unreadable images of `index`, or raise `UserError` if none is readable."""
    errors = index["error"].drop_null().to_pylist()
    if not errors:
        return
    require(len(errors) < len(index), f"{name} has no readable image. {os.fsdecode(errors[0])}")
    for error in errors[:MAX_LOGGED_ERRORS]:
        log.warning(os.fsdecode(error))
    summary = f"{name}: left out {len(errors):,} of {len(index):,} image(s) as unreadable."
    if len(errors) > MAX_LOGGED_ERRORS:
        report_file.write_bytes(b"\n".join(errors) + b"\n")
        summary += f" All are listed in {report_file}."
    log.warning(summary)
