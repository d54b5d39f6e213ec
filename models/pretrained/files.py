"""Reading of the files of an external checkpoint, without running any code from them."""

import re
from argparse import Namespace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import huggingface_hub.errors
import torch
from torch import Tensor

from ...util.errors import UserError, require
from ...util.settings import read_json
from ...util.tensors import read_tensors

type Json = dict[str, Any]

WEIGHT_FILES: dict[str, list[str]] = {
    "model.safetensors": [],
    "model.safetensors.index.json": ["model-*-of-*.safetensors"],
    "pytorch_model.bin": [],
    "pytorch_model.bin.index.json": ["pytorch_model-*-of-*.bin"],
}
"""The names of weight files in order of preference, each with the pattern of the shards that it indexes."""

PATH_CLASSES: list[Any] = [
    (pure_class, f"{module}.{name}")
    for module in ("pathlib", "pathlib._local")  # the second is Python 3.13's
    for name, pure_class in {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}.items()
]
"""The class names under which a pickle may store a path, each with a class that every platform can instantiate."""

LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
"""Files in the format that `torch.save` wrote before PyTorch 1.6 start with a pickle of this number."""


class Weights:
    """A checkpoint's tensors under its own names, which error messages use. Each tensor is popped exactly once."""

    def __init__(self, file: Path, tensors: dict[str, Tensor]) -> None:
        self.file = file
        self.tensors = tensors

    def has_match(self, pattern: str) -> bool:
        """Return whether the regular expression `pattern` occurs in the name of any tensor."""
        return any(re.search(pattern, name) for name in self.tensors)

    def get_shape(self, name: str, ndim: int) -> list[int]:
        """Return the shape of the tensor `name`, which must exist and have `ndim` axes."""
        require(name in self.tensors, f"{self.file} lacks the weight {name}. Use a complete checkpoint.")
        shape = list(self.tensors[name].shape)
        require(len(shape) == ndim, f"{self.file} has the shape {shape} for {name}, which should have {ndim} axes.")
        return shape

    def pop_tensor(self, name: str, *shape: int) -> Tensor:
        """Remove the tensor `name`, which must have `shape`, and return an fp32 copy of it."""
        actual = self.get_shape(name, len(shape))
        require(
            actual == list(shape),
            f"{self.file} has the shape {actual} for {name}, but the model that it describes needs {list(shape)}.",
        )
        tensor = self.tensors.pop(name)
        require(tensor.is_floating_point(), f"{self.file} has {name} as {tensor.dtype}. Use unquantized weights.")
        return tensor.detach().to(torch.float32, copy=True)

    def check_consumed(self, ignored_pattern: str) -> None:
        """Raise `UserError` if a tensor remains whose name does not match `ignored_pattern`."""
        if names := [name for name in self.tensors if not re.match(ignored_pattern, name)]:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{self.file} has the weight {min(names)}{more}, which a plain ViT does not have.")


def find_weights_file(directory: Path) -> Path:
    """Return the preferred weights file in `directory`."""
    for name in WEIGHT_FILES:
        if (directory / name).is_file():
            return directory / name
    raise UserError(f"{directory} has no weights. It needs one of {', '.join(WEIGHT_FILES)}.")


def read_weights(file: Path) -> tuple[Weights, Json]:
    """Return the weights in `file` or in the shards that it indexes, and the training arguments stored with them."""
    shards = [file]
    if file.name.endswith(".index.json"):
        names = set(read_json(file).get("weight_map", {}).values())
        shards = [file.with_name(Path(name).name) for name in sorted(names)]
    tensors = {}
    arguments = {}
    for shard in shards:
        content: Any = read_tensors(shard) if shard.suffix == ".safetensors" else _load_pickle(shard)
        if isinstance(content, dict) and "model" in content:  # a training checkpoint, with an optimizer state
            stored = content.get("args")
            content = content["model"]
            arguments = vars(stored) if isinstance(stored, Namespace) else stored if isinstance(stored, dict) else {}
        require(
            isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values()),
            f'{shard} contains no weights. They must be a state dict, alone or under the key "model".',
        )
        tensors |= {str(name).removeprefix("module."): value for name, value in content.items()}  # DDP's prefix
    return Weights(file, tensors), arguments


def is_missing_from_cache(directory: Path, name: str) -> bool:
    """Return whether `directory` is a snapshot in the hub's cache whose repository may have the absent file `name`."""
    directory = directory.absolute()
    repository_directory = directory.parent.parent
    if directory.parent.name != "snapshots" or not repository_directory.name.startswith("models--"):
        return False
    repository = repository_directory.name.removeprefix("models--").replace("--", "/")
    options: Json = {"revision": directory.name, "cache_dir": repository_directory.parent}
    try:
        return any(entry.path == name for entry in huggingface_hub.get_cached_repo_tree(repository, **options))
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        # The cache may still record that a request for the file returned 404.
        return huggingface_hub.try_to_load_from_cache(repository, name, **options) is None


def _load_pickle(file: Path) -> Any:
    """Load a PyTorch checkpoint that has only tensors, plain data, and the classes of MAE's stored arguments."""
    require(file.is_file(), f"{file} is missing. Download the checkpoint again.")
    try:
        with torch.serialization.safe_globals([Namespace, *PATH_CLASSES]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling arbitrary bytes can fail in any way
        with file.open("rb") as stream:
            is_legacy_format = LEGACY_MAGIC_NUMBER in stream.read(32)
        if is_legacy_format and "zipfile" in str(error):
            raise UserError(
                f"{file} is in PyTorch's legacy non-zip format, which torch cannot load without running its code. "
                "If you trust the file, convert it: torch.save(torch.load(FILE, weights_only=False), NEW_FILE)."
            ) from error
        if forbidden := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{file} contains a {forbidden[1]}, and loading that could run code. Save its state dict alone."
            ) from error
        raise UserError(f"{file} is damaged or is not a PyTorch checkpoint. Download or save it again.") from error
