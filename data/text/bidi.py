"""The Unicode bidirectional algorithm (UAX #9) for one line, without explicit embeddings, overrides and isolates.

python-bidi returns reordered text, but shaping and the character maps need the runs themselves. Each character's
bidirectional class is encoded as one ASCII symbol (`_CLASS_SYMBOLS`), so that most rules are a single substitution.
"""

import re
import unicodedata
from itertools import groupby

import regex

from .character_classes import COMBINING_MARKS, compile_prefilter
from .memo import MemoTable

_CLASS_SYMBOLS = {"L": "L", "R": "R", "AL": "A", "EN": "1", "AN": "2", "ES": "+", "ET": "%", "CS": ",", "BN": "m"}
"""Combining marks are "m" too, and all other classes are "n" for neutral."""

_RIGHT_TO_LEFT_PREFILTER = compile_prefilter(r"\p{bc=R}\p{bc=AL}\p{bc=AN}")
_LEFT_TO_RIGHT_PREFILTER = compile_prefilter(r"\p{bc=L}\p{bc=EN}\p{bc=AN}")
_COMBINING_MARK = regex.compile(f"[{COMBINING_MARKS}]")
_OPENING_BRACKETS, _CLOSING_BRACKETS = "([{（［｛〈《「『【〔⟨", ")]}）］｝〉》」』】〕⟩"
_BRACKET = re.compile(f"[{re.escape(_OPENING_BRACKETS + _CLOSING_BRACKETS)}]")
_MAX_BRACKET_DEPTH = 63


def _get_class_symbol(code_point: int) -> str:
    """Return the symbol of a character's bidirectional class."""
    character = chr(code_point)
    return "m" if _COMBINING_MARK.match(character) else _CLASS_SYMBOLS.get(unicodedata.bidirectional(character), "n")


_symbol_table = MemoTable(_get_class_symbol)


def may_contain_rtl(text: str) -> bool:
    """Return False only if all of `text` is certain to run from left to right."""
    return not text.isascii() and _RIGHT_TO_LEFT_PREFILTER.search(text) is not None


def compute_visual_runs(text: str) -> list[tuple[int, int, bool]]:
    """Return the directional runs of a line as (start, stop, is_rtl), in display order from left to right.

    The first letter determines the base direction.
    """
    if not _LEFT_TO_RIGHT_PREFILTER.search(text):
        return [(0, len(text), may_contain_rtl(text))]
    classes = text.translate(_symbol_table)
    base = "R" if re.match("[^L]*?[RA]", classes) else "L"
    classes = _resolve_neutrals(_resolve_brackets(_resolve_weak_types(classes, base), text, base), base)
    levels = classes.translate(str.maketrans("LR12", "2122" if base == "R" else "0122"))
    runs = [(*match.span(), match[0][0]) for match in re.finditer("0+|1+|2+", levels)]
    ordered = []
    for is_embedded, group in groupby(runs, key=lambda run: run[2] != "0"):
        ordered += list(group)[:: -1 if is_embedded else 1]
    return [(start, stop, level == "1") for start, stop, level in ordered]


def _resolve_weak_types(classes: str, base: str) -> str:
    """Apply rules W1 to W7, which leave only the symbols L, R, 1, 2 and n."""
    classes = base + classes
    if "m" in classes:
        classes = re.sub("m+", lambda match: match.string[match.start() - 1] * len(match[0]), classes)
    if "1" in classes:
        classes = re.sub("A[^LR]*", lambda match: match[0].replace("1", "2"), classes)
    classes = re.sub("2,(?=2)", "22", classes)
    if "1" in classes:
        classes = re.sub("1[+,](?=1)", "11", classes)
        classes = re.sub("[%1]+", lambda match: "1" * len(match[0]) if "1" in match[0] else match[0], classes)
        classes = re.sub("L[^RA]*", lambda match: match[0].replace("1", "L"), classes)
    return classes[1:].translate(str.maketrans("A+%,", "Rnnn"))


def _resolve_brackets(classes: str, text: str, base: str) -> str:
    """Apply rule N0: both brackets of a pair get the same direction, so that they face the enclosed text."""
    if not (pairs := _find_bracket_pairs(text)):
        return classes
    resolved = bytearray(classes, "ascii")
    strong = bytearray(re.sub("[12]", "R", classes), "ascii")
    embedding = preceding = ord(base)
    previous_start = 0
    for start, stop in pairs:
        preceding = (strong[previous_start:start].rstrip(b"n") or [preceding])[-1]
        previous_start = start
        if enclosed := strong[start:stop].strip(b"n"):
            for index in (start, stop):
                resolved[index] = strong[index] = embedding if embedding in enclosed else preceding
                while index + 1 < len(text) and _symbol_table[ord(text[index + 1])] == "m":
                    index += 1
                    resolved[index] = strong[index] = strong[index - 1]
    return resolved.decode()


def _find_bracket_pairs(text: str) -> list[tuple[int, int]]:
    """Return the indices (opening, closing) of all matching brackets, sorted by the opening index."""
    pairs = []
    open_indices = []
    expected_closers = ""  # one for each of `open_indices`
    for bracket in _BRACKET.finditer(text):
        if bracket[0] in _OPENING_BRACKETS:
            if len(open_indices) == _MAX_BRACKET_DEPTH:
                break
            open_indices.append(bracket.start())
            expected_closers += _CLOSING_BRACKETS[_OPENING_BRACKETS.index(bracket[0])]
        elif (depth := expected_closers.rfind(bracket[0])) >= 0:
            pairs.append((open_indices[depth], bracket.start()))
            open_indices = open_indices[:depth]
            expected_closers = expected_closers[:depth]
    return sorted(pairs)


def _resolve_neutrals(classes: str, base: str) -> str:
    """Apply rules N1 and N2: neutrals take the direction of both sides if it is equal, else the base direction."""
    pattern, opposite = ("Ln+(?=L)", "L") if base == "R" else ("[R12]n+(?=[R12])", "R")
    return re.sub(pattern, lambda match: match[0].replace("n", opposite), classes).replace("n", base)
