"""Text augmentation: changed case, typos, accents and look-alike letters.

A sample's seed alone determines its noise, which never adds, removes or reorders words.
"""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

import regex

from ..util.errors import require

Noise = Literal["upper", "title", "lookalike", "accents", "shuffle", "delete"]

# The probabilities for each letter.
LOOKALIKE_PROBABILITY = 0.5
ACCENT_PROBABILITY = 0.2
TYPO_PROBABILITY = 0.1

_LATIN = "aceijopsxyABCEHIJKMOPSTX"
_CYRILLIC = "асеіјорѕхуАВСЕНІЈКМОРЅТХ"
_HOMOGLYPHS = dict(zip(_LATIN + _CYRILLIC, _CYRILLIC + _LATIN, strict=True))
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030c"  # grave, acute, circumflex, tilde, diaeresis, caron
_ACCENT = regex.compile(r"[\u0300-\u036f]")
_LETTER = regex.compile(r"(?=\p{L})\X")  # with its combining marks
_LETTERS = regex.compile(r"(?:(?=\p{L})\X){2,}")
_WORD = regex.compile(r"\S+")


@dataclass(frozen=True)
class NoiseConfig:
    """The fraction of the training texts that gets each kind of noise. A text gets at most one kind."""

    upper: float = 0.0
    """ALL IN CAPITALS."""
    title: float = 0.0
    """Each Word Capitalized."""
    lookalike: float = 0.0
    """Half of the letters with a Latin or Cyrillic homoglyph are replaced by it."""
    accents: float = 0.0
    """A fifth of the letters lose their accents, or get one if Unicode has such a letter."""
    shuffle: float = 0.0
    """A tenth of the letters are swapped with the next."""
    delete: float = 0.0
    """A tenth of the letters are deleted, but never a word's first."""

    def __post_init__(self) -> None:
        for kind, fraction in vars(self).items():
            require(0 <= fraction <= 1, f"noise.{kind} is {fraction}. Choose a fraction from 0 to 1.")
        require(
            self.total_fraction <= 1 + 1e-9,
            f"the noise fractions add up to {self.total_fraction:g}. Lower their sum to 1.",
        )

    @property
    def total_fraction(self) -> float:
        """The fraction of the texts that gets any noise."""
        return sum(vars(self).values())

    def apply(self, sample: Any, seed: int) -> Any:
        """Return `sample` with the kind of noise that `seed` selects, or the same object if it selects none."""
        generator = Random(seed)
        threshold = generator.random()
        for kind, fraction in vars(self).items():
            threshold -= fraction
            if threshold < 0:
                return _change_texts(sample, _CHANGES[kind], generator)
        return sample


def add_noise(sample: Any, kind: Noise, seed: int = 0) -> Any:
    """Apply one kind of noise to a text, a list of words or a pair. Images are returned unchanged."""
    require(kind in _CHANGES, f"the noise {kind!r} is not one of {', '.join(_CHANGES)}.")
    return _change_texts(sample, _CHANGES[kind], Random(int(seed)))


def _change_texts(sample: Any, change: Callable[[str, Random], str], generator: Random) -> Any:
    """Apply `change` to every string in nested lists and tuples."""
    if isinstance(sample, str):
        return change(sample, generator)
    if type(sample) in (list, tuple):
        return type(sample)(_change_texts(part, change, generator) for part in sample)
    return sample


def _capitalize_words(text: str, generator: Random) -> str:
    """Capitalize each word."""
    return _WORD.sub(lambda word: word[0].capitalize(), text)  # str.title would write "Don'T"


def _replace_homoglyphs(text: str, generator: Random) -> str:
    """Exchange random letters between the Latin and the Cyrillic script."""
    return "".join(_HOMOGLYPHS.get(char, char) if generator.random() < LOOKALIKE_PROBABILITY else char for char in text)


def _toggle_accents(text: str, generator: Random) -> str:
    """Remove the accents of random letters, or add one to those without."""

    def toggle_letter(match: regex.Match[str]) -> str:
        letter = match[0]
        if generator.random() >= ACCENT_PROBABILITY:
            return letter
        bare, removed = _ACCENT.subn("", unicodedata.normalize("NFD", letter))
        if removed:
            return unicodedata.normalize("NFC", bare)
        accented = [unicodedata.normalize("NFC", letter + accent) for accent in _ACCENTS]
        composed = [form for form in accented if len(form) == 1]
        return generator.choice(composed or [letter])

    return _LETTER.sub(toggle_letter, text)


def _swap_letters(text: str, generator: Random) -> str:
    """Swap random pairs of adjacent letters."""

    def swap_in_word(match: regex.Match[str]) -> str:
        letters = _LETTER.findall(match[0])
        for index in range(len(letters) - 1):
            if generator.random() < TYPO_PROBABILITY:
                letters[index], letters[index + 1] = letters[index + 1], letters[index]
        return "".join(letters)

    return _LETTERS.sub(swap_in_word, text)


def _delete_letters(text: str, generator: Random) -> str:
    """Delete random letters, except the first of each word."""

    def delete_in_word(match: regex.Match[str]) -> str:
        first, *rest = _LETTER.findall(match[0])
        return first + "".join(letter for letter in rest if generator.random() >= TYPO_PROBABILITY)

    return _LETTERS.sub(delete_in_word, text)


_CHANGES: dict[str, Callable[[str, Random], str]] = {
    "upper": lambda text, _: text.upper(),
    "title": _capitalize_words,
    "lookalike": _replace_homoglyphs,
    "accents": _toggle_accents,
    "shuffle": _swap_letters,
    "delete": _delete_letters,
}
