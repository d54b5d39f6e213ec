"""Locating a model directory and reading its config.json, without importing torch."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..data.io.fingerprints import get_file_stamp
from ..data.text.renderer import Renderer
from ..util.atomic import get_committed_path
from ..util.errors import UserError, check_format_version, require, wrap_config_errors
from ..util.settings import read_json
from .migrations import FORMAT_VERSION, migrate_model_settings

CONFIG_FILE = "config.json"
STARTER = Path(__file__).parents[1] / "starter"
"""The directory of the bundled model."""


class ModelDirectory(NamedTuple):
    """A model directory that inkmae wrote."""

    path: Path
    settings: dict[str, Any]  # the "inkmae" section of config.json, in the current format
    modified_ns: int  # the modification time of config.json when it was read
    checkpoint: Path | None = None  # the checkpoint that the user named, whose weights replace the directory's

    @property
    def config_file(self) -> Path:
        """The path of config.json."""
        return get_committed_path(self.path, CONFIG_FILE)

    @property
    def is_distilled(self) -> bool:
        """Whether the model was pretrained with a teacher."""
        is_distilled = self.settings.get("taught", False)
        require(isinstance(is_distilled, bool), f"{self.config_file}: taught must be true or false.")
        return is_distilled

    def is_current(self) -> bool:
        """Return whether config.json is unchanged since it was read."""
        return self.config_file.stat().st_mtime_ns == self.modified_ns

    def load_renderer(self) -> Renderer:
        """Return a new renderer with the model's settings and fonts."""
        with wrap_config_errors(self.config_file):
            return Renderer.load(self.settings["render"], self.path)


def find_model_directory(name: str | Path) -> ModelDirectory | None:
    """Return the local model directory that `name` refers to, or None if inkmae did not write one there.

    `name` is the path of the model, of its run, or of one of the run's checkpoints. "starter" is the bundled model,
    unless the working directory contains a model of that name.
    """
    path = Path(name).expanduser()
    if re.fullmatch("step-[0-9]+", path.name) and path.absolute().parent.name == "checkpoints" and path.parent.is_dir():
        return _find_checkpoint_model(path)
    directory = _read_model_directory(path) or _read_model_directory(path / "model")
    return directory or (_read_model_directory(STARTER) if str(name) == STARTER.name else None)


def _read_model_directory(path: Path) -> ModelDirectory | None:
    """Read and migrate the config.json in `path`. Return None if it is missing or has no "inkmae" section."""
    file = get_committed_path(path, CONFIG_FILE)
    config = read_json(file)
    if "inkmae" not in config:
        return None
    settings = config["inkmae"]
    check_format_version(settings.get("format_version") if isinstance(settings, dict) else None, FORMAT_VERSION, file)
    return ModelDirectory(path, migrate_model_settings(settings, path), file.stat().st_mtime_ns)


def _find_checkpoint_model(path: Path) -> ModelDirectory:
    """Return the model directory of the run that contains the checkpoint `path`, whose step may lack leading zeros."""
    by_step = {entry.name.removeprefix("step-").lstrip("0"): entry for entry in sorted(path.parent.glob("step-*"))}
    checkpoint = by_step.get(path.name.removeprefix("step-").lstrip("0"))
    names = ", ".join(entry.name for entry in by_step.values()) or "none"
    require(checkpoint, f"{path} is not among the checkpoints that its run has kept ({names}).")
    model_path = path.absolute().parents[1] / "model"
    directory = _read_model_directory(model_path)
    if directory is None:
        raise UserError(f"{path} holds only weights, and needs the settings in {model_path}. Copy the whole run.")
    return directory._replace(checkpoint=checkpoint)


def locate_model(name: str | Path) -> Path:
    """Return the local path of the model `name`, and download it first if it is on the Hugging Face Hub."""
    if find_model_directory(name):
        return Path(name)
    from ..models.pretrained import resolve_model_path  # imports torch and the hub client

    return resolve_model_path(str(name))


def get_model_renderer(name: str | Path) -> Renderer:
    """Return the renderer of the model `name`. It is cached, with its drawn words, until config.json changes."""
    file = _locate_config_file(name, os.getcwd())  # noqa: PTH109 (this runs for each text, and pathlib is slow)
    return _load_renderer(name, get_file_stamp(file))


@lru_cache(maxsize=4)
def _locate_config_file(name: str | Path, _working_directory: str) -> Path:
    """Return the absolute path of a model's config.json. `_working_directory` is only a cache key."""
    return _require_model_directory(name).path.absolute() / CONFIG_FILE


@lru_cache(maxsize=4)
def _load_renderer(name: str | Path, _file_stamp: object) -> Renderer:
    """Return a model's renderer. `_file_stamp` is only a cache key."""
    return _require_model_directory(name).load_renderer()


def _require_model_directory(name: str | Path) -> ModelDirectory:
    """Return the directory of the model `name`, or raise a `UserError` if it is an external checkpoint."""
    if directory := find_model_directory(locate_model(name)):
        return directory
    raise UserError(f"{name} is an external checkpoint, which has no render settings. Use inkmae.load(...).preprocess.")
