"""Data sets with a file for each example: images or text documents in a directory or glob."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from ...util.errors import require
from ..images.sources import IMAGE_FILE_SUFFIXES, find_images, find_manifests
from ..io import Table
from ..io import files as io_files
from ..io.files import RowErrorPolicy, get_root, get_suffix, is_documentation
from ..io.hub import SPLIT_NAMES
from .memory_tables import MemoryTable
from .sources import Columns, are_split_names, open_table

log = logging.getLogger("inkmae")

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as in Hugging Face's imagefolder


def open_directory(path: str, columns: Columns, target_type: str | None) -> Table | None:
    """Open the images or the text documents at `path`, or return None if it holds tables or lines of text."""
    files = [file.absolute() for file in io_files.list_files(path)]
    errors = columns.build_error_policy(bool(target_type))
    if image_count := sum(get_suffix(file) in IMAGE_FILE_SUFFIXES for file in files):
        if (manifests := find_manifests(path, files)) and (target_type or columns.text):
            metadata = [file for file in manifests if file.name.lower() in METADATA_NAMES]
            require(metadata, f"{manifests[0]} lists the images of {path}. Pass that file, or a glob of only images.")
            table = open_table(path, columns, bool(target_type), metadata)
            if (row_count := len(table.locations)) < image_count:
                log.warning(f"{path} has {image_count:,} images, but only the {row_count:,} rows of metadata are read.")
            return table
        images, labels = find_images(path, files=files)
        cells = {"image": [str(image) if isinstance(image, Path) else image.name for image in images]}
        inputs = [[image] for image in images]
        labels = target_type and _read_image_labels(path, files, images, labels, target_type, errors)
    else:  # without labels to learn, a glob selects the lines of the files, as does learning to read them
        reads_files = files and target_type != "text" and (target_type or Path(path).expanduser().is_dir())
        if not (reads_files and (documents := _find_documents(path, files))):
            return None
        cells, labels = {"file": list(documents)}, list(documents.values())
        inputs = (_read_text(file, errors) for file in documents)
    if target_type and labels:
        is_split_root = are_split_names(set(filter(None, labels)))
        require(not is_split_root, f"{path} spans split directories, such as train. Pass the files of one split.")
        cells = cells | {"label": labels}
    table = MemoryTable(path, cells.items(), inputs)
    table.error_policy = errors
    return table


def _find_documents(path: str, files: list[Path]) -> dict[Path, str | None]:
    """Map each text file to its subdirectory, if most lie in two or more subdirectories and none is a table."""
    root = get_root(path, files)
    formats = {file: io_files.detect_format(file) for file in files if not is_documentation(file)}
    documents = [file for file, suffix in formats.items() if suffix in (".txt", "")]
    labels = [file.relative_to(root).parts[0] if file.parent != root else None for file in documents]
    if (
        len(set(labels) - {None}) < 2
        or labels.count(None) > len(labels) / 2
        or any(formats[file] in (".csv", ".tsv", ".jsonl", ".parquet") and file.parent != root for file in formats)
        or all(get_suffix(file) and len(Table(file).columns) > 1 for file in documents[:5])
    ):
        return {}
    log.info(f"{path}: each file is one text, and its subdirectory is its class.")
    io_files.warn_skipped_files(path, set(files).difference(documents))
    return dict(zip(documents, labels, strict=True))


def _read_image_labels(
    path: str, files: list[Path], images: list, classes: list[str] | None, target_type: str, errors: RowErrorPolicy
) -> list[str | None]:
    """Return each image's label: from its text file if there are any, else from its subdirectory or shard."""
    root = get_root(path, files)
    if any(root.name.lower() in aliases for aliases in SPLIT_NAMES.values()):
        for file in (root.parent / name for name in METADATA_NAMES):
            require(not file.is_file(), f"{path} is described by {file}. Give each split its own {file.name}.")
    suffix = ".txt" if target_type == "text" else ".gt.txt"  # for other tasks, a plain .txt file is a caption
    if text_files := {file for file in files if file.name.lower().endswith(suffix) and not is_documentation(file)}:
        matches = _match_text_files([image if isinstance(image, Path) else Path() for image in images], text_files)
        if unused := text_files.difference(matches):
            log.warning(f"{path}: {len(unused):,} text file(s) belong to no image, such as {min(unused)}.")
        return [file and _read_text(file, errors) for file in matches]
    require(target_type != "number", f"{path} has no numbers to learn. Pass a table with image paths and scores.")
    if target_type == "text" and not classes:
        classes = find_images(path, label_suffix=".txt", files=files).labels
    require(
        classes and (target_type != "text" or len(set(classes)) > 1),
        f"{path} has no labels. Add a metadata.csv, a NAME.gt.txt per image, or a subdirectory per class.",
    )
    return [label or None for label in classes or ()]


def _match_text_files(images: list[Path], text_files: set[Path]) -> list[Path | None]:
    """Return NAME.gt.txt, or else NAME.txt, for each image: from its directory, or the only one in a separate one."""
    by_name, matches = defaultdict(list), []
    image_directories = {image.parent for image in images}
    for file in text_files:
        by_name[file.name].append(file)
    for image in images:
        stems = image.name, image.stem, re.sub(r"\.(bin|nrm|raw)$", "", image.stem)  # the last is OCRopus's naming
        names = [stem + suffix for suffix in (".gt.txt", ".txt") for stem in stems if stem + suffix in by_name]
        local = [file for name in names if (file := image.parent / name) in text_files]
        unique = [by_name[name][0] for name in names if len(by_name[name]) == 1]
        matches.append(next(iter(local or [file for file in unique if file.parent not in image_directories]), None))
    return matches


def _read_text(file: Path, errors: RowErrorPolicy) -> str | None:
    """Return a file's text, or None if it is skipped as undecodable."""
    skipped_count = len(errors.skipped)
    text = "\n".join(line for _, line in io_files.read_numbered_lines(file, errors)).strip()
    return text if len(errors.skipped) == skipped_count else None
