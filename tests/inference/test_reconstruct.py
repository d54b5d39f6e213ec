"""Images of reconstructions, and the files that `render` and `reconstruct` may replace."""

import numpy as np
import pytest
from PIL import Image

import inkmae
from inkmae.data.masking import apply_mask
from inkmae.inference.visualization import build_views, draw_reconstruction, to_pixels

import helpers

STRIP = inkmae.render("To be, or not to be: 中文 Wimbledon.").pixels[..., None]


def mask_image(image):
    """Return a batch in which all but the first patch are masked."""
    batch = helpers.make_batch([image])
    return apply_mask(batch, np.arange(len(batch.patches)) > 0)


def reconstruct_perfectly(image, target):
    model = helpers.build_autoencoder(target=target, channels=image.shape[2])
    batch = mask_image(image)
    ((original, masked, reconstruction),) = build_views(batch, to_pixels(model, model.targets(batch), batch), (16, 16))
    assert (original == image).all() and (masked != image).any()
    return reconstruction


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("target", "height"), [("normalised", 32), ("plain", 32), ("plain", 16)])
def test_a_perfect_prediction_is_shown_as_the_input(target, height, channels):
    (image,) = helpers.make_images([(height, 64)], channels)
    image[:, :32] = 255
    assert (reconstruct_perfectly(image, target) == image).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_a_perfect_prediction_of_text_is_readable_and_its_blanks_are_blank(channels):
    reconstruction = reconstruct_perfectly(STRIP.repeat(channels, 2), "normalised")[..., :1]
    assert (reconstruction[STRIP == 255] == 255).all()
    assert (reconstruction[STRIP < 100] < 128).all()
    assert np.corrcoef(reconstruction.ravel(), STRIP.ravel())[0, 1] > 0.98


def test_nothing_of_masked_text_reaches_the_reconstruction():
    blanked = STRIP.copy()
    blanked[:, 16:] = 255
    model = helpers.build_autoencoder()
    first, second = (np.asarray(draw_reconstruction(model, [mask_image(strip)])) for strip in (STRIP, blanked))
    assert np.array_equal(first[16:], second[16:]) and not np.array_equal(first[:16], second[:16])
    assert first[-16:, 16:].min() < 255


@pytest.mark.parametrize("command", [["render"], ["reconstruct", "--model", "unread"]])
def test_the_output_never_replaces_its_input_or_a_users_file(tmp_path, command):
    for name in ("photo.png", "other.png"):
        Image.fromarray(STRIP[..., 0]).save(tmp_path / name)
    before = (tmp_path / "photo.png").read_bytes()
    (tmp_path / "link.png").hardlink_to(tmp_path / "photo.png")
    for name, message in {"photo.png": "the input", "link.png": "the input", "other.png": "did not write"}.items():
        with pytest.raises(inkmae.UserError, match=message):
            helpers.run_command(*command, "--image", tmp_path / "photo.png", "--output", tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_a_result_is_replaced_only_by_the_same_inputs_and_only_while_unedited(tmp_path):
    def render_image(name):
        Image.fromarray(STRIP[..., 0]).save(tmp_path / name)
        helpers.run_command("render", "--image", tmp_path / name, "--output", tmp_path / "plan.png")

    (tmp_path / "plan.png").touch()
    render_image("a.png")
    render_image("a.png")
    with pytest.raises(inkmae.UserError, match=r"result for .*a\.png"):
        render_image("b.png")
    (tmp_path / "plan.png").write_bytes(b"edited")
    with pytest.raises(inkmae.UserError, match="did not write"):
        render_image("a.png")
