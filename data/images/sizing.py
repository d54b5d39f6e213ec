"""The sizing strategies. They plan from sizes and a patch budget alone, so patch counts are known before decoding."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from math import ceil, floor, lcm, prod, sqrt
from typing import NamedTuple

from ...util.errors import UserError
from ..config import PatchSize, to_patch_shape
from .config import SizingConfig

type Size = tuple[int, int]
"""Height and width, or rows and columns."""

TILED_STRATEGIES = ("tiles", "masked_tiles", "matched")
TILE_LIMITS = (12, 8, 6, 4, 2)
"""The lower values of `max_tiles` that are tried in turn when a sample exceeds its budget."""
SUFFICIENT_AREA_FRACTION = 0.6
"""`grid_choice="area"` does not prefer a grid for keeping more than this fraction of an image's pixels."""


class FrameSize(NamedTuple):
    """The size of a video frame, which is resized to the fixed size under every strategy."""

    height: int
    width: int


class ResizePlan(NamedTuple):
    """How one image becomes segments: resize it to `size`, split it into `grid` tiles, and add a thumbnail, if any."""

    size: Size
    grid: Size = (1, 1)
    thumbnail: Size | None = None

    @property
    def tile(self) -> Size:
        """The height and width of a tile."""
        return self.size[0] // self.grid[0], self.size[1] // self.grid[1]

    def count_patches(self, patch_size: PatchSize) -> int:
        """Return the patch count of all tiles and the thumbnail."""
        patch_shape = to_patch_shape(patch_size)
        thumbnail_patches = _count_patches(self.thumbnail, patch_shape) if self.thumbnail else 0
        return prod(self.grid) * _count_patches(self.tile, patch_shape) + thumbnail_patches


def plan_resizing(
    sizes: Sequence[Size], config: SizingConfig, patch_size: PatchSize, budget: int, grid_offsets: Sequence[Size] = ()
) -> list[ResizePlan]:
    """Return a plan for each image or frame of one sample.

    Args:
        sizes: The height and width of each image.
        config: The strategy and its settings.
        patch_size: The side of a patch, or its height and width, in pixels.
        budget: The maximum patch count of all plans together.
        grid_offsets: The rows and columns to add to each image's grid of tiles, where the limits allow.
    """
    patch_shape = to_patch_shape(patch_size)
    fixed_size = config.height, config.width
    plans = [ResizePlan(fixed_size)] * len(sizes)
    flexible = [i for i, size in enumerate(sizes) if config.strategy != "fixed" and not isinstance(size, FrameSize)]
    fixed_patches = (len(sizes) - len(flexible)) * _count_patches(fixed_size, patch_shape)
    min_patches = _get_min_patches(config, patch_shape)
    if budget < (required := fixed_patches + min_patches * len(flexible)):
        raise UserError(
            f"{len(sizes)} image(s) need at least {required} patches with --sizing.strategy {config.strategy}, but the "
            f"budget is {budget}. Raise --sizing.max_patches, or choose smaller sizes or fewer images."
        )

    sizes = [sizes[i] for i in flexible]
    budget -= fixed_patches
    if config.strategy in TILED_STRATEGIES:
        grid_offsets = [grid_offsets[i] if grid_offsets else (0, 0) for i in flexible]
        flexible_plans = _plan_tiled(sizes, config, patch_shape, budget, grid_offsets)
    else:
        plan_image = {"dynamic": _plan_dynamic, "line": _plan_line}.get(config.strategy, _plan_native)
        flexible_plans = [plan_image(size, config, patch_shape, budget) for size in sizes]
        if len(sizes) > 1:
            budgets = allocate_budget([plan.count_patches(patch_shape) for plan in flexible_plans], budget, min_patches)
            flexible_plans = [plan_image(size, config, patch_shape, budgets[i]) for i, size in enumerate(sizes)]
    for i, plan in zip(flexible, flexible_plans, strict=True):
        plans[i] = plan
    return plans


