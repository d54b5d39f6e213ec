"""Import of the original MAE's checkpoints: timm's names, a decoder beside them, and no config.

A file holds a state dict, alone or under "model". A JSON file of the same name, such as mae.json beside mae.pth,
supplies what the shapes do not show:

    heads, decoder_heads  needed for a width that `DEFAULT_HEADS` lacks
    norm_pix_loss         default: as in the file's stored `args`, else false
    mean, std             default: ImageNet's, or 0.5 for one channel
"""

import math
import re
from typing import Any

from ...util.errors import require
from ...util.settings import read_json
from ..config import DecoderConfig, EncoderConfig
from .files import Json, Weights
from .source import IMAGENET_MEAN, IMAGENET_STD, CheckpointSpec, NameRules, compute_mlp_ratio, reject_features
from .timm_vit import detect_unsupported_features, get_timm_name_rules

DEFAULT_HEADS = {"": {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}, "decoder_": {512: 16}}
"""The number of heads by width, for the encoder and the decoder: the weights do not show it."""

DECODER_NAMES: NameRules = {r"^decoder\.mask_token": "mask_token", r"^decoder\.": "decoder_"}


def describe_mae(weights: Weights, arguments: Json) -> CheckpointSpec:
    """Describe an original MAE checkpoint from its shapes, its training `arguments` and a JSON file of its name."""
    require(
        weights.has_match(r"^(patch_embed|blocks)\."),
        f"{weights.file} is not laid out like an MAE checkpoint. For any other model, pass its directory.",
    )
    reject_features(detect_unsupported_features(weights))
    settings = arguments | read_json(weights.file.with_suffix(".json"))
    _, channels, _, side = weights.get_shape("patch_embed.proj.weight", 4)
    reject_features({f"{channels} channels": channels not in (1, 3)})
    is_fine_tuned = weights.has_match(r"^fc_norm\.")  # MAE's fine-tuning averages the patches, and only then normalizes
    encoder = EncoderConfig(
        **_read_transformer_settings(weights, settings, ""),
        patch_size=side,
        channels=3 if channels == 3 else 1,
        mean=settings.get("mean") or (IMAGENET_MEAN if channels == 3 else [0.5]),
        std=settings.get("std") or (IMAGENET_STD if channels == 3 else [0.5]),
        class_token=True,
        pool="avg" if is_fine_tuned else "token",
        fc_norm=is_fine_tuned,
    )
    decoder = None
    if weights.has_match(r"^decoder_"):
        target = "normalised" if settings.get("norm_pix_loss") else "plain"
        decoder = DecoderConfig(**_read_transformer_settings(weights, settings, "decoder_"), kind="self", target=target)
    # Some files that were stripped of their decoder still hold its mask token.
    names = get_timm_name_rules(encoder) | DECODER_NAMES
    return CheckpointSpec(encoder, decoder, names, r"head\.|mask_token$", has_class_position=True)


def _read_transformer_settings(weights: Weights, settings: Json, prefix: str) -> dict[str, Any]:
    """Return the `TransformerConfig` fields of the encoder or decoder, whose weight names start with `prefix`."""
    _, position_count, dim = weights.get_shape(f"{prefix}pos_embed", 3)
    hidden_dim, _ = weights.get_shape(f"{prefix}blocks.0.mlp.fc1.weight", 2)
    blocks = {match[1] for name in weights.tensors if (match := re.match(rf"{prefix}blocks\.(\d+)\.", name))}
    heads = settings.get(f"{prefix}heads") or DEFAULT_HEADS[prefix].get(dim)
    require(
        heads,
        f"{weights.file} does not say how many attention heads its {prefix}blocks of width {dim} have. "
        f'Write {{"{prefix}heads": N}} into {weights.file.with_suffix(".json")}.',
    )
    return {
        "dim": dim,
        "depth": len(blocks),
        "heads": heads,
        "mlp_ratio": compute_mlp_ratio(hidden_dim, dim),
        "position_grid": [math.isqrt(position_count - 1)] * 2,
    }
