"""Fingerprints that detect stale caches. Stored runs and corpora hold them, so they must not change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def compute_digest(parts: Iterable[object]) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of the parts' `ascii` representations."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(ascii(part).encode())
    return hasher.hexdigest()[:32]


def get_file_stamp(file: Path) -> tuple[object, ...]:
    """Return a file's path, size, mtime and ctime. Unlike mtime, ctime cannot be set back by a program."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return (str(file),)
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns
