"""The run directory, which belongs to one config, and to one command at a time."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ..configs import read_settings
from ..inference.migrations import migrate_run_settings
from ..util.atomic import write_text
from ..util.errors import UserError, require
from ..util.settings import flatten_settings, read_json
from .config import DATA_SETTINGS, LENGTH_SETTINGS, RuntimeConfig, TrainConfig
from .distributed.context import DistributedContext
from .identity import collect_versions

log = logging.getLogger("inkmae")

NEW_RUN_HINT = "Pass another --output, or --overwrite true to replace that run."
MUTABLE_SETTINGS = {
    *(setting.name for setting in fields(RuntimeConfig)),
    *LENGTH_SETTINGS,  # a run can be extended
    *("data", "train", "dev", "test"),  # files may move; checkpoints hold a hash of their content
    *("text", "label", "header", "label_separator", "unlabeled", "classes"),  # the same hash covers their effect
    *("eval_every", "eval_patches", "patience", "probe", "positive_label"),
}
RESULT_NAMES = "checkpoints", "model", "log.jsonl", "metrics.json", "reconstruction.png", "run.json"
RESULT_NAMES += tuple(f"{split}_{report}.csv" for split in ("dev", "test") for report in ("errors", "confusion"))
EARLIER_RELEASE = {"inkmae": "0.3.0 or earlier"}
"""The versions of a run that has no run.json."""


def read_saved_settings(directory: Path) -> dict[str, Any] | None:
    """Return the settings of the run in `directory` by their dotted names, or None if it holds no run."""
    path = directory / "config.yaml"
    return migrate_run_settings(flatten_settings(read_settings(path)), directory) if path.is_file() else None


def check_directory(config: TrainConfig, resolved: bool = True) -> None:
    """Raise a `UserError` if the output directory holds a run with other settings, or results that are no run's.

    Args:
        config: The run that is about to start or resume.
        resolved: Whether the defaults of `config` are filled in. If not, its None values match any saved value.
    """
    directory = config.output_directory
    require(directory.is_dir() or not directory.exists(), f"{directory} is a file. Pass a directory as --output.")
    saved = read_saved_settings(directory)
    if saved is None:
        results = [name for name in RESULT_NAMES if (directory / name).exists()]
        require(not results, f"{directory} holds {', '.join(results)} but no config.yaml. Pass another --output.")
        return
    config_path = directory / "config.yaml"
    require("save_minutes" in saved, f"{config_path} is not the config of a run. Pass another --output.")
    if config.overwrite:
        return
    current = flatten_settings(config.as_settings())
    require(("task" in saved) == ("task" in current), f"{directory} holds another kind of run. {NEW_RUN_HINT}")
    defaults = flatten_settings(type(config)().as_settings())
    previous = defaults | saved  # a setting that a later release added had its default
    unresolved = {name for name, value in (previous if resolved else current).items() if value is None}
    if resolved and not is_from_earlier_release(directory):  # a stored None is then the value that the run used
        unresolved -= saved.keys()
    if saved.get("seeds") and previous["case"] is None:  # its default differs by release, and the seeds' runs check it
        unresolved.add("case")
    unresolved |= {name for name in current if "." in name and name.partition(".")[0] in saved}  # in a null section
    changes = [
        f"{name} was {previous[name]} and is now {current[name]}"
        for name in sorted(current.keys() - MUTABLE_SETTINGS - unresolved)
        if previous[name] != current[name]
    ]
    hint = f"{NEW_RUN_HINT} To resume it, pass only --config {config_path}."
    require(not changes, f"{directory} holds a run with other settings: {'; '.join(changes)}. {hint}")


@contextmanager
def claim_directory(config: TrainConfig, context: DistributedContext, resolved: bool = True) -> Iterator[None]:
    """Check and lock the output directory, and apply `--overwrite`. The system frees the lock if the process dies."""
    directory = config.output_directory
    lock = FileLock(directory / ".lock", timeout=0)

    def lock_directory() -> None:
        check_directory(config, resolved)
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"another command is running in {directory}. Wait, or pass another --output.") from None
        check_directory(config, resolved)
        if config.overwrite:
            delete_run(config)

    try:
        context.run_on_main(lock_directory)
        yield
    finally:
        lock.release()


def delete_run(config: TrainConfig) -> None:
    """Delete what an earlier run wrote into the output directory, and nothing else."""
    paths = list_run_files(config.output_directory.resolve())
    for name in (*DATA_SETTINGS, "init", "probe"):
        value = getattr(config, name, None)
        for item in value if name == "data" and value else [value]:
            source = Path(item).expanduser().resolve() if isinstance(item, str) else None
            is_model = name in ("init", "model")
            is_deleted = source and any(source.is_relative_to(p) or (is_model and source == p.parent) for p in paths)
            require(not is_deleted, f"--overwrite would delete --{name} {item}. Pass another --output.")
    for path in paths:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def list_run_files(directory: Path) -> list[Path]:
    """Return the files and directories of the run in `directory` and of its seeds, with config.yaml last."""
    if not (directory / "config.yaml").is_file():
        return []
    seed_files = [path for seed in directory.glob("seed-*") for path in list_run_files(seed)]
    own_files = (directory / name for name in (*RESULT_NAMES, "tensorboard", "config.yaml"))
    return seed_files + [path for path in own_files if path.exists()]


def record_run(config: TrainConfig, is_finished: bool = False) -> None:
    """Write config.yaml, and add the current software versions to run.json unless the run `is_finished`."""
    directory = config.output_directory
    history, versions = read_version_history(directory), collect_versions()
    if history and (changes := {name: old for name, old in history[-1].items() if versions.get(name) != old}):
        listed = ", ".join(f"{name} {version}" for name, version in changes.items())
        log.warning(
            "The run in %s was trained with other software: %s. --overwrite true retrains it.", directory, listed
        )
    write_text(directory / "config.yaml", yaml.safe_dump(config.as_settings(), sort_keys=False))
    update_run_info(directory, versions=history if is_finished or history[-1:] == [versions] else [*history, versions])


def read_version_history(directory: Path) -> list[dict[str, str]]:
    """Return each set of software versions that has trained the run in `directory`, oldest first."""
    return read_run_info(directory).get("versions", [EARLIER_RELEASE] if (directory / "log.jsonl").exists() else [])


def is_from_earlier_release(directory: Path) -> bool:
    """Return whether a release up to 0.3.0 started the run in `directory`."""
    return read_version_history(directory)[:1] == [EARLIER_RELEASE]


def read_run_info(directory: Path) -> dict[str, Any]:
    """Return the content of run.json, or an empty dictionary if there is none."""
    return read_json(directory / "run.json") if (directory / "run.json").is_file() else {}


def update_run_info(directory: Path, **entries: Any) -> None:
    """Set entries of run.json."""
    write_text(directory / "run.json", json.dumps(read_run_info(directory) | entries, indent=2) + "\n")
