"""The settings of patches and masks. They are separate from masking.py so that `--help` does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..util.errors import require
from ..util.settings import check_choices

type PatchSize = int | Sequence[int]
"""The side of a square patch, or the height and width of a rectangular one, in pixels."""


def to_patch_shape(patch_size: PatchSize) -> tuple[int, int]:
    """Return the height and width of a patch."""
    return (patch_size[0], patch_size[-1]) if isinstance(patch_size, Sequence) else (patch_size, patch_size)


@dataclass(frozen=True)
class MaskConfig:
    """Which valid patches are hidden from the encoder. At least one patch of each segment stays visible."""

    kind: Literal["random", "span", "block"] = "span"
    """random: single patches. span: consecutive patches of a strip, as in PIXEL. block: rectangles, for images."""
    ratio: float = 0.25
    """Fraction of the valid patches to mask. The count is rounded stochastically, so it holds for short texts too."""
    span_weights: list[float] = field(default_factory=lambda: [2, 2, 2, 2, 1, 1])
    """Relative probabilities of spans of 1, 2, ... patches."""
    block_side: int = 4
    """Maximum side of a block, in patches."""

    def __post_init__(self) -> None:
        check_choices(self, "mask")
        require(0 <= self.ratio < 1, f"mask.ratio must be at least 0 and below 1, not {self.ratio}.")
        require(self.block_side > 0, f"mask.block_side must be above 0, not {self.block_side}.")
        require(
            sum(self.span_weights) > 0 and min(self.span_weights) >= 0,
            f"mask.span_weights needs at least one positive weight and no negative one, not {self.span_weights}.",
        )
