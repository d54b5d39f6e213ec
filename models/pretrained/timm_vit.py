"""Import of timm's VisionTransformer and NaFlexVit. Their config.json only names an architecture, so timm builds it."""

from typing import Any

import torch
from einops import rearrange
from torch import nn

from ..config import EncoderConfig, check_depth
from ..timm_config import from_timm
from .files import Json, Weights
from .source import IMAGENET_MEAN, IMAGENET_STD, CheckpointSpec, NameRules, compute_mlp_ratio, reject_features

ACTIVATIONS: dict[str, Any] = {"GELU": "gelu", "GELUTanh": "gelu_tanh"}

UNSUPPORTED_WEIGHT_PATTERNS = {
    "LayerScale": r"\.ls\d?\.gamma|\.gamma_1",
    "register tokens": r"^(embeds\.)?(reg_token|register_tokens)",
    "qk-norm": r"\.q_norm\.",
    "pre-norm": r"^norm_pre\.",
    "a distillation token": r"^dist_token",
    "a convolutional stem": r"^patch_embed\.backbone\.",
    "relative position biases": r"rel_pos|relative_position",
}


def describe_timm(config: Json, weights: Weights) -> CheckpointSpec:
    """Describe a timm checkpoint. The names of its weights determine whether it is a NaFlexVit."""
    check_depth((config.get("model_args") or {}).get("depth", 0), weights.tensors)
    if weights.has_match(r"^embeds\."):
        return _describe_naflex(config, weights)
    reject_features(detect_unsupported_features(weights))
    model = _build_meta_model(config, naflex=False)
    block, patch = model.blocks[0], model.patch_embed
    reject_features({f"blocks of type {type(block).__name__}": type(block).__name__ != "Block"})
    reject_features(
        {
            f"an MLP of type {type(block.mlp).__name__}": type(block.mlp).__name__ != "Mlp",
            f"norms of type {type(block.norm1).__name__}": not isinstance(block.norm1, nn.LayerNorm),
            "no position table": model.pos_embed is None,
        }
    )
    settings = _read_shared_settings(model, config, patch.patch_size, patch.proj.in_channels)
    encoder = EncoderConfig(**settings, position_grid=list(patch.grid_size), norm_eps=block.norm1.eps)
    has_class_position = model.has_class_token and not model.no_embed_class
    return CheckpointSpec(encoder, None, get_timm_name_rules(encoder), r"head\.", has_class_position)


def _describe_naflex(config: Json, weights: Weights) -> CheckpointSpec:
    """Describe a NaFlexVit, such as an inkmae model that timm saved again, and convert `weights` in place."""
    arguments = config.get("model_args") or {}
    model = _build_meta_model(config, naflex=True)
    block, embeds = model.blocks[0], model.embeds
    has_table = embeds.pos_embed_type != "none"
    rope_arguments = {name for name in arguments if name.startswith("rope_")} - {"rope_temperature"}
    has_axial_rope = rope_arguments == {"rope_type"} and arguments["rope_type"] == "axial"
    resize = embeds.pos_embed_type, embeds.pos_embed_interp_mode
    resize_options = embeds.pos_embed_ar_preserving, embeds.pos_embed_align_corners, embeds.pos_embed_use_grid_sample
    norm_name = type(block.norm1).__name__
    reject_features(
        {
            f"norms of type {norm_name}": not isinstance(block.norm1, nn.LayerNorm) and norm_name != "RmsNorm",
            "no position table or axial RoPE": not has_table and not has_axial_rope,
            "both a position table and RoPE": has_table and model.rope is not None,
            "a position table without plain bicubic resizing": has_table
            and (resize != ("learned", "bicubic") or any(resize_options)),
        }
    )
    encoder = EncoderConfig(
        **_read_shared_settings(model, config, embeds.patch_size, embeds.in_chans),
        position_grid=weights.get_shape("embeds.pos_embed", 4)[1:3] if has_table else None,
        antialias=embeds.pos_embed_antialias,
        rope_temperature=arguments.get("rope_temperature", EncoderConfig.rope_temperature),
        norm_eps=block.norm1.eps / (arguments.get("init_values") or 1) ** 2,  # inverts `compute_residual_scale`
        norm="rms" if norm_name == "RmsNorm" else "layer",
        qk_norm=weights.has_match(r"\.q_norm\."),
    )
    tensors = weights.tensors = from_timm(weights.tensors, encoder)
    reject_features(detect_unsupported_features(weights) | {"qk-norm": False})
    # These two weights get the shapes that they have in a VisionTransformer.
    if has_table:
        tensors["embeds.pos_embed"] = tensors["embeds.pos_embed"].flatten(1, 2)
    if embeds.is_linear:
        pattern = f"d {'(p q c)' if embeds.channels_last else '(c p q)'} -> d c p q"
        projection = tensors["embeds.proj.weight"]
        tensors["embeds.proj.weight"] = rearrange(projection, pattern, c=encoder.channels, p=encoder.patch_shape[0])
    return CheckpointSpec(encoder, None, {r"^encoder\.": ""}, r"head\.", has_class_position=False)


