"""Storage of a teacher's outputs: small tensors in the cache directory, and token features with their corpus."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from ..data.batch import compute_segment_indices
from ..data.corpus.samples import TextSamples
from ..data.io.fingerprints import compute_digest
from ..data.patches import Source
from ..util.cache import get_cache_directory
from ..util.errors import UserError
from ..util.locks import acquire_lock
from ..util.seeds import Ints
from ..util.tensors import read_tensors, write_tensors

FORMAT_VERSION = 2
"""Part of every cache key. Increase it with any change to what is stored."""
CHUNK_SAMPLES = 2048
"""The number of samples whose features are written at once."""

type TokenRows = tuple[Ints, Ints, np.ndarray]
"""For each token: the index of its text [tokens], its character span [tokens, 2], and int8 features [tokens, dims]."""


def compute_cache_key(revision: str, sources: Sequence[Source], *settings: object) -> str:
    """Hash the teacher's revision, the data mixture, and the `settings` that affect the stored values."""
    mixture = [(source.train.fingerprint, source.rate) for source in sources]
    return compute_digest([FORMAT_VERSION, revision, mixture, settings])


def load_or_compute_tensors(key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return the tensors cached under `key`. If there are none, one process computes them while the others wait."""
    file = get_cache_directory() / "teachers" / f"{key}.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    with acquire_lock(file.with_suffix(".lock"), "run the teacher"):
        if not file.exists():
            write_tensors(file, compute())
    return read_tensors(file)


class FeatureStore:
    """A teacher's token features for one split of a prepared corpus, in two flat files in the corpus's directory.

    `rows_path` has a row for each token, and `ends_path` has the end of each sample's rows. The latter is written
    second, so its length shows how far an interrupted run has come.
    """

    def __init__(self, corpus: TextSamples, key: str, dims: int) -> None:
        stem = corpus.directory / f"teacher-{key[:16]}-{corpus.fingerprint[:16]}"
        self.rows_path, self.ends_path, self.lock_path = map(stem.with_suffix, (".rows.bin", ".ends.bin", ".lock"))
        self.sample_count = len(corpus)
        self.row_dtype = np.dtype([("span", "<i4", 2), ("vector", "i1", dims)])

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the memory maps. A copy opens its own."""
        return {name: value for name, value in vars(self).items() if name != "memory_maps"}

    def count_stored(self) -> tuple[int, int]:
        """Return the numbers of samples and of rows in completely written chunks."""
        if not (self.ends_path.is_file() and self.rows_path.is_file()):
            return 0, 0
        ends = np.fromfile(self.ends_path, "<i8")
        samples = int(ends.searchsorted(self.rows_path.stat().st_size // self.row_dtype.itemsize, side="right"))
        if samples < self.sample_count:
            samples -= samples % CHUNK_SAMPLES
        return samples, int(ends[samples - 1]) if samples else 0

    def ensure_complete(self, corpus: TextSamples, name: str, compute: Callable[[list[str]], TokenRows]) -> None:
        """Compute and store the features that are missing, while other processes wait. `name` labels the progress."""
        if self.count_stored()[0] == self.sample_count:
            return
        try:
            with acquire_lock(self.lock_path, f"compute the teacher's features of {name}"):
                self.append_missing(corpus, name, compute)
        except OSError as error:
            cause = error.strerror or error
            raise UserError(f"{corpus.directory} cannot be written ({cause}). Pass --teacher.store false.") from error

    def append_missing(self, corpus: TextSamples, name: str, compute: Callable[[list[str]], TokenRows]) -> None:
        """Discard any incomplete chunk, and append all remaining ones. The caller holds the lock."""
        stored_samples, row_count = self.count_stored()
        progress = tqdm(desc=f"Teacher on {name}", total=len(corpus), initial=stored_samples, unit=" samples", delay=1)
        with progress, self.rows_path.open("ab") as rows_file, self.ends_path.open("ab") as ends_file:
            ends_file.truncate(8 * stored_samples)
            rows_file.truncate(self.row_dtype.itemsize * row_count)
            for start in range(stored_samples, len(corpus), CHUNK_SAMPLES):
                sample_indices = np.arange(start, min(start + CHUNK_SAMPLES, len(corpus)))
                text_indices, spans, vectors = compute(corpus.read_texts(sample_indices))
                chunk = np.empty(len(text_indices), self.row_dtype)
                chunk["span"] = spans
                chunk["vector"] = vectors
                ends = row_count + np.bincount(text_indices, minlength=len(sample_indices)).cumsum()
                for file, content in ((rows_file, chunk), (ends_file, ends.astype("<i8"))):
                    file.write(content.tobytes())
                    file.flush()
                    os.fsync(file.fileno())
                row_count += len(chunk)
                progress.update(len(sample_indices))

    @cached_property
    def memory_maps(self) -> tuple[np.ndarray, np.ndarray]:
        """The contents of `ends_path` and `rows_path`."""
        has_rows = self.rows_path.stat().st_size > 0  # an empty file cannot be mapped
        rows = np.memmap(self.rows_path, self.row_dtype, "r") if has_rows else np.empty(0, self.row_dtype)
        return np.memmap(self.ends_path, "<i8", "r"), rows

    def read_rows(self, sample_indices: Ints) -> TokenRows:
        """Return the tokens of the samples at `sample_indices`. Their text indices point into that array."""
        ends, rows = self.memory_maps
        offsets = np.where(sample_indices == 0, 0, ends[sample_indices - 1])
        text_indices, positions = compute_segment_indices(ends[sample_indices] - offsets)
        selected = np.asarray(rows[offsets[text_indices] + positions])
        return text_indices, selected["span"], selected["vector"]
