"""Layouts: the rules that assign the words of a text to the patches of a strip.

Pixels are column-major bytes and sizes are byte counts: `height` for a column and `height ** 2` for a patch. Only
`draw_patches` returns the model's order: patch after patch, each row-major.
"""

import re
from abc import ABC, abstractmethod

import numpy as np
import regex

from ...util.seeds import Ints
from ..patches import Pixels
from .atlas import AtlasFullError, GlyphAtlas
from .bidi import may_contain_rtl
from .character_classes import COMBINING_MARKS, expand_properties
from .config import LayoutName
from .memo import MemoTable
from .segmentation import fold_case, split_words
from .typesetter import BLANK, OffsetTracker, Spacing, Typesetter, WidthMeasurer

_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Bopomofo}\u3001-\u303f\u3099-\u30ff\uff01-\uff9f"
_CJK_SET = expand_properties(_CJK) + "\U00020000-\U0003ffff"
_CJK_RUN = re.compile(f"([{_CJK_SET}][{_CJK_SET}\ufe00-\ufe0f\U000e0100-\U000e01ef]*)")  # with variation selectors
_CURSIVE_LETTER = regex.compile(r"[\p{jt=D}\p{jt=R}\p{jt=L}]")
_WORD_JOINERS = "\u2060\ufeff"  # invisible, and common next to dashes in typeset text
_PUNCTUATION = expand_properties(rf"\p{{P}}{_WORD_JOINERS}--[{_CJK}]")
_LEADING_PUNCTUATION = re.compile(f"[{_PUNCTUATION}]*(?![{expand_properties(COMBINING_MARKS)}])")
_TRAILING_PUNCTUATION = re.compile(f"[{_PUNCTUATION}]*")
_LATIN = "!-~\u00a1-\u00ac\u00ae-\u024f\u2010-\u2027"  # all are visible, left-to-right, single-character clusters
_LATIN_PUNCTUATION = expand_properties(rf"\p{{P}}&&[{_LATIN}]")
_LATIN_WORD = re.compile(
    f"([{_LATIN_PUNCTUATION}]*+)([{_LATIN}]*(?<![{_LATIN_PUNCTUATION}]))?([{_LATIN_PUNCTUATION}]*+)"
)

MAX_CACHED_WORD_PATCHES = 12
"""A longer "word" is a phrase in a script without spaces, and is unlikely to recur."""
LONG_WORD_LENGTH = 1000
"""A word with at least this many characters is measured without drawing it."""


