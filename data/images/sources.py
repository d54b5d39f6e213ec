"""Resolution of a path to images: files, directories, globs, WebDataset shards and tables."""

import glob
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ...util.errors import UserError, require
from ..io import Table
from ..io import files as io_files
from ..io.columns import find_column, list_columns
from ..io.files import RowErrorPolicy, get_suffix, list_files
from ..io.table import TABLE_SUFFIXES
from ..patches import Source
from .decoding import IMAGE_SUFFIXES, ImageReference
from .listing import find_image_columns, iter_entries, list_cells, list_image_files, list_shard
from .loader import ImageLoader
from .samples import IndexedImageDataset, index_images, split_index

log = logging.getLogger("inkmae")

IMAGE_FILE_SUFFIXES = (*IMAGE_SUFFIXES, ".tar")
MAX_CAPTION_BYTES = 1 << 14  # a larger file is a text of its own, even if it has an image's name


class ImageList(NamedTuple):
    """Images with the labels that their subdirectories or shards provide."""

    images: list[ImageReference]
    labels: list[str] | None  # None if no image has one; otherwise "" for each that has none


def contains_images(path: str, column: str | None = None) -> bool:
    """Return whether `path` holds images and not text. Both together are an error, since one would be dropped.

    Captions, and tables that list images, count as images, unless `column` names another column of such a table.
    """
    files = list_files(path)
    if any(get_suffix(file) in IMAGE_FILE_SUFFIXES for file in files):
        find_manifests(path, files, column)
        return True
    first_table = next(filter(_is_table_file, files), None)
    return first_table is not None and _is_manifest(first_table, column)


def find_manifests(path: str, files: Sequence[Path], column: str | None = None) -> list[Path]:
    """Return the tables among `files` that list images. Any other text, except captions, is an error."""
    images = [file for file in files if get_suffix(file) in IMAGE_FILE_SUFFIXES]
    names = {name for image in images for name in (image.name, image.stem)}
    shards = {image.stem for image in images if get_suffix(image) == ".tar"}
    manifests = []
    for file in filter(_is_table_file, files):
        is_caption = file.stem in shards or (file.stem in names and file.stat().st_size <= MAX_CAPTION_BYTES)
        if is_caption or file.name.lower().endswith(".gt.txt"):
            continue
        if not _is_manifest(file, column):
            raise UserError(
                f"{path} holds both text ({file.name}) and images ({images[0].name}). Select one, in quotes: "
                f'"{_build_glob(path, file)}" or "{_build_glob(path, images[0])}". --data takes both.'
            )
        manifests.append(file)
    return manifests


def find_images(path: str, label_suffix: str = ".cls", files: Sequence[Path] = ()) -> ImageList:
    """List the images at `path`, whose `files` may be known, in a stable order. `label_suffix` applies to shards."""
    listing = list(iter_entries(_list_images(path, files or list_files(path), None, label_suffix)))
    labels = [os.fsdecode(entry.label) for entry in listing]
    return ImageList([entry.reference for entry in listing], labels if any(labels) else None)


def open_images(
    path: str, loader: ImageLoader, held_out: float, column: str | None = None, group_copies: bool = True
) -> Source:
    """Open the images at `path` for pretraining. About the fraction `held_out` is set aside and not augmented.

    With `group_copies`, files with identical bytes stay in the same split.
    """
    index = index_images(path, _list_images(path, list_files(path), column, ".cls"))
    train, held = split_index(index, held_out, group_copies)
    if not len(train):
        log.warning(f"{path} is too small to hold any image out, so all are trained on.")
        train, held = held, train
    held_out_images = IndexedImageDataset(index, held, replace(loader, augment=None))
    return Source(path, IndexedImageDataset(index, train, loader), held_out_images)


def _list_images(path: str, files: Sequence[Path], column: str | None, label_suffix: str) -> pa.Table:
    """Return the listing of the image files and shards among `files`, or else of the images in their tables."""
    if images := [file.absolute() for file in files if get_suffix(file) in IMAGE_FILE_SUFFIXES]:
        io_files.warn_skipped_files(path, [f for f in files if get_suffix(f) not in (*IMAGE_FILE_SUFFIXES, ".txt")])
        listings = [list_image_files((f for f in images if get_suffix(f) != ".tar"), io_files.get_root(path, images))]
        listings += [list_shard(file, label_suffix) for file in images if get_suffix(file) == ".tar"]
    else:
        listings = []
        suffixes = TABLE_SUFFIXES if any(map(_is_table_file, files)) else IMAGE_FILE_SUFFIXES
        for table in map(Table, io_files.find_data_files(path, suffixes)):
            columns = _select_image_columns(table, column)
            require(columns, f"{table.name} has no column of images (it has: {', '.join(table.columns)}). Add one.")
            listings.append(list_cells(table, columns))
    listing = pa.concat_tables(listings)
    require(len(listing), f"{path} holds no images. Check the path.")
    return listing


def _is_table_file(file: Path) -> bool:
    """Return whether a file has the format of a table, and is no README or license."""
    return io_files.detect_format(file) in TABLE_SUFFIXES and not io_files.is_documentation(file)


def _is_manifest(file: Path, column: str | None) -> bool:
    """Return whether a table lists images. If it is broken, the text reader reports that."""
    with suppress(UserError):
        return bool(_select_image_columns(Table(file, RowErrorPolicy(skip=True)), column))
    return False


def _select_image_columns(table: Table, column: str | None) -> list[str]:
    """Return the image columns of a table, limited to `column` if it has that: one setting serves all sources."""
    columns = find_image_columns(table)
    with suppress(UserError):
        selected = find_column(column, list_columns(table.head), table.name, None) if column else None
        return [name for name in columns if selected in (name, None)]
    return columns


def _build_glob(path: str, file: Path) -> str:
    """Return a glob for the files at `path` that have the suffix of `file`."""
    if Path(path).expanduser().is_dir():
        return str(Path(glob.escape(path), "**", f"*{file.suffix}"))
    return path + file.suffix if path.endswith("*") else str(file)
