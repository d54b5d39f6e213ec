"""The named configs, and the reader of config files."""

from pathlib import Path
from typing import Any

import yaml

from ..util.errors import UserError, require

CONFIG_DIRECTORY = Path(__file__).parent
MAX_CONFIG_BYTES = 1 << 20


def list_recipe_names() -> list[str]:
    """Return the sorted names of the configs that ship with the package."""
    return sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.yaml"))


def read_recipe(name: str) -> dict[str, Any]:
    """Return the settings of the named config `name`, or of the YAML file at that path."""
    path = CONFIG_DIRECTORY / f"{name}.yaml" if name in list_recipe_names() else Path(name).expanduser()
    require(path.is_file(), f"the config {name} is not a file, and none of {', '.join(list_recipe_names())}.")
    settings = read_settings(path)
    if is_run_config(name):  # the run directory may have moved
        settings["output"] = str(path.parent)
    return settings


def is_run_config(name: str) -> bool:
    """Return whether `name` is the path of the config.yaml that a run wrote into its output directory."""
    path = Path(name).expanduser()
    return path.name == "config.yaml" and any(any(path.parent.glob(log)) for log in ("log.jsonl", "seed-*/log.jsonl"))


def read_settings(path: Path) -> dict[str, Any]:
    """Read a YAML file of settings, each a scalar or a list of scalars, at the top level or in a section."""
    require(
        path.stat().st_size <= MAX_CONFIG_BYTES,
        f"{path} exceeds the limit of {MAX_CONFIG_BYTES >> 20} MB for a config. Check --config.",
    )
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply for a config. Check that it is the right file.") from None
    require(isinstance(settings, dict), f"{path} must contain its settings as `name: value` lines.")
    for name, value in settings.items():
        for setting in value.values() if isinstance(value, dict) else [value]:
            items = setting if type(setting) is list else [setting]
            is_flat = not any(isinstance(item, list | dict) for item in items)
            require(is_flat and isinstance(name, str), f"{path}: {name} is no setting, or is nested too deeply.")
    return settings
