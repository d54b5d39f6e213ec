"""Conversion between the logical order of a text and the order in which it is drawn from left to right."""

import unicodedata

import regex

from .bidi import compute_visual_runs, may_contain_rtl

_OPENERS, _CLOSERS = "([{<«‹≤（［｛〈《「『【〔⟨", ")]}>»›≥）］｝〉》」』】〕⟩"
_MIRRORED = str.maketrans(_OPENERS + _CLOSERS, _CLOSERS + _OPENERS)
_BASE_WITH_MARKS = regex.compile(r".\p{M}*", regex.DOTALL)


def convert_to_visual(text: str) -> str:
    """Return `text` as drawn from left to right, with mirrored brackets. Combining marks stay after their base."""
    return _reorder_runs(text, _is_right_to_left(text)) if may_contain_rtl(text) else text


def convert_to_logical(visual: str) -> str:
    """Invert `convert_to_visual`. If several texts are drawn alike, return one of them."""
    if not may_contain_rtl(visual):
        return visual
    right_to_left = _is_right_to_left(visual)
    logical = _reorder_runs(visual, right_to_left)
    if not right_to_left or _reorder_runs(logical, right_to_left) == visual:
        return logical
    # Numbers are resolved by the letter that precedes them, which in a right-to-left run is on their right.
    mirrored = _reverse_text(visual)
    runs = sorted(_find_runs(mirrored, True))
    return "".join(mirrored[start:stop] if rtl else _reverse_text(mirrored[start:stop]) for start, stop, rtl in runs)


def _is_right_to_left(text: str) -> bool:
    """The direction of the first and last letter if they agree, else of the majority: the same in either order."""
    letters = [kind != "L" for kind in map(unicodedata.bidirectional, text) if kind in ("L", "R", "AL")] or [True]
    return letters[0] if letters[0] == letters[-1] else 2 * sum(letters) >= len(letters)


def _find_runs(text: str, right_to_left: bool) -> list[tuple[int, int, bool]]:
    """`compute_visual_runs` with an explicit base direction, which a prefixed letter sets."""
    runs = compute_visual_runs(("\N{HEBREW LETTER ALEF}" if right_to_left else "a") + text)
    return [(max(0, start - 1), stop - 1, rtl) for start, stop, rtl in runs]


def _reorder_runs(text: str, right_to_left: bool) -> str:
    """Return the directional runs of `text` in visual order, with the right-to-left ones reversed."""
    runs = _find_runs(text, right_to_left)
    return "".join(_reverse_text(text[start:stop]) if rtl else text[start:stop] for start, stop, rtl in runs)


def _reverse_text(text: str) -> str:
    """Reverse `text` and mirror its brackets. Combining marks stay after their base."""
    return "".join(reversed(_BASE_WITH_MARKS.findall(text))).translate(_MIRRORED)
