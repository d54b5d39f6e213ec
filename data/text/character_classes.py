"""Unicode-property character classes for the standard library's `re`.

The `regex` package supports the properties, but `re` matches an explicit list of ranges three to ten times faster.
That holds only in the Basic Multilingual Plane (BMP), which contains nearly all text.
"""

import re
from functools import cache

import numpy as np
import regex

ASTRAL_RANGE = "\U00010000-\U0010ffff"
COMBINING_MARKS = r"\p{M}\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=V}\p{GCB=T}\u200d"

_BMP_CHARACTERS = np.arange(0x10000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def expand_properties(properties: str) -> str:
    """Return the BMP members of the `regex` class `[properties]`, as ranges for use inside an `re` class."""
    ranges = regex.findall(f"[{properties}]+", _BMP_CHARACTERS, regex.V1)
    return "".join(f"\\u{ord(members[0]):04x}-\\u{ord(members[-1]):04x}" for members in ranges)


def compile_prefilter(properties: str) -> re.Pattern[str]:
    """Return a fast pattern that matches a superset of `[properties]`: its BMP members and all astral characters."""
    return re.compile(f"[{expand_properties(properties)}{ASTRAL_RANGE}]")
