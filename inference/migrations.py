"""Migration of what earlier releases stored: a model's config.json, a checkpoint's state.json and a run's config.yaml.

Every loader passes its file through a function of this module, so all other code sees only the current format.
Release 0.2 wrote format 1, and release 0.3 wrote format 2. This module does not import torch.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..configs import read_settings
from ..data.noise import NoiseConfig
from ..util.errors import UserError
from ..util.settings import flatten_settings

type Settings = dict[str, Any]

FORMAT_VERSION = 3
"""The version of model directories and checkpoints that this release writes."""

CHANGED_DEFAULTS = "render.layout", "sizing.multi_frame", "case", "render_augmentation", "release_defaults"
"""The settings whose default differs between releases. A resumed run keeps the values that it started with."""

_WORD_TASK_FIELDS_0_2 = {"compounds": None, "context_layers": 0, "many_words": False}
TASK_FIELDS_0_2: dict[str, Settings] = {
    "classify": {"imbalanced": False, "smoothing": 0.0},
    "tag": _WORD_TASK_FIELDS_0_2 | {"strict_ends": False, "strict_iob1": False},
    "parse": _WORD_TASK_FIELDS_0_2 | {"parts_of_speech": []},
    "qa": {"slots": 1, "longest_answer": 64, "abstains": False},
}
"""By task name, the fields that were added after release 0.2, with the values that reproduce its behavior."""

TASK_DEFAULTS_0_2 = {
    "epoch_scale": 1.0,
    "lr_scale": 1.0,
    "drop_path": 0.1,
    "noise": NoiseConfig(),
    "default_case": "keep",
    "default_pairs": "joint",
}
"""The training defaults of every task in release 0.2, by the name of the `Task` attribute."""


def migrate_model_settings(settings: Settings, directory: Path) -> Settings:
    """Return the "inkmae" section of the config.json in `directory` in the current format.

    Invalid values pass through unchanged, so that the loader reports them.
    """
    if settings["format_version"] == FORMAT_VERSION:
        return settings
    settings = {"taught": False, "pretrained_patches": _read_pretrained_patches(directory)} | settings
    task = settings.get("task")
    if isinstance(task, dict) and isinstance(task.get("settings"), dict):
        settings["task"] = task | {"settings": TASK_FIELDS_0_2.get(str(task.get("name")), {}) | task["settings"]}
    return settings | {"format_version": FORMAT_VERSION}


def _read_pretrained_patches(model_directory: Path) -> int | None:
    """Return `corpus.max_patches` of the pretraining run that contains `model_directory`, or None if there is none."""
    path = model_directory.absolute().parent / "config.yaml"
    if model_directory.absolute().name == "model" and path.is_file():
        with suppress(UserError):  # a model does not depend on the files of its run
            return flatten_settings(read_settings(path)).get("corpus.max_patches")
    return None


def migrate_checkpoint_state(state: Settings, optimizer_keys: Iterable[str]) -> Settings:
    """Return a checkpoint's state.json in the current format, without its `format_version`.

    Args:
        state: The content of state.json.
        optimizer_keys: The names of the tensors in optimizer.safetensors. Format 1 has no other index of them.
    """
    state = dict(state)
    if state.pop("format_version", None) == 1:
        state["callbacks"] = state.pop("job", {})
        state["optimizer"] = {"weights": {}, "groups": []}
        for key in optimizer_keys:
            parameter_name, state_name = key.split(":")
            state["optimizer"]["weights"].setdefault(parameter_name, {})[state_name] = {"tensor": key}
    return state


def migrate_run_settings(settings: Settings, directory: Path | None = None) -> Settings:
    """Return the settings of a run's config.yaml, with the values that its release implied for later settings.

    Args:
        settings: The stored settings by dotted name, from any release.
        directory: The run directory. Release 0.3 left a config-0.2.yaml there when it resumed a run of release 0.2.
    """
    if "overwrite" in settings:  # no release up to 0.3 has this setting
        return settings
    implied: Settings = {"sizing.multi_frame": "first"}
    if "task" in settings:
        started_in_0_2 = "case" not in settings or (directory is not None and (directory / "config-0.2.yaml").exists())
        implied |= {"release_defaults": "0.2" if started_in_0_2 else "0.3", "render_augmentation": False}
    return implied | settings


def select_changed_defaults(settings: Settings) -> Settings:
    """Return those of a migrated run's settings that replace today's defaults when the run resumes."""
    return {name: settings[name] for name in CHANGED_DEFAULTS if name in settings}


def get_task_overrides(task_name: str, release: str | None) -> Settings:
    """Return the fields and defaults, by attribute name, with which a task trains as it did in `release`."""
    return TASK_FIELDS_0_2.get(task_name, {}) | TASK_DEFAULTS_0_2 if release == "0.2" else {}
