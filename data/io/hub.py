"""Data sets of the optional Hugging Face `datasets` library, by name or as `save_to_disk` wrote them."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...util.cache import get_cache_directory
from ...util.errors import UserError, require
from ...util.locks import acquire_lock
from .fingerprints import compute_digest

log = logging.getLogger("inkmae")

SPLIT_NAMES = {
    "train": ("train", "training"),
    "dev": ("validation", "dev", "valid", "val"),
    "test": ("test", "testing"),
}


def is_hub_dataset(path: str) -> bool:
    """Return whether `path` is hf:NAME[:CONFIG[:SPLIT]] or the directory of a saved data set."""
    directory = Path(path).expanduser()
    is_single_split = (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()
    return path.startswith("hf:") or is_single_split or (directory / "dataset_dict.json").is_file()


def load_dataset(path: str, split: str = "train") -> Any:
    """Load a `datasets.Dataset`. `split` (train, dev or test) applies if there are several and `path` names none."""
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"{path} needs the datasets library. Run: pip install 'inkmae[datasets]'") from error
    is_remote = path.startswith("hf:")
    name, config, named_split = [*path.removeprefix("hf:").split(":", 2), "", ""][:3]
    try:
        if is_remote:  # the first process downloads, and the others then find the files in the library's cache
            get_cache_directory().mkdir(parents=True, exist_ok=True)
            with acquire_lock(get_cache_directory() / f"hub-{compute_digest([name, config])}.lock", f"download {path}"):
                loaded = datasets.load_dataset(name, config or None, split=named_split or None)
        else:
            loaded = datasets.load_from_disk(str(Path(path).expanduser()))
    except Exception as error:  # the library has no common base class for its errors
        cause = str(error).partition("\n")[0].rstrip(".")
        remedy = "The form is hf:NAME[:CONFIG[:SPLIT]]" if is_remote else "Save it again"
        raise UserError(f"{path} cannot be loaded ({cause}). {remedy}.") from error
    syntax = f"hf:{name}:{config}:SPLIT" if is_remote else str(Path(path) / "SPLIT")
    return get_split(loaded, split, path, syntax) if isinstance(loaded, dict) else loaded


def get_split[Split](splits: Mapping[Any, Split], split: str, location: str, syntax: str) -> Split:
    """Return the entry of `splits` for train, dev or test. The error shows `syntax` as the way to name another."""
    names = [name for name in SPLIT_NAMES[split] if name in splits]
    require(names, f"{location} has no {split} split (it has: {', '.join(splits)}). Name one, as in {syntax}.")
    log.info(f"{location}: reading the split {names[0]}.")
    return splits[names[0]]


def read_class_label_names(schema: pa.Schema, column: str) -> list[str]:
    """Return the names of a column of `ClassLabel`s, or of lists of them, from the schema's metadata."""
    try:
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]
        while isinstance(feature, list) or "feature" in feature:
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        # The metadata may outlive a column whose indices were replaced by their names.
        return [] if "string" in str(schema.field(column).type) else list(map(str, feature["names"]))
    except (LookupError, TypeError, ValueError, RecursionError):
        return []
