"""Padded batches of tiled images, compared with naive padding and with torchtune."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.testing import assert_close

from inkmae.data.images.config import SizingConfig
from inkmae.data.images.loader import ImageLoader
from inkmae.data.images.tiled import build_cross_attention_masks, collate_tiled, get_tile_sizes, load_tiled_input
from inkmae.util.errors import UserError

PER_TILE = 5
SHAPES = st.lists(
    st.tuples(st.integers(1, 6), st.lists(st.integers(1, 4), min_size=1, max_size=3)), min_size=1, max_size=4
)
SIDES = st.sampled_from(["left", "right"])


def make_batch(shapes, dtype=torch.float32):
    """Return a sample for each (text length, tiles of each image)."""
    torch.manual_seed(0)
    return [
        {
            "tokens": torch.randint(1, 99, (text,)).tolist(),
            "labels": torch.randint(1, 99, (text,)).tolist(),
            "encoder_input": {
                "images": [torch.randint(1, 99, (tiles, 3, 2, 4)).to(dtype) for tiles in images],
                "aspect_ratio": [torch.tensor([1, tiles]) for tiles in images],
            },
            "encoder_mask": [torch.rand(text, tiles * PER_TILE) < 0.5 for tiles in images],
        }
        for text, images in shapes
    ]


def pad_and_stack(batch, side, slots, tiles):
    length = max(len(sample["tokens"]) for sample in batch)
    rows = []
    for sample in batch:
        missing = length - len(sample["tokens"])
        text = (missing, 0) if side == "left" else (0, missing)
        images = torch.stack([pad(x, (0,) * 7 + (tiles - len(x),)) for x in sample["encoder_input"]["images"]])
        mask = torch.cat([pad(x, (0, tiles * PER_TILE - x.shape[1])) for x in sample["encoder_mask"]], dim=1)
        rows.append(
            (
                pad(torch.tensor(sample["tokens"]), text, value=-7),
                pad(torch.tensor(sample["labels"]), text, value=-100),
                pad(images, (0,) * 9 + (slots - len(images),)),
                pad(torch.stack(sample["encoder_input"]["aspect_ratio"]), (0, 0, 0, slots - len(images)), value=1),
                pad(mask, (0, slots * tiles * PER_TILE - mask.shape[1], *text)),
            )
        )
    tokens, labels, images, grids, mask = map(torch.stack, zip(*rows, strict=True))
    expected = {"tokens": tokens, "encoder_input": {"images": images, "aspect_ratio": grids}, "encoder_mask": mask}
    return expected if side == "left" else {**expected, "labels": labels}


@given(SHAPES, SIDES, st.booleans(), st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]))
def test_collating_equals_padding_and_stacking(shapes, side, fixed, dtype):
    batch = make_batch(shapes, dtype)
    slots, tiles = (4, 6) if fixed else (max(len(x) for _, x in shapes), max(max(x) for _, x in shapes))
    maxima = {"pad_max_images": slots, "pad_max_tiles": tiles} if fixed else {}
    collated = collate_tiled(batch, padding_idx=-7, pad_direction=side, **maxima)
    assert collated.pop("tile_counts").tolist() == [x + [0] * (slots - len(x)) for _, x in shapes]
    assert_close(collated, pad_and_stack(batch, side, slots, tiles), rtol=0, atol=0)


def test_collating_equals_torchtune():
    collate_torchtune = pytest.importorskip("torchtune.data").padded_collate_tiled_images_and_mask
    for shapes in ([(3, [2]), (5, [4])], [(4, [2, 3]), (2, [4])]):
        for side in ("left", "right"):
            batch, slots = make_batch(shapes), len(shapes[0][1])
            actual, expected = (collate(batch, 3, -1, side, 5) for collate in (collate_tiled, collate_torchtune))
            # torchtune reshapes [batch, images, text, tokens] where it must transpose, which mixes up images and text.
            by_image = expected["encoder_mask"].view(len(batch), slots, -1, 5 * PER_TILE)
            expected["encoder_mask"] = by_image.transpose(1, 2).flatten(2)
            del actual["tile_counts"]
            assert_close(actual, expected, rtol=0, atol=0)


def test_labels_and_images_are_optional_in_a_sample():
    batch = make_batch([(2, []), (3, [1])])
    collated = collate_tiled([{key: value for key, value in sample.items() if key != "labels"} for sample in batch])
    assert "labels" not in collated
    assert not collated["encoder_mask"][0].any() and not get_tile_sizes(collated)[0].any()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"pad_max_tiles": 2}, "pad_max_tiles is 2, but the batch needs 3"),
        ({}, {"pad_max_images": 1}, "pad_max_images is 1, but the batch needs 2"),
        ({}, {"pad_direction": "up"}, "pad_direction"),
        ({"encoder_mask": []}, {}, "Sample 1 has 1 image"),
        ({"encoder_mask": [torch.ones(1, PER_TILE)]}, {}, "Image 0 of sample 1 has a mask"),
        (
            {"encoder_input": {"images": [torch.ones(1, 1, 2, 4)], "aspect_ratio": [(1, 1)]}},
            {},
            "sample 1 has .* tiles",
        ),
    ],
)
def test_mismatched_shapes_are_rejected(change, options, message):
    first, second = make_batch([(4, [2, 3]), (2, [1])])
    with pytest.raises(UserError, match=message):
        collate_tiled([first, second | change], **options)


def test_text_attends_to_the_latest_run_of_images():
    images = [torch.empty(tiles, 1, 1, 1) for tiles in (1, 2, 3)]
    masks = build_cross_attention_masks([5, 9, 9, 5, 5, 9, 5], images, image_token=9, tokens_per_tile=2)
    expected = [[0, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1, 1]]
    assert [mask.T.tolist() for mask in masks] == [
        [rows] * width for rows, width in zip(expected, (2, 4, 6), strict=True)
    ]
    with pytest.raises(UserError, match=r"1 placeholder.* for 3 image"):
        build_cross_attention_masks([9, 5], images, 9, 2)


def test_tile_sizes_count_black_tiles_and_thumbnails_but_no_padding():
    loader = ImageLoader(SizingConfig("tiles", tile_size=32, thumbnail=True), 16, 3)
    square, wide = np.zeros((32, 32), np.uint8), np.zeros((32, 64), np.uint8)
    batch = []
    for images in ([wide, square], [square]):
        tokens, tiled = [9] * len(images) + [5], load_tiled_input(images, loader)
        masks = build_cross_attention_masks(tokens, tiled["images"], 9, 4)
        batch.append({"tokens": tokens, "encoder_input": tiled, "encoder_mask": masks})
    collated = collate_tiled(batch)
    valid_mask = torch.tensor([[[1, 1, 1], [1, 0, 0]], [[1, 0, 0], [0, 0, 0]]])
    assert_close(get_tile_sizes(collated), 32 * torch.stack([valid_mask, valid_mask], dim=-1))
    assert collated["encoder_input"]["aspect_ratio"].tolist() == [[[1, 2], [1, 1]], [[1, 1], [1, 1]]]
    assert collated["encoder_mask"][0, -1].tolist() == valid_mask[0].flatten().repeat_interleave(4).bool().tolist()
    with pytest.raises(UserError, match="different sizes"):
        load_tiled_input([wide, square], ImageLoader(SizingConfig(), 16, 3))
