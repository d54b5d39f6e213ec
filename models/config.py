"""Settings of the encoder and the decoder."""

import math
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Literal

from ..data.config import to_patch_shape
from ..util.errors import require
from ..util.settings import check_choices

Pool = Literal["avg", "token", "map"]
TIMM_EPS = 1e-6
"""The epsilon of timm's norms, which its config cannot set."""


@dataclass(frozen=True)
class TransformerConfig:
    """The architecture of a stack of blocks. A `Block` and an `Attention` are built from it."""

    dim: int = 768
    """Width of a token."""
    depth: int = 12
    """Number of blocks."""
    heads: int = 12
    """Number of attention heads."""
    mlp_ratio: float = 4.0
    """Hidden width of the MLP, as a multiple of dim."""
    rope_temperature: float = 10000.0
    """Base of the rotary frequencies."""
    position_grid: list[int] | None = None
    """Rows and columns of a learned position table, used instead of RoPE. Imported checkpoints have one."""
    antialias: bool = True
    """Antialias when the learned table is resized to an image's grid."""
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    """Activation of the MLP. swiglu has a third matrix, so mlp_ratio 2.67 gives it as many parameters as 4 does."""
    norm_eps: float = TIMM_EPS
    """Epsilon of the norms."""
    norm: Literal["layer", "rms"] = field(default="layer", kw_only=True)
    """LayerNorm or RMSNorm."""
    qk_norm: bool = field(default=False, kw_only=True)
    """Also normalize the queries and keys of each head."""
    block: str = field(default="standard", kw_only=True)
    """The name of the block: standard, or that of a subclass of Block that your program defines."""

    def check_settings(self, section: str) -> None:
        """Raise `UserError` for an invalid setting, which the message names as part of `section`."""
        check_choices(self, section)
        for setting in ("dim", "depth", "heads", "mlp_ratio", "rope_temperature", "norm_eps"):
            require(getattr(self, setting) > 0, f"{section}.{setting} must be above 0, not {getattr(self, setting)}.")
        multiple = self.heads * (1 if self.position_grid else 4)  # RoPE rotates channel pairs by row and by column
        require(
            self.dim % multiple == 0,
            f"{section}.dim ({self.dim}) must be a multiple of {multiple} when {section}.heads is {self.heads}.",
        )
        require(
            self.position_grid is None or (len(self.position_grid) == 2 and min(self.position_grid) > 0),
            f"{section}.position_grid must be [rows, columns], not {self.position_grid}.",
        )


@dataclass(frozen=True)
class EncoderConfig(TransformerConfig):
    """The architecture of the encoder."""

    patch_size: int | list[int] = 16
    """Height and width of a patch in pixels. One number is a square."""
    channels: Literal[1, 3] = 1
    """1 for grayscale, 3 for RGB."""
    mean: list[float] = field(default_factory=lambda: [0.5])
    """Subtracted from pixels in [0, 1]: one number, or one per channel."""
    std: list[float] = field(default_factory=lambda: [0.5])
    """Pixels are then divided by this."""
    class_token: bool = False
    """Prepend a learned token to each segment."""
    pool: Pool = "avg"
    """How tokens are pooled into one vector: their mean, the class token, or attention pooling."""
    fc_norm: bool = False
    """Apply the final norm to the pooled vector instead of the tokens, as MAE's fine-tuned models do."""

    def __post_init__(self) -> None:
        self.check_settings("encoder")
        sides = list(self.patch_size) if isinstance(self.patch_size, list | tuple) else [self.patch_size]
        require(
            len(sides) in (1, 2) and min(sides) > 1,
            f"encoder.patch_size must be one number or a height and a width, each above 1, not {self.patch_size}.",
        )
        object.__setattr__(self, "patch_size", sides if len(set(sides)) > 1 else sides[0])  # one form for each shape
        require(self.class_token or self.pool != "token", "encoder.pool token needs --encoder.class_token true.")
        require(self.pool != "map" or self.norm_eps == TIMM_EPS, "encoder.pool map needs encoder.norm_eps 1e-6.")
        require(
            {len(self.mean), len(self.std)} <= {1, self.channels} and min(self.std) > 0,
            f"encoder.mean and encoder.std need 1 or {self.channels} numbers each, and std must be above 0.",
        )

    @property
    def patch_shape(self) -> tuple[int, int]:
        """The height and width of a patch in pixels."""
        return to_patch_shape(self.patch_size)

    @property
    def patch_dim(self) -> int:
        """The number of values in a flattened patch."""
        return math.prod(self.patch_shape) * self.channels


@dataclass(frozen=True)
class DecoderConfig(TransformerConfig):
    """The architecture of the decoder, which predicts the masked patches during pretraining."""

    dim: int = 512
    """Width of a token."""
    depth: int = 2
    """Number of blocks."""
    heads: int = 8
    """Number of attention heads."""
    kind: Literal["cross", "self"] = "cross"
    """cross: masked positions attend to the visible ones. self: MAE's decoder, with attention among all positions."""
    target: Literal["normalised", "plain"] = "normalised"
    """Predict each patch standardized by its own mean and variance, or its pixels as the encoder receives them."""

    def __post_init__(self) -> None:
        self.check_settings("decoder")
        require(self.kind == "self" or not self.position_grid, "decoder.position_grid needs --decoder.kind self.")


def check_depth(depth: int, weights: Sized) -> None:
    """Reject a stored `depth` that `weights` cannot match, before time and memory are spent on building the blocks."""
    require(
        depth <= len(weights), f"the config specifies {depth:,} blocks, but there are only {len(weights):,} tensors."
    )
