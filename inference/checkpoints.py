"""A run's checkpoints: directories that are written atomically, and contain only safetensors and JSON."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..util.atomic import write_text
from ..util.errors import UserError, check_format_version, require
from ..util.tensors import read_tensors, write_tensors
from .migrations import FORMAT_VERSION, migrate_checkpoint_state

log = logging.getLogger("inkmae")


class Checkpoint(NamedTuple):
    """The content of weights.safetensors, optimizer.safetensors and state.json."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    state: dict[str, Any]


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the completely written checkpoints in `directory`, oldest first."""
    paths = (path for path in directory.glob("step-*") if path.name[5:].isdigit())
    return sorted(paths, key=lambda path: int(path.name[5:]))


def write_checkpoint(directory: Path, step: int, checkpoint: Checkpoint, keep: int) -> None:
    """Write the checkpoint of `step` into `directory` atomically, and then delete all but the latest `keep`."""
    temporary = directory / "partial"
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        write_tensors(temporary / "weights.safetensors", checkpoint.weights)
        write_tensors(temporary / "optimizer.safetensors", checkpoint.optimizer)
        state = {"format_version": FORMAT_VERSION} | checkpoint.state
        write_text(temporary / "state.json", json.dumps(state, default=lambda array: array.tolist()))
        temporary.rename(directory / f"step-{step:08}")
    except OSError as error:
        shutil.rmtree(temporary, ignore_errors=True)
        earlier = list_checkpoints(directory)
        hint = f"{earlier[-1]} is intact, and the same command resumes from it" if earlier else "Run it again"
        raise UserError(f"step {step} could not be saved: {error}. {hint} once that is fixed.") from error
    for path in list_checkpoints(directory)[:-keep]:
        shutil.rmtree(path.rename(temporary))  # renamed first, so that a partly deleted checkpoint is never listed


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint directory `path`, and migrate its state to the current format."""
    weights, optimizer = (read_tensors(path / f"{name}.safetensors") for name in ("weights", "optimizer"))
    return Checkpoint(weights, optimizer, migrate_checkpoint_state(_read_state(path), optimizer))


def _read_state(path: Path) -> dict[str, Any]:
    """Return the state.json of the checkpoint directory `path`, as it is stored."""
    try:
        return json.loads((path / "state.json").read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path / 'state.json'} is missing or damaged ({error}).") from error


def find_latest_checkpoint(directory: Path, rename_damaged: bool = False) -> Path | None:
    """Return the latest readable checkpoint in `directory`, or None if it has no checkpoints.

    Later checkpoints that are damaged are skipped with a warning, and with `rename_damaged` get the prefix "damaged-".
    """
    errors: dict[Path, UserError] = {}
    for path in reversed(list_checkpoints(directory)):
        try:
            version = _read_state(path).get("format_version")
            if version in range(1, FORMAT_VERSION + 1):
                read_checkpoint(path)
        except UserError as error:
            errors[path] = error
            continue
        check_format_version(version, FORMAT_VERSION, path)
        for damaged, error in errors.items():
            log.warning("%s Using %s instead.", error, path.name)
            if rename_damaged:
                shutil.rmtree(directory / f"damaged-{damaged.name}", ignore_errors=True)
                damaged.rename(directory / f"damaged-{damaged.name}")
        return path
    require(not errors, f"{next(iter(errors.values()), '')} No checkpoint is intact. Remove {directory} to start over.")
    return None
