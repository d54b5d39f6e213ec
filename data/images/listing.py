"""Listings of the images in directories, tar shards and table cells, as Arrow tables of up to millions of rows."""

import os
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched, chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa

from ...util.errors import UserError, require
from ..io import Table
from ..io.columns import list_columns
from ..io.files import get_codec, open_atomic_output, wrap_read_errors
from ..io.fingerprints import get_file_stamp
from .arrow_cache import get_cache_path, load_or_build_table
from .decoding import IMAGE_SUFFIXES, ArchiveMember, ImageReference, UnreadableImageError, open_image

WHOLE_FILE = -1
BATCH_ROWS = 4096
MAX_LABEL_BYTES = 4096
MAX_PROBED_IMAGES = 20  # opened from each column to see whether it holds images


class ListingEntry(NamedTuple):
    """A row of a listing. Paths and names are bytes, since a file name need not be UTF-8."""

    file: bytes
    name: bytes  # unchanged when the data is moved
    offset: int = WHOLE_FILE
    length: int = 0
    label: bytes = b""
    row: int = 0  # in the table that lists the image

    @property
    def reference(self) -> ImageReference:
        """The image's file, or its byte range within a file."""
        file, name = Path(os.fsdecode(self.file)), os.fsdecode(self.name)
        return file if self.offset == WHOLE_FILE else ArchiveMember(file, self.offset, self.length, name)


SCHEMA = pa.schema(
    {name: pa.int64() if t is int else pa.large_binary() for name, t in ListingEntry.__annotations__.items()}
)


def to_listing(rows: Iterable[ListingEntry]) -> pa.Table:
    """Convert entries to a listing."""
    chunks = batched(rows, BATCH_ROWS)
    return pa.Table.from_batches([pa.record_batch(list(zip(*c, strict=True)), schema=SCHEMA) for c in chunks], SCHEMA)


def iter_entries(listing: pa.Table) -> Iterator[ListingEntry]:
    """Yield the rows of a listing."""
    for batch in listing.to_batches(BATCH_ROWS):
        yield from map(ListingEntry, *(batch[name].to_pylist() for name in ListingEntry._fields))


def list_image_files(files: Iterable[Path], root: Path) -> pa.Table:
    """List image files, each labeled with the subdirectory of `root` that contains it."""
    names = ((bytes(file), list(map(os.fsencode, file.parts[len(root.parts) :]))) for file in files)
    return to_listing(ListingEntry(f, b"/".join(parts), label=parts[0] if parts[1:] else b"") for f, parts in names)


def list_shard(shard: Path, label_suffix: str) -> pa.Table:
    """List the images of a WebDataset shard, each labeled with the content of its `label_suffix` member."""
    require(not get_codec(shard), f"{shard} is compressed, which prevents random access to its images. Decompress it.")
    listing_file = get_cache_path([label_suffix, get_file_stamp(shard)])
    return load_or_build_table(listing_file, lambda: to_listing(_read_shard(shard, label_suffix)))


