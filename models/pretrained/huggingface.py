"""Import of transformers' ViT, ViTMAE and SigLIP checkpoints, without importing transformers."""

from pathlib import Path
from typing import Any

from ...util.errors import require
from ...util.settings import read_json
from ..config import DecoderConfig, EncoderConfig, Pool
from .files import Json, Weights, is_missing_from_cache
from .source import IMAGENET_MEAN, IMAGENET_STD, CheckpointSpec, NameRules, compute_mlp_ratio, reject_features

# A config.json may leave out what equals its class's default.
VIT_DEFAULTS: Json = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "qkv_bias": True,
}
MAE_DEFAULTS = VIT_DEFAULTS | {
    "decoder_hidden_size": 512,
    "decoder_num_hidden_layers": 8,
    "decoder_num_attention_heads": 16,
    "decoder_intermediate_size": 2048,
    "norm_pix_loss": False,
}
SIGLIP_DEFAULTS = VIT_DEFAULTS | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "vision_use_head": True}

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}

VIT_NAMES: NameRules = {
    r"embeds\.proj": "embeddings.patch_embeddings.projection",
    r"embeds\.cls_token": "embeddings.cls_token",
    r"embeds\.pos_embed": "embeddings.position_embeddings",
    r"encoder\.norm\.": "encoder.layernorm.",
    r"decoder\.(?!mask_token)": "decoder.decoder_",
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
}
STORED_BLOCK_NAMES: NameRules = {
    r"encoder\.blocks": "encoder.encoder.layer",
    r"attn\.qkv": "attention.attention.(query|key|value)",
    r"attn\.proj": "attention.output.dense",
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}
# Since version 5, the modules of transformers have other names than `save_pretrained` writes by default.
MODULE_BLOCK_NAMES: NameRules = {
    r"encoder\.blocks": "encoder.layers",
    r"attn\.qkv": "attention.(q|k|v)_proj",
    r"attn\.proj": "attention.o_proj",
}
SIGLIP_NAMES: NameRules = {
    r"embeds\.proj": "embeddings.patch_embedding",
    r"embeds\.pos_embed": "embeddings.position_embedding.weight",
    r"encoder\.blocks": "encoder.encoder.layers",
    r"encoder\.norm\.": "encoder.post_layernorm.",
    r"norm([12])": r"layer_norm\1",
    r"attn\.qkv": "self_attn.(q|k|v)_proj",
    r"attn\.proj": "self_attn.out_proj",
    r"attn_pool\.latent": "head.probe",
    r"attn_pool\.(q|kv)\.(\w+)": r"head.attention.in_proj_\2.\1",
    r"attn_pool\.proj": "head.attention.out_proj",
    r"attn_pool\.norm": "head.layernorm",
    r"attn_pool\.mlp": "head.mlp",
}


def describe_vit(config: Json, weights: Weights) -> CheckpointSpec:
    """Describe a ViT checkpoint, with or without a classifier."""
    statistics = _read_pixel_statistics(weights.file.parent, [0.5], [0.5])
    encoder = _build_encoder_config(VIT_DEFAULTS | config, "token", statistics)
    ignored_pattern = r"(vit\.)?pooler\.|classifier\."
    return CheckpointSpec(encoder, None, _get_vit_name_rules(weights), ignored_pattern, has_class_position=True)


def describe_vit_mae(config: Json, weights: Weights) -> CheckpointSpec:
    """Describe a ViTMAE checkpoint, with its decoder if it has one."""
    config = MAE_DEFAULTS | config
    decoder = None
    default_statistics = (IMAGENET_MEAN, IMAGENET_STD) if config["num_channels"] == 3 else ([0.5], [0.5])
    encoder = _build_encoder_config(config, "token", _read_pixel_statistics(weights.file.parent, *default_statistics))
    if weights.has_match(r"^decoder\.") or "ViTMAEForPreTraining" in (config.get("architectures") or []):
        target = "normalised" if config["norm_pix_loss"] else "plain"
        decoder = DecoderConfig(**_read_transformer_settings(config, "decoder_"), kind="self", target=target)
    return CheckpointSpec(encoder, decoder, _get_vit_name_rules(weights), r"classifier\.", has_class_position=True)


