"""Text that every machine has: the English of Python's reference manual."""

import re
from pydoc_data.topics import topics

CORPUS = "demo:"
"""Stands for the demo's text among the --data paths."""


def paragraphs() -> list[str]:
    """Return the manual's prose, each paragraph once and on one line, without its code, tables and headings."""
    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    lines = (" ".join(block.split()) for block in blocks if not re.search(r">>>|::=|--|\*\*\*|===|\|", block))
    return list(dict.fromkeys(line for line in lines if line[:1].isupper() and line.count(" ") >= 6))


def is_corpus(item: object) -> bool:
    """Return whether an item of `data` stands for the demo's text."""
    return isinstance(item, str) and item == CORPUS
