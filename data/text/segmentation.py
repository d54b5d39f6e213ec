"""Segmentation of text into words, and into *clusters*: substrings that can be shaped without their neighbors.

A cluster is a grapheme, an Indic syllable, an emoji sequence, or a run of joined letters, and never mixes directions.
A language has far fewer clusters than words, so caching them avoids nearly all shaping and rasterization.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache

import regex

from .character_classes import ASTRAL_RANGE, COMBINING_MARKS, compile_prefilter, expand_properties

_ZWJ = "\u200d"
_NARROW_NO_BREAK_SPACE = "\u202f"  # attaches a suffix if a Mongolian letter follows; otherwise it is whitespace
_MONGOLIAN_LETTER = "[\u1820-\u1878\u1887-\u18a8\u18aa]"

WORD_PATTERN = re.compile(rf"(?:\S|{_NARROW_NO_BREAK_SPACE}(?={_MONGOLIAN_LETTER}))++")

_JOINS_NEXT = r"\p{jt=D}\p{jt=L}\p{jt=C}--\u200d"
_JOINS_PREVIOUS = r"\p{jt=D}\p{jt=R}\p{jt=C}--\u200d"
_RIGHT_TO_LEFT = r"\p{bc=R}\p{bc=AL}"
_VIRAMA = r"\p{InSC=Virama}\p{InSC=Invisible_Stacker}--\u0bcd"  # the Tamil virama is a dot and forms no conjunct
_EMOJI = r"\p{Extended_Pictographic}&&\p{bc=ON}"
_MONGOLIAN = f"(?:{_MONGOLIAN_LETTER}[\u180b-\u180d\u180f]?+)"  # a letter with its variation selector
# A Mongolian word with a suffix or a separated vowel: the letter forms on both sides of a gap depend on each other.
_MONGOLIAN_WITH_GAPS = f"{_MONGOLIAN}{{0,31}}+(?:[{_NARROW_NO_BREAK_SPACE}\u180e]{_MONGOLIAN}{{1,31}}+){{1,7}}+"

_COMBINING_PREFILTER = compile_prefilter(rf"{COMBINING_MARKS}[{_JOINS_NEXT}]")
_ASTRAL_CHARACTER = re.compile(f"[{ASTRAL_RANGE}]")
# The common Arabic letters with their vowel marks. Lam followed by alef matches as one letter.
_ARABIC_LETTER = re.compile("(?:\u0644[\u064b-\u065f]*(?=[\u0622\u0623\u0625\u0627\u0671]))?.[\u064b-\u065f]*")
_ARABIC_RUN = re.compile("[\u0621-\u063a\u0641-\u064a\u0671-\u06d3][\u0621-\u063a\u0640-\u065f\u0671-\u06d3]*")


def split_words(text: str) -> list[str]:
    """Split `text` at whitespace, keeping Mongolian suffixes attached to their words."""
    return WORD_PATTERN.findall(text) if _NARROW_NO_BREAK_SPACE in text else text.split()


def fold_case(text: str) -> str:
    """Return a lowercase form shared by all casings of `text`: "ß" and "SS" become "ss", and "ı" and "İ" become "i".

    Each character maps to one or more characters, independently of its context.
    """
    return text.upper().replace("İ", "I").casefold()


def split_clusters(text: str) -> Sequence[str]:
    """Return the clusters of `text`, or `text` itself if every character is a cluster."""
    if text.isascii() or not _COMBINING_PREFILTER.search(text):
        return text
    return _compile_cluster_finder(_ASTRAL_CHARACTER.search(text) is not None)(text)


def split_arabic_letters(cluster: str) -> Sequence[str]:
    """Split a joined Arabic cluster into letters, each with the zero-width joiners that select its contextual form.

    Any other cluster is returned whole.
    """
    if not _ARABIC_RUN.fullmatch(cluster):
        return [cluster]
    return f"{_ZWJ} {_ZWJ}".join(_ARABIC_LETTER.findall(cluster)).split(" ")


@cache
def _compile_cluster_finder(has_astral: bool) -> Callable[[str], list[str]]:
    """Return the cluster pattern's `findall`, compiled by `regex` if `has_astral` and otherwise by the faster `re`."""
    if has_astral:
        return regex.compile(_build_cluster_pattern(str), regex.V1).findall
    return re.compile(_build_cluster_pattern(expand_properties)).findall


def _build_cluster_pattern(translate_properties: Callable[[str], str]) -> str:
    r"""Return the pattern of a cluster: graphemes that link to their successor, followed by a final grapheme.

    Unlike `\X`, a match has a bounded length, so any word can be split.
    """

    def build_class(properties: str) -> str:
        return f"[{translate_properties(properties)}]"

    def build_joining_link(direction: str) -> str:
        first = build_class(f"[{_JOINS_NEXT}]&&[{direction}]")
        second = build_class(f"[{_JOINS_PREVIOUS}]&&[{direction}]")
        return f"{first}{marks}(?<!\u200c)(?={second})"

    mark = build_class(COMBINING_MARKS)
    marks = mark + "{0,15}+"
    virama = build_class(_VIRAMA)
    consonant = build_class(r"\p{InSC=Consonant}&&\p{bc=L}")
    links = [
        build_joining_link(_RIGHT_TO_LEFT),
        build_joining_link(r"\p{bc=L}"),
        f"{consonant}{marks}(?:(?<={virama})|(?<={virama}{_ZWJ})|(?<={_ZWJ}{virama}))(?={consonant})",
        f"{build_class(_EMOJI)}{marks}(?<={_ZWJ})(?={build_class(_EMOJI)})",
    ]
    # A fast path for Arabic without marks, in which the general rule finds the same clusters.
    dual_joining = build_class(r"\p{jt=D}&&\p{bc=AL}")
    right_joining = build_class(r"\p{jt=R}&&\p{bc=AL}")
    unmarked_arabic = f"{dual_joining}{{0,15}}+(?:{right_joining}(?!{mark})|(?= ))"
    flag = "[\U0001f1e6-\U0001f1ff]{2}"
    return f" |{unmarked_arabic}|{flag}|{_MONGOLIAN_WITH_GAPS}{marks}|(?:{'|'.join(links)}){{0,15}}+[^ ]{marks}"
