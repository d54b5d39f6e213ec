"""Resolution of the fine-tuning config from a file and the user's overrides."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...configs import read_recipe
from ...inference.migrations import select_changed_defaults
from ...inference.model import Model
from ...inference.model_config import STARTER
from ...inference.serialization import read_preprocessing
from ...util.errors import require
from ...util.parsing import normalize_settings
from ...util.settings import flatten_settings
from .. import run_directory
from ..pretraining.config import PretrainConfig
from ..pretraining.resolve import link_patch_size
from ..resolve import Settings, build_config, read_config, reject_ineffective_settings, select_requested_augmentation
from .config import FinetuneConfig
from .demo_task import get_demo_settings


def finetune_config[Config: FinetuneConfig](
    config: str | os.PathLike | FinetuneConfig | None = None,
    config_class: type[Config] = FinetuneConfig,
    **settings: Any,
) -> Config:
    """Return the frozen config that `inkmae.finetune` runs with the same arguments.

    No data and no weights are read, so the defaults that depend on them are still None.

    Args:
        config: A YAML file or a config object; or with `model="scratch"`, the pretraining config of the model.
        config_class: A dataclass that extends `FinetuneConfig` with settings of your own.
        **settings: Overrides, named as the flags are. `task` may also be a `Task` class.
    """
    if isinstance(settings.get("task"), type):
        require("name" in vars(settings["task"]), f"the task {settings['task'].__name__} needs a `name` of its own.")
        settings["task"] = settings["task"].name
    overrides = normalize_settings(config_class, settings)
    if isinstance(config, str | os.PathLike) and read_recipe(os.fspath(config)).keys() & {"encoder", "decoder"}:
        overrides["recipe"], config = os.fspath(config), None
    name, from_file = read_config(config_class, config, overrides)
    requested = from_file | overrides
    task_name = requested.get("task", FinetuneConfig.task)
    if task_name == "classify" and all(requested.get(split) is None for split in ("train", "dev", "test")):
        requested |= get_demo_settings(requested)
    else:
        hint = "Pass --train FILE, or only score with `inkmae evaluate`."
        require(requested.get("train") is not None, f"there is nothing to learn from. {hint}")
    requested["model"] = requested.get("model") or _get_default_model()
    requested["output"] = requested.get("output") or f"runs/{task_name}"
    require(
        requested["model"] == "scratch" or not requested.get("recipe"),
        f"--config {requested.get('recipe')} defines a new model, so it goes with --model scratch only.",
    )
    implied = flatten_settings({"sizing": _read_model_sizing(requested)})
    if not requested.get("overwrite"):
        implied |= _read_release_defaults(Path(requested["output"]).expanduser())
    resolved = build_config(config_class, implied | requested, name)
    reject_ineffective_settings(resolved, select_requested_augmentation(name, from_file) | overrides)
    run_directory.check_directory(resolved, resolved=False)
    return resolved


def resolve_scratch_config(recipe: str | None, has_images: bool) -> PretrainConfig:
    """Return the pretraining config `recipe` (default: "tiny"), which defines a model with random weights."""
    name, settings = read_config(PretrainConfig, recipe or "tiny", {})
    implied = {"encoder.channels": 3 if has_images and settings.get("sizing.strategy") != "line" else 1}
    return build_config(PretrainConfig, implied | link_patch_size(settings), name)


def _get_default_model() -> str:
    """Return "starter", or the bundled model's path if the working directory has another entry of that name."""
    local_path = Path(STARTER.name)
    return str(STARTER) if local_path.exists() and local_path.resolve() != STARTER else STARTER.name


def _read_model_sizing(settings: Settings) -> Settings:
    """Return the image sizing of the base model, which is the default of the `sizing` section."""
    model = settings["model"]
    if isinstance(model, Model):
        return asdict(model.preprocessor.images.sizing)
    if model == "scratch":
        return asdict(resolve_scratch_config(settings.get("recipe"), has_images=False).sizing)
    return read_preprocessing(model).get("sizing", {})


def _read_release_defaults(directory: Path) -> Settings:
    """Return the defaults with which an earlier release started the run in `directory`, or nothing for other runs."""
    saved = run_directory.read_saved_settings(directory) or {}
    if not saved.get("release_defaults"):
        return {}
    if saved.get("seeds"):  # only the run of each seed records its resolved defaults
        saved |= run_directory.read_saved_settings(directory / f"seed-{saved['seeds'][0]}") or {}
    return select_changed_defaults(saved)
