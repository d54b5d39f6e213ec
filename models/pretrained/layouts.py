"""Selection of the importer for a config.json."""

from collections.abc import Callable

from ...util.errors import UserError
from .files import Json, Weights
from .huggingface import describe_siglip, describe_vit, describe_vit_mae
from .source import CheckpointSpec
from .timm_vit import describe_timm

type DescribeFunction = Callable[[Json, Weights], CheckpointSpec]

MODEL_TYPES: dict[str, DescribeFunction] = {
    "vit": describe_vit,
    "vit_mae": describe_vit_mae,
    "siglip": describe_siglip,
    "siglip_vision_model": describe_siglip,
}


def select_importer(config: Json, location: object) -> DescribeFunction:
    """Return the `describe_*` function for `config`. An unsupported model is rejected without its weights."""
    name = str(config.get("architecture") or config.get("model_type") or "(unnamed)")
    if "architecture" in config:
        from timm.models import is_model_in_modules  # slow to import

        if is_model_in_modules(name, ["vision_transformer", "deit", "naflexvit"]):
            return describe_timm
    elif name in MODEL_TYPES:
        return MODEL_TYPES[name]
    raise UserError(
        f"{location} has the architecture {name}, which inkmae cannot run. "
        f"Use one of timm's plain ViTs, or a transformers model of type {', '.join(MODEL_TYPES)}."
    )
