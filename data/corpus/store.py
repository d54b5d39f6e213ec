"""The on-disk format of a prepared corpus.

Shards are appended to three flat files for each split, so a corpus of any size needs six memory maps, and a sample is
found by its index. `corpus.json` records the valid size of each file. It is replaced after each shard, which makes
appending atomic: bytes that a killed process wrote beyond those sizes are truncated when preparation resumes.

    corpus.json        the format version, settings, counts and content hashes
    SPLIT.text.bin     the concatenated samples, in UTF-8
    SPLIT.ends.bin     the end offset of each sample, as little-endian int64
    SPLIT.lengths.bin  each sample's patch count in each style, as little-endian uint16
"""

import hashlib
import json
import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ...util.errors import UserError, check_format_version
from ..io.files import open_atomic_output, wrap_read_errors
from .shards import Shard

FORMAT_VERSION = 2
"""Increment this with any change to the files, or to how text is split into samples.

Format 1 differs only in that it measured Mongolian suffixes as separate words.
"""

MANIFEST_FILE = "corpus.json"
SPLITS = ("train", "held_out")


@dataclass
class SplitInfo:
    """The totals of one split."""

    samples: int = 0
    text_bytes: int = 0
    patches: int = 0  # in style 0
    fingerprint: str = ""  # a hash chain over the shards

    def get_file_sizes(self, style_count: int) -> dict[str, int]:
        """Return the valid size in bytes of the split's "text", "ends" and "lengths" files."""
        return {"text": self.text_bytes, "ends": 8 * self.samples, "lengths": 2 * style_count * self.samples}


@dataclass
class Manifest:
    """The content of corpus.json. The field names are its keys."""

    key: str  # a hash of the raw corpus's signature and of all settings
    settings: dict[str, Any]  # those that a run must match
    styles: int
    format: int = FORMAT_VERSION
    input: str = ""  # a hash of the input path
    complete: bool = False
    shards: int = 0
    raw_bytes: int = 0
    sides: dict[str, SplitInfo] = field(default_factory=lambda: {split: SplitInfo() for split in SPLITS})
    uncovered: dict[str, int] = field(default_factory=dict)  # counts of the characters that no font covers
    skipped: int = 0  # the number of unreadable lines
    first_skipped: str = ""  # the location of the first

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return the manifest in `directory`, or None if there is none."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            return None
        with wrap_read_errors(path):
            content = path.read_bytes()
        try:
            fields = json.loads(content)
            check_format_version(fields.get("format"), FORMAT_VERSION, path)
            return cls(**fields | {"sides": {split: SplitInfo(**fields["sides"][split]) for split in SPLITS}})
        except UserError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise UserError(f"{path} is damaged. Delete it, and prepare the corpus again.") from error

    def save(self, directory: Path) -> None:
        """Replace the manifest in `directory` atomically."""
        with open_atomic_output(directory / MANIFEST_FILE) as stream:
            stream.write(json.dumps(asdict(self), indent=1).encode())

    def get_file_sizes(self, directory: Path) -> dict[Path, int]:
        """Return the valid size in bytes of each data file."""
        return {
            get_data_path(directory, split, part): size
            for split, info in self.sides.items()
            for part, size in info.get_file_sizes(self.styles).items()
        }

    def is_intact(self, directory: Path) -> bool:
        """Return whether every data file exists and has at least its valid size."""
        sizes = self.get_file_sizes(directory)
        return all(path.is_file() and path.stat().st_size >= size for path, size in sizes.items())

    def create_files(self, directory: Path) -> None:
        """Start an empty corpus. Old files are unlinked and not truncated, so existing memory maps stay valid."""
        self.save(directory)
        for path in self.get_file_sizes(directory):
            path.unlink(missing_ok=True)
            path.touch()

    def append_shard(self, directory: Path, shard: Shard) -> None:
        """Append `shard` to the data files, then update and save the manifest."""
        sizes = self.get_file_sizes(directory)
        for split, (text, end_offsets, lengths) in zip(SPLITS, (shard.train, shard.held_out), strict=True):
            info = self.sides[split]
            contents = {
                "text": text,
                "ends": (end_offsets + info.text_bytes).astype("<i8").tobytes(),
                "lengths": lengths.astype("<u2").tobytes(),
            }
            fingerprint = hashlib.sha256(info.fingerprint.encode())
            for part, content in contents.items():
                path = get_data_path(directory, split, part)
                _truncate_and_append(path, sizes[path], content)
                fingerprint.update(content)
            info.samples += len(end_offsets)
            info.text_bytes += len(text)
            info.patches += int(lengths[:, 0].sum())
            info.fingerprint = fingerprint.hexdigest()
        self.uncovered = dict(Counter(self.uncovered) + shard.uncovered)
        self.shards += 1
        self.raw_bytes += shard.raw_bytes
        self.save(directory)


def get_data_path(directory: Path, split: str, part: str) -> Path:
    """Return the path of a split's "text", "ends" or "lengths" file."""
    return directory / f"{split}.{part}.bin"


def _truncate_and_append(path: Path, size: int, content: bytes) -> None:
    """Truncate the file to `size` bytes, append `content`, and flush it to the disk."""
    with path.open("ab") as file:
        file.truncate(size)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # the data must be on the disk before the manifest that refers to it
