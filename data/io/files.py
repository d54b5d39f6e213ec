"""Discovery, reading and writing of data files, compressed or not."""

import glob
import io
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...util.atomic import write_file_atomically
from ...util.errors import UserError, require

log = logging.getLogger("inkmae")

CODECS = {".gz": "gzip", ".zst": "zstd"}
MAX_LINE = 128_000_000  # characters; a file without line breaks is refused before it fills the memory
MAX_ROW = 16_000_000  # lower for a table's row, which is copied several times during parsing

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_REPORTS = [f"{split}_{report}.csv" for split in ("dev", "test") for report in ("errors", "confusion")]
_OUTPUT_FILES = {  # an output directory is recognized by the key together with one of the first three names
    "config.yaml": ["log.jsonl", "checkpoints", ".lock", "model", "tensorboard", "reconstruction.png", *_REPORTS],
    "config.json": ["model.safetensors"],
    "corpus.json": ["train.text.bin"],
}


@dataclass
class RowErrorPolicy:
    """The policy for lines that cannot be read: raise an error, or record them in `skipped`."""

    skip: bool = False
    option: str = ""  # the flag that enables skipping, if there is one
    skipped: dict[str, None] = field(default_factory=dict)  # an ordered set, since a file's head is read repeatedly

    def report(self, location: str, cause: str, remedy: str) -> None:
        """Raise a `UserError` for an invalid line, or record the line if `skip` is set."""
        alternative = f", or pass {self.option} to skip such lines" if self.option else ""
        require(self.skip, f"{location} {cause}. {remedy}{alternative}.")
        self.skipped[location] = None

    def log_skipped(self) -> None:
        """Log the number of skipped lines."""
        if self.skipped:
            log.warning(f"Skipped {len(self.skipped):,} invalid row(s), the first at {next(iter(self.skipped))}.")

    def report_undecodable(self, text: str, path: Path, line: int) -> bool:
        """Report text from `read_raw_lines` if it contains a byte that is not UTF-8, and return whether it does."""
        if text.isascii() or not (escaped := _ESCAPED_BYTE.search(text)):
            return False
        remedy = "Save text as UTF-8, export a workbook as CSV, or add .gz, .zst or .parquet to the name of such a file"
        self.report(f"{path}:{line}", f"is not UTF-8 (byte 0x{ord(escaped[0]) - 0xDC00:02x})", remedy)
        return True


def get_codec(path: str | Path) -> str | None:
    """Return the compression codec that the suffix names, if any."""
    return CODECS.get(Path(path).suffix.lower())


def get_suffix(path: str | Path) -> str:
    """Return the lowercase suffix without compression: ".jsonl" for "part.JSONL.gz"."""
    return Path(Path(path).stem if get_codec(path) else path).suffix.lower()


def detect_format(path: str | Path) -> str:
    """Return `get_suffix`, or ".jsonl" for JSON Lines under another name, such as C4's .json and wiki_00."""
    if get_suffix(path) in (".json", "") and Path(path).is_file():
        with suppress(ValueError, RecursionError):
            rows = filter(str.strip, read_raw_lines(Path(path), MAX_ROW))
            first = json.loads(next(rows, ""), strict=False)
            if isinstance(first, dict) and ("text" in first or next(rows, None)):
                return ".jsonl"
    return ".jsonl" if get_suffix(path) == ".ndjson" else get_suffix(path)


def is_documentation(file: Path) -> bool:
    """Return whether a file is a README or a license, which is never data."""
    return file.name.split(".")[0].lower() in ("readme", "license", "licence", "copying")


def find_data_files(path: str, suffixes: Collection[str]) -> list[Path]:
    """Return the sorted files with one of `suffixes` at a file name, directory or glob, and log the other files."""
    root = Path(path).expanduser()
    expected = ", ".join(sorted(suffixes))
    if root.is_file():
        require(detect_format(root) in suffixes, f"{path} has an unsupported suffix. Use one of: {expected}.")
        return [root]
    files = list_files(path)
    require(files or root.is_dir(), f"{path} is no file or directory, and no file matches it. Check the path.")
    data_files = [file for file in files if detect_format(file) in suffixes and not is_documentation(file)]
    require(data_files, f"{path} contains no data files. Their names must end in one of: {expected}.")
    warn_skipped_files(path, set(files).difference(data_files))
    return data_files


def warn_skipped_files(path: str, files: Collection[Path]) -> None:
    """Log the files at `path` that are not read."""
    if files:
        names = ", ".join(sorted(file.name for file in files)[:3]) + (", ..." if len(files) > 3 else "")
        log.warning(f"{path}: skipped {len(files):,} file(s) that are not data ({names}).")


def list_files(path: str) -> list[Path]:
    """Return the sorted files at a file name, directory or glob, without hidden files and inkmae's own outputs."""
    root = Path(path).expanduser()
    if root.exists():
        return sorted(_walk_files(root))
    base = Path(*takewhile(lambda part: not glob.has_magic(part), root.parts))
    list_outputs = cache(_list_output_names)
    files = set()
    for match in map(Path, glob.iglob(str(root), recursive=True)):  # noqa: PTH207
        levels = [match, *match.parents][: len(match.parts) - len(base.parts)]
        if not any(p.name in list_outputs(p.parent) or (p.is_dir() and list_outputs(p)) for p in levels):
            files.update(_walk_files(match))
    return sorted(files)


def get_root(path: str, files: Iterable[Path]) -> Path:
    """Return `path` if it is a directory, and else the common ancestor of its absolute `files`."""
    directory = Path(path).expanduser().absolute()
    return directory if directory.is_dir() else Path(os.path.commonpath({file.parent for file in files}))


def _walk_files(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `path`. Symbolic links are followed unless they form a cycle."""
    if not path.is_dir():
        yield path
        return
    outputs = _list_output_names(path)
    if (resolved := path.resolve()) not in ancestors and not (ancestors and outputs):
        with wrap_read_errors(path):
            children = [child for child in path.iterdir() if child.name[0] != "." and child.name not in outputs]
        for child in children:
            yield from _walk_files(child, (*ancestors, resolved))


def _list_output_names(directory: Path) -> Collection[str]:
    """Return the names that inkmae writes into `directory` if it is a run, a model or a prepared corpus."""
    for marker, names in _OUTPUT_FILES.items():
        if (directory / marker).is_file() and any((directory / name).exists() for name in names[:3]):
            return {marker, *names}
    return ()


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors of a missing, forbidden or corrupt file into a `UserError`."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise UserError(f"{path} cannot be read ({cause}). Check the path, and that the file is complete.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a binary stream, decompressed if the suffix names a codec."""
    with wrap_read_errors(path), path.open("rb") as file:
        yield pa.CompressedInputStream(file, get_codec(path)) if get_codec(path) else file


def read_raw_lines(path: Path, max_length: int | None = None) -> Iterator[str]:
    """Yield lines with universal newlines. Bytes that are not UTF-8 become surrogate escapes."""
    limit = max_length or MAX_LINE
    with open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise UserError(f"{path}:{number} has more than {limit:,} characters. Break it into lines.")
            yield line


def read_numbered_lines(path: Path, errors: RowErrorPolicy, max_length: int | None = None) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the text, without its newline, of each line that is valid UTF-8."""
    for number, line in enumerate(read_raw_lines(path, max_length), 1):
        if not errors.report_undecodable(line, path, number):
            yield number, line.removesuffix("\n")


def read_lines(path: str | Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file without their newlines."""
    return (line for _, line in read_numbered_lines(Path(path), RowErrorPolicy()))


def iter_chunks[Item](items: Iterable[Item], count: int) -> Iterator[list[Item]]:
    """Yield lists of `count` items, or of fewer once they exceed `MAX_ROW` characters or bytes."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += _measure_size(item)
        if len(chunk) == count or size > MAX_ROW:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _measure_size(item: object) -> int:
    """Return the total length of the strings and bytes in `item`."""
    if isinstance(item, dict | list | tuple):
        return sum(map(_measure_size, item.values() if isinstance(item, dict) else item))
    return len(item) if isinstance(item, str | bytes) else 0


@contextmanager
def open_atomic_output(path: Path) -> Iterator[Any]:
    """Open a binary stream, compressed if the suffix names a codec, that atomically replaces `path` on success."""
    try:
        with write_file_atomically(path) as temporary, pa.output_stream(temporary, get_codec(path)) as stream:
            yield stream
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror or error}). Choose another path.") from error
