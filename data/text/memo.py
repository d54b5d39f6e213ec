"""Memoization with a memory limit and the lookup cost of a plain dict."""

from collections.abc import Callable, Hashable

ENTRY_OVERHEAD_BYTES = 50
"""Memory that a dict uses for an entry in addition to its key and value."""


class MemoTable[Key: Hashable, Value](dict[Key, Value]):
    """A dict that fills missing keys with `compute(key)`, and is cleared when it would exceed `max_bytes`.

    Entries larger than `max_entry_bytes` are returned but not stored. A hit in `map(table.__getitem__, keys)` runs
    entirely in C. `functools.lru_cache` adds bookkeeping to every hit, and limits the entry count and not the memory,
    although a "word" can be a megabyte long.
    """

    def __init__(
        self, compute: Callable[[Key], Value], max_bytes: int = 1 << 22, max_entry_bytes: int = 1 << 20
    ) -> None:
        self.compute = compute
        self.max_bytes = max_bytes
        self.max_entry_bytes = max_entry_bytes
        self.used_bytes = 0

    def __missing__(self, key: Key) -> Value:
        value = self.compute(key)
        entry_bytes = key.__sizeof__() + value.__sizeof__() + ENTRY_OVERHEAD_BYTES
        if entry_bytes > self.max_entry_bytes:
            return value
        if self.used_bytes + entry_bytes > self.max_bytes:
            self.clear()
            self.used_bytes = 0
        self[key] = value
        self.used_bytes += entry_bytes
        return value
