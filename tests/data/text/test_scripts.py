"""Shaping, bidirectional order and font coverage across writing systems."""

import unicodedata

import numpy as np
import pytest
import regex
import uharfbuzz
from bidi import get_display
from hypothesis import given, settings
from hypothesis import strategies as st

from inkmae.data.text.bidi import compute_visual_runs
from inkmae.data.text.layouts import LAYOUTS
from inkmae.data.text.renderer import Renderer
from inkmae.data.text.typefaces import find_covering_typeface, get_bundled_typefaces
from inkmae.inference.render import render

all_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def render_ink(text, layout="continuous", **options):
    """Return the ink coverage [height, width], without leading and trailing blank columns."""
    ink = 255 - render(text, layout=layout, **options).pixels.astype(int)
    columns = np.flatnonzero(ink.any(axis=0))
    return ink[:, columns[0] : columns[-1] + 1]


def draw_reference(word, height):
    """Return the ink coverage of `word`, shaped as a whole by HarfBuzz on an unbounded canvas."""
    typeface = find_covering_typeface(get_bundled_typefaces(), word)
    buffer = uharfbuzz.Buffer()
    buffer.add_str(word)
    buffer.guess_segment_properties()
    uharfbuzz.shape(typeface.font, buffer, {"kern": False})
    draw, x, scale = uharfbuzz.RasterDraw(), 0, height * 13 / 16 * typeface.scale / typeface.font.face.upem
    for info, position in zip(buffer.glyph_infos, buffer.glyph_positions, strict=True):
        draw.transform = (scale, 0, 0, scale, (x + position.x_offset) * scale, position.y_offset * scale)
        draw.draw_glyph(typeface.font, info.codepoint)
        x += position.x_advance
    image = draw.render()
    return np.frombuffer(image.buffer, np.uint8).reshape(image.extents.height, -1)[::-1].astype(int)


def bin_ink(ink):
    """Return a coarse histogram of the ink in its bounding box, which tolerates rounded advances."""
    rows, columns = np.nonzero(ink > 64)
    return np.histogram2d(rows, columns, bins=(6, 10), weights=ink[rows, columns])[0].ravel()


@pytest.mark.parametrize(
    "word",
    [
        "Hamburg",
        "لا",
        "السلام",
        "مستشفى",
        "پژوهش",
        "שלום",
        "कि",
        "क्षत्रिय",
        "বিশ্ব",
        "கொண்டு",
        "ಕನ್ನಡ",
        "ที่นี่",
        "ខ្មែរ",
        "မြန်မာ",
        "ܫܠܡܐ",
        "ߒߞߏ",
    ],
)
def test_cluster_shaping_matches_whole_word_shaping(word):
    actual, expected = render_ink(word, height=64), draw_reference(word, 64)
    assert np.corrcoef(bin_ink(actual), bin_ink(expected))[0, 1] > 0.9
    assert actual.sum() == pytest.approx(expected.sum(), rel=0.07)


def test_lam_alef_is_a_ligature():
    assert np.array_equal(render_ink("لا"), render_ink("\ufefb"))


def test_devanagari_vowel_i_precedes_its_consonant():
    syllable, consonant = render_ink("कि", height=64)[24:], render_ink("क", height=64)[24:]  # below the headline
    width = consonant.shape[1]
    assert np.abs(syllable[:, -width:] - consonant).mean() < np.abs(syllable[:, :width] - consonant).mean() / 2


@pytest.mark.parametrize("emoji", ["👨‍👩‍👧", "👩‍💻", "🇩🇪", "#️⃣"])
@all_layouts
def test_a_joined_emoji_is_one_glyph(emoji, layout):
    assert render_ink(emoji, layout).shape[1] <= 16


@pytest.mark.parametrize("text", ["אב (cd) גד", "ab (גד) ef", "אב (גד) הו", "אב cd (ef)", "ab גד (הו)", "عرب (12) عرب"])
def test_brackets_face_inward(text):
    line = render_ink(text)

    def find_column(bracket):
        glyph = render_ink(bracket)
        windows = np.lib.stride_tricks.sliding_window_view(line, glyph.shape)[0]
        errors = np.abs(windows - glyph).sum(axis=(1, 2))
        assert errors.min() < glyph.sum() / 10
        return errors.argmin()

    assert find_column("(") < find_column(")")


@settings(max_examples=500)
@given(st.text("abאבعر12٣٤ ,.+%!()[]", min_size=1, max_size=14))
def test_visual_order_matches_python_bidi(text):
    mirrored = text.translate(str.maketrans("()[]", ")(]["))
    actual = "".join(
        mirrored[start:stop][::-1] if rtl else text[start:stop] for start, stop, rtl in compute_visual_runs(text)
    )
    assert actual == get_display(text)


