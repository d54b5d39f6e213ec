import numpy as np
import pytest

from inkmae.data.images.line_augment import distort_line, draw_line_distortion

STRIP = np.random.default_rng(0).integers(0, 256, (32, 200), np.uint8)


def augment_strip(strip, seed, strength=1.0):
    return distort_line(strip, draw_line_distortion(*strip.shape, seed, strength))


def test_output_depends_only_on_seed():
    assert np.array_equal(augment_strip(STRIP, 1), augment_strip(STRIP, 1))
    assert not np.array_equal(augment_strip(STRIP, 1), augment_strip(STRIP, 2))


def test_strength_zero_is_identity():
    assert np.array_equal(augment_strip(STRIP, 1, 0), STRIP)


@pytest.mark.parametrize("width", [1, 5, 200])
def test_width_is_known_without_pixels(width):
    for seed in range(20):
        assert augment_strip(STRIP[:, :width], seed).shape == (32, draw_line_distortion(32, width, seed).width)


@pytest.mark.parametrize("strength", [1, 2])
def test_left_and_right_output_edges_lie_outside_the_input(strength):
    for seed in range(200):
        width, (a, b, c, *_), *_ = draw_line_distortion(32, 200, seed, strength)
        for y in (0, 32):
            assert b * y + c <= 1e-9
            assert a * width + b * y + c >= 200 - 1e-9


def test_stroke_weight_changes_the_amount_of_ink():
    identity = draw_line_distortion(32, 200, 0, 0)
    bold, thin = (distort_line(STRIP, identity._replace(stroke_weight=weight)) for weight in (0.5, -0.4))
    assert bold.mean() < STRIP.mean() < thin.mean()
