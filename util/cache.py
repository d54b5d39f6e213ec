"""The location of files that can be deleted and created again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Return the absolute cache directory: $INKMAE_CACHE, or the platform's cache directory for this user."""
    return Path(os.environ.get("INKMAE_CACHE") or user_cache_path("inkmae", appauthor=False)).expanduser().absolute()
