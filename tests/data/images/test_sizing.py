"""The sizing strategies and their patch budgets."""

from math import ceil

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inkmae.data.images.config import AugmentConfig, SizingConfig
from inkmae.data.images.loader import Frame, ImageLoader
from inkmae.data.images.sizing import ResizePlan, allocate_budget, choose_grid, plan_resizing
from inkmae.util.errors import UserError

STRATEGIES = ["native", "fixed", "tiles", "dynamic", "matched", "masked_tiles"]
EXTREMES = [(1, 1), (16, 20_000), (20_000, 16), (8000, 8000)]


def generate_sizes(side):
    return st.one_of(
        st.tuples(st.integers(1, side), st.integers(1, side)),
        st.tuples(st.integers(1, 16), st.integers(1, 20_000)),
        st.tuples(st.integers(1, 20_000), st.integers(1, 16)),
    )


def generate_configs(strategy):
    return st.builds(
        SizingConfig,
        strategy=st.just(strategy),
        max_patches=st.integers(120, 600),
        height=st.integers(1, 64),
        width=st.integers(1, 64),
        tile_size=st.sampled_from([16, 48]),
        min_tiles=st.integers(1, 3),
        max_tiles=st.integers(3, 20),
        grid_choice=st.sampled_from(["aspect", "area"]),
        thumbnail=st.booleans(),
        max_upscale=st.floats(1, 3),
        min_patches=st.integers(1, 20),
        min_side=st.integers(1, 100),
        multiple=st.sampled_from([1, 2, 4]),
    )


