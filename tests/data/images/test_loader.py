"""Resizing, tiling and augmentation by `ImageLoader`."""

import pickle
from io import BytesIO

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from inkmae.data.images.config import AugmentConfig, SizingConfig
from inkmae.data.images.loader import Frame, ImageLoader
from inkmae.data.images.visualization import draw_sizing_plan
from inkmae.data.patches import BACKGROUND, unpatchify
from inkmae.util.seeds import hash_seeds

SIZES = st.tuples(st.integers(1, 200), st.integers(1, 200))
AUGMENTATIONS = {
    "crop_scale": 0.2,
    "flip": True,
    "resolution_jitter": 1,
    "grid_jitter": 0.5,
    "color": 0.5,
    "blur": 2,
    "noise": 0.1,
    "jpeg_quality": 10,
}


def make_smooth_image(height, width, channels=3):
    coarse = np.random.default_rng(0).integers(40, 216, (height // 24 + 2, width // 24 + 2, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))[..., :channels]


def resize_with_pillow(pixels, size):
    return np.dstack([Image.fromarray(plane).resize(size[::-1]) for plane in pixels.transpose(2, 0, 1)]).astype(int)


@given(SIZES, st.sampled_from([1, 3]))
def test_native_keeps_every_pixel(size, channels):
    image = np.random.default_rng(0).integers(0, 255, (*size, channels), np.uint8)
    patches = ImageLoader(SizingConfig(), 16, channels).load_patches([[image]])
    padded = unpatchify(patches.pixels, patches.grids[0, 0], 16)
    np.testing.assert_array_equal(padded[: size[0], : size[1]], image)
    assert (padded == BACKGROUND).sum() == padded.size - image.size


@given(SIZES, SIZES, st.sampled_from([1, 3]))
@example((200, 1), (30, 1), 3)
@example((200, 50), (30, 1), 1)
@example((16, 20_000), (1, 16), 3)
def test_resizing_agrees_with_pillow(size, target, channels):
    image = make_smooth_image(*size, channels)
    [segment] = ImageLoader(SizingConfig("fixed", height=target[0], width=target[1]), 16, channels).load_segments(
        [image]
    )
    np.testing.assert_allclose(segment, resize_with_pillow(image, target), atol=2)


def test_tiles_are_the_matched_image_in_row_major_order_followed_by_the_thumbnail():
    image = make_smooth_image(100, 150)
    tiles, masked, matched = (
        ImageLoader(SizingConfig(strategy, tile_size=32, max_tiles=6, thumbnail=True), 16, 3).load_segments([image])
        for strategy in ("tiles", "masked_tiles", "matched")
    )
    np.testing.assert_array_equal(tiles, masked)
    np.testing.assert_array_equal(np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:6])]), matched[0])
    assert (len(tiles), len(matched)) == (7, 2)
    np.testing.assert_allclose(tiles[6], resize_with_pillow(image, (32, 32)), atol=2)


def test_sample_indices_map_segments_to_samples():
    loader, tall = ImageLoader(SizingConfig("tiles", tile_size=16), 16, 3), make_smooth_image(32, 16)
    assert loader.load_patches([[tall, tall[:16]], [tall[:16]], [tall]]).sample_indices.tolist() == [0, 0, 0, 1, 2, 2]
    assert loader.load_patches([]).pixels.shape == (0, 768)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_reduced_jpeg_decoding_approximates_full_decoding(orientation, seed):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(make_smooth_image(403, 610)).save(file := BytesIO(), "JPEG", quality=95, exif=exif)
    loader = ImageLoader(SizingConfig("fixed", height=48, width=96), 16, 3, AugmentConfig(crop_scale=0.2))
    opened = Image.open(file)
    [small], [whole] = loader.load_segments([file.getvalue()], seed), loader.load_segments([opened], seed)
    assert opened.size == (610, 403)  # the caller's image is left as it was
    assert 0 < np.abs(small.astype(int) - whole).mean() < 4


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("change", AUGMENTATIONS)
def test_each_augmentation_is_a_function_of_the_seed(change, channels):
    sizing = SizingConfig("matched" if change == "grid_jitter" else "native", tile_size=16)
    loader = ImageLoader(sizing, 16, channels, AugmentConfig(**{change: AUGMENTATIONS[change]}))
    samples, seeds = [[make_smooth_image(40, 60)]] * 8, hash_seeds(np.arange(8))
    patches, unpickled = loader.load_patches(samples, seeds), pickle.loads(pickle.dumps(loader))
    alone = [unpickled.load_patches(samples[:1], [seed]).pixels for seed in seeds[::-1]][::-1]
    np.testing.assert_array_equal(patches.pixels, np.concatenate(alone))
    assert len({pixels.tobytes() for pixels in alone}) > 1
    assert loader.count_patches_batched(np.array([(40, 60)] * 8), seeds).tolist() == [len(pixels) for pixels in alone]
    plain = ImageLoader(sizing, 16, channels, AugmentConfig()).load_patches(samples, seeds)
    np.testing.assert_array_equal(loader.load_patches(samples).pixels, plain.pixels)


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 2), (1, 65_530)])
def test_the_thinnest_images_survive_all_augmentation(size):
    loader = ImageLoader(SizingConfig(), 16, 3, AugmentConfig(**AUGMENTATIONS | {"crop_scale": 1}))
    assert all(
        len(loader.load_patches([[make_smooth_image(*size)]], [seed]).pixels) == loader.count_patches([size], seed)
        for seed in range(5)
    )


def test_crops_are_distributed_like_torchvisions():
    import torch
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    rows, columns = np.indices((120, 200), np.uint8)
    image, loader = np.dstack([rows, columns, rows]), ImageLoader(SizingConfig(), 16, 3, AugmentConfig(crop_scale=0.2))
    crops = [loader.load_segments([image], seed)[0] for seed in hash_seeds(np.arange(1500))]
    actual = [(*crop[0, 0, :2].tolist(), *crop.shape[:2]) for crop in crops]
    expected = [RandomResizedCrop.get_params(torch.empty(120, 200), [0.2, 1], [3 / 4, 4 / 3]) for _ in crops]
    np.testing.assert_allclose(*np.quantile([actual, expected], [0.25, 0.5, 0.75], axis=1).swapaxes(0, 1), atol=4)


def test_the_frames_of_a_clip_are_augmented_alike():
    loader = ImageLoader(SizingConfig(height=32, width=32), 16, 3, AugmentConfig(**AUGMENTATIONS))
    first, second = loader.load_segments([Frame(make_smooth_image(50, 80))] * 2, seed=1)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_visualization_shows_every_patch(channels):
    loader = ImageLoader(SizingConfig("tiles", tile_size=32, thumbnail=True), 16, channels)
    canvas = np.asarray(draw_sizing_plan(np.full((64, 96), 77, np.uint8), loader))
    between_lines = 31 * 31  # of a tile's 32 x 32 pixels
    assert (canvas == 77).all(2).sum() == 7 * between_lines