def _read_shared_settings(model: Any, config: Json, patch_size: tuple[int, int], channels: int) -> Json:
    """Return the `EncoderConfig` fields that both of timm's classes expose in the same way."""
    data_config = config.get("pretrained_cfg", config)  # old configs are flat
    block = model.blocks[0]
    activation = type(block.mlp.act).__name__
    is_swiglu = type(block.mlp).__name__ == "GluMlp" and activation == "SiLU" and not block.mlp.gate_last
    heads = block.attn.num_heads
    reject_features(
        {
            f"the activation {activation}": activation not in ACTIVATIONS and not is_swiglu,
            f'"{model.global_pool}" pooling': model.global_pool not in ("token", "avg", "map", ""),
            "a class token that is pooled with the patches": model.has_class_token and model.pool_include_prefix,
            "a different number of heads in its pooling": getattr(model.attn_pool, "num_heads", heads) != heads,
            "no qkv bias": getattr(block.attn.qkv, "bias", None) is None,
            f"{channels} channels": channels not in (1, 3),
        }
    )
    return {
        "dim": model.embed_dim,
        "depth": len(model.blocks),
        "heads": heads,
        "mlp_ratio": compute_mlp_ratio(block.mlp.fc2.in_features, model.embed_dim),
        "activation": "swiglu" if is_swiglu else ACTIVATIONS[activation],
        "patch_size": list(patch_size),
        "channels": channels,
        "mean": list(data_config.get("mean", IMAGENET_MEAN)),
        "std": list(data_config.get("std", IMAGENET_STD)),
        "class_token": model.has_class_token,
        "pool": model.global_pool or ("token" if model.has_class_token else "avg"),
        "fc_norm": not isinstance(model.fc_norm, nn.Identity),
    }


def _build_meta_model(config: Json, naflex: bool) -> Any:
    """Build timm's model on the meta device. `naflex` selects the class, for architectures that timm has in both."""
    from timm.models import is_model_in_modules, model_entrypoint  # slow to import

    data_config = config.get("pretrained_cfg", config)
    arguments = {}
    if size := data_config.get("input_size"):
        arguments = {"in_chans": size[0]} | ({"img_size": size[1:]} if data_config.get("fixed_input_size") else {})
    arguments |= (config.get("model_args") or {}) | {"weight_init": "" if naflex else "skip", "device": "meta"}
    if is_model_in_modules(config["architecture"], ["vision_transformer"]):
        arguments["use_naflex"] = naflex
    with torch.device("meta"):
        return model_entrypoint(config["architecture"])(pretrained=False, **arguments)


def detect_unsupported_features(weights: Weights) -> dict[str, object]:
    """Return, for each ViT variation that shows in the names of weights, whether `weights` has it."""
    return {feature: weights.has_match(pattern) for feature, pattern in UNSUPPORTED_WEIGHT_PATTERNS.items()}


def get_timm_name_rules(encoder: EncoderConfig) -> NameRules:
    """Return the rules that map the encoder's weight names to those of timm's VisionTransformer."""
    return {
        r"^encoder\.norm": "fc_norm" if encoder.fc_norm else "norm",
        r"^encoder\.embeds\.proj": "patch_embed.proj",
        r"^encoder\.(embeds\.)?": "",
    }
