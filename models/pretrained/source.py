"""The description of a checkpoint's format, and the construction of a model from it that accounts for every weight."""

import math
import re
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from ...util.errors import UserError
from ..config import DecoderConfig, EncoderConfig, check_depth
from ..encoder import Encoder
from ..mae import MaskedAutoencoder
from .files import Weights

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

type NameRules = dict[str, str]
"""Regular expressions that turn a name of `MaskedAutoencoder` into the checkpoint's, applied in order.

A result with `(a|b|c)` in it stands for several tensors that are concatenated into one.
"""


class Pretrained(NamedTuple):
    """An imported model."""

    encoder: Encoder
    autoencoder: MaskedAutoencoder | None  # contains `encoder`, if the checkpoint has a decoder


class CheckpointSpec(NamedTuple):
    """The architecture of a checkpoint, and the naming of its weights."""

    encoder: EncoderConfig
    decoder: DecoderConfig | None
    names: NameRules
    ignored_pattern: str  # matches the start of weights outside the encoder and decoder, such as a classifier's
    has_class_position: bool  # whether position tables start with an entry for the class token


def build_pretrained(spec: CheckpointSpec, weights: Weights) -> Pretrained:
    """Build the model that `spec` describes from `weights`, in evaluation mode. Every weight must be used."""
    check_depth(spec.encoder.depth + (spec.decoder.depth if spec.decoder else 0), weights.tensors)
    with torch.device("meta"):  # shapes only, so that no weight can be left random
        encoder = Encoder(spec.encoder)
        autoencoder = spec.decoder and MaskedAutoencoder(encoder, spec.decoder)
    model = autoencoder or nn.ModuleDict({"encoder": encoder})
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    state = {name: _pop_weight(name, shape, spec, weights) for name, shape in shapes.items()}
    weights.check_consumed(spec.ignored_pattern)
    if spec.has_class_position:
        fold_class_positions(state)
    model.load_state_dict(
        {name: state[name].reshape(shape).contiguous() for name, shape in shapes.items()}, assign=True
    )
    model.eval()
    return Pretrained(encoder, autoencoder)


def _pop_weight(name: str, shape: torch.Size, spec: CheckpointSpec, weights: Weights) -> Tensor:
    """Pop the checkpoint's tensors for the model's weight `name`, and return them in the model's axis order."""
    checkpoint_name = name
    for pattern, replacement in spec.names.items():
        checkpoint_name = re.sub(pattern, replacement, checkpoint_name)
    if name.endswith("pos_embed"):
        _, rows, columns, dim = shape
        return weights.pop_tensor(checkpoint_name, 1, spec.has_class_position + rows * columns, dim)[0]
    if name == "encoder.embeds.proj.weight":
        projection = weights.pop_tensor(checkpoint_name, shape[0], spec.encoder.channels, *spec.encoder.patch_shape)
        return rearrange(projection, "d c p q -> d (p q c)")
    if name == "decoder.mask_token":
        return weights.pop_tensor(checkpoint_name, 1, *shape)
    if choice := re.search(r"\((.+)\)", checkpoint_name):
        parts = [checkpoint_name.replace(choice[0], part) for part in choice[1].split("|")]
        return torch.cat([weights.pop_tensor(part, shape[0] // len(parts), *shape[1:]) for part in parts])
    return weights.pop_tensor(checkpoint_name, *shape)


def fold_class_positions(state: dict[str, Tensor]) -> None:
    """Fold the class token's position entry into other weights, leaving pure grids. The outputs do not change."""
    table = state["encoder.embeds.pos_embed"]
    state["encoder.embeds.cls_token"] += table[0]
    state["encoder.embeds.pos_embed"] = table[1:].clone()
    if (table := state.get("decoder.pos_embed")) is not None:
        # The decoder has no class token of its own. So every token gets the entry, and the grid subtracts it again.
        state["decoder.embed.bias"] += table[0]
        state["decoder.mask_token"] += table[0]
        state["decoder.pos_embed"] = table[1:] - table[0]


def compute_mlp_ratio(hidden_dim: int, dim: int) -> float:
    """Return a ratio for which `int(dim * ratio) == hidden_dim`, which rounding can break for the plain quotient."""
    ratio = hidden_dim / dim
    return ratio if int(dim * ratio) == hidden_dim else math.nextafter(ratio, math.inf)


def reject_features(features: dict[str, object]) -> None:
    """Raise a `UserError` that lists the unsupported `features` whose value is true, if there are any."""
    if names := [name for name, is_present in features.items() if is_present]:
        raise UserError(f"inkmae cannot run a model with {', '.join(names)}. Use a plain ViT.")