def describe_siglip(config: Json, weights: Weights) -> CheckpointSpec:
    """Describe the vision tower of a SigLIP checkpoint, and reshape two of its `weights` in place."""
    config = SIGLIP_DEFAULTS | (config.get("vision_config") or {} if config["model_type"] == "siglip" else config)
    pool = "map" if config["vision_use_head"] else "avg"
    encoder = _build_encoder_config(config, pool, _read_pixel_statistics(weights.file.parent, [0.5], [0.5]))
    prefix = _find_prefix(weights, "vision_model.")
    tensors = weights.tensors
    # Two weights have other shapes here than in every other layout.
    if (table := f"{prefix}embeddings.position_embedding.weight") in tensors:
        tensors[table] = tensors[table][None]
    for kind, shape in {"weight": [encoder.dim], "bias": []}.items() if pool == "map" else ():
        name = f"{prefix}head.attention.in_proj_{kind}"
        joined = weights.pop_tensor(name, 3 * encoder.dim, *shape)
        tensors[f"{name}.q"], tensors[f"{name}.kv"] = joined.tensor_split([encoder.dim])
    ignored_pattern = r"text_model\.|logit_(scale|bias)$|classifier\.|.*\.position_ids$"
    names = SIGLIP_NAMES | {r"^encoder\.": prefix}
    return CheckpointSpec(encoder, None, names, ignored_pattern, has_class_position=False)


def _get_vit_name_rules(weights: Weights) -> NameRules:
    """Return the name rules for ViT or ViTMAE, for the version of transformers that wrote `weights`."""
    blocks = MODULE_BLOCK_NAMES if weights.has_match(r"\.q_proj\.") else STORED_BLOCK_NAMES
    # Version 5 renames the decoder's blocks too when it saves, as if they were the encoder's.
    decoder_blocks = "decoder_encoder.layer" if weights.has_match("decoder_encoder") else "decoder_layers"
    return VIT_NAMES | blocks | {"decoder_blocks": decoder_blocks, r"^encoder\.": _find_prefix(weights, "vit.")}


def _find_prefix(weights: Weights, prefix: str) -> str:
    """Return `prefix` if the encoder's weights have it, as in a model with a head, and otherwise an empty string."""
    return prefix if any(name.startswith(prefix) for name in weights.tensors) else ""


def _build_encoder_config(config: Json, pool: Pool, statistics: dict[str, Any]) -> EncoderConfig:
    """Convert a transformers `config`. `statistics` has the keys `mean` and `std`."""
    return EncoderConfig(
        **_read_transformer_settings(config),
        **statistics,
        patch_size=_to_pair(config["patch_size"])[0],
        channels=config["num_channels"],
        class_token=pool == "token",
        pool=pool,
    )


def _read_transformer_settings(config: Json, key_prefix: str = "") -> dict[str, Any]:
    """Return the `TransformerConfig` fields of the encoder, or of the decoder if `key_prefix` is `decoder_`."""
    dim = config[f"{key_prefix}hidden_size"]
    patch = _to_pair(config["patch_size"])
    activation = config["hidden_act"]
    reject_features(
        {
            f"the activation {activation}": activation not in ACTIVATIONS,
            "no qkv bias": not config["qkv_bias"],
            "patches that are not square": patch[0] != patch[1],
            f"{config['num_channels']} channels": config["num_channels"] not in (1, 3),
        }
    )
    return {
        "dim": dim,
        "depth": config[f"{key_prefix}num_hidden_layers"],
        "heads": config[f"{key_prefix}num_attention_heads"],
        "mlp_ratio": compute_mlp_ratio(config[f"{key_prefix}intermediate_size"], dim),
        "position_grid": [side // patch[0] for side in _to_pair(config["image_size"])],
        "antialias": False,
        "activation": ACTIVATIONS[activation],
        "norm_eps": config["layer_norm_eps"],
    }


def _read_pixel_statistics(directory: Path, mean: list[float], std: list[float]) -> dict[str, Any]:
    """Return the image processor's mean and std for pixels in [0, 1]. `mean` and `std` are the defaults."""
    nested = read_json(directory / "processor_config.json").get("image_processor")
    processor = nested or read_json(directory / "preprocessor_config.json")
    require(
        processor or not is_missing_from_cache(directory, "preprocessor_config.json"),
        f"{directory} was cached without preprocessor_config.json, which has the pixel mean and std. "
        "Load the model by its hub name once while online.",
    )
    statistics = {"mean": processor.get("image_mean", mean), "std": processor.get("image_std", std)}
    if not processor.get("do_normalize", True):
        statistics = {"mean": 0.0, "std": 1.0}
    max_value = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    return {
        name: [x / max_value for x in (value if isinstance(value, list) else [value])]
        for name, value in statistics.items()
    }


def _to_pair(size: int | list[int]) -> list[int]:
    """Return [height, width] for a size that may be one number."""
    return size if isinstance(size, list) else [size, size]