class Layout(ABC):
    """Base class of the layouts.

    `draw_word`, `trace_offsets` and `compute_word_spans` take the output of `normalize_case`, the others raw text.

    Args:
        typesetter: Draws the text.
        cache_bytes: The memory limit of the cache of word pixels. The cache of word sizes gets half as much.
        folds_case: Whether text is case-folded before it is drawn.
    """

    def __init__(self, typesetter: Typesetter, cache_bytes: int, folds_case: bool) -> None:
        self.typesetter = typesetter
        self.height = typesetter.height
        self.patch_bytes = typesetter.height**2
        self.folds_case = folds_case
        self.word_sizes = MemoTable(self.measure_word, cache_bytes // 2)
        self._row_dtype = np.dtype((np.void, self.height))  # a patch row as one item, which NumPy copies at once

    @abstractmethod
    def draw_word(self, word: str, typesetter: Typesetter) -> bytes:
        """Return the columns of `word` and the space after it. Their size does not depend on the word's position."""

    @abstractmethod
    def draw_patches(self, text: str) -> bytes:
        """Return the row-major patches of `text`, at least one."""

    @abstractmethod
    def trace_offsets(self, words: list[str]) -> bytes:
        """Return the columns of `words` as an `OffsetTracker` draws them. Offsets index into `" ".join(words)`."""

    @abstractmethod
    def compute_word_spans(self, words: list[str], char_spans: Ints) -> Ints:
        """Return each word's patch range [words, 2], given that of each character of `" ".join(words)`."""

    def normalize_case(self, text: str) -> str:
        """Return `text`, case-folded if the layout is configured to."""
        return fold_case(text) if self.folds_case else text

    def draw_strip(self, text: str) -> Pixels:
        """Return the image of `text`: [height, width]."""
        return self.patches_to_strip(self.draw_patches(text))

    def patches_to_strip(self, patches: bytes) -> Pixels:
        """Concatenate row-major patches horizontally into an image [height, width]."""
        rows = np.ndarray((len(patches) // self.patch_bytes, self.height), self._row_dtype, patches)
        return rows.T.copy().view(np.uint8)

    def columns_to_patches(self, columns: bytes) -> bytes:
        """Transpose column-major pixels, a whole number of patches, into row-major patches."""
        return np.ndarray((len(columns) // self.patch_bytes, self.height, self.height), np.uint8, columns).mT.tobytes()

    def measure_word(self, word: str) -> int:
        """Return the size in bytes of `word` and the space after it. `word_sizes` caches this."""
        word = self.normalize_case(word)
        if len(word) < LONG_WORD_LENGTH:
            return len(self.draw_word(word, self.typesetter))
        measurer = WidthMeasurer(self.typesetter)
        return len(self.draw_word(word, measurer)) + measurer.skipped_bytes

    def count_patches(self, text: str) -> int:
        """Return the number of patches that `draw_patches` produces for `text`."""
        return -(-sum(map(self.word_sizes.__getitem__, split_words(text))) // self.patch_bytes) or 1


class ContinuousLayout(Layout):
    """Text as in print: patch boundaries fall inside words, and right-to-left text starts at the right."""

    def __init__(self, typesetter: Typesetter, cache_bytes: int, folds_case: bool) -> None:
        super().__init__(typesetter, cache_bytes, folds_case)
        self._space = typesetter.cells[" "]
        self._word_columns = MemoTable(typesetter.typeset_run, cache_bytes, MAX_CACHED_WORD_PATCHES * self.patch_bytes)

    def draw_word(self, word: str, typesetter: Typesetter) -> bytes:
        return typesetter.typeset_run(word) + self._space

    def draw_patches(self, text: str) -> bytes:
        words = split_words(self.normalize_case(text))
        if may_contain_rtl(text):  # a word's pixels can then depend on its neighbors
            columns = self.typesetter.typeset_line(" ".join(words))
        else:
            columns = self._space.join(map(self._word_columns.__getitem__, words))
        padding = len(self._space) + -(len(columns) + len(self._space)) % self.patch_bytes
        return self.columns_to_patches(columns + BLANK * padding)

    def trace_offsets(self, words: list[str]) -> bytes:
        """Typeset `words` as one line whose columns hold character offsets instead of pixels."""
        return OffsetTracker(self.typesetter).typeset_line(" ".join(words))

    def compute_word_spans(self, words: list[str], char_spans: Ints) -> Ints:
        word_spans = []
        offset = 0
        word_span = (0, 1)
        for word in words:
            visible_spans = [span for span in char_spans[offset : offset + len(word)].tolist() if span[1]]
            if visible_spans:  # an invisible word repeats the span of the previous word
                word_span = min(visible_spans)[0], max(stop for _, stop in visible_spans)
            word_spans.append(word_span)
            offset += len(word) + 1
        return np.array(word_spans, np.int64).reshape(-1, 2)


class WordLayout(Layout):
    """Each word starts a patch, in reading order, so it has the same patches at every position.

    For the same reason, leading and trailing punctuation and each CJK character get their own patches. Spaces remain
    recoverable from the pixels: a word ends in a gap, leading punctuation is right-aligned, and trailing punctuation is
    indented, unlike punctuation that is a word by itself.
    """

    def __init__(self, typesetter: Typesetter, cache_bytes: int, folds_case: bool) -> None:
        super().__init__(typesetter, cache_bytes, folds_case)
        self._gap_bytes = self.height * (self.height // 8)
        self._word_patches = MemoTable(self._draw_word_patches, cache_bytes, MAX_CACHED_WORD_PATCHES * self.patch_bytes)

    def draw_patches(self, text: str) -> bytes:
        return b"".join(map(self._word_patches.__getitem__, split_words(text))) or BLANK * self.patch_bytes

    def trace_offsets(self, words: list[str]) -> bytes:
        """Draw each of `words` with columns that hold character offsets instead of pixels."""
        tracker = OffsetTracker(self.typesetter)
        columns = []
        for word in words:
            columns.append(self.draw_word(word, tracker))
            tracker.offset += 1  # the space
        return b"".join(columns)

    def compute_word_spans(self, words: list[str], char_spans: Ints) -> Ints:
        boundaries = np.cumsum([0, *map(self.word_sizes.__getitem__, words)]) // self.patch_bytes
        return np.stack([boundaries[:-1], boundaries[1:]], axis=1)

    def draw_word(self, word: str, typesetter: Typesetter) -> bytes:
        if word[0].isalnum() and word[-1].isalnum():
            return self._pad_word_end(self._draw_body(word, typesetter))
        start = _get_match_length(_LEADING_PUNCTUATION, word)
        stop = len(word) - _get_match_length(_TRAILING_PUNCTUATION, word[::-1])
        if start >= stop:
            return self._pad_word_end(typesetter.typeset_line(word))
        columns = self._align_right(typesetter.typeset_line(word[:start])) if start else b""
        columns += self._draw_body(word[start:stop], typesetter)
        trailing = typesetter.typeset_line(word[stop:]) if stop < len(word) else b""
        if not word[stop:].strip(_WORD_JOINERS):
            return self._pad_word_end(columns)
        if len(columns) % self.patch_bytes or not _CJK_RUN.match(word, stop - 1):  # after CJK, a gap means a space
            columns = self._pad_word_end(columns)
        return columns + self._indent_punctuation(trailing)

    def _draw_word_patches(self, word: str) -> bytes:
        """Return the row-major patches of a raw word."""
        return self.columns_to_patches(self.draw_word(self.normalize_case(word), self.typesetter))

    def _draw_body(self, text: str, typesetter: Typesetter) -> bytes:
        """Return the columns of a word without its outer punctuation, with one patch for each CJK character."""
        if text.isascii():
            return self._draw_letters(text, typesetter)
        *runs, last_run = _CJK_RUN.split(text)  # the runs at odd indices are CJK
        columns = [
            typesetter.typeset_full_width(run) if index % 2 else self._align_right(self._draw_letters(run, typesetter))
            for index, run in enumerate(runs)
            if run
        ]
        return b"".join([*columns, self._draw_letters(last_run, typesetter)] if last_run else columns)

    def _draw_letters(self, text: str, typesetter: Typesetter) -> bytes:
        """Return the columns of `text` with this layout's letter spacing."""
        return typesetter.typeset_line(text)

    def _pad_word_end(self, columns: bytes) -> bytes:
        """Append the minimum gap between words, and pad to a patch boundary."""
        return columns + BLANK * (self._gap_bytes + -(len(columns) + self._gap_bytes) % self.patch_bytes)

    def _indent_punctuation(self, columns: bytes) -> bytes:
        """Indent trailing punctuation by two gaps, and pad it as the end of a word."""
        return self._pad_word_end(BLANK * (2 * self._gap_bytes) + columns)

    def _align_right(self, columns: bytes) -> bytes:
        """Pad on the left to a whole number of patches, which marks that the word continues."""
        return BLANK * (-len(columns) % self.patch_bytes) + columns


class AdaptiveLayout(WordLayout):
    """Two clusters in a patch, but one for CJK. A word in a cursive script keeps its natural spacing."""

    def _draw_letters(self, text: str, typesetter: Typesetter) -> bytes:
        spacing = self._get_spacing(typesetter) if text.isascii() or not _CURSIVE_LETTER.search(text) else None
        return typesetter.typeset_line(text, spacing)

    def _get_spacing(self, typesetter: Typesetter) -> Spacing:
        """Return the function that resizes the cells of non-cursive text."""
        return typesetter.fit_to_pairs


class BigramLayout(AdaptiveLayout):
    """Two clusters in a patch, for CJK too."""

    def _draw_body(self, text: str, typesetter: Typesetter) -> bytes:
        return self._draw_letters(text, typesetter)


class MonospaceLayout(AdaptiveLayout):
    """Letters occupy fixed slots, so a patch is the sum of its letters, which a model learns to read quickly.

    Latin text has a fast path: its words are cached as `GlyphAtlas` codes, one for each slot, and not as pixels.
    """

    def __init__(self, typesetter: Typesetter, cache_bytes: int, folds_case: bool) -> None:
        super().__init__(typesetter, cache_bytes, folds_case)
        self._atlas = GlyphAtlas(self.height, self.height // typesetter.slots_per_patch)
        self._has_equal_slots = self.height % typesetter.slots_per_patch == 0
        self._word_codes = MemoTable(self._encode_word, cache_bytes // 2, LONG_WORD_LENGTH)
        encode, typeset = self._atlas.encode_columns, typesetter.typeset_line
        self._letter_codes = MemoTable[int, str](lambda code: encode(self._draw_letters(chr(code), typesetter)))
        self._leading_codes = MemoTable[str, str](lambda text: encode(self._align_right(typeset(text))))
        self._trailing_codes = MemoTable[str, str](lambda text: encode(self._indent_punctuation(typeset(text))))
        self._padding_codes = MemoTable(self._encode_padding)

    def draw_patches(self, text: str) -> bytes:
        codes = self._encode_text(text)
        if not codes:
            return super().draw_patches(text)
        return self._atlas.gather_pixels(codes).view(self._row_dtype).T.tobytes()

    def draw_strip(self, text: str) -> Pixels:
        codes = self._encode_text(text)
        return self._atlas.gather_pixels(codes) if codes else self.patches_to_strip(super().draw_patches(text))

    def _get_spacing(self, typesetter: Typesetter) -> Spacing:
        return typesetter.fit_to_slots

    def _encode_text(self, text: str) -> str | None:
        """Return the atlas codes of `text`, or None if any word cannot use the fast path."""
        word_codes = []
        for codes in map(self._word_codes.__getitem__, split_words(text)):
            if codes is None:
                return None
            word_codes.append(codes)
        return "".join(word_codes)

    def _encode_word(self, word: str) -> str | None:
        """Return the atlas codes of a raw word, or None if it is not Latin, is too long, or the atlas is full."""
        word = self.normalize_case(word)
        match = self._has_equal_slots and len(word) < LONG_WORD_LENGTH and _LATIN_WORD.fullmatch(word)
        if not match:
            return None
        leading, letters, trailing = match.groups()
        try:
            if not letters:
                return self._atlas.encode_columns(self.draw_word(word, self.typesetter))
            codes = letters.translate(self._letter_codes)
            codes += self._padding_codes[len(codes) % self.typesetter.slots_per_patch]
            return self._leading_codes[leading] + codes + (trailing and self._trailing_codes[trailing])
        except AtlasFullError:
            return None

    def _encode_padding(self, used_slots: int) -> str:
        """Return the codes of the blank slots that follow a word with `used_slots` slots in its last patch."""
        used_columns = BLANK * (used_slots * self.patch_bytes // self.typesetter.slots_per_patch)
        return self._atlas.encode_columns(self._pad_word_end(used_columns))[used_slots:]


def _get_match_length(pattern: re.Pattern[str], text: str) -> int:
    """Return the length of the prefix of `text` that `pattern` matches, or 0."""
    match = pattern.match(text)
    return match.end() if match else 0


LAYOUTS: dict[LayoutName, type[Layout]] = {
    "words": WordLayout,
    "continuous": ContinuousLayout,
    "bigrams": BigramLayout,
    "adaptive": AdaptiveLayout,
    "monospace": MonospaceLayout,
}