def allocate_budget(requests: Sequence[int], budget: int, minimum: int) -> list[int]:
    """Scale `requests` down proportionally until their sum is within `budget`, but none below `minimum`."""
    allocations = [max(request, minimum) for request in requests]
    total = sum(allocations)
    if total > budget:
        for i, request in sorted(enumerate(allocations), key=lambda pair: pair[1]):  # those at `minimum` come first
            allocations[i] = max(minimum, request * budget // total)
            budget -= allocations[i]
            total -= request
    return allocations


def choose_grid(size: Size, config: SizingConfig, max_tiles: int) -> Size:
    """Return the rows and columns of `config.min_tiles` to `max_tiles` tiles that fit an image of `size` best."""
    aspect_ratio = size[1] / size[0]
    area_in_tiles = prod(size) / config.tile_size**2

    def score_aspect(grid: Size) -> tuple[float, int]:
        """A tie goes to the largest grid that the image covers more than half of, or else to the first."""
        return -abs(aspect_ratio - grid[1] / grid[0]), prod(grid) if area_in_tiles > prod(grid) / 2 else 0

    def score_area(grid: Size) -> float:
        stretch = grid[1] / grid[0] / aspect_ratio
        return min(prod(grid) / area_in_tiles, SUFFICIENT_AREA_FRACTION) * min(stretch, 1 / stretch)

    score = score_aspect if config.grid_choice == "aspect" else score_area
    return max(_list_grids(config.min_tiles, max_tiles), key=score)


@cache
def _list_grids(min_tiles: int, max_tiles: int) -> list[Size]:
    """Return all grids of `min_tiles` to `max_tiles` tiles, by ascending tile count."""
    grids = [(rows, columns) for columns in range(1, max_tiles + 1) for rows in range(1, max_tiles // columns + 1)]
    return sorted((grid for grid in grids if prod(grid) >= min_tiles), key=prod)


def _get_min_patches(config: SizingConfig, patch_shape: Size) -> int:
    """Return the smallest budget within which every image has a plan."""
    if config.strategy in ("native", "fixed", "line"):
        return 1
    if (config.strategy in TILED_STRATEGIES or config.thumbnail) and config.tile_size % lcm(*patch_shape):
        raise UserError(
            f"--sizing.tile_size is {config.tile_size}. Choose a multiple of {lcm(*patch_shape)}, the patch size."
        )
    tile_patches = config.tile_size**2 // prod(patch_shape)
    if config.strategy in TILED_STRATEGIES:
        return tile_patches * (config.min_tiles + (config.thumbnail and config.min_tiles > 1))
    return max(config.min_patches, config.multiple**2) + tile_patches * config.thumbnail


def _plan_native(size: Size, _: SizingConfig, patch_shape: Size, budget: int) -> ResizePlan:
    """Keep the size if it is within `budget`, or else choose the largest scale whose whole patches are."""
    if _count_patches(size, patch_shape) <= budget:
        return ResizePlan(size)
    unit = max(patch_shape)
    short, long = sorted(side * (unit / patch_side) for side, patch_side in zip(size, patch_shape, strict=True))
    short_patches = sqrt(budget * short / long)  # along the short side, before rounding
    candidates = max(1, floor(short_patches)), ceil(short_patches)
    scale = unit * max(min(count / short, budget // count / long) for count in candidates)
    return ResizePlan((max(1, round(size[0] * scale)), max(1, round(size[1] * scale))))


def _plan_line(size: Size, _: SizingConfig, patch_shape: Size, budget: int) -> ResizePlan:
    """Keep a strip of `size`, which is one patch high already, and compress its width if it exceeds `budget`."""
    return ResizePlan((patch_shape[0], min(size[1], budget * patch_shape[1])))


def _plan_tiled(
    sizes: list[Size], config: SizingConfig, patch_shape: Size, budget: int, grid_offsets: list[Size]
) -> list[ResizePlan]:
    """Choose grids under the highest tile limit at which the sample is within `budget`. `min_tiles` always is."""

    def plan_image(size: Size, offset: Size, max_tiles: int) -> ResizePlan:
        side = config.tile_size
        grid = choose_grid(size, config, max_tiles)
        if (jittered := (grid[0] + offset[0], grid[1] + offset[1])) in _list_grids(config.min_tiles, max_tiles):
            grid = jittered
        thumbnail = (side, side) if config.thumbnail and grid != (1, 1) else None
        return ResizePlan((grid[0] * side, grid[1] * side), (1, 1) if config.strategy == "matched" else grid, thumbnail)

    limits = config.max_tiles, *(n for n in TILE_LIMITS if config.min_tiles < n < config.max_tiles), config.min_tiles
    attempts = ([plan_image(*image, limit) for image in zip(sizes, grid_offsets, strict=True)] for limit in limits)
    return next(plans for plans in attempts if sum(plan.count_patches(patch_shape) for plan in plans) <= budget)


def _plan_dynamic(size: Size, config: SizingConfig, patch_shape: Size, budget: int) -> ResizePlan:
    """Stretch the image to whole patches, and add a thumbnail if that is enabled and the result is small."""
    rows, columns = _choose_patch_grid(size, config, patch_shape, budget)
    thumbnail = (config.tile_size, config.tile_size)
    thumbnail_patches = _count_patches(thumbnail, patch_shape)
    if not config.thumbnail or rows * columns >= config.thumbnail_share * thumbnail_patches:
        return ResizePlan((rows * patch_shape[0], columns * patch_shape[1]))
    if rows * columns + thumbnail_patches > budget:
        rows, columns = _choose_patch_grid(size, config, patch_shape, budget - thumbnail_patches)
    return ResizePlan((rows * patch_shape[0], columns * patch_shape[1]), thumbnail=thumbnail)


def _choose_patch_grid(size: Size, config: SizingConfig, patch_shape: Size, budget: int) -> Size:
    """Return the grid of patches that `config` specifies, or else the largest one of that shape within `budget`."""
    grid = (ceil(size[0] / patch_shape[0]), ceil(size[1] / patch_shape[1]))
    step = config.multiple
    side_scales = [ceil(config.min_side / side) / count for side, count in zip(patch_shape, grid, strict=True)]
    min_scale = max(sqrt(config.min_patches / prod(grid)), *side_scales)
    scale = max(config.max_upscale, min_scale)
    rows, columns = (step * ceil(round(side * scale / step, 9)) for side in grid)
    if rows * columns <= budget:
        return rows, columns

    scale = min(scale, sqrt(budget / prod(grid)))
    max_steps = budget // step**2  # of the long side, if the short side is one step
    options = [
        [step * min(max(1, to_int(side * scale / step)), max_steps) for to_int in (floor, ceil)] for side in grid
    ]
    return max((option for option in product(options[0], options[1]) if prod(option) <= budget), key=prod)


def _count_patches(size: Size, patch_shape: Size) -> int:
    """Return the number of patches that cover an image of `size`."""
    return ceil(size[0] / patch_shape[0]) * ceil(size[1] / patch_shape[1])
