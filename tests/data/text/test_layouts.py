"""Strips, batches, lengths, maps and splits are consistent with each other in every layout."""

import pickle
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inkmae.data.patches import patchify
from inkmae.data.text import atlas
from inkmae.data.text.config import RenderConfig
from inkmae.data.text.layouts import LAYOUTS, WordLayout
from inkmae.data.text.patch_grid import draw_patch_grid
from inkmae.data.text.renderer import Renderer
from inkmae.inference.render import render
from inkmae.util.errors import UserError

all_layouts = pytest.mark.parametrize("layout", LAYOUTS)
FRAGMENTS = [
    *["word", "I", "é", "e\u0301", "12", "سلام", "لا", "ب", "שלום", "क्", "षि", "ที่", "中文", "한", "👩", "💻", "🇩", "ᠮ"],
    *["\u202f", "\u180e", "ß", "İ", "ﬁ", "“", "W"],
    *"    \n\t(),.—%。\0\u200d\u200c\u200f\u2060\ufeff\u0301\u064e\u094d\ud800\U000f0000",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.characters(), max_size=25).map("".join)
samples = st.lists(texts | st.lists(texts, max_size=3), min_size=1, max_size=2).map(tuple)


@cache
def get_renderer(layout, height=16):
    return Renderer(RenderConfig(layout=layout, height=height, augment_sizes=[height * 0.95]))


def slice_patches(strip, span):
    return strip.pixels[:, span[0] * 16 : span[1] * 16]


@all_layouts
@given(st.lists(st.tuples(samples, st.integers(0, 1)), min_size=1, max_size=3), st.sampled_from([8, 14, 15, 16, 33]))
def test_patches_and_length_match_render(layout, batch, height):
    renderer = get_renderer(layout, height)
    expected = patchify([renderer.render(*sample, style=style).pixels[..., None] for sample, style in batch], height)
    for actual_field, expected_field in zip(renderer.patches(*zip(*batch, strict=True)), expected, strict=True):
        np.testing.assert_array_equal(actual_field, expected_field, strict=True)
    assert [renderer.length(*sample, style=style) for sample, style in batch] == expected.grids[:, 1].tolist()


