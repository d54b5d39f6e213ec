"""Splitting of a long text into chunks that each fit a patch limit."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from ...util.errors import UserError, require
from .layouts import Layout
from .segmentation import split_clusters, split_words


def split_text(text: str, layouts: Sequence[Layout], max_patches: int) -> list[str]:
    """Greedily split `text` into stripped substrings that have at most `max_patches` patches in all `layouts`."""
    require(max_patches > 0, f"max_patches is {max_patches}, but a strip has at least 1 patch. Raise the limit.")
    max_bytes = max_patches * layouts[0].patch_bytes

    def measure_fill_ratio(word: str) -> float:
        return max(layout.measure_word(word) for layout in layouts) / max_bytes

    words = split_words(text)
    prefix_sums = [list(accumulate(map(layout.word_sizes.__getitem__, words), initial=0)) for layout in layouts]
    if all(sums[-1] <= max_bytes for sums in prefix_sums):
        return [text[text.index(words[0]) :].rstrip()] if words else []

    chunks = []
    word_index = 0
    offset = 0  # in `text`
    while word_index < len(words):
        stop_index = min(bisect_right(sums, sums[word_index] + max_bytes, word_index) for sums in prefix_sums) - 1
        start = text.index(words[word_index], offset)
        if stop_index > word_index:
            offset = _find_end_offset(words[word_index:stop_index], text, start)
            chunks.append(text[start:offset])
            word_index = stop_index
            continue
        # The word alone is too long. Its last part replaces it, and starts the next chunk.
        *parts, words[word_index] = _split_word(split_clusters(words[word_index]), measure_fill_ratio, max_patches)
        chunks += parts
        offset = start + sum(map(len, parts))
        for layout, sums in zip(layouts, prefix_sums, strict=True):
            sums[word_index] = sums[word_index + 1] - layout.measure_word(words[word_index])
    return chunks


def _find_end_offset(words: list[str], text: str, offset: int) -> int:
    """Return the offset in `text` after the last of `words`, which start at `offset`."""
    if text.startswith(line := " ".join(words), offset):
        return offset + len(line)
    for word in words:
        offset = text.index(word, offset) + len(word)
    return offset


def _split_word(clusters: Sequence[str], measure_fill_ratio: Callable[[str], float], max_patches: int) -> Iterator[str]:
    """Yield the longest concatenations of consecutive `clusters` whose fill ratio is at most 1.

    Widths are not additive within a word, so each candidate is measured. An oversized cluster is split by character.
    """
    start = 0
    count = max_patches

    def measure_prefix(count: int) -> float:
        return measure_fill_ratio("".join(clusters[start : start + count]))

    while start < len(clusters):
        estimate = int(count / measure_prefix(count or 1))
        count = _search_largest(lambda count: measure_prefix(count) <= 1, estimate, len(clusters) - start)
        if count:
            yield "".join(clusters[start : start + count])
        elif len(clusters[start]) > 1:
            yield from _split_word(clusters[start], measure_fill_ratio, max_patches)
        else:
            raise UserError(f"{clusters[start]!r} alone needs more than {max_patches} patches. Allow longer strips.")
        start += count or 1


def _search_largest(predicate: Callable[[int], bool], estimate: int, maximum: int) -> int:
    """Return the largest n in [1, maximum] with `predicate(n)`, or 0, by exponential search from `estimate`."""
    low, high = 0, maximum + 1
    stride = 1
    probe = min(max(estimate, 1), maximum)
    while high - low > 1:
        if predicate(probe):
            low = probe
            probe += stride
        else:
            high = probe
            probe -= stride
        stride *= 2
        if not low < probe < high:
            probe = (low + high) // 2
    return low
