"""A disk cache of memory-mapped Arrow tables, keyed by the state of the files that they describe."""

from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa

from ...util.atomic import write_file_atomically
from ...util.cache import get_cache_directory
from ...util.errors import UserError
from ...util.locks import acquire_lock
from ..io.fingerprints import compute_digest

FORMAT_VERSION = 2
"""Part of every cache key. Increase it when the schema or the meaning of a cached table changes."""


def get_cache_path(key: Iterable[object]) -> Path:
    """Return the path of the cached table for `key`, which must hold everything that determines its content."""
    root = get_cache_directory()
    return root / "images" / f"{compute_digest([FORMAT_VERSION, root, compute_digest(key)])}.arrow"


def load_or_build_table(path: Path, build: Callable[[], pa.Table]) -> pa.Table:
    """Memory-map the table at `path`. If it is missing, one process builds and writes it while the others wait."""
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = acquire_lock(path.with_suffix(".lock"), "index the data")
        except OSError as error:
            remedy = "Set INKMAE_CACHE to another directory"
            raise UserError(f"{path.parent} cannot be written ({error.strerror or error}). {remedy}.") from error
        with lock:
            if not path.exists():
                table = build()
                with write_file_atomically(path) as temporary, pa.ipc.new_file(str(temporary), table.schema) as writer:
                    writer.write_table(table.combine_chunks())
    return map_table(path)


def map_table(path: Path) -> pa.Table:
    """Open an Arrow file without copying it into memory."""
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
