"""Opening of a text corpus, which is prepared first unless a matching prepared copy exists."""

import logging
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...util.cache import get_cache_directory
from ...util.errors import UserError, require
from ...util.locks import acquire_lock
from ..io.files import RowErrorPolicy
from ..io.fingerprints import compute_digest
from ..io.hub import is_hub_dataset
from ..patches import Source
from ..text.renderer import Renderer, warn_uncovered_characters
from .config import CorpusConfig
from .documents import RawCorpus
from .samples import TextSamples
from .shards import build_shards, partition_documents
from .store import MANIFEST_FILE, SPLITS, Manifest, get_data_path

log = logging.getLogger("inkmae")

CACHE_KEY_VERSION = 1
"""Increment this when cached corpora must be prepared again."""


def open_corpus(
    path: str, config: CorpusConfig, renderer: Renderer, output: Path | None = None, workers: int | None = None
) -> Source:
    """Return the training and held-out samples of a text corpus.

    Args:
        path: A file, directory, glob, hf:NAME[:CONFIG[:SPLIT]] or prepared directory.
        config: How the text is split into samples.
        renderer: Measures the samples now, and renders them when they are loaded.
        output: The directory to prepare raw text into. Defaults to one in the cache.
        workers: The number of processes that prepare it. Defaults to one for each core.
    """
    require(workers is None or workers >= 1, f"workers is {workers}. Choose 1 or more.")
    if is_prepared(path):
        require(output is None, f"{path} is already prepared. Train on it directly, or pass its raw files.")
        return _open_prepared(path, config, renderer)
    raw = (RawCorpus.from_hub if is_hub_dataset(path) else RawCorpus.from_files)(path, config.column)
    return _open_raw(path, raw, config, renderer, output, workers)


def open_texts(name: str, texts: Iterable[str], config: CorpusConfig, renderer: Renderer) -> Source:
    """Like `open_corpus`, for in-memory documents. `texts` is iterated twice, and `name` appears in messages."""
    return _open_raw(name, RawCorpus.from_texts(texts), config, renderer, None, None)


def is_prepared(path: str) -> bool:
    """Return whether `path` is the directory of a prepared corpus, complete or not."""
    directory = Path(path).expanduser()
    return (directory / MANIFEST_FILE).is_file() and get_data_path(directory, SPLITS[0], "text").is_file()


def _collect_settings(config: CorpusConfig, renderer: Renderer) -> dict[str, Any]:
    """Return the settings that determine the samples of a given text. The keys are stored, and shown in errors."""
    render = renderer.config
    return {
        "corpus.unit": config.unit,
        "corpus.max_patches": config.max_patches,
        "corpus.held_out": float(config.held_out),
        "render.layout": render.layout,
        "render.height": render.height,
        "font sizes": render.font_sizes,
        **({"render.fold_case": True} if render.fold_case else {}),
        "fonts and renderer": renderer.fingerprint[:16],
    }


def _open_prepared(path: str, config: CorpusConfig, renderer: Renderer) -> Source:
    """Open a prepared directory, after checking that it is complete and matches the settings."""
    directory = Path(path).expanduser().absolute()
    manifest = Manifest.load(directory)
    assert manifest
    require(manifest.complete, f"{path} is only partly prepared. Run the same inkmae prepare command again.")
    require(manifest.is_intact(directory), f"{path} has missing or truncated files. Copy or prepare it again.")
    for name, value in _collect_settings(config, renderer).items():
        require(
            manifest.settings.get(name) == value,
            f"{path} was prepared with {name} {manifest.settings.get(name)}, but this run has {value}. "
            f"Use the same {'--' + name if '.' in name else name}, or prepare it again.",
        )
    return _build_source(path, directory, manifest, renderer)


def _open_raw(
    name: str, raw: RawCorpus, config: CorpusConfig, renderer: Renderer, output: Path | None, workers: int | None
) -> Source:
    """Reuse, resume or start the preparation of `raw` under a file lock, and open the result."""
    settings = _collect_settings(config, renderer)
    key = compute_digest([CACHE_KEY_VERSION, raw.signature, settings, config.column, config.skip_errors])
    directory = Path(output or get_cache_directory() / "corpora" / key).expanduser().absolute()
    input_hash = compute_digest([name if name.startswith("hf:") else str(Path(name).expanduser().resolve())])
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if output and any(directory.glob("[!.]*")):
            require((directory / MANIFEST_FILE).is_file(), f"{output} contains other files. Pass a new --output.")
        with acquire_lock(directory / ".lock", f"prepare {name}"):
            manifest = Manifest.load(directory)
            if output and manifest and manifest.key != key:
                require(
                    manifest.input == input_hash,
                    f"{output} contains another corpus. Pass a new --output, or delete that directory first.",
                )
            if not (manifest and manifest.key == key and manifest.is_intact(directory)):
                manifest = Manifest(key, settings, renderer.style_count, input=input_hash)
                manifest.create_files(directory)
            if not manifest.complete:
                _append_remaining_shards(name, raw, config, renderer, directory, manifest, workers)
            return _build_source(name, directory, manifest, renderer)
    except OSError as error:
        remedy = "Choose another --output" if output else "Set INKMAE_CACHE to another directory"
        raise UserError(f"{directory} cannot be written ({error.strerror or error}). {remedy}.") from error


def _append_remaining_shards(
    name: str,
    raw: RawCorpus,
    config: CorpusConfig,
    renderer: Renderer,
    directory: Path,
    manifest: Manifest,
    workers: int | None,
) -> None:
    """Complete the corpus. Finished shards are read again and skipped, which is much faster than measuring them."""
    errors = RowErrorPolicy(config.skip_errors, "--corpus.skip_errors true")
    raw_shards = islice(partition_documents(raw.read_documents(errors)), manifest.shards, None)
    with tqdm(
        desc=f"Preparing {name}",
        total=raw.estimated_bytes,
        initial=manifest.raw_bytes,
        unit="B",
        unit_scale=True,
        delay=1,
    ) as progress:
        for shard in build_shards(raw_shards, config, renderer, workers):
            manifest.append_shard(directory, shard)
            progress.update(shard.raw_bytes)
        progress.total = progress.n  # replaces the estimate
    manifest.skipped = len(errors.skipped)
    manifest.first_skipped = next(iter(errors.skipped), "")
    manifest.complete = True
    manifest.save(directory)


def _build_source(name: str, directory: Path, manifest: Manifest, renderer: Renderer) -> Source:
    """Map both splits of a complete corpus, and log the warnings that its preparation recorded."""
    if manifest.skipped:
        log.warning(f"{name}: skipped {manifest.skipped:,} unreadable line(s), the first at {manifest.first_skipped}.")
    warn_uncovered_characters(name, Counter(manifest.uncovered), "; --render.fonts adds fonts")
    train, held_out = (TextSamples(directory, split, renderer, manifest.sides[split].fingerprint) for split in SPLITS)
    require(len(train) or len(held_out), f"{name} contains no text. Check the path, and --corpus.column for a table.")
    if not len(train):
        log.warning(f"{name} is too small for a held-out split, so all of it is used for training.")
        train, held_out = held_out, train
    return Source(name, train, held_out)