DISTINCT_TEXT_PAIRS = [
    *[("中", "文"), ("في", "فى"), ("Â", "A"), ("g", "q"), ("Ấ", "Ầ"), ("ที่", "ที้"), ("I", "l")],
    *[("a b", "ab"), ("ab cd", "abcd"), ("中 文", "中文"), ("a 中", "a中"), ("中 a", "中a"), ("한 국", "한국")],
    *[("a,", "a ,"), ("(a", "( a"), ("a( b", "a (b"), ("中,", "中 ,"), ("\U000f0000", "\U000f0001"), ("\0", "\1")],
]


@all_layouts
@pytest.mark.parametrize("height", [14, 16])
def test_different_texts_get_different_pixels(layout, height):
    for pair in DISTINCT_TEXT_PAIRS:
        first, second = (render(text, layout=layout, height=height).pixels for text in pair)
        assert not np.array_equal(first, second), pair


@all_layouts
def test_space_is_visible_after_words_of_any_width(layout):
    words = ["n" * n + "i" * i for n in range(1, 5) for i in range(6)]
    for word in words:
        assert not np.array_equal(render_ink(word + " on", layout), render_ink(word + "on", layout)), word


@all_layouts
@pytest.mark.parametrize("text", ["café Việt.", "한국어", "がぎ", "لأن أَ", "கொ", "(Åñ)"])
def test_nfc_and_nfd_have_same_pixels(text, layout):
    composed, decomposed = (render(unicodedata.normalize(form, text), layout=layout) for form in ("NFC", "NFD"))
    assert np.array_equal(composed.pixels, decomposed.pixels)
    assert composed.spans == decomposed.spans


def test_overflowing_marks_are_scaled_to_fit():
    stacked_marks = "a" + "\u030a" * 4
    assert not np.array_equal(render_ink(stacked_marks + "\u0301"), render_ink(stacked_marks + "\u0300"))


SCRIPTS = """Latin Greek Cyrillic Armenian Georgian Hebrew Arabic Syriac Thaana Nko Adlam Tifinagh Ethiopic Coptic Vai
Bamum Devanagari Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala Ol_Chiki Meetei_Mayek Tibetan
Thai Lao Khmer Myanmar Javanese Balinese Sundanese Buginese Batak Cham Chakma Tai_Le New_Tai_Lue Tai_Tham Tai_Viet
Kayah_Li Lisu Limbu Lepcha Syloti_Nagri Hanifi_Rohingya Tagalog Mongolian Yi Han Hiragana Katakana Hangul Bopomofo
Cherokee Canadian_Aboriginal Osage Glagolitic Gothic Runic Ogham"""


def test_every_script_has_distinct_glyphs():
    all_characters, renderer = "".join(map(chr, range(0x1F000))), Renderer()
    letters = "".join(filter(str.isalpha, all_characters))
    for script in SCRIPTS.split():
        sample = set(regex.findall(rf"\p{{Script={script}}}", letters)[5:30])
        covered = (
            sample - renderer.count_uncovered_characters("".join(sample)).keys()
        )  # Unicode has added letters since the fonts
        homographs = script == "Mongolian"  # two of its letters have one isolated form
        assert len({render_ink(letter).tobytes() for letter in covered}) == len(covered) - homographs >= 10, script


def test_uncovered_characters_are_counted():
    assert Renderer().count_uncovered_characters("a\0 中\n\U000f0000\0\u200d\ud800") == {
        "\0": 2,
        "\U000f0000": 1,
        "\ud800": 1,
    }


@all_layouts
@pytest.mark.parametrize("word", ["ᠨᠣᠮ\u202fᠤᠨ", "ᠬᠠᠷ\u180eᠠ", "ᠭᠡᠷ\u202fᠲᠦ\u202fᠪᠡᠨ", "ᠠᠬ\u180eᠠ\u202fᠶᠢᠨ"])
def test_mongolian_suffixes_are_shaped_with_their_word(layout, word):
    expected = bin_ink(draw_reference(word, 48))
    separated = word.replace("\u202f", " ").replace("\u180e", "\u200c")
    joined_correlation, separated_correlation = (
        np.corrcoef(bin_ink(render_ink(text, layout, height=48)), expected)[0, 1] for text in (word, separated)
    )
    assert joined_correlation > 0.98 > separated_correlation
    assert render(word, layout=layout).words == [word]


@all_layouts
def test_narrow_no_break_space_in_french_is_whitespace(layout):
    text = "«\u202fÇa va\u202f?\u202f»"
    assert np.array_equal(render_ink(text, layout), render_ink(text.replace("\u202f", " "), layout))
