"""Reading and writing tensors as safetensors, a format that cannot run code."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .atomic import write_file_atomically
from .errors import UserError


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write `tensors`, from any device, to `path` atomically."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # safetensors would make the file private to its owner
        try:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, temporary_path)
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from error
        temporary_path.chmod(mode)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors in the file at `path`, on the CPU. They are copies, so the file may be deleted."""
    try:
        return load_file(path, backend="pread")
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged ({error}).") from error


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return the SHA-256 of the concatenated bytes of CPU `tensors`."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], location: object) -> None:
    """Load `weights` into `module` strictly. A mismatch raises a `UserError` that names `location`, their file."""
    check_weights(module, weights, location)
    module.load_state_dict(weights)


def check_weights(module: nn.Module, weights: Mapping[str, Tensor], location: object) -> None:
    """Raise a `UserError` that names `location` unless `weights` has the names and shapes of `module.state_dict()`."""
    expected = {name: tensor.shape for name, tensor in module.state_dict().items()}
    mismatches = {
        "lacks the weight": expected.keys() - weights.keys(),
        "has the unknown weight": weights.keys() - expected.keys(),
        "has another shape for": {name for name in expected.keys() & weights if weights[name].shape != expected[name]},
    }
    for description, names in mismatches.items():
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{location} {description} {min(names)}{others}.")