def _read_shard(shard: Path, label_suffix: str) -> Iterator[ListingEntry]:
    """Yield the images of a shard. a.1.png takes a.1.cls, or else a.cls, or else the only a.*.cls that no other takes.

    Each name is a tuple of its directory and its dot-separated parts. Names that repeat are paired in order.
    """
    images, labels = [], defaultdict(list)
    try:
        with wrap_read_errors(shard), shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                path = PurePosixPath(member.name)
                if not member.isfile() or path.name.startswith("."):
                    continue
                name = (path.parent, *path.name.split("."))
                if path.suffix.lower() in IMAGE_SUFFIXES:
                    images.append((name, member))
                elif path.suffix.lower() == label_suffix and (content := tar.extractfile(member)):
                    require(member.size <= MAX_LABEL_BYTES, f"{shard}:{path} is too long for a label. Shorten it.")
                    labels[name[:-1]].append(content.read().strip())
            file.seek(tar.offset)
            if any(file.read(tarfile.BLOCKSIZE)):  # tarfile treats a corrupt header as the end of the archive
                raise tarfile.ReadError(f"corrupt at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise UserError(f"{shard} is not a complete, uncompressed tar file ({error}). Replace or remove it.") from error
    counts, seen = Counter(name for name, _ in images), Counter()
    unclaimed = defaultdict(list)
    stems = {name: [name[:n] for n in range(2, len(name) + 1) if name[:n] in labels][-1:] for name in counts}
    for stem in labels.keys() - chain.from_iterable(stems.values()):
        unclaimed[stem[:2]].append(stem)
    for name, member in images:
        candidates = stems[name] or unclaimed[name[:2]]
        matches = labels[candidates[0]] if candidates else [b""] * counts[name]
        if len(candidates) > 1 or len(matches) != counts[name]:
            raise UserError(f"{shard}: cannot infer which {label_suffix} member labels {member.name}. Name both alike.")
        entry_name = os.fsencode(f"{shard.name}:{member.name}")
        yield ListingEntry(bytes(shard), entry_name, member.offset_data, member.size, matches[seen[name]])
        seen[name] += 1


def find_image_columns(table: Table) -> list[str]:
    """Return the columns whose first rows hold images that open, or else those that hold names of image files.

    So a column of original file names beside the bytes is ignored, while wrong paths are reported as such.
    """
    directory = next(iter(table.directories.values()))
    readable, named = [], []
    for column in list_columns(table.head):
        items = _flatten_cell([record.get(column, "") for record in table.head])
        names = [item for item in items if isinstance(item, str) and item.lower().endswith(IMAGE_SUFFIXES)]
        images = [_resolve_path(directory, name) for name in names if "://" not in name]
        images += [item for item in items if isinstance(item, bytes)]
        if len(images) > len(items) / 2:
            named += [column] if names else []
            for image in images[:MAX_PROBED_IMAGES]:
                with suppress(UnreadableImageError):
                    open_image(image, header_only=True)
                    readable.append(column)
                    break
    return readable or named


def list_cells(table: Table, columns: Sequence[str]) -> pa.Table:
    """Return the cached listing of the images in `columns`. Bytes are copied to one file, for random access."""
    listing_file = get_cache_path(["cells", table.fingerprint, table.keep_empty, columns])
    bytes_file = listing_file.with_suffix(".bytes")

    def read_entries() -> Iterator[ListingEntry]:
        offset = 0
        with open_atomic_output(bytes_file) as stream:
            for row, (location, record) in enumerate(table.iter_records(columns[0] if len(columns) == 1 else None)):
                directory = table.directories[location.rpartition(":")[0]]
                for item in _flatten_cell([record.get(column, "") for column in columns]):
                    require(isinstance(item, str | bytes), f"{location} has no image. Use a path or bytes.")
                    if isinstance(item, str):
                        yield ListingEntry(bytes(_resolve_path(directory, item)), os.fsencode(item), row=row)
                    else:
                        name = os.fsencode(Path(location).name)
                        yield ListingEntry(bytes(bytes_file), name, offset, len(item), row=row)
                        offset += stream.write(item)

    if listing_file.exists() and not bytes_file.exists():
        listing_file.unlink(missing_ok=True)
    return load_or_build_table(listing_file, lambda: to_listing(read_entries()))


def read_row_images(table: Table, columns: Sequence[str]) -> list[list[ImageReference]]:
    """Return the images of each row, in the order of `columns`. A row without any is an error."""
    rows: list[list[ImageReference]] = [[] for _ in table.locations]
    for entry in iter_entries(list_cells(table, columns)):
        rows[entry.row].append(entry.reference)
    if not all(rows):
        location = table.locations[rows.index([])]
        raise UserError(f"{location} has no image in column {' or '.join(columns)}. Add one, or remove the row.")
    return rows


def _flatten_cell(cell: Any) -> list[Any]:
    """Return the non-blank items of a cell, with each {bytes, path} struct replaced by its bytes, or else its path."""
    if isinstance(cell, list):
        return [item for part in cell for item in _flatten_cell(part)]
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        return _flatten_cell(cell.get("bytes") or cell.get("path", ""))
    item = cell.strip() if isinstance(cell, str) else cell
    return [item] if item else []


def _resolve_path(directory: Path, name: str) -> Path:
    """Return the file that a cell names. Backslashes are separators, as on Windows, unless a file has them."""
    path = directory / name
    return path if "\\" not in name or os.path.exists(path) else directory / name.replace("\\", "/")  # noqa: PTH110
