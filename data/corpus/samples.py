"""Random access to a prepared corpus."""

import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...util.cache import get_cache_directory
from ...util.errors import UserError
from ...util.locks import acquire_lock
from ...util.seeds import Ints, Seeds, hash_seeds
from ..io.files import open_atomic_output, wrap_read_errors
from ..io.fingerprints import compute_digest
from ..patches import Patches
from ..text.renderer import Renderer
from ..text.strip import Strip
from .store import Manifest, get_data_path

STYLE_SALT = 0x5717  # makes the style independent of the other choices that derive from a sample's seed
MAX_RESIDENT_BYTES = 32 << 20
"""The pages of a file up to this size stay mapped once they are read."""
MONGOLIAN_GAP = re.compile(rb"\xe2\x80\xaf\xe1[\xa0-\xa2]|\xe1\xa0\x8e")
"""In UTF-8: U+202F before a Mongolian letter, or the vowel separator U+180E."""


class TextSamples:
    """One split of a prepared corpus. Patch counts are stored, and the text is rendered when it is loaded.

    Args:
        directory: The prepared corpus.
        split: "train" or "held_out".
        renderer: A renderer with the settings that the corpus was prepared with.
        fingerprint: The split's expected content hash, which detects a corpus that was replaced during a run.
    """

    def __init__(self, directory: Path, split: str, renderer: Renderer, fingerprint: str) -> None:
        manifest = Manifest.load(directory)
        if not manifest or manifest.sides[split].fingerprint != fingerprint:
            raise UserError(f"{directory} was deleted or prepared again while this run was using it. Restart the run.")
        self.directory = directory
        self.split = split
        self.renderer = renderer
        self.fingerprint = fingerprint
        self.patches = manifest.sides[split].patches
        sizes = manifest.sides[split].get_file_sizes(manifest.styles)
        self._buffers = {part: _map_file(get_data_path(directory, split, part), size) for part, size in sizes.items()}
        self._end_offsets = np.frombuffer(self._buffers["ends"], "<i8")  # [samples]
        self._lengths = np.frombuffer(self._buffers["lengths"], "<u2").reshape(-1, manifest.styles)  # [samples, styles]
        if manifest.format == 1:
            self._migrate_format_1_lengths()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments: a copy maps the files again."""
        return type(self), (self.directory, self.split, self.renderer, self.fingerprint)

    def __len__(self) -> int:
        return len(self._end_offsets)

    def count_patches(self, indices: Ints, seeds: Seeds) -> Ints:
        """Return the patch count of each sample, in the style that its seed selects."""
        lengths = self._lengths[indices, self.select_styles(seeds)].astype(np.int64)
        self._release_pages("lengths")
        return lengths

    def load(self, indices: Ints, seeds: Seeds) -> Patches:
        """Render the samples into patches."""
        return self.renderer.patches(self.read_texts(indices), self.select_styles(seeds).tolist())

    def render_strips(self, indices: Ints, seeds: Seeds) -> list[Strip]:
        """Render the same pixels as `load`, as strips with the maps from words and characters to patches."""
        texts_and_styles = zip(self.read_texts(indices), self.select_styles(seeds).tolist(), strict=True)
        return [self.renderer.render(text, style=style) for text, style in texts_and_styles]

    def read_texts(self, indices: Ints) -> list[str]:
        """Return the text of each sample."""
        indices = np.asarray(indices, np.int64)
        buffer = self._buffers["text"]
        starts = np.where(indices == 0, 0, self._end_offsets[indices - 1]).tolist()
        ends = self._end_offsets[indices].tolist()
        texts = [buffer[start:end].decode() for start, end in zip(starts, ends, strict=True)]
        self._release_pages("ends")
        self._release_pages("text")
        return texts

    def select_styles(self, seeds: Seeds) -> Ints:
        """Return the render style that each seed selects."""
        if self.renderer.style_count == 1:
            return np.zeros(len(seeds), np.int64)
        return (hash_seeds(seeds, STYLE_SALT) % np.uint64(self.renderer.style_count)).astype(np.int64)

    def _migrate_format_1_lengths(self) -> None:
        """Correct the patch counts of format 1, which rendered Mongolian suffixes as separate words.

        The corpus is not modified. The corrected counts are cached in a file, which is empty if none can differ.
        """
        path = (
            get_cache_directory()
            / "corpora"
            / f"{compute_digest([self.fingerprint, self.renderer.fingerprint])}.lengths.bin"
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with acquire_lock(path.with_suffix(".lock"), f"measure {self.directory}"):
                if not path.exists():
                    with open_atomic_output(path) as stream:
                        stream.write(self._remeasure_mongolian_samples())
        except OSError as error:
            cause = error.strerror or error
            raise UserError(f"{path} cannot be written ({cause}). Set INKMAE_CACHE to another directory.") from error
        if size := path.stat().st_size:
            self._lengths = np.frombuffer(_map_file(path, size), "<u2").reshape(self._lengths.shape)

    def _remeasure_mongolian_samples(self) -> bytes:
        """Return the corrected content of the lengths file, or b"" if no sample has a Mongolian gap."""
        path = get_data_path(self.directory, self.split, "text")
        gaps = MONGOLIAN_GAP.finditer(_map_file(path, len(self._buffers["text"]), sequential=True))
        gap_offsets = np.fromiter((gap.start() for gap in gaps), np.int64)
        if not len(gap_offsets):
            return b""
        lengths = self._lengths.copy()
        for index in np.unique(self._end_offsets.searchsorted(gap_offsets, side="right")).tolist():
            (text,) = self.read_texts(np.array([index]))
            lengths[index] = [self.renderer.length(text, style=style) for style in range(self.renderer.style_count)]
        return lengths.tobytes()

    def _release_pages(self, part: str) -> None:
        """Unmap the pages of a large file, so that a worker's memory stays bounded. They remain in the page cache."""
        if len(self._buffers[part]) > MAX_RESIDENT_BYTES:
            _call_madvise(self._buffers[part], "MADV_DONTNEED")


def _map_file(path: Path, size: int, sequential: bool = False) -> mmap.mmap | bytes:
    """Map the first `size` bytes of `path` read-only. Unless `sequential`, read-ahead is off for a large file."""
    if not size:
        return b""  # an empty file cannot be mapped
    with wrap_read_errors(path), path.open("rb") as file:
        buffer = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    if size > MAX_RESIDENT_BYTES and not sequential:
        _call_madvise(buffer, "MADV_RANDOM")  # read-ahead would multiply the disk reads of scattered samples
    return buffer


def _call_madvise(buffer: mmap.mmap | bytes, option: str) -> None:
    """Apply the `madvise` option with this name, on platforms that have it."""
    if isinstance(buffer, mmap.mmap) and hasattr(mmap, option):
        buffer.madvise(getattr(mmap, option))
