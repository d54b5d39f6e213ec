"""Resolution of the pretraining config from a name or file and the user's overrides."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...configs import list_recipe_names
from ...data.config import to_patch_shape
from ...data.datasets import is_image_source
from ...inference.autoencoder import read_model_configs
from ...inference.migrations import select_changed_defaults
from ...inference.serialization import is_distilled_model, read_preprocessing
from ...util.errors import UserError, require
from ...util.parsing import normalize_settings
from ...util.settings import flatten_settings
from .. import demo, run_directory
from ..resolve import Settings, build_config, read_config, reject_ineffective_settings, select_requested_augmentation
from .config import PretrainConfig

DEFAULT_BATCH_PATCHES = 4096
MAX_DISTILLED_LR = 1e-3
"""For continuing a distilled model. The learning rates of the named configs suit random weights."""
DEFAULT_ANCHOR_WEIGHT = 1.0


def pretrain_config[Config: PretrainConfig](
    config: str | os.PathLike | PretrainConfig | None = None,
    config_class: type[Config] = PretrainConfig,
    **settings: Any,
) -> Config:
    """Return the frozen config that `inkmae.pretrain` runs with the same arguments.

    Args:
        config: A named config, a YAML file or a config object. Default: "tiny" with `data`, and otherwise "demo".
        config_class: A dataclass that extends `PretrainConfig` with settings of your own.
        **settings: Overrides, named as the flags are. A section such as `encoder` takes a dict or its dataclass.
    """
    overrides = normalize_settings(config_class, settings)
    name, from_file = read_config(config_class, config or ("tiny" if "data" in overrides else "demo"), overrides)
    is_named = name in list_recipe_names()
    requested = from_file | overrides
    require(requested.get("data"), "there is nothing to train on. Pass --data PATH.")
    modalities = {detect_modality(item, requested.get("corpus.column")) for item in requested["data"]}
    implied: Settings = {"output": f"runs/{Path(name or 'pretrain').stem}"}
    implied |= {"encoder.channels": 3} if "images" in modalities and requested.get("sizing.strategy") != "line" else {}
    directory = Path(requested.get("output") or implied["output"]).expanduser()
    saved = {} if requested.get("overwrite") else run_directory.read_saved_settings(directory) or {}
    if saved and run_directory.is_from_earlier_release(directory):
        implied |= select_changed_defaults(saved)
    shape = {}
    if init := requested.get("init"):
        require(isinstance(init, str), "init must be a model's name or directory. Save the model with inkmae.save.")
        implied |= flatten_settings(
            read_preprocessing(init)
        )  # a model keeps the preprocessing that it was trained with
        if is_named:
            from_file = {key: value for key, value in from_file.items() if not key.startswith("render.")}
        if is_distilled_model(init):
            has_teacher = requested.get("teacher.model") or requested.get("words.model")
            implied["anchor_weight"] = 0.0 if has_teacher or modalities == {"images"} else DEFAULT_ANCHOR_WEIGHT
        shape = read_model_shape(init, overrides)
    layers = implied | link_patch_size(from_file) | link_patch_size(overrides) | shape
    resolved = build_config(config_class, layers, name)
    require(
        "anchor_weight" in implied or not resolved.anchor_weight,
        "anchor_weight needs --init with a distilled model. Leave it out.",
    )
    names = select_requested_augmentation(name, from_file) | overrides
    reject_ineffective_settings(resolved, names, has_text=modalities != {"images"}, has_images=modalities != {"text"})

    batch_patches = resolved.batch_patches or DEFAULT_BATCH_PATCHES
    lr = resolved.optim.lr or 0.034 / resolved.encoder.dim**0.5
    if is_named and not overrides.get("optim.lr"):
        if not (saved and run_directory.is_from_earlier_release(directory)):
            lr *= get_lr_scale(batch_patches / from_file["batch_patches"], resolved.optim.kind)
        lr = min(lr, MAX_DISTILLED_LR) if "anchor_weight" in implied else lr
        resolved = replace(resolved, optim=replace(resolved.optim, lr=lr))
    run_directory.check_directory(resolved, resolved=False)
    optim = replace(resolved.optim, lr=lr, kind=resolved.optim.kind or "muon")
    return replace(resolved, optim=optim, batch_patches=batch_patches)


def get_lr_scale(batch_ratio: float, optimizer: str | None) -> float:
    """Return the factor on a named config's learning rate when its batch size is multiplied by `batch_ratio`.

    It is the square root of the ratio. For a smaller batch with AdamW it is the ratio itself, which is MAE's rule.
    """
    return min(batch_ratio, batch_ratio**0.5) if optimizer == "adamw" else batch_ratio**0.5


def detect_modality(item: Any, column: str | None) -> str | None:
    """Return "text" or "images" for an item of `data`, or None if it is unreadable, which `open_sources` reports."""
    with suppress(UserError):
        return "text" if demo.is_corpus(item) or not is_image_source(item, column) else "images"


def link_patch_size(settings: Settings) -> Settings:
    """Return `settings` with the renderer's patches equal to the encoder's, if only one of the two was changed."""
    default_size = PretrainConfig().encoder.patch_size
    patch_size, height = settings.get("encoder.patch_size"), settings.get("render.height")
    if height is not None and (patch_size is None or patch_size == default_size):
        patch_size = [height, settings.get("render.patch_width") or height]
    if not patch_size or (height not in (None, default_size, to_patch_shape(patch_size)[0])):
        return settings
    height, width = to_patch_shape(patch_size)
    render = {"render.height": height, "render.patch_width": None if width == height else width}
    return settings | render | {"encoder.patch_size": patch_size}


def read_model_shape(init: str, overrides: Settings) -> Settings:
    """Return the encoder and decoder settings of the starting model. An override that contradicts them is an error."""
    encoder, decoder = read_model_configs(init)
    shape = flatten_settings({"encoder": asdict(encoder)} | ({"decoder": asdict(decoder)} if decoder else {}))
    shape = link_patch_size(shape)
    if "encoder.patch_size" in overrides and to_patch_shape(overrides["encoder.patch_size"]) == encoder.patch_shape:
        overrides = overrides | {"encoder.patch_size": encoder.patch_size}
    for name in sorted(shape.keys() & overrides.keys()):
        require(overrides[name] == shape[name], f"--init {init} has {name} {shape[name]}. Leave --{name} out.")
    return shape
