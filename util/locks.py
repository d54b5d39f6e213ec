"""Inter-process file locks."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

log = logging.getLogger("inkmae")

SILENT_WAIT_SECONDS = 2


def acquire_lock(path: Path, activity: str) -> AbstractContextManager[Any]:
    """Block until the file lock at `path` is acquired, and return a context manager that releases it.

    Args:
        path: The lock file.
        activity: What the holder of the lock is doing, such as "prepare books.txt". A longer wait logs it.
    """
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=SILENT_WAIT_SECONDS)
    except Timeout:
        # Python prints warnings even if the program has not configured logging.
        log.warning("Waiting for another process to %s (it holds the lock %s).", activity, path)
        return lock.acquire()
