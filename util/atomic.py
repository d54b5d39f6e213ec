"""Atomic file writes: after a crash or a full disk, a file has its old content or its new content in full."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

COMMITTED_DIRECTORY = ".committed"


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` when the block ends without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


@contextmanager
def write_files_atomically(directory: Path, index_name: str) -> Iterator[Path]:
    """Yield a temporary directory, whose files replace those of the same names in `directory` as one transaction.

    Renaming the temporary directory commits the transaction, and its files are then moved one by one. If that is
    interrupted, `get_committed_path` still finds each of them. Other files in `directory` are kept.

    Args:
        directory: The destination.
        index_name: The file that readers open first. It is absent until all files have moved, so that a reader
            which does not use `get_committed_path` never sees a mix of old and new files.
    """
    temporary_directory = directory / ".partial"
    _move_committed_files(directory, index_name)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        temporary_directory.rename(directory / COMMITTED_DIRECTORY)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    _move_committed_files(directory, index_name)


def get_committed_path(directory: Path, name: str) -> Path:
    """Return the current path of the file `name` that `write_files_atomically` wrote into `directory`."""
    pending_path = directory / COMMITTED_DIRECTORY / name
    return pending_path if pending_path.exists() else directory / name


def _move_committed_files(directory: Path, index_name: str) -> None:
    """Complete a committed transaction, if there is one. The file `index_name` moves last."""
    pending_directory = directory / COMMITTED_DIRECTORY
    if not pending_directory.is_dir():
        return
    paths = sorted(pending_directory.iterdir(), key=lambda path: path.name == index_name)
    if paths:
        (directory / index_name).unlink(missing_ok=True)
    for path in paths:
        path.replace(directory / path.name)
    pending_directory.rmdir()