def get_min_budget(config):
    """Return the patch count that one image needs with 16 px patches, according to the manual."""
    tile = (config.tile_size // 16) ** 2
    return {
        "native": 1,
        "fixed": ceil(config.height / 16) * ceil(config.width / 16),
        "dynamic": max(config.min_patches, config.multiple**2) + (tile if config.thumbnail else 0),
    }.get(config.strategy, tile * (config.min_tiles + (1 if config.thumbnail and config.min_tiles > 1 else 0)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=60)
@given(data=st.data(), sample=st.lists(generate_sizes(8000) | st.sampled_from(EXTREMES), min_size=1, max_size=4))
def test_every_feasible_budget_is_kept_and_every_other_rejected(strategy, data, sample):
    config = data.draw(generate_configs(strategy))
    min_budget = len(sample) * get_min_budget(config)
    for budget in (
        min_budget,
        min_budget + data.draw(st.integers(1, 50)),
        min_budget + data.draw(st.integers(1, 300_000)),
    ):
        patch_counts = [plan.count_patches(16) for plan in plan_resizing(sample, config, 16, budget)]
        assert len(patch_counts) == len(sample) and min(patch_counts) >= 1 and sum(patch_counts) <= budget
    with pytest.raises(UserError, match=f"at least {min_budget} patches.*max_patches"):
        plan_resizing(sample, config, 16, min_budget - 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=15)
@given(
    data=st.data(),
    sample=st.lists(generate_sizes(400), min_size=1, max_size=3),
    seed=st.none() | st.integers(0, 2**64 - 1),
)
def test_predicted_count_equals_the_loaded_count(strategy, data, sample, seed):
    augment = AugmentConfig(crop_scale=0.2, flip=True, resolution_jitter=0.5, grid_jitter=0.5)
    loader = ImageLoader(data.draw(generate_configs(strategy)), 16, 1, augment)
    patches = loader.load_patches([[np.zeros(size, np.uint8) for size in sample]], [seed])
    assert (
        len(patches.pixels)
        == patches.grids.prod(1).sum()
        == loader.count_patches(sample, seed)
        <= loader.sizing.max_patches
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_predicted_count_equals_the_loaded_count_at_the_extremes(strategy):
    loader = ImageLoader(SizingConfig(strategy, max_patches=200, tile_size=32, thumbnail=True), 16, 1)
    for size in EXTREMES:
        assert len(loader.load_patches([[np.zeros(size, np.uint8)]]).pixels) == loader.count_patches([size]) <= 200


@given(generate_sizes(8000), st.integers(1, 5000))
@example((31, 20_000), 700)
def test_native_shrinks_no_more_than_it_must(size, budget):
    [shrunk] = plan_resizing([size], SizingConfig(), 16, budget)
    grids = ((rows, budget // rows) for rows in range(1, budget + 1))
    scale = min(1, max(min(16 * rows / size[0], 16 * columns / size[1]) for rows, columns in grids))
    assert shrunk.size == pytest.approx([max(1, scale * side) for side in size], abs=0.501)


@pytest.mark.parametrize(
    ("width", "height", "columns", "rows"),
    [(800, 600, 4, 3), (448, 448, 1, 1), (2000, 2000, 3, 3), (1920, 1080, 4, 2), (300, 3000, 1, 10)],
)
def test_grid_choice_matches_known_values(width, height, columns, rows):
    assert choose_grid((height, width), SizingConfig(tile_size=448), 12) == (rows, columns)


def test_grid_choice_agrees_with_transformers():
    oracle = pytest.importorskip("transformers.models.got_ocr2.image_processing_got_ocr2").get_optimal_tiled_canvas
    generator = np.random.default_rng(0)
    for height, width, min_tiles, max_tiles in generator.integers((1, 1, 1, 4), (30, 30, 4, 13), (2000, 4)).tolist():
        size = 100 * height, 100 * width  # round sizes, for many ties
        chosen = choose_grid(size, SizingConfig(tile_size=448, min_tiles=min_tiles), max_tiles)
        assert chosen[::-1] == oracle(size, (448, 448), min_tiles, max_tiles)


def test_area_choice_trades_shape_for_resolution():
    by_aspect, by_area = SizingConfig(tile_size=448), SizingConfig(tile_size=448, grid_choice="area")
    assert [choose_grid((3000, 4500), config, 12) for config in (by_aspect, by_area)] == [(2, 3), (3, 4)]
    assert choose_grid((448, 448), by_area, 12) == (1, 1)


def test_the_tile_limit_decreases_until_the_sample_fits():
    config, strips = SizingConfig("tiles", tile_size=16), [(16, 1600)] * 2
    columns = [plan_resizing(strips, config, 16, budget)[0].grid[1] for budget in (24, 23, 15, 11, 7, 3)]
    assert columns == [12, 8, 6, 4, 2, 1]


def test_a_thumbnail_comes_with_several_tiles_only():
    config = SizingConfig("tiles", tile_size=32, thumbnail=True)
    assert plan_resizing([(32, 32), (32, 64)], config, 16, 99) == [
        ResizePlan((32, 32)),
        ResizePlan((32, 64), (1, 2), (32, 32)),
    ]


@pytest.mark.parametrize(
    ("size", "options", "budget", "expected"),
    [
        ((33, 70), {}, 100, ResizePlan((48, 80))),
        ((320, 640), {}, 50, ResizePlan((80, 160))),
        ((32, 64), {"max_upscale": 2}, 100, ResizePlan((64, 128))),
        ((32, 64), {"max_upscale": 9}, 72, ResizePlan((96, 192))),
        ((16, 16), {"min_patches": 16}, 100, ResizePlan((64, 64))),
        ((16, 64), {"min_side": 48}, 100, ResizePlan((48, 192))),
        ((16, 64), {"min_side": 48}, 16, ResizePlan((32, 128))),
        ((48, 80), {"multiple": 2}, 24, ResizePlan((64, 96))),
        ((48, 80), {"multiple": 2}, 11, ResizePlan((32, 64))),
        ((32, 32), {"thumbnail": True, "tile_size": 64}, 100, ResizePlan((32, 32), thumbnail=(64, 64))),
        ((64, 64), {"thumbnail": True, "tile_size": 64}, 100, ResizePlan((64, 64))),
    ],
)
def test_dynamic_plans_match_known_values(size, options, budget, expected):
    assert plan_resizing([size], SizingConfig("dynamic", **options), 16, budget) == [expected]


def test_allocations_are_proportional_above_the_minimum():
    assert allocate_budget([100, 300], 40, 1) == [10, 30]
    assert allocate_budget([600, 2, 300], 100, 10) == [60, 10, 30]
    assert allocate_budget([5, 7], 100, 1) == [5, 7]


def test_frames_get_the_fixed_size_and_images_the_rest():
    loader = ImageLoader(SizingConfig(max_patches=28, height=32, width=32), 16, 1)
    image = np.zeros((160, 160), np.uint8)
    sample = [Frame(image), image, Frame(image), Frame(image)]
    assert loader.load_patches([sample]).grids.tolist() == [[2, 2], [4, 4], [2, 2], [2, 2]]
    assert loader.count_patches([loader.read_size(one) for one in sample]) == 28


@pytest.mark.parametrize(
    ("make", "flag"),
    [
        (lambda: SizingConfig(max_patches=0), "sizing.max_patches"),
        (lambda: SizingConfig(min_tiles=5, max_tiles=4), "sizing.max_tiles"),
        (lambda: AugmentConfig(crop_scale=0), "augment.crop_scale"),
        (lambda: ImageLoader(SizingConfig("tiles", tile_size=100), 16, 3), "sizing.tile_size"),
        (lambda: ImageLoader(SizingConfig("fixed", max_patches=195), 16, 3), "sizing.max_patches"),
    ],
)
def test_invalid_settings_name_their_flag(make, flag):
    with pytest.raises(UserError, match=flag):
        make()
