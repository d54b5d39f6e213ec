"""Raw corpus text from files, memory or a Hugging Face data set, as a stream of documents."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...util.atomic import write_text
from ...util.cache import get_cache_directory
from ...util.locks import acquire_lock
from ..io.columns import build_inference_error, find_column, find_text_candidates, list_columns
from ..io.files import RowErrorPolicy, find_data_files, get_codec, get_suffix, read_numbered_lines
from ..io.fingerprints import compute_digest, get_file_stamp
from ..io.hub import load_dataset
from ..io.table import HEAD_ROWS, TABLE_SUFFIXES, Table, read_arrow_records
from ..io.values import Record, Records, to_cell

type Document = Iterable[str]
"""The lines of a document. They may be streamed, so each document must be consumed before the next."""

_PROCESS_START_TIME = time.time()


class RawCorpus(NamedTuple):
    """Raw text that has not been read yet."""

    signature: str  # changes whenever the text may have changed
    estimated_bytes: int | None  # None if unknown without reading
    read_documents: Callable[[RowErrorPolicy], Iterable[Document]]

    @classmethod
    def from_files(cls, path: str, column: str | None) -> "RawCorpus":
        """Describe a file, directory or glob. A .txt file is one document, and so is each row of any other file."""
        files = find_data_files(path, TABLE_SUFFIXES)
        is_compressed = any(get_codec(file) or get_suffix(file) == ".parquet" for file in files)
        estimated_bytes = None if is_compressed else sum(file.stat().st_size for file in files)
        return cls(_hash_file_metadata(files), estimated_bytes, partial(_read_files, files, column))

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "RawCorpus":
        """Describe in-memory documents. `texts` is iterated twice."""
        return cls(compute_digest(texts), None, lambda _: map(_split_lines, texts))

    @classmethod
    def from_hub(cls, path: str, column: str | None) -> "RawCorpus":
        """Describe hf:NAME[:CONFIG[:SPLIT]] or a saved data set, which the `datasets` library caches in its own files.

        In a distributed launch, only the first process loads it. The others read its signature from a file, which is
        all that they need to find the prepared corpus.
        """
        get_dataset = cache(lambda: load_dataset(path))

        def read_documents(errors: RowErrorPolicy) -> Iterator[Document]:
            dataset = get_dataset().with_format("arrow")
            if head := to_cell(dataset[:HEAD_ROWS].to_pylist()):
                selected_column = select_text_column(head, path, column)
                batches = dataset.select_columns(selected_column).iter(HEAD_ROWS)
                yield from _read_rows(read_arrow_records(path, batches), selected_column, errors)

        def compute_signature() -> str:
            split = "".join(path.split(":", 3)[3:])
            cache_files = [Path(file["filename"]) for file in get_dataset().cache_files]
            return compute_digest([split, _hash_file_metadata(cache_files)])

        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls(compute_signature(), None, read_documents)
        signature_file = get_cache_directory() / "corpora" / f"{compute_digest([path, str(Path.cwd())])}.stamp"
        signature_file.parent.mkdir(parents=True, exist_ok=True)
        with acquire_lock(signature_file.with_suffix(".lock"), f"load {path}"):
            if not signature_file.exists() or signature_file.stat().st_mtime < _PROCESS_START_TIME:
                write_text(signature_file, compute_signature())
            return cls(signature_file.read_text(encoding="utf-8"), None, read_documents)


def select_text_column(head: Sequence[Record], location: object, requested: str | None) -> str:
    """Return the name of the `requested` column, or else of the only text column in the first records `head`."""
    columns = list_columns(head)
    if requested:
        return find_column(requested, columns, location, "--corpus.column")
    candidates = find_text_candidates(head)
    if len(candidates) != 1:
        raise build_inference_error("text", location, columns, "--corpus.column COLUMN")
    return candidates[0]


def _hash_file_metadata(files: Sequence[Path]) -> str:
    """Return a hash that changes when any of `files` is modified or moved, without reading them."""
    return compute_digest(get_file_stamp(file.absolute()) for file in files)


def _read_files(files: Sequence[Path], column: str | None, errors: RowErrorPolicy) -> Iterator[Document]:
    """Yield the documents of text files and tables."""
    for file in files:
        if get_suffix(file) == ".txt":
            yield (line for _, line in read_numbered_lines(file, errors))
        elif (table := Table(file, errors)).head:
            selected_column = select_text_column(table.head, file, column)
            yield from _read_rows(table.iter_records(selected_column), selected_column, errors)


def _read_rows(records: Records, column: str, errors: RowErrorPolicy) -> Iterator[Document]:
    """Yield the cell in `column` of each record as a document. A list of words is joined with spaces."""
    for location, record in records:
        cell = record.get(column)
        if isinstance(cell, list) and all(isinstance(word, str) for word in cell):
            cell = " ".join(cell)
        if isinstance(cell, str):
            yield _split_lines(cell)
        else:
            errors.report(location, f'has no text in "{column}"', "Choose another --corpus.column")


def _split_lines(text: str) -> list[str]:
    """Split at CR and LF only, as in a file. `str.splitlines` also splits at several control characters."""
    return text.replace("\r", "\n").split("\n")