@all_layouts
@given(samples)
def test_char_spans_and_patch_chars_are_consistent_and_cover_all_ink(layout, sample):
    strip = get_renderer(layout).render(*sample)
    characters = "".join(map("".join, sample))
    patches = np.hsplit(strip.pixels, strip.pixels.shape[1] // 16)
    assert strip.char_spans.shape == (len(characters), 2) and len(strip.spans) == len(strip.words)
    assert all(0 <= start < stop <= len(patches) for start, stop in strip.spans)
    for index, (patch, (first, stop)) in enumerate(zip(patches, strip.patch_chars, strict=True)):
        char_indices = [i for i, (a, b) in enumerate(strip.char_spans) if a <= index < b]
        assert (first, stop) == (char_indices[0], char_indices[-1] + 1) if char_indices else first == stop
        assert char_indices or patch.min() == 255 or patch.max() == 0


@all_layouts
@pytest.mark.parametrize(
    ("text", "changed"),
    [
        ("cafe\u0301  and \n(bun),", "cafe\u0301  and \n(dun),"),
        ("שלום abc עולם רב", "שלום abc עולם דב"),
        ("ذهب الولد إلى البحر", "ذهب الولذ إلى البحر"),
        ("我们在北京学习", "我们在南京学习"),
        ("ภาษาไทยง่ายบาก", "ภาษาไทยง่ายปาก"),
    ],
)
def test_changing_a_character_changes_only_its_patches(layout, text, changed):
    index = next(i for i, (a, b) in enumerate(zip(text, changed, strict=True)) if a != b)
    strip, other = render(text, layout=layout), render(changed, layout=layout)
    differing = np.flatnonzero((strip.pixels != other.pixels).any(axis=0)) // 16
    start, stop = strip.char_spans[index]
    assert start <= differing.min() and differing.max() < stop <= start + 3


@pytest.mark.parametrize("layout", ["words", "bigrams", "adaptive", "monospace"])
@given(texts)
def test_word_patches_are_position_independent(layout, text):
    strip = render(text, layout=layout)
    for word, span in zip(strip.words, strip.spans, strict=True):
        assert np.array_equal(slice_patches(strip, span), render(word, layout=layout).pixels)


def test_punctuation_does_not_change_word_patches():
    assert np.array_equal(render("“fox,”").pixels[:, 16:-16], render("fox").pixels)


def test_clusters_per_patch():
    def get_patch_texts(text, layout):
        return [text[a:b] for a, b in render(text, layout=layout).patch_chars]

    assert get_patch_texts("mummy abcd", "bigrams") == ["mu", "mm", "y", "ab", "cd", ""]
    assert get_patch_texts("中文字", "bigrams")[:2] == ["中文", "字"]
    assert get_patch_texts("中文abc", "adaptive") == ["中", "文", "ab", "c"]
    assert np.array_equal(render("مستشفى", layout="bigrams").pixels, render("مستشفى").pixels)


@pytest.mark.parametrize(("size", "slots"), [(13, 2), (7, 4)])
def test_monospaced_letters_have_the_same_pixels_in_every_word(size, slots):
    def get_letter_pixels(word):
        pixels = render(word, layout="monospace", font_size=size).pixels
        return dict(zip(word, np.hsplit(pixels, pixels.shape[1] // 16 * slots), strict=False))

    first, second = get_letter_pixels("minrow"), get_letter_pixels("worinm")
    assert all(np.array_equal(first[letter], second[letter]) for letter in first)
    assert len({pixels.tobytes() for pixels in first.values()}) == 6


def test_right_to_left_text_starts_at_the_right_only_when_continuous():
    text = "ראשון שני שלישי"
    assert render(text).spans == sorted(render(text).spans)
    assert render(text, layout="continuous").spans == sorted(render(text, layout="continuous").spans, reverse=True)


@all_layouts
def test_pre_split_words_and_pair_separator(layout):
    words = ["Hà Nội", "", "a"]
    strip = render(words, "b", layout=layout)
    assert strip.words == [*words, "b"]
    for word, span in zip(strip.words, strip.spans, strict=True):
        assert np.array_equal(slice_patches(strip, span), render(word, layout=layout).pixels)
    separator = strip.spans[2][1], strip.spans[3][0]
    assert np.array_equal(slice_patches(strip, separator), np.zeros((16, 16)))


@all_layouts
@pytest.mark.parametrize("text", ["", " \t\n", [], "\u200b"])
def test_blank_text_is_one_white_patch(layout, text):
    assert np.array_equal(render(text, layout=layout).pixels, np.full((16, 16), 255))


@all_layouts
@given(texts, st.integers(4, 12))
def test_split_respects_max_patches_and_preserves_text(layout, text, limit):
    renderer = get_renderer(layout)
    chunks = renderer.split(text, limit)
    assert "".join("".join(chunks).split()) == "".join(text.split())
    for chunk in chunks:
        assert chunk and chunk == chunk.strip() and chunk in text
        assert all(
            renderer.render(chunk, style=style).pixels.shape[1] <= limit * 16 for style in range(renderer.style_count)
        )


@all_layouts
def test_split_is_greedy_at_word_boundaries(layout):
    renderer, text = get_renderer(layout), "It was the best of times, it was the worst of times. " * 5
    chunks = renderer.split(text, 11)
    assert " ".join(chunks) == text.strip()
    for chunk, next_chunk in pairwise(chunks):
        assert max(renderer.length(chunk + " " + next_chunk.split()[0], style=style) for style in (0, 1)) > 11


@pytest.mark.parametrize("layout", ["continuous", "adaptive", "monospace"])
@pytest.mark.parametrize("unit", ["x", "\u0301", "中", "ب", "🇩", "!", "क्", "א(1", "\u200b"])
def test_very_long_word_is_measured_and_split(layout, unit):
    renderer, word = Renderer(RenderConfig(layout=layout)), "a" + unit * 5000 + "b"
    assert renderer.length(word) * 16 == renderer.render(word).pixels.shape[1]
    chunks = renderer.split(word, 64)
    assert "".join(chunks) == word and max(map(renderer.length, chunks)) <= 64
    assert len(chunks) <= renderer.length(word) // 48 + 1


def test_split_keeps_combining_marks_with_their_base():
    assert all(chunk.startswith("ท") for chunk in Renderer().split("ที่" * 50, 3))


def test_split_rejects_limit_below_one_character():
    with pytest.raises(UserError, match="Allow longer strips"):
        Renderer().split("中文", 1)


def test_patch_grid_preserves_every_pixel():
    strip = render("five patches")
    image = np.asarray(draw_patch_grid(strip, zoom=2, patches_per_row=2)).astype(int)
    gray = image[image[..., 0] == image[..., 2]][:, 0]
    assert (255 - gray).sum() == 4 * (255 - strip.pixels.astype(int)).sum()


@pytest.mark.parametrize("capacity", [atlas.MAX_BLOCKS, 12])
@given(st.text("aWm7é!.'-—“”(@$ \xad¿Ǆ", max_size=30), st.sampled_from([7, 9, 13, 16]))
def test_latin_fast_path_matches_general_path(capacity, text, font_size):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(atlas, "MAX_BLOCKS", capacity)
        (layout,) = Renderer(RenderConfig(font_size=font_size))._layouts
        assert layout.draw_patches(text) == WordLayout.draw_patches(layout, text)


@all_layouts
def test_fold_case_makes_pixels_case_invariant_and_preserves_maps(layout):
    text = "Straße İst ﬁne, ΟΔΟΣ ılık"
    strip = render(text, layout=layout, fold_case=True)
    plain = render("strasse ist fine, οδοσ ilik", layout=layout)
    for other in (plain, *(render(case, layout=layout, fold_case=True) for case in (text.upper(), text.title()))):
        assert np.array_equal(strip.pixels, other.pixels)
    assert (strip.words, strip.spans) == (text.split(), plain.spans)
    assert strip.char_spans[4].tolist() == [plain.char_spans[4, 0], plain.char_spans[5, 1]]
    assert np.array_equal(strip.char_spans[12:], plain.char_spans[14:])
    folding_renderer = Renderer(RenderConfig(layout, fold_case=True))
    assert folding_renderer.length(text) * 16 == strip.pixels.shape[1]
    assert "".join(folding_renderer.split(text, 2)).replace(" ", "") == text.replace(" ", "")


def test_strip_pickle_round_trip():
    strip = render("Some text", ["two", "words"])
    copy = pickle.loads(pickle.dumps(strip))
    for name in ("pixels", "words", "spans", "char_spans", "patch_chars"):
        np.testing.assert_equal(getattr(copy, name), getattr(strip, name))
