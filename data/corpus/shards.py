"""Partitioning of documents into shards, and conversion of a shard's text into samples with patch counts."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...util.seeds import Ints
from ...util.workers import map_in_workers
from ..text.renderer import Renderer
from ..text.segmentation import split_words
from .config import CorpusConfig
from .documents import Document

SHARD_CHARACTERS = 2_000_000
MIN_SHARDS_FOR_WORKERS = 4
"""With fewer shards, starting processes costs more time than it saves."""
MAX_WORKERS = 32
"""About as many as the single reading process can keep busy."""

type RawShard = list[list[str]]
"""The lines of each document, or part of a document, in a shard."""


class ShardSplit(NamedTuple):
    """The training or the held-out samples of a shard."""

    text: bytes  # the concatenated samples, in UTF-8
    end_offsets: Ints  # [samples], into `text`
    lengths: NDArray[np.uint16]  # [samples, styles]: patch counts


class Shard(NamedTuple):
    """The unit of parallel work and of resuming, ready to be appended to a corpus."""

    train: ShardSplit
    held_out: ShardSplit
    uncovered: Counter[str]  # characters that no font covers
    raw_bytes: int


def partition_documents(documents: Iterable[Document]) -> Iterator[RawShard]:
    """Group non-blank lines into shards of about `SHARD_CHARACTERS`. The boundaries depend only on the text."""
    shard: RawShard = []
    character_count = 0
    for document in documents:
        shard.append([])
        for line in chain.from_iterable(map(_split_long_line, filter(str.strip, document))):
            shard[-1].append(line)
            character_count += len(line) + 1
            if character_count >= SHARD_CHARACTERS:
                yield shard
                shard = [[]]
                character_count = 0
        if not shard[-1]:
            shard.pop()
    if shard:
        yield shard


def _split_long_line(line: str) -> Iterator[str]:
    """Split a line that is longer than a shard at spaces, so that several workers can process it."""
    start = 0
    while (stop := line.find(" ", start + SHARD_CHARACTERS)) >= 0:
        yield line[start:stop]
        start = stop
    yield line[start:]


def is_held_out(text: str, fraction: float) -> bool:
    """Decide by a hash of the normalized `text`, so that equal texts are in the same split in every corpus and run."""
    if "  " in text or not text.isprintable():
        text = " ".join(text.split())
    text_hash = hashlib.blake2b(unicodedata.normalize("NFC", text).encode(), digest_size=8).digest()
    return int.from_bytes(text_hash) < fraction * 2**64


def build_shard(raw_shard: RawShard, config: CorpusConfig, renderer: Renderer) -> Shard:
    """Split the text into samples of `config.unit`, assign each to a split, and count its patches in every style."""
    styles = range(renderer.style_count)

    @cache  # words, and many lines, repeat
    def split_and_assign(text: str) -> list[tuple[bool, str]]:
        return [(is_held_out(chunk, config.held_out), chunk) for chunk in renderer.split(text, config.max_patches)]

    def encode_split(samples: list[str]) -> ShardSplit:
        rows = {sample: row for row, sample in enumerate(dict.fromkeys(samples))}
        lengths = np.array([renderer.length(sample, style=style) for sample in rows for style in styles], np.uint16)
        lengths = lengths.reshape(-1, len(styles))[[rows[sample] for sample in samples]]
        encoded = list(map(str.encode, samples))
        return ShardSplit(b"".join(encoded), np.cumsum(list(map(len, encoded)), dtype=np.int64), lengths)

    samples: tuple[list[str], list[str]] = [], []  # training, held out
    for lines in raw_shard:
        chunks = ([], []) if config.unit == "fill" else samples
        for text in split_words(" ".join(lines)) if config.unit == "words" else lines:
            for held_out, chunk in split_and_assign(text):
                chunks[held_out].append(chunk)
        if config.unit == "fill":
            for split_samples, split_chunks in zip(samples, chunks, strict=True):
                split_samples.extend(renderer.split(" ".join(split_chunks), config.max_patches))
    text = "\n".join(chain.from_iterable(raw_shard))
    return Shard(
        encode_split(samples[0]),
        encode_split(samples[1]),
        renderer.count_uncovered_characters(text),
        len(text.encode()),
    )


def build_shards(
    raw_shards: Iterator[RawShard], config: CorpusConfig, renderer: Renderer, worker_count: int | None
) -> Iterator[Shard]:
    """Yield the built shards in order. Only a few are in flight at a time, so memory does not grow with the corpus."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    worker_count = worker_count or min(core_count, MAX_WORKERS)
    first_shards = list(islice(raw_shards, MIN_SHARDS_FOR_WORKERS))
    build = partial(build_shard, config=config, renderer=renderer)
    if worker_count == 1 or len(first_shards) < MIN_SHARDS_FOR_WORKERS:
        return map(build, chain(first_shards, raw_shards))
    return map_in_workers(build, chain(first_shards, raw_shards), worker_count)
