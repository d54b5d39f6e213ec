from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import inkmae
from inkmae.data.images.line import (
    INK_THRESHOLD,
    find_line_bands,
    make_strip,
    normalize_contrast,
    remove_distant_specks,
)

FONT_DIRECTORY = Path(inkmae.__file__).parent / "data/text/fonts"
TEXTS = {
    "": "Ärger über Éloge, jung und quirlig",
    "Arabic": "بِسْمِ الْكِتَابِ يَبْدَأُ الدَّرْسُ الْجَدِيدُ",
    "Thai": "ที่นี่มีผู้ที่รู้เรื่องนี้ดีที่สุด",
    "Devanagari": "मैं हिंदी में कुछ पूछूँगी",
}


def render_lines(lines, script="", size=24, line_pitch=1.7, align_right=False, margin=20):
    font = ImageFont.truetype(FONT_DIRECTORY / f"NotoSans{script}-Regular.ttf", size)
    width = int(max(map(font.getlength, lines))) + 2 * margin
    image = Image.new("L", (width, int((len(lines) * line_pitch + 1) * size) + 2 * margin), 255)
    for index, text in enumerate(lines):
        position = width - margin if align_right else margin, margin + int(index * line_pitch * size)
        ImageDraw.Draw(image).text(position, text, 0, font, "ra" if align_right else "la")
    return np.asarray(image)


def simulate_photograph(gray, noise=4):
    illumination = np.linspace(110, 220, gray.shape[1])
    pixels = (0.4 + 0.6 * (gray / 255)) * illumination + np.random.default_rng(0).normal(0, noise, gray.shape)
    return pixels.clip(0, 255).astype(np.uint8)


def count_lines(gray):
    return max(1, len(find_line_bands(remove_distant_specks(normalize_contrast(gray) < INK_THRESHOLD))))


def assert_similar(strip, expected):
    assert strip.shape[1] == pytest.approx(expected.shape[1], rel=0.06)
    resized = np.asarray(Image.fromarray(strip).resize(expected.shape[::-1]))
    assert np.corrcoef(resized.ravel(), expected.ravel())[0, 1] > 0.75


@pytest.mark.parametrize("script", TEXTS)
@pytest.mark.parametrize("size", [13, 24, 60])
def test_single_line_keeps_its_marks_and_aspect_ratio_in_both_polarities(script, size):
    gray = render_lines([TEXTS[script]], script, size)
    rows, columns = np.nonzero(gray < 190)
    strip = make_strip(gray, 32)
    assert len(strip) == 32
    assert strip.shape[1] - 4 == pytest.approx(30 * (np.ptp(columns) + 1) / (np.ptp(rows) + 1), rel=0.08)
    assert np.array_equal(make_strip(255 - gray, 32), strip)


@pytest.mark.parametrize("invert", [False, True])
def test_photograph_matches_clean_image(invert):
    gray = render_lines([TEXTS[""]], size=48)
    strip = make_strip(255 - simulate_photograph(gray) if invert else simulate_photograph(gray), 32)
    assert_similar(strip, make_strip(gray, 32))
    assert np.median(strip) == 255
    assert strip.min() < 30


@pytest.mark.parametrize("script", TEXTS)
def test_paragraph_is_split_into_its_lines(script):
    assert count_lines(render_lines([TEXTS[script]] * 3, script)) == 3


def test_lines_with_overlapping_rows_are_split():
    assert count_lines(render_lines(["The quick brown fox jumps over a dog"] * 4, line_pitch=0.95)) == 4


@pytest.mark.parametrize("align_right", [False, True])
def test_paragraph_is_joined_in_the_direction_of_its_alignment(align_right):
    lines = ["The quick brown fox jumps high", "lazy dog"]
    first, second = (make_strip(render_lines([line]), 32) for line in lines)
    paragraph = render_lines(lines, align_right=align_right)
    strip = make_strip(paragraph, 32)
    start = -first.shape[1] if align_right else 0
    assert np.array_equal(strip[:, start:][:, : first.shape[1]], first)
    assert strip.shape[1] == pytest.approx(first.shape[1] + 8 + second.shape[1], abs=8)


def test_fragments_of_neighboring_lines_do_not_split_a_line():
    gray = render_lines(["The quick brown fox jumps over a dog"] * 3, size=40, line_pitch=1.2)
    rows = np.flatnonzero((gray < 128).any(1))
    assert count_lines(gray[rows[0] + 20 : rows[-1] - 20]) == 1


@pytest.mark.parametrize("text", ["=", "======", "::::::::", "i", "ä ö ü ä ö ü"])
def test_stacked_glyph_parts_are_not_lines(text):
    assert count_lines(render_lines([text], size=120)) == 1


def test_distant_speck_is_trimmed():
    gray = render_lines([TEXTS[""]], margin=80)
    specked = gray.copy()
    specked[3:5, 100:102] = 0
    assert np.array_equal(make_strip(specked, 32), make_strip(gray, 32))


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (50, 1), (60, 400)])
@pytest.mark.parametrize("level", [0, 128, 255])
def test_blank_image_gives_white_square(shape, level):
    assert np.array_equal(make_strip(np.full(shape, level, np.uint8), 32), np.full((32, 32), 255))


def test_photograph_of_blank_paper_gives_white_square():
    assert make_strip(simulate_photograph(np.full((60, 400), 255)), 32).min() == 255


@pytest.mark.parametrize("shape", [(1, 2), (2, 2), (1, 300), (300, 1), (40, 40)])
def test_random_pixels_give_valid_strip(shape):
    strip = make_strip(np.random.default_rng(0).integers(0, 256, shape, np.uint8), 32)
    assert (strip.dtype, len(strip)) == (np.uint8, 32)
